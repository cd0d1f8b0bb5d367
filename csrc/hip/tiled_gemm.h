// The tiled GEMM: operands pass through registers, where they are converted, into one swizzled tile
// of shared memory. Loads run two steps ahead of the matrix instructions.
#pragma once

#include "core/cost.h"
#include "hip/accumulator.h"
#include "hip/loop_scales.h"
#include "hip/transposing_tile.h"
#include "hip/wave_output.h"

namespace fp8 {

// A block's tile, its waves, and how many blocks the registers must leave room for.
template <int kM, int kN, int kK, int kWavesAlongM, int kWavesAlongN, int kBlocks = 2>
struct TileShape {
  static constexpr int kTileM = kM, kTileN = kN, kTileK = kK;
  static constexpr int kWavesM = kWavesAlongM, kWavesN = kWavesAlongN, kResident = kBlocks;
};

template <class MathType, class Shape, Scaling kLoopScaling,
          template <class, class, int, int, int> class StagingOfB = StagedTile>
struct TiledGemm {
  using Math = MathType;
  using Mma = typename Math::Mma;
  using Arch = typename Math::Arch;
  using Arguments = GemmArguments;
  static constexpr const char* kName = "tiled";
  static constexpr Scaling kScaling = kLoopScaling;
  static constexpr int kTileM = Shape::kTileM, kTileN = Shape::kTileN, kTileK = Shape::kTileK;
  static constexpr int kWaves = Shape::kWavesM * Shape::kWavesN;
  static constexpr int kThreads = kWaves * Arch::kWave, kResident = Shape::kResident;
  static constexpr int kWaveM = kTileM / Shape::kWavesM, kWaveN = kTileN / Shape::kWavesN;
  static constexpr Overheads kOverheads = {
      .step = 1000, .tile = 3000, .per_output = .2f, .reduction = 3200};
  static constexpr int kSlices = kTileK / kDepth<Mma>;

  using Sums = Accumulator<Mma, kWaveM, kWaveN, kScaling>;
  using StagedA = StagedTile<Mma, typename Math::A, kTileM, kTileK, kThreads>;
  using StagedB = StagingOfB<Mma, typename Math::B, kTileN, kTileK, kThreads>;
  using Scales = LoopScales<Mma, kScaling>;
  static constexpr int kSpan = lesser(kTileK, kScaleSpan<kScaling>);
  static_assert(kSpan % kDepth<Mma> == 0, "One multiply must not straddle two scales.");
  static_assert(kScaling != Scaling::mx || kSpan == kDepth<Mma>);

  struct Tiles {
    typename StagedA::Shared a;
    typename StagedB::Shared b;
  };
  using Output = WaveOutput<Mma, kWaveN>;
  static constexpr int kSharedBytes = greater(sizeof(Tiles), kWaves * sizeof(Output));

  static bool reaches(const Problem& problem) {
    return StagedA::reaches(problem.a, problem.m) && StagedB::reaches(problem.b, problem.n) &&
           Scales::reaches(problem, kTileM, kTileN);
  }

  struct Staged {
    static constexpr int kLoads = StagedA::kLoads + StagedB::kLoads;
    static constexpr int kStores = StagedA::kStores + StagedB::kStores;
    StagedA a;
    StagedB b;

    FP8_DEVICE Staged(const Problem& p, const Tile& tile)
        : a(p.a, tile.batch, tile.row, tile.row_end, p.k),
          b(p.b, tile.batch, tile.column, p.n, p.k) {}

    FP8_DEVICE void load(int step) { a.load(step), b.load(step); }
    FP8_DEVICE void load_ragged(int step, int k) { a.load_ragged(step, k), b.load_ragged(step, k); }
    FP8_DEVICE void store(Tiles& tiles) const { a.store(tiles.a), b.store(tiles.b); }
  };

  // One wave's part of the tile.
  struct Wave {
    int lane, row, column;
    Sums sums;
    typename Sums::Slice slice;
    typename Sums::Scales scales;

    // Scales are asked for as their span begins, and not needed until it ends.
    FP8_DEVICE void read(Tiles& tiles, const Scales& source, int step, int index) {
      if (index * kDepth<Mma> % kSpan == 0)
        source.read(scales, step * kTileK + index * kDepth<Mma>, lane);
      tiles.a.template read<true>(slice.a, row, index, lane);
      tiles.b.template read<false>(slice.b, column, index, lane);
    }

    FP8_DEVICE void multiply(int index) {
      sums.multiply(slice, scales);
      if ((index + 1) * kDepth<Mma> % kSpan == 0) sums.promote(scales);
    }
  };

  // K is walked from its end, so the one ragged step is loaded before the loop.
  static FP8_DEVICE void main_loop(const Problem& problem, const Tile& tile, StepRange steps,
                                   Wave& wave) {
    Tiles& tiles = *reinterpret_cast<Tiles*>(shared_memory);
    Staged staged(problem, tile);
    const Scales scales(problem, tile, wave.row, wave.column);
    // When no step is left to prefetch, a whole one is loaded again and never used.
    const int spare = lesser(steps.first, greater(problem.k / kTileK - 1, 0));
    staged.load_ragged(steps.end - 1, problem.k);
    staged.store(tiles);
    staged.load(greater(steps.end - 2, spare));
    barrier();

#pragma unroll 1
    for (int step = steps.end - 1; step >= steps.first; --step) {
#pragma unroll
      for (int index = 0; index < kSlices - 1; ++index) {
        wave.read(tiles, scales, step, index);
        wave.multiply(index);
      }
      wave.read(tiles, scales, step, kSlices - 1);
      barrier();
      // The last slice is in registers, so the tile is refilled while it is multiplied.
      staged.store(tiles);
      staged.load(greater(step - 2, spare));
      wave.multiply(kSlices - 1);
      Arch::template interleave<Sums::kTilesM * Sums::kTilesN * Mma::kInstructions, Staged::kStores,
                                Staged::kLoads>();
      barrier();
    }
  }

  static FP8_DEVICE void compute(const Arguments& arguments, uint32_t block) {
    const Problem& problem = arguments.problem;
    const Tile tile = arguments.grid.template locate<kTileM, kTileN>(problem, block);
    if (tile.row >= tile.row_end) return;

    const int index = uniform(threadIdx.x / Arch::kWave);
    Wave wave = {.lane = int(threadIdx.x % Arch::kWave),
                 .row = index / Shape::kWavesN * kWaveM,
                 .column = index % Shape::kWavesN * kWaveN};
    const StepRange steps =
        steps_of_split(ceil_div(problem.k, kTileK), tile.split, arguments.grid.splits);
    if (steps.first < steps.end && !tile.is_filler) main_loop(problem, tile, steps, wave);
    reinterpret_cast<Output*>(shared_memory)[index].deliver(
        arguments, tile, wave.sums, tile.row + wave.row, tile.column + wave.column, wave.lane);
  }

  static FP8_DEVICE void run(const Arguments& arguments) {
    wait_for_previous_kernel();
    launch_dependents();
    compute(arguments, gather_by_chiplet<Arch::kChiplets>(blockIdx.x, gridDim.x));
  }
};

// The same loop on a row-major b, which then needs no packing pass.
template <class Math, class Shape, Scaling kScaling>
struct TransposingGemm : TiledGemm<Math, Shape, kScaling, TransposingTile> {
  static constexpr const char* kName = "transposing";
  static constexpr bool kReadsRowMajorB = true;
};

}  // namespace fp8
