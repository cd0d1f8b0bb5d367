// Dequantises 4-bit weights.
#include "cpu/conversion.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/rows.h"

namespace fp8::cpu {
namespace {

void dequantize_segment(const Dequantize& job, BatchIndex at, int row, int column, int count) {
  alignas(Floats) float values[kSegment], of_code[16];
  const int group_size = 1 << job.group_scales.column_shift;
  for (int i = 0; i < count; i += kLeastGroup) {
    if (i == 0 || (job.first + column + i) % group_size == 0) {
      const Dequantize::Group group = job.group_at(at, row, column + i);
      for (uint32_t code = 0; code < 16; ++code) of_code[code] = group.value(code);
    }
    const uint8_t* pair = job.pair_at(at, row, column + i);
    for (int j = i; j < i + kLeastGroup; j += 2, pair += job.codes.column_stride)
      values[j] = of_code[*pair & 15], values[j + 1] = of_code[*pair >> 4];
  }
  write_row(job.out, at, row, column, count, values, false);
}

}  // namespace

const char* dequantize(const Dequantize& job, const Context& context) {
  static_assert(kSegment % kLeastGroup == 0);
  const int64_t lines = job.batch.count() * job.rows,
                grain = ceil_div(kGrainElements, int64_t(job.columns));
  return parallel_for(context, lines, grain, [&](int64_t begin, int64_t end) {
    for (int64_t line = begin; line < end; ++line) {
      const BatchIndex at = job.batch.locate(line / job.rows);
      for (int column = 0; column < job.columns; column += kSegment)
        dequantize_segment(job, at, line % job.rows, column,
                           lesser<int>(kSegment, job.columns - column));
    }
  });
}

}  // namespace fp8::cpu
