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

  FP8_DEVICE Float4 apply(Float4 sums, float row_factor) const {
#pragma unroll
    for (int j = 0; j < 4; ++j)
      sums.value[j] = sums.value[j] * (row_factor * factor.value[j]) + bias.value[j];
    return sums;
  }
};

// What the epilogue needs for a whole tile. A kernel whose end is on the critical path fetches this
// early. `put` is apart from `fetch` so that nothing need wait for a load until then.
template <int kTileM, int kTileN>
struct alignas(16) TileFactors {
  static constexpr int kEntries = 2 * kTileN + kTileM;
  float column[kTileN];
  float bias[kTileN];
  float row[kTileM];

  static FP8_DEVICE float fetch(const Problem& problem, const Tile& tile, int entry) {
    if (entry >= 2 * kTileN)
      return problem.row_factor(tile.batch, lesser(tile.row + entry - 2 * kTileN, problem.m - 1));
    const int n = lesser(tile.column + entry % kTileN, problem.n - 1);
    return entry < kTileN ? problem.column_scale(tile.batch, n)
                          : problem.bias.factor(tile.batch, 0, n, 0);
  }

  FP8_DEVICE void put(const Problem& problem, int entry, float value) {
    if (entry < kEntries)
      reinterpret_cast<float*>(this)[entry] = entry < kTileN ? problem.alpha * value : value;
  }

  FP8_DEVICE Columns columns(int first) const {
    return {bit_cast<Float4>(load128(column + first)), bit_cast<Float4>(load128(bias + first))};
  }
};

// Finishes and stores four columns from `column`, a multiple of 4 that is below N. The values have
// had their scales and bias.
FP8_DEVICE void store_outputs(const Problem& problem, const Tile& tile, int row, int column,
                              Float4 values) {
  float (&x)[4] = values.value;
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
    *reinterpret_cast<Vec64*>(address) = {pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3])};
  } else if (whole && out.type == Type::fp16) {
    *reinterpret_cast<Vec64*>(address) = {pack_fp16(x[0], x[1]), pack_fp16(x[2], x[3])};
  } else if (whole && out.type == Type::fp32) {
    store128(address, {bits_of(x[0]), bits_of(x[1]), bits_of(x[2]), bits_of(x[3])});
  } else {
#pragma unroll 1
    for (int j = 0; j < count; ++j) {
      store_value(address, j * out.column_stride, out.type, x[0], true);
      x[0] = x[1], x[1] = x[2], x[2] = x[3];
    }
  }
}

}  // namespace fp8
