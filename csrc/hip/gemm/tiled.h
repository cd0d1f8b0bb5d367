// The tiled main loop: operands pass through registers, where they are converted, into one swizzled
// tile of shared memory. Loads run two steps ahead of the matrix instructions.
#pragma once

#include "hip/gemm/block_tile.h"
#include "hip/source/step_scales.h"
#include "hip/source/strided.h"

namespace fp8 {

template <class Math, class Shape, Scaling kScaling, class Epilogue,
          template <class, class, class, int, int> class SourceOfB = PlainStridedSource>
struct TiledGemm : BlockTile<Math, Shape, kScaling, Epilogue> {
  using Base = BlockTile<Math, Shape, kScaling, Epilogue>;
  using Base::kThreads, Base::kTileK;
  using typename Base::Acc, typename Base::Arch, typename Base::Arguments, typename Base::Mma;
  using typename Base::RowsA, typename Base::RowsB, typename Base::Wave;

  using SourceA = typename SourceOfA<Math, RowsA, kTileK, kThreads>::type;
  using SourceB = SourceOfB<Mma, typename Math::B, RowsB, kTileK, kThreads>;
  using Scales = StepScales<Base>;
  static_assert(concepts::Source<SourceA> && concepts::Source<SourceB>);
  static_assert(SourceA::kCapabilities.supported.includes(SourceB::kCapabilities.supported));

  static constexpr Capabilities kCapabilities =
      Base::kCapabilities | SourceB::kCapabilities | Scales::kCapabilities;
  static constexpr const char* kName =
      kCapabilities.required.has(Feature::row_major_b) ? "transposing" : "tiled";
  static constexpr const char* kOrder = "descending";
  static constexpr int kSlices = kTileK / kDepth<Mma>, kSpanSlices = kSlices / Scales::kSpans;

  struct Tiles {
    typename SourceA::Shared a;
    typename SourceB::Shared b;
  };
  static constexpr int kSharedBytes = greater(sizeof(Tiles), sizeof(typename Base::EpilogueShared));

  static bool reaches(const Problem& problem) {
    return SourceA::reaches(problem.a.values, problem.m) &&
           SourceB::reaches(problem.b.values, problem.n) && Scales::reaches(problem);
  }

  struct Sources {
    static constexpr int kLoads = SourceA::kLoads + SourceB::kLoads;
    static constexpr int kStores = SourceA::kStores + SourceB::kStores;
    SourceA a;
    SourceB b;

    FP8_DEVICE void load(int step) { a.load(step), b.load(step); }
    FP8_DEVICE void load_ragged(int step, int k) { a.load_ragged(step, k), b.load_ragged(step, k); }
    FP8_DEVICE void store(Tiles& tiles) const { a.store(tiles.a), b.store(tiles.b); }
  };

  // The operands of the next multiply.
  struct Fragments {
    typename Acc::Slice slice;
    typename Acc::Scales scales;

    FP8_DEVICE void read(Tiles& tiles, const Scales& source, const Wave& wave, int index) {
      if (index % kSpanSlices == 0) scales = source.of_span(index / kSpanSlices);
      tiles.a.template read<true>(slice.a, wave.row, index, wave.lane);
      tiles.b.template read<false>(slice.b, wave.column, index, wave.lane);
    }

    FP8_DEVICE void multiply(Acc& acc, int index) const {
      acc.multiply(slice, scales);
      if ((index + 1) % kSpanSlices == 0) acc.promote(scales);
    }
  };

  // K is walked from its end, so the one ragged step is loaded before the loop.
  static FP8_DEVICE void main_loop(const Arguments& arguments, const Work& work, const Wave& wave,
                                   Acc& acc) {
    const auto& [tile, split, steps] = work;
    const int k = arguments.k;
    const auto rows_a = arguments.template rows_a<RowsA>(tile);
    const auto rows_b = arguments.template rows_b<RowsB>(tile);
    Sources sources = {{arguments.a, tile.batch, rows_a, k}, {arguments.b, tile.batch, rows_b, k}};
    Scales scales(arguments, tile.batch, rows_a, rows_b, wave);
    Tiles& tiles = *reinterpret_cast<Tiles*>(shared_memory);
    Fragments fragments;

    // When no step is left to prefetch, a whole one is loaded again and never used.
    const int spare = lesser(steps.first, greater(k / kTileK - 1, 0));
    sources.load_ragged(steps.end - 1, k);
    scales.load(steps.end - 1);
    sources.store(tiles);
    sources.load(greater(steps.end - 2, spare));
    barrier();

#pragma unroll 1
    for (int step = steps.end - 1; step >= steps.first; --step) {
      scales.begin();
      scales.load(greater(step - 1, spare));
#pragma unroll
      for (int index = 0; index < kSlices - 1; ++index) {
        fragments.read(tiles, scales, wave, index);
        fragments.multiply(acc, index);
      }
      fragments.read(tiles, scales, wave, kSlices - 1);
      barrier();
      // The last slice is in registers, so the tile is refilled while it is multiplied.
      sources.store(tiles);
      sources.load(greater(step - 2, spare));
      fragments.multiply(acc, kSlices - 1);
      Arch::template interleave<Acc::kTilesM * Acc::kTilesN * Mma::kInstructions, Sources::kStores,
                                Sources::kLoads>();
      barrier();
    }
  }

  static FP8_DEVICE void run(const Arguments& arguments) {
    Base::template run<TiledGemm>(arguments);
  }
};

}  // namespace fp8
