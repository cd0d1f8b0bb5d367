// Reads and writes parts of a matrix's rows as fp32.
#pragma once

#include "core/matrix.h"
#include "cpu/simd.h"

namespace fp8::cpu {

// Fills `values` with `count` elements, and then zeros up to a multiple of kRun.
void read_row(const Matrix& matrix, BatchIndex batch, int64_t row, int64_t column, int count,
              float* values);

// Fills `values` with `count` elements of an int8 matrix.
void read_row(const Matrix& matrix, BatchIndex batch, int64_t row, int64_t column, int count,
              int16_t* values);

// Fills `factors` with the scale of each block of a row, from that of `column` to that of the last
// of `count` columns. Returns whether any has a magnitude above `limit`.
bool read_scales(const Matrix& scale, BatchIndex batch, int64_t row, int64_t column, int count,
                 float limit, float* factors);

// Rounds to nearest even.
void write_row(const Matrix& matrix, BatchIndex batch, int64_t row, int64_t column, int count,
               const float* values, bool saturate);

// The largest magnitude, compared as an integer.
inline uint32_t amax_bits(const float* values, int count) {
  uint32_t amax = 0;
  for (int i = 0; i < count; ++i) amax = greater(amax, bits_of(values[i]) & kMagnitudeMask);
  return amax;
}

// Calls `body(first, end, factor)` for each stretch of `count` columns that has one scale.
template <class Body>
FP8_INLINE void for_each_scale(const Matrix& scale, BatchIndex batch, int64_t row, int64_t column,
                               int count, Body body) {
  const int64_t block = int64_t(1) << scale.column_shift;
  for (int first = 0, end; first < count; first = end) {
    end = scale.column_stride
              ? lesser<int64_t>(first + block - ((column + first) & (block - 1)), count)
              : count;
    body(first, end, scale.factor(batch, row, column + first, 1));
  }
}

}  // namespace fp8::cpu
