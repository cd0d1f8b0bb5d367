// Turns sums into output: scales, bias, addend, activation, output scale and rounding.
// All of it is chosen at run time, so kernels call it from a loop that is not unrolled.
#pragma once

#include "hip/tile_order.h"

namespace fp8 {

// What the epilogue needs for four consecutive columns, whatever the row.
struct Columns {
  Float4 factor;
  Float4 bias;

  static FP8_DEVICE Columns load(const Problem& problem, BatchIndex batch, int first) {
    Columns columns;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int column = lesser(first + j, problem.n - 1);
      columns.factor.value[j] = problem.column_factor(batch, column);
      columns.bias.value[j] = problem.bias.factor(batch, 0, column, 0);
    }
    return columns;
  }
};

// Finishes and stores the sums of four columns from `column`, a multiple of 4 that is below N.
FP8_DEVICE void store_outputs(const Problem& problem, const Tile& tile, int row, int column,
                              const Float4& sums, float row_factor, const Columns& columns) {
  float x[4];
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    x[j] = sums.value[j] * (row_factor * columns.factor.value[j]) + columns.bias.value[j];
  }
  const int count = lesser(problem.n - column, 4);
  if (problem.has_extras()) {
    // Rotating the values keeps them in registers with one copy of the activations' code.
#pragma unroll 1
    for (int j = 0; j < 4; ++j) {
      const float done = problem.apply_extras(tile.batch, row, column + lesser(j, count - 1), x[0]);
      x[0] = x[1], x[1] = x[2], x[2] = x[3], x[3] = done;
    }
  }
  if (tile.is_filler) x[0] = x[1] = x[2] = x[3] = 0;

  const Matrix& out = problem.out;
  char* address = out.address(tile.batch, row, column);
  const bool whole = count == 4 && out.column_stride == 1 &&
                     (reinterpret_cast<uintptr_t>(address) & (4 * size_of(out.type) - 1)) == 0;
  if (whole && out.type == Type::bf16) {
    *reinterpret_cast<HalfChunk*>(address) = {pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3])};
  } else if (whole && out.type == Type::fp16) {
    *reinterpret_cast<HalfChunk*>(address) = {pack_fp16(x[0], x[1]), pack_fp16(x[2], x[3])};
  } else if (whole && out.type == Type::fp32) {
    store_chunk(address, {bits_of(x[0]), bits_of(x[1]), bits_of(x[2]), bits_of(x[3])});
  } else {
#pragma unroll 1
    for (int j = 0; j < count; ++j) {
      store_value(address, j * out.column_stride, out.type, x[0], true);
      x[0] = x[1], x[1] = x[2], x[2] = x[3];
    }
  }
}

}  // namespace fp8
