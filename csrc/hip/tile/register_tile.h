// The values of a tile that one lane holds in registers, and the operations that epilogues share.
#pragma once

#include <numeric>

#include "core/tile_scheduler.h"
#include "hip/arch/platform.h"

namespace fp8 {

// Calls `body(i)` with i equal to `index`, which is below kEnd, and known at compile time, as
// registers cannot be indexed at run time. The body should pass its values through `opaque`, or the
// branches become selects.
template <int kEnd, int kFirst = 0, class Body>
FP8_DEVICE void with_constant(int index, Body body) {
  if constexpr (kEnd - kFirst == 1) {
    body(std::integral_constant<int, kFirst>());
  } else if (constexpr int kMiddle = (kFirst + kEnd) / 2; index < kMiddle) {
    with_constant<kMiddle, kFirst>(index, body);
  } else {
    with_constant<kEnd, kMiddle>(index, body);
  }
}

FP8_DEVICE float opaque_float(float value) { return float_from(opaque(bits_of(value))); }

// Of fp32 or 16 bits. The type is tested outside the loops, so that the loads are in flight
// together.
template <int kCount>
FP8_DEVICE void load_floats(const Matrix& matrix, const int64_t (&index)[kCount],
                            float (&loaded)[kCount]) {
  if (matrix.type == Type::fp32) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) loaded[i] = static_cast<float*>(matrix.data)[index[i]];
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const uint32_t code = static_cast<uint16_t*>(matrix.data)[index[i]];
      loaded[i] = matrix.type == Type::bf16 ? decode_bf16(code) : unpack_fp16(code).x;
    }
  }
}

// A Layout gives each lane kOutputs values in each of kParts parts, in kRows rows. Value i of a
// part is row_offset(row_index(i)) rows and column_offset(i) columns from the lane's first. The
// lanes that share its rows are kLaneStride apart, and each starts kWidth columns after the last.
template <class TileLayout>
struct RegisterTile {
  using Layout = TileLayout;
  static constexpr int kOutputs = Layout::kOutputs, kSize = Layout::kParts * kOutputs;

  Tile tile;
  int out_columns;  // Of the whole output.
  int row, column;  // Of the lane's first value, within the tile.
  float value[kSize];

  FP8_DEVICE int row_of(int i) const { return row + Layout::row_offset(Layout::row_index(i)); }
  FP8_DEVICE int column_of(int i) const { return column + Layout::column_offset(i); }

  FP8_DEVICE int out_row(int i) const { return tile.row + row_of(i); }
  FP8_DEVICE int out_column(int i) const {
    return uint32_t(tile.column) / Layout::kParts + column_of(i);
  }
  FP8_DEVICE bool is_in_output(int i) const {
    return out_row(i) < tile.row_end && out_column(i) < out_columns;
  }

  // Applies to the first part.
  template <class Function>
  FP8_DEVICE void map(Function function) {
#pragma unroll
    for (int i = 0; i < kOutputs; ++i) value[i] = function(value[i]);
  }

  // Gives each lane the largest of the values of the lanes that share its block of kBlock columns.
  template <int kBlock, int kCount>
  FP8_DEVICE void max_over_block(uint32_t (&maxima)[kCount]) const {
#pragma unroll
    for (int lanes = 1; lanes < lesser(Layout::kRowLanes, kBlock / Layout::kWidth); lanes *= 2) {
#pragma unroll
      for (uint32_t& largest : maxima)
        largest = greater(largest, shuffle_xor(largest, lanes * Layout::kLaneStride));
    }
  }

  // Reads the elements of `matrix` that lie under values `first` and on. It may have any strides.
  template <int kCount>
  FP8_DEVICE void load_strided(const Matrix& matrix, int first, float (&loaded)[kCount]) const {
    int64_t index[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      index[i] = matrix.batch_offset(tile.batch) +
                 lesser(out_row(first + i), tile.row_end - 1) * matrix.row_stride +
                 lesser(out_column(first + i), out_columns - 1) * matrix.column_stride;
    }
    load_floats(matrix, index, loaded);
  }
};

}  // namespace fp8
