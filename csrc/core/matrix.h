// A strided view of a tensor: a batch of matrices.
#pragma once

#include <initializer_list>

#include "core/scaling.h"

namespace fp8 {

struct BatchIndex {
  int outer = 0;
  int inner = 0;
};

// Two levels express the usual broadcasts. The binding loops over any further ones.
struct Batch {
  int outer = 1;
  int inner = 1;

  FP8_INLINE int64_t count() const { return int64_t(outer) * inner; }
  FP8_INLINE BatchIndex locate(uint32_t index) const {
    if (outer == 1) return {0, int(index)};
    return {int(index / inner), int(index % inner)};
  }
};

// Strides count elements, and are 0 along a dimension that broadcasts. A scale is indexed like the
// tensor that it covers: its shifts turn a row and a column into those of their block.
struct Matrix {
  void* data = nullptr;  // Null for an argument that was left out.
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  int64_t outer_stride = 0;
  int64_t inner_stride = 0;
  Type type = Type::fp32;
  // Whole words, as most GPUs have no scalar load for a byte of a kernel's arguments.
  int row_shift = 0;
  int column_shift = 0;

  FP8_INLINE int64_t batch_offset(BatchIndex batch) const {
    return batch.outer * outer_stride + batch.inner * inner_stride;
  }

  FP8_INLINE int64_t index(BatchIndex batch, int64_t row, int64_t column) const {
    return batch_offset(batch) + (row >> row_shift) * row_stride +
           (column >> column_shift) * column_stride;
  }

  FP8_INLINE char* address(BatchIndex batch, int64_t row, int64_t column) const {
    return static_cast<char*>(data) + index(batch, row, column) * size_of(type);
  }

  FP8_INLINE float factor(BatchIndex batch, int64_t row, int64_t column, float absent) const {
    return data ? load_factor(data, index(batch, row, column), type) : absent;
  }

  FP8_INLINE Matrix transposed() const {
    return {data,         column_stride, row_stride,   outer_stride,
            inner_stride, type,          column_shift, row_shift};
  }

  FP8_INLINE bool varies_by_row() const { return row_stride != 0 && row_shift == 0; }
  FP8_INLINE bool varies_by_column() const { return column_stride != 0 && column_shift == 0; }

  // Whether rows are contiguous and each starts at a multiple of `bytes`, a power of two.
  FP8_INLINE bool rows_aligned(int bytes) const {
    const uint64_t strides = (row_stride | outer_stride | inner_stride) * size_of(type);
    return column_stride == 1 && ((reinterpret_cast<uintptr_t>(data) | strides) & (bytes - 1)) == 0;
  }
};

// Makes each matrix that was given start at that element.
inline void advance(std::initializer_list<Matrix*> matrices, BatchIndex batch, int row = 0,
                    int column = 0) {
  for (Matrix* matrix : matrices) {
    if (matrix->data) matrix->data = matrix->address(batch, row, column);
  }
}

}  // namespace fp8
