#include "cpu/epilogue.h"

#include "cpu/rows.h"
#include "cpu/vector_math.h"

namespace fp8::cpu {
namespace {

void quantize(const Epilogue& epilogue, const RowSegment& segment) {
  const Matrix& scales = epilogue.out_scales;
  const float max_value = largest_value(epilogue.out.type);
  for (int first = 0, block = 1 << scales.column_shift; first < segment.count; first += block) {
    const RowSegment part = {.count = lesser(block, segment.count - first),
                             .values = segment.values + first};
    const float scale =
        scale_for(amax_bits(part.values, part.count), max_value, scales.type == Type::e8m0);
    store_scale(scales.address(segment.batch, segment.row, segment.column + first), scales.type,
                scale);
    part.map([=](float x) { return x / scale; });
  }
}

}  // namespace

void finish_row(const Epilogue& epilogue, RowSegment segment, float* up) {
  const auto [batch, row, column, count, values] = segment;
  if (epilogue.addend.data) {
    for (int j = 0; j < count; ++j)
      values[j] += epilogue.beta * epilogue.addend.factor(batch, row, column + j, 0);
  }
  const GateClamp clamp = epilogue.clamp;
  if (clamp.changes_values()) {
    for (int j = 0; j < count; ++j) values[j] = clamp.gate(values[j]), up[j] = clamp.up(up[j]);
  }
  apply_activation<VectorMath>(epilogue.activation, segment);
  if (epilogue.gated) {
    for (int j = 0; j < count; ++j) values[j] *= up[j];
  }
  if (epilogue.scale_out.data) {
    segment.map([scale = epilogue.scale_out.factor({}, 0, 0, 1)](float x) { return x / scale; });
  }
  if (epilogue.out_scales.data) quantize(epilogue, segment);
  write_row(epilogue.out, batch, row, column, count, values, true);
}

}  // namespace fp8::cpu
