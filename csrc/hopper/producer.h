// The three warps that feed the Hopper kernel: operands, block scales, and the epilogue's factors.
#pragma once

#include "hopper/layout.h"

namespace fp8::hopper {

// Copied in place of a scale that does not change along K.
static __device__ const float kUnitScale = 1;

template <class L>
struct Producer {
  // One operand's box, or this block's half of it when the pair shares it.
  struct Source {
    const CUtensorMap& map;
    Corner corner;
    uint32_t offset;
    uint16_t blocks;

    FP8_DEVICE Source(const CUtensorMap& map, const Matrix& matrix, BatchIndex batch, int row,
                      int tile_rows, bool shared, const typename L::Tiles& tiles)
        : map(map),
          corner(corner_of(matrix, batch, row + shared * tiles.place() * tile_rows / 2, 0)),
          offset(shared * tiles.place() * tile_rows / 2 * 128),
          blocks(shared ? 3 << (tiles.rank() & ~1) : 0) {}

    template <int kBoxes, int kBytes>
    FP8_DEVICE void load(char (&boxes)[kBoxes][kBytes], int step, Barrier& landed) {
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        corner.column = step * kStepK + box * (kStepK / kBoxes);
        load_box(shared_address(boxes[box]) + offset, map, corner, landed, blocks);
      }
    }
  };

  static FP8_DEVICE Source source_b(const Arguments& arguments, const Tile& tile,
                                    const typename L::Tiles& tiles) {
    return {arguments.b, arguments.problem.b, tile.batch, tile.column, L::kTileN, arguments.pair_m > 1, tiles};
  }

  // Starts the first of b on its way to L2 while the previous kernel is still running.
  static FP8_DEVICE void prefetch(const Arguments& arguments) {
    prefetch_map(arguments.a);
    prefetch_map(arguments.b);
    typename L::Tiles tiles(arguments);
    Tile tile;
    if (arguments.problem.groups || !tiles.next(tile)) return;
    Source b = source_b(arguments, tile, tiles);
    const StepRange steps = tiles.steps(tile);
    const int end = lesser(steps.end, steps.first + arguments.prefetch_bytes / (L::kTileN * 128));
    for (int step = steps.first; step < end; ++step) {
      b.corner.column = step * kStepK;
      prefetch_box(b.map, b.corner);
    }
  }

  // Run by one thread.
  static FP8_DEVICE void load_operands(const Arguments& arguments) {
    auto& shared = L::shared();
    typename L::Tiles tiles(arguments);
    Ring<L::kStages> ring;
    for (Tile tile; tiles.next(tile);) {
      Source a(arguments.a, arguments.problem.a, tile.batch, tile.row, L::kTileM, arguments.pair_n > 1, tiles);
      Source b = source_b(arguments, tile, tiles);
      const StepRange steps = tiles.steps(tile);
#pragma unroll 1
      for (int step = steps.first; step < steps.end; ++step, ring.advance()) {
        Barrier& full = shared.full[ring.stage];
        shared.empty[ring.stage].wait(ring.parity ^ 1);
        full.arrive_expecting(sizeof(typename L::Stage));
        b.load(shared.stages[ring.stage].b, step, full);
        a.load(shared.stages[ring.stage].a, step, full);
      }
    }
  }

  // Copies four bytes at a time, so that scales may have any strides.
  static FP8_DEVICE void load_scales(const Arguments& arguments, int lane) {
    constexpr int kCopiesA = ceil_div(L::kTileM, 32), kLanesB = L::kTileN / L::kScaleColumns;
    const Problem& problem = arguments.problem;
    auto& shared = L::shared();
    typename L::Tiles tiles(arguments);
    Ring<L::kStages> ring;
    for (Tile tile; tiles.next(tile);) {
      const auto row_of = [&](const Matrix& scale, int row) {
        if (!scale.column_stride) return &kUnitScale;
        return static_cast<const float*>(scale.data) + scale.index(tile.batch, row, 0);
      };
      const float* a[kCopiesA];
#pragma unroll
      for (int i = 0; i < kCopiesA; ++i) {
        a[i] = row_of(problem.scale_a, lesser(tile.row + 32 * i + lane, problem.m - 1));
      }
      const float* b = row_of(problem.scale_b, lesser(tile.column + lane * L::kScaleColumns, problem.n - 1));
      const StepRange steps = tiles.steps(tile);
#pragma unroll 1
      for (int step = steps.first; step < steps.end; ++step, ring.advance()) {
        auto& scales = shared.scales[ring.stage];
        shared.empty[ring.stage].wait(ring.parity ^ 1);
#pragma unroll
        for (int i = 0; i < kCopiesA; ++i) {
          if (32 * i + lane >= L::kTileM) continue;
          copy_float(scales.a + 32 * i + lane, a[i] + step * problem.scale_a.column_stride);
        }
        if (lane < kLanesB) copy_float(scales.b + lane, b + step * problem.scale_b.column_stride);
        shared.full[ring.stage].arrive_after_copies();
      }
    }
    wait_for_copies();
  }

  // Runs during the main loop, so that the epilogue waits for no global load.
  static FP8_DEVICE void load_factors(const Arguments& arguments, int thread) {
    const Problem& problem = arguments.problem;
    auto& shared = L::shared();
    typename L::Tiles tiles(arguments);
    uint32_t parity = 1;
    for (Tile tile; tiles.next(tile); parity ^= 1) {
      shared.factors_empty.wait(parity);
#pragma unroll 1
      for (int i = thread; i < greater(L::kTileM, L::kTileN); i += kFactorThreads) {
        const int column = lesser(tile.column + i, problem.n - 1);
        const float of_row = problem.row_factor(tile.batch, lesser(tile.row + i, problem.m - 1));
        const float of_column = problem.column_factor(tile.batch, column);
        const float bias = problem.bias.factor(tile.batch, 0, column, 0);
        if (i < L::kTileM) shared.factors.row[i] = of_row;
        if (i < L::kTileN) shared.factors.column[i] = of_column, shared.factors.bias[i] = bias;
      }
      shared.factors_full.arrive();
    }
  }
  static constexpr int kFactorThreads = 64;
};

}  // namespace fp8::hopper
