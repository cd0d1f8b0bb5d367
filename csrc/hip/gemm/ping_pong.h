// gfx950's main loop for large shapes. Operands go straight from memory into two swizzled tiles of
// LDS. Each SIMD holds one wave from each of two wave groups, which run one barrier apart: while
// one multiplies, the other reads its fragments and starts the next copies.
#pragma once

#include "hip/gemm/block_tile.h"
#include "hip/source/direct_to_lds.h"

namespace fp8 {

template <class Math, class Epilogue>
struct PingPongGemm : BlockTile<Math, TileShape<256, 256, 128, 2, 4, 1>, Scaling::row, Epilogue> {
  using Base = BlockTile<Math, TileShape<256, 256, 128, 2, 4, 1>, Scaling::row, Epilogue>;
  using Base::kTileK, Base::kTileN, Base::kWaveM, Base::kWaveN;
  using typename Base::Acc, typename Base::Arch, typename Base::Arguments, typename Base::Mma;
  using typename Base::RowsA, typename Base::RowsB, typename Base::Wave;

  static constexpr const char* kName = "alternating";
  static constexpr Capabilities kCapabilities = {};
  static constexpr int kGroupWaves = kTileN / kWaveN;
  static_assert(kDepth<Mma> == kTileK && kTileK == kScaleBlock, "K has no ragged step.");
  static_assert(Math::kTypeA == Mma::kTypeA && Math::kTypeB == Mma::kTypeB);

  using SourceA = DirectToLdsSource<Mma, RowsA, kTileK, kWaveM, kGroupWaves>;
  using SourceB = DirectToLdsSource<Mma, RowsB, kTileK, kTileN, kGroupWaves>;
  struct Tiles {
    typename SourceA::Shared a[2];
    typename SourceB::Shared b[2];
  };
  static constexpr int kSharedBytes = sizeof(Tiles);
  static_assert(sizeof(typename Base::EpilogueShared) <= kSharedBytes);

  static bool reaches(const Problem& problem) {
    return SourceA::reaches(problem.a.values, problem.m) &&
           SourceB::reaches(problem.b.values, problem.n);
  }

  static FP8_DEVICE void main_loop(const Arguments& arguments, const Work& work, const Wave& wave,
                                   Acc& acc) {
    const Tile& tile = work.tile;
    const StepRange steps = work.steps;
    const bool leads = wave.row == 0;
    const int member = wave.column / kWaveN;
    const SourceA a(arguments.a, tile.batch, {tile.row, tile.row_end}, wave.row, member, wave.lane);
    const SourceB b(arguments.b, tile.batch, {tile.column, arguments.scheduler.n}, 0, member,
                    wave.lane);
    Tiles& tiles = *reinterpret_cast<Tiles*>(shared_memory);
    // A group copies what it is the first to read, so every copy has a whole step to land in.
    const auto start_copies = [&](int step) {
      a.start(tiles.a[step % 2u], step);
      if (leads) b.start(tiles.b[step % 2u], step);
    };
    start_copies(steps.first);
    Arch::wait_for_copies();
    Arch::bare_barrier();
    if (!leads) Arch::bare_barrier();

#pragma unroll 1
    for (int step = steps.first; step < steps.end; ++step) {
      typename Acc::Slice slice;
      tiles.a[step % 2u].template read<true>(slice.a, wave.row, 0, wave.lane);
      tiles.b[step % 2u].template read<false>(slice.b, wave.column, 0, wave.lane);
      if (step + 1 < steps.end) start_copies(step + 1);
      Arch::wait_for_shared_reads();
      Arch::bare_barrier();

      Arch::template set_priority<1>();
      acc.multiply(slice, {});
      Arch::template set_priority<0>();
      Arch::wait_for_copies();
      Arch::bare_barrier();
    }
    if (leads) Arch::bare_barrier();
  }

  static FP8_DEVICE void run(const Arguments& arguments) {
    Work work;
    if (!arguments.find(gather_by_chiplet<Arch::kChiplets>(blockIdx.x, gridDim.x), work)) return;
    const Wave wave = Wave::own();
    Acc acc;
    if (work.steps.count() > 0) main_loop(arguments, work, wave, acc);
    Base::finish(arguments, work, wave, acc);
  }
};

}  // namespace fp8
