// The main loop for large shapes on AMD cards, in which the matrix unit never waits for a tile.
//
// A wave holds a step's fragments of a, and streams those of b past them, a column of its
// accumulators at a time. So a's tile is free for most of a step, and each half of b's tile while
// the other half is read. One buffer of LDS is refilled in those gaps, a little after each
// multiply.
#pragma once

#include "hip/gemm/block_tile.h"
#include "hip/source/step_scales.h"
#include "hip/source/strided.h"

namespace fp8 {

template <class Math, class Shape, Scaling kScaling, class Epilogue>
struct PipelinedGemm : BlockTile<Math, Shape, kScaling, Epilogue> {
  using Base = BlockTile<Math, Shape, kScaling, Epilogue>;
  using Base::kThreads, Base::kTileK, Base::kWaveN;
  using typename Base::Acc, typename Base::Arch, typename Base::Arguments, typename Base::Mma;
  using typename Base::RowsA, typename Base::RowsB, typename Base::Wave;

  using SourceA = typename SourceOfA<Math, RowsA, kTileK, kThreads>::type;
  using SourceB = StridedSource<Mma, typename Math::B, RowsB, kTileK, kThreads, kWaveN / 2>;
  using Scales = StepScales<Base>;

  static constexpr const char* kName = "tiled";  // Either loop may serve a shape.
  static constexpr const char* kOrder = "descending";
  static constexpr Capabilities kCapabilities =
      Base::kCapabilities | SourceB::kCapabilities | Scales::kCapabilities;
  static constexpr float kExposedShare = .2f;
  static constexpr int kRows = Acc::kTilesM, kColumns = Acc::kTilesN, kHalf = kColumns / 2;
  static constexpr int kSlices = kTileK / kDepth<Mma>;
  static constexpr int kHalfPasses = kWaveN / 2 / SourceB::kRun;  // In a row, for one half.
  static_assert(Scales::kSpans == 1 && kColumns % 2 == 0);
  static_assert(kHalf >= 2, "A half is refilled while at least one column is multiplied.");
  static_assert(kWaveN / 2 % SourceB::kRun == 0, "A pass over b lies in one half.");

  struct Tiles {
    typename SourceA::Shared a;
    typename SourceB::Shared b;
  };
  static constexpr int kSharedBytes = greater(sizeof(Tiles), sizeof(typename Base::EpilogueShared));

  static bool reaches(const Problem& problem) {
    return SourceA::reaches(problem.a.values, problem.m) &&
           SourceB::reaches(problem.b.values, problem.n) && Scales::reaches(problem);
  }

  // A pass moves its registers into the tile, and loads them again for a later step. The early
  // passes are a's and those of b's first half. The late ones are the rest.
  struct Sources {
    static constexpr int kLate = SourceB::kPasses / 2, kEarly = SourceA::kPasses + kLate;
    SourceA a;
    SourceB b;

    FP8_DEVICE void pass(Tiles& tiles, int index, int step) {
      if (index < SourceA::kPasses) return a.store_pass(tiles.a, index), a.load_pass(step, index);
      const int half = index >= kEarly, in_half = (index - SourceA::kPasses) % kLate;
      const int own = (in_half / kHalfPasses * 2 + half) * kHalfPasses + in_half % kHalfPasses;
      b.store_pass(tiles.b, own), b.load_pass(step, own);
    }

    // Spreads kCount passes from number kFirst on over kSlots slots, and runs those of one.
    template <int kFirst, int kCount, int kSlot = 0, int kSlots = 1>
    FP8_DEVICE void refill(Tiles& tiles, int step) {
      constexpr int kBegin = ceil_div(kSlot * kCount, kSlots);
      constexpr int kEnd = ceil_div((kSlot + 1) * kCount, kSlots);
      unrolled<kEnd - kBegin>([&](auto i) { pass(tiles, kFirst + kBegin + i, step); });
    }
  };

  struct Fragments {
    FragmentA<Mma> a[kRows][kSlices];
    FragmentB<Mma> b[2][kSlices];

    FP8_DEVICE void read_row(Tiles& tiles, const Wave& wave, int i) {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice)
        tiles.a.template read<true>(a[i][slice], wave.row + i * Mma::kM, slice, wave.lane);
    }

    FP8_DEVICE void read_column(Tiles& tiles, const Wave& wave, int j) {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice)
        tiles.b.template read<false>(b[j % 2][slice], wave.column + j * Mma::kN, slice, wave.lane);
    }
  };

  // K is walked from its end, so the one ragged step is loaded before the loop.
  static FP8_DEVICE void main_loop(const Arguments& arguments, const Work& work, const Wave& wave,
                                   Acc& acc) {
    constexpr int kEarly = Sources::kEarly, kLate = Sources::kLate;
    const auto& [tile, split, steps] = work;
    const int k = arguments.k;
    const auto rows_a = arguments.template rows_a<RowsA>(tile);
    const auto rows_b = arguments.template rows_b<RowsB>(tile);
    Sources sources = {{arguments.a, tile.batch, rows_a, k}, {arguments.b, tile.batch, rows_b, k}};
    Scales step_scales(arguments, tile.batch, rows_a, rows_b, wave);
    Tiles& tiles = *reinterpret_cast<Tiles*>(shared_memory);
    Fragments fragments;

    // When no step is left to prefetch, a whole one is loaded again and never used.
    const int spare = lesser(steps.first, greater(k / kTileK - 1, 0));
    sources.a.load_ragged(steps.end - 1, k), sources.b.load_ragged(steps.end - 1, k);
    step_scales.load(steps.end - 1);
    sources.template refill<0, kEarly>(tiles, greater(steps.end - 2, spare));
    barrier();
    fragments.read_column(tiles, wave, 0);
#pragma unroll
    for (int i = 0; i < kRows; ++i) fragments.read_row(tiles, wave, i);

#pragma unroll 1
    for (int step = steps.end - 1; step >= steps.first; --step) {
      step_scales.begin();
      const typename Acc::Scales scales = step_scales.of_span(0);
      unrolled<kRows * kColumns>([&](auto slot) {
        constexpr int i = slot % kRows, j = slot / kRows, kLateSlots = (kHalf - 1) * kRows;
        if (i == 0 && j % kHalf == kHalf - 1) barrier();  // The next column is in the other half.
        if (i == 0) fragments.read_column(tiles, wave, (j + 1) % kColumns);
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice)
          acc.multiply(i, j, fragments.a[i][slice], fragments.b[j % 2][slice], scales);
        // Promotion lags by a slot, so that it never waits for the matrix unit.
        if constexpr (slot > 0) acc.promote((slot - 1) % kRows, (slot - 1) / kRows, scales);
        if constexpr (slot == kRows + 1) step_scales.load(greater(step - 1, spare));
        if constexpr (slot < kLateSlots) {
          sources.template refill<kEarly, kLate, slot, kLateSlots>(tiles, greater(step - 1, spare));
        } else if constexpr (j < kColumns - 1) {
          sources.template refill<0, kEarly, slot - kLateSlots, kHalf * kRows>(
              tiles, greater(step - 2, spare));
        } else {
          fragments.read_row(tiles, wave, i);
        }
        Arch::template fill_gaps<kSlices * Mma::kInstructions, Acc::kPromotes * Mma::kResults>();
        scheduling_barrier();
      });
      acc.promote(kRows - 1, kColumns - 1, scales);
    }
    barrier();
  }

  static FP8_DEVICE void run(const Arguments& arguments) {
    Base::template run<PipelinedGemm>(arguments);
  }
};

}  // namespace fp8
