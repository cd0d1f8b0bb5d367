// The arguments of a GEMM kernel, and deterministic split-K: each split writes its fp32 sums to the
// workspace, and a second kernel adds them in order.
#pragma once

#include "hip/epilogue.h"

namespace fp8 {

struct GemmArguments {
  Problem problem;
  TileGrid grid;
  Float4* partials;  // [matrix][split][m][ceil(n / 4)], or null without split-K.

  FP8_DEVICE Float4* partial(const Tile& tile, int splits, int row, int column) const {
    const int64_t layer = int64_t(tile.matrix) * splits + tile.split;
    return partials + (layer * problem.m + row) * ceil_div(problem.n, 4) + column / 4;
  }

  FP8_DEVICE bool contains(const Tile& tile, int row, int column) const {
    return row < tile.row_end && column < problem.n;
  }

  // Where a main loop sends its sums.
  FP8_DEVICE void deliver(const Tile& tile, int row, int column, const Float4& sums,
                          float row_factor, const Columns& columns) const {
    if (partials) {
      *partial(tile, grid.splits, row, column) = sums;
    } else {
      store_outputs(problem, tile, row, column, columns.apply(sums, row_factor));
    }
  }
};

inline size_t split_k_workspace_bytes(const Kernel&, const Problem& problem, const Config& config,
                                      int) {
  if (config.split_k == 1) return 0;
  return sizeof(Float4) * problem.batch.count() * config.split_k * problem.m *
         ceil_div(problem.n, 4);
}

FP8_DEVICE void add_to(Float4& sums, const Float4& more) {
#pragma unroll
  for (int j = 0; j < 4; ++j) sums.value[j] += more.value[j];
}

template <class Family>
struct SplitKReduce {
  using Arch = Family;
  static constexpr int kTileM = 4, kTileN = 256;
  static constexpr int kThreads = kTileM * kTileN / 4, kResident = 2, kSharedBytes = 0;

  struct Arguments : GemmArguments {
    int splits;
  };

  static FP8_DEVICE void run(const Arguments& arguments) {
    wait_for_previous_kernel();
    launch_dependents();
    const Problem& problem = arguments.problem;
    Tile tile = arguments.grid.template locate<kTileM, kTileN>(problem, blockIdx.x);
    const int row = tile.row + threadIdx.x / (kTileN / 4);
    const int column = tile.column + threadIdx.x % (kTileN / 4) * 4;
    if (!arguments.contains(tile, row, column)) return;

    const Columns columns = Columns::load(problem, tile.batch, column);
    const float row_factor = problem.row_factor(tile.batch, row);
    Float4 sums = {};
#pragma unroll 4
    for (tile.split = 0; tile.split < arguments.splits; ++tile.split) {
      add_to(sums, *arguments.partial(tile, arguments.splits, row, column));
    }
    store_outputs(problem, tile, row, column, columns.apply(sums, row_factor));
  }

  static const char* start(const GemmArguments& gemm, const Context& context) {
    Arguments arguments = {gemm, gemm.grid.splits};
    arguments.grid = TileGrid::cover(gemm.problem, kTileM, kTileN, 1, 1);
    return launch<SplitKReduce>(arguments, arguments.grid.blocks(gemm.problem), context);
  }
};

}  // namespace fp8
