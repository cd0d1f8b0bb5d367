// gfx950's main loop for large shapes. Operands go straight from memory into swizzled tiles of LDS.
// Each SIMD holds one wave from each of two wave groups, which run one barrier apart: while one
// multiplies, the other reads its fragments and starts the next copies.
#pragma once

#include "hip/gemm/block_tile.h"
#include "hip/source/direct_to_lds.h"
#include "hip/source/step_scales.h"

namespace fp8 {

template <class Math, class Shape, Scaling kScaling, class Epilogue>
struct PingPongGemm : BlockTile<Math, Shape, kScaling, Epilogue> {
  using Base = BlockTile<Math, Shape, kScaling, Epilogue>;
  using Base::kTileK, Base::kTileN, Base::kWaveM, Base::kWaveN;
  using typename Base::Acc, typename Base::Arch, typename Base::Arguments, typename Base::Mma;
  using typename Base::RowsA, typename Base::RowsB, typename Base::Wave;

  using Scales = StepScales<Base, false>;

  static constexpr const char* kName = "alternating";
  static constexpr const char* kOrder = "ascending";
  static constexpr Capabilities kCapabilities = Base::kCapabilities | Scales::kCapabilities;
  static constexpr float kExposedShare = .2f;
  static constexpr int kGroupWaves = kTileN / kWaveN;
  static_assert(Shape::kWavesM == 2 && kGroupWaves == 4, "A SIMD has a wave of each group.");
  static_assert(kDepth<Mma> == kTileK && kTileK == kScaleBlock, "K has no ragged step.");
  static_assert(Math::kTypeA == Mma::kTypeA && Math::kTypeB == Mma::kTypeB);

  using SourceA = DirectToLdsSource<Mma, RowsA, kTileK, kWaveM, kGroupWaves>;
  using SourceB = DirectToLdsSource<Mma, RowsB, kTileK, kTileN / 2, kGroupWaves>;
  // A group copies its own rows of a, and half of b. Every copy has a whole step to land in, so the
  // group that follows copies its half one step further ahead, and b needs a third tile.
  struct Tiles {
    typename SourceA::Shared a[2];
    typename SourceB::Shared b[3];
  };
  static constexpr int kSharedBytes = sizeof(Tiles);
  static_assert(sizeof(typename Base::EpilogueShared) <= kSharedBytes);

  static bool reaches(const Problem& problem) {
    return SourceA::reaches(problem.a.values, problem.m) &&
           SourceB::reaches(problem.b.values, problem.n) && Scales::reaches(problem);
  }

  static FP8_DEVICE void main_loop(const Arguments& arguments, const Work& work, const Wave& wave,
                                   Acc& acc) {
    const Tile& tile = work.tile;
    const StepRange steps = work.steps;
    const bool leads = wave.row == 0;
    const int member = wave.column / kWaveN;
    const auto rows_a = arguments.template rows_a<RowsA>(tile);
    const auto rows_b = arguments.template rows_b<RowsB>(tile);
    const SourceA a(arguments.a, tile.batch, rows_a, wave.row, member, wave.lane);
    const SourceB b(arguments.b, tile.batch, rows_b, leads ? 0 : kTileN / 2, member, wave.lane);
    Scales step_scales(arguments, tile.batch, rows_a, rows_b, wave);
    Tiles& tiles = *reinterpret_cast<Tiles*>(shared_memory);
    // Past the last step, that one is fetched again and never used.
    const auto clamped = [&](int step) { return lesser(step, steps.end - 1); };
    const auto next = [](uint32_t index) { return index == 2 ? 0 : index + 1; };
    uint32_t read_a = 0, read_b = 0, copy_b = !leads;
    if (!leads) b.start(tiles.b[0], steps.first);
    step_scales.load(steps.first);
    a.start(tiles.a[0], steps.first);
    b.start(tiles.b[copy_b], clamped(steps.first + !leads));
    Arch::wait_for_copies();
    Arch::bare_barrier();
    if (!leads) Arch::bare_barrier();

#pragma unroll 1
    for (int step = steps.first; step < steps.end; ++step) {
      step_scales.begin();
      step_scales.load(clamped(step + 1));
      scheduling_barrier();
      typename Acc::Slice slice;
      tiles.a[read_a].template read<true>(slice.a, wave.row, 0, wave.lane);
      tiles.b[read_b].template read<false>(slice.b, wave.column, 0, wave.lane);
      read_a ^= 1, read_b = next(read_b), copy_b = next(copy_b);
      a.start(tiles.a[read_a], clamped(step + 1));
      b.start(tiles.b[copy_b], clamped(step + 1 + !leads));
      wait_for_lds();
      Arch::bare_barrier();

      Arch::template set_priority<1>();
      acc.multiply_span(slice, step_scales.of_span(0));
      Arch::template set_priority<0>();
      Arch::wait_for_copies();
      Arch::bare_barrier();
    }
    if (leads) Arch::bare_barrier();
  }

  static FP8_DEVICE void run(const Arguments& arguments) {
    Base::template run<PingPongGemm>(arguments);
  }
};

}  // namespace fp8
