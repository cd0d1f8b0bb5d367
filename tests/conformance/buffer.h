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
      if (is_four_bit(matrix_.type)) {
        bytes_[i] = four_bit_code(value) | four_bit_code(next()) << 4;
      } else if (matrix_.type == Type::e8m0 || matrix_.type == Type::int8) {
        bytes_[i] = matrix_.type == Type::e8m0 ? encode_e8m0(value) : int(value);
      } else if (matrix_.type == Type::int32) {
        reinterpret_cast<int32_t*>(bytes_.data())[i] = std::lround(value);
      } else {
        store_value(bytes_.data(), i, matrix_.type, value, true);
      }
    }
    upload(bytes_);
  }

  // For the types in which every code is a number.
  void fill_with_any_codes() {
    for (char& byte : bytes_) byte = rand();
    upload(bytes_);
  }

  // Encodes the GPU's copy of int4 values from -2 to 2 again, with a zero point in each group's
  // fp32 scale. The host's copies stay as they were.
  void add_zero_points(const Buffer& scales, Matrix& group_scales) const {
    std::vector<char> codes = bytes_, groups = scales.bytes_;
    for (int i = 0; i < scales.count_; ++i) groups[i * sizeof(float)] |= 2 + rand() % 12;
    for (int i = 0; i < count_; ++i) {
      const int64_t group = group_scales.index({}, 2 * i / columns_, 2 * i % columns_);
      codes[i] += 0x11 * ((groups[group * sizeof(float)] & 15) - 8);
    }
    upload(codes), scales.upload(groups);
    group_scales.type = Type::int32;
  }

  void download() {
    require(hipMemcpy(bytes_.data(), matrix_.data, bytes_.size(), hipMemcpyDeviceToHost));
  }

  int32_t integer(int index) const { return load_integer(bytes_.data(), index, Type::int32); }

  float value(int row, int column) const {
    const int64_t index = matrix_.index({}, row, column);
    if (matrix_.type == Type::int32) return integer(index);
    if (!is_four_bit(matrix_.type)) return load_value(bytes_.data(), index, matrix_.type);
    const int code = bytes_[index] >> column % 2 * 4 & 15;
    constexpr float kE2m1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    return matrix_.type == Type::int4 ? code - 8 : code < 8 ? kE2m1[code] : -kE2m1[code - 8];
  }

  std::vector<float> scaled_by(const Buffer& scale, const Buffer* more = nullptr) const {
    std::vector<float> values;
    for (int i = 0; i < count_ << is_four_bit(matrix_.type); ++i) {
      const int row = i / columns_, column = i % columns_;
      values.push_back(value(row, column) * scale.value(row, column) *
                       (more ? more->value(row, column) : 1));
    }
    return values;
  }

 private:
  void upload(const std::vector<char>& bytes) const {
    require(hipMemcpy(matrix_.data, bytes.data(), bytes.size(), hipMemcpyHostToDevice));
  }

  // For a whole number from -2 to 2.
  int four_bit_code(float value) const {
    const int whole = std::lround(value);
    return matrix_.type == Type::int4 ? whole + 8 : 2 * std::abs(whole) + 8 * (whole < 0);
  }

  Matrix matrix_;
  int columns_, count_;
  std::vector<char> bytes_;
};

}  // namespace conformance
