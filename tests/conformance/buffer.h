// A matrix in GPU memory, with a copy on the host.
#pragma once

#include <hip/hip_runtime_api.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "core/library.h"

namespace conformance {

using namespace fp8;

inline void require(hipError_t error) {
  if (error == hipSuccess) return;
  fprintf(stderr, "the HIP runtime failed: %s\n", hipGetErrorString(error));
  exit(2);
}

class Buffer {
 public:
  // Gives `matrix` memory and strides. For a scale, which comes with a stride of 1 or 0 to say
  // whether it varies along each dimension, the sizes are those of what it covers.
  Buffer(Matrix& matrix, int rows, int columns, bool is_scale = false) : columns_(columns) {
    is_scale |= matrix.row_stride != 0;
    const bool one_row = is_scale && !matrix.row_stride,
               one_column = is_scale && !matrix.column_stride;
    const int width = one_column ? 1 : ceil_div(columns, 1 << matrix.column_shift);
    count_ = width * (one_row ? 1 : ceil_div(rows, 1 << matrix.row_shift));
    bytes_.resize(count_ * size_of(matrix.type));
    require(hipMalloc(&matrix.data, bytes_.size()));
    matrix.row_stride = one_row ? 0 : width, matrix.column_stride = !one_column;
    matrix_ = matrix;
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { require(hipFree(matrix_.data)); }

  // Makes the matrix run down its columns.
  void transpose(Matrix& matrix) {
    matrix.row_stride = 1, matrix.column_stride = count_ / columns_;
    matrix_ = matrix;
  }

  // Makes every `rows` rows one matrix of a batch.
  void stack(Matrix& matrix, int rows) const {
    matrix.inner_stride = (rows >> matrix.row_shift) * matrix.row_stride;
  }

  template <class Generator>
  void fill(Generator next) {
    for (int i = 0; i < count_; ++i) {
      const float value = next();
      if (matrix_.type == Type::e8m0 || matrix_.type == Type::int8) {
        bytes_[i] = matrix_.type == Type::e8m0 ? encode_e8m0(value) : int(value);
      } else if (matrix_.type == Type::int32) {
        reinterpret_cast<int32_t*>(bytes_.data())[i] = std::lround(value);
      } else {
        store_value(bytes_.data(), i, matrix_.type, value, true);
      }
    }
    require(hipMemcpy(matrix_.data, bytes_.data(), bytes_.size(), hipMemcpyHostToDevice));
  }

  void download() {
    require(hipMemcpy(bytes_.data(), matrix_.data, bytes_.size(), hipMemcpyDeviceToHost));
  }

  int32_t integer(int index) const { return load_integer(bytes_.data(), index, Type::int32); }

  float value(int row, int column) const {
    return load_value(bytes_.data(), matrix_.index({}, row, column), matrix_.type);
  }

  std::vector<float> scaled_by(const Buffer& scale) const {
    std::vector<float> values;
    for (int i = 0; i < count_; ++i)
      values.push_back(value(i / columns_, i % columns_) * scale.value(i / columns_, i % columns_));
    return values;
  }

 private:
  Matrix matrix_;
  int columns_, count_;
  std::vector<char> bytes_;
};

}  // namespace conformance
