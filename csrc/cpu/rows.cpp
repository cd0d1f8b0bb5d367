#include "cpu/rows.h"

#include <algorithm>
#include <cmath>

namespace fp8::cpu {

void read_row(const Matrix& matrix, BatchIndex batch, int64_t row, int64_t column, int count,
              float* values) {
  const char* source = matrix.address(batch, row, column);
  const int64_t stride = matrix.column_stride;
  with_type(matrix.type, [=]<Type kType>() {
    constexpr int kBytes = size_of(kType);
    const auto convert = [=](const char* codes, int first) {
      const Run run = widen<kType>(codes);
      store(values + first, run.low * kGain<kType>);
      store(values + first + kLanes, run.high * kGain<kType>);
    };
    int first = 0;
    for (; stride == 1 && first + kRun <= count; first += kRun)
      convert(source + first * kBytes, first);
    for (; first < count; first += kRun) {
      alignas(Floats) char gathered[kRun * kBytes] = {};
      for (int i = 0; i < lesser(kRun, count - first); ++i) {
        std::memcpy(gathered + i * kBytes, source + (first + i) * stride * kBytes, kBytes);
      }
      convert(gathered, first);
    }
  });
}

void read_row(const Matrix& matrix, BatchIndex batch, int64_t row, int64_t column, int count,
              int16_t* __restrict values) {
  const auto* source = reinterpret_cast<const int8_t*>(matrix.address(batch, row, column));
  if (const int64_t stride = matrix.column_stride; stride == 1) {
    std::copy_n(source, count, values);
  } else {
    for (int i = 0; i < count; ++i) values[i] = source[i * stride];
  }
}

bool read_scales(const Matrix& scale, BatchIndex batch, int64_t row, int64_t column, int count,
                 float limit, float* __restrict factors) {
  const int shift = scale.column_shift;
  const int blocks = ((column + count - 1) >> shift) - (column >> shift) + 1;
  const char* source = scale.address(batch, row, column);
  const int64_t stride = scale.column_stride;
  const auto read = [&](Type type) {
    int is_above = 0;
    for (int i = 0; i < blocks; ++i) {
      factors[i] = load_factor(source, i * stride, type);
      is_above |= std::abs(factors[i]) > limit;
    }
    return is_above;
  };
  return scale.type == Type::e8m0 ? read(Type::e8m0) : read(scale.type);
}

void write_row(const Matrix& matrix, BatchIndex batch, int64_t row, int64_t column, int count,
               const float* __restrict values, bool saturate) {
  char* __restrict out = matrix.address(batch, row, column);
  if (matrix.type == Type::int8) {  // Only a cast writes that, in contiguous rows.
    for (int i = 0; i < count; ++i) out[i] = encode_int8(values[i]);
    return;
  }
  if (const int64_t stride = matrix.column_stride; stride != 1) {
    for (int i = 0; i < count; ++i) store_value(out, i * stride, matrix.type, values[i], saturate);
    return;
  }
  with_type(matrix.type, [=]<Type kType>() {
    int i = 0;
    if constexpr (kNarrows<kType>) {
      for (; i + kRun <= count; i += kRun) narrow<kType>(values + i, out + i, saturate);
    }
    for (; i < count; ++i) store_value(out, i, kType, values[i], saturate);
  });
}

}  // namespace fp8::cpu
