// The skinny main loop, for small M, where the time is that of reading b once. Every wave computes
// the block's whole tile over its own steps of K, loading fragments straight from memory.
#pragma once

#include "core/cost.h"
#include "hip/gemm/arguments.h"
#include "hip/source/direct.h"
#include "hip/source/scales.h"
#include "hip/tile/accumulators.h"

namespace fp8 {

// A block's tile, its waves, the steps that a wave loads at once, and the blocks to leave room for.
template <int kM, int kN, int kWaveCount, int kStepsAtOnce, int kBlocks = 2>
struct SkinnyShape {
  static constexpr int kTileM = kM, kTileN = kN, kWaves = kWaveCount;
  static constexpr int kUnroll = kStepsAtOnce, kResident = kBlocks;
};

template <class MathType, class Shape, Scaling kLoopScaling, concepts::Epilogue EpilogueType>
struct SkinnyGemm {
  using Math = MathType;
  using Mma = typename Math::Mma;
  using Arch = typename Math::Arch;
  using Epilogue = EpilogueType;
  using Arguments = ArgumentsFor<Math, Epilogue>;
  static constexpr const char* kName = "skinny";
  static constexpr const char* kOrder = "interleaved";
  static constexpr Scaling kScaling = kLoopScaling;
  static constexpr int kTileM = Shape::kTileM, kTileN = Shape::kTileN;
  static constexpr int kWaves = Shape::kWaves, kUnroll = Shape::kUnroll, kWavesK = kWaves;
  static constexpr int kThreads = kWaves * Arch::kWave, kResident = Shape::kResident;
  static constexpr int kStepK = lesser(kScaleBlock, 2 * Mma::kGroups * kKPack);
  static constexpr int kTileK = kStepK * kWaves * kUnroll;
  static constexpr Overheads kOverheads = {
      .step = 1700, .tile = 800, .per_output = .3f, .reduction = 3200};
  static constexpr float kExposedShare = 1;
  static constexpr int kSpans = kScaling == Scaling::fine ? kStepK / kMxBlock : 1;  // In a step.

  static constexpr int kParts = Epilogue::kParts;

  using Acc = Accumulators<Mma, kTileM, kTileN, kParts, kScaling>;
  using RowsA = typename Addressing<kParts>::template RowsA<kTileM>;
  using RowsB = TileRows<kTileN, kParts>;
  using A = DirectSource<Mma, typename Math::A, RowsA, true, kStepK>;
  using B = DirectSource<Mma, typename Math::B, RowsB, false, kStepK>;
  using Scales = LoopScales<Mma, kScaling, RowsA, RowsB>;
  static constexpr Capabilities kCapabilities =
      Scales::kCapabilities | Capabilities{.supported = {Feature::ragged_k}};

  using Factors = TileFactors<kTileM, kTileN, Epilogue>;
  using Layout = RowLayout<Arch, kParts, kTileM, kTileN / kParts, kThreads>;
  static_assert(Layout::kRows == 1, "A thread stores one vector at most.");
  struct Shared {
    float of_wave[kWaves][kTileM][kTileN + 4];  // The padding staggers the rows over the banks.
    Factors factors;
  };
  static constexpr int kSharedBytes = sizeof(Shared);

  static bool reaches(const Problem& problem) { return Scales::reaches(problem); }

  // Each two groups of lanes hold their own 32 elements of K, with their own scales. They are
  // multiplied in turn, with zeros in the other lanes: the matrix unit has the time to spare.
  static FP8_DEVICE void multiply_by_spans(const typename Acc::Slice (&slices)[A::kRoundSlices],
                                           const typename Acc::Scales* scales, int lane, Acc& acc) {
    static_assert(A::kRoundKPacks == 1);
    struct Words {
      uint32_t word[sizeof(slices[0]) / 4];
    };
#pragma unroll
    for (int span = 0; span < ceil_div(Mma::kGroups, 2); ++span) {
#pragma unroll
      for (int s = 0; s < A::kRoundSlices; ++s) {
        auto words = bit_cast<Words>(slices[s]);
#pragma unroll
        for (uint32_t& word : words.word) word = Mma::group(lane) / 2 == span ? word : 0;
        acc.multiply(bit_cast<typename Acc::Slice>(words), scales[span]);
      }
      acc.promote(scales[span]);
    }
  }

  // Calls `meanwhile` once, after the first loads have started.
  template <class Meanwhile>
  static FP8_DEVICE void main_loop(const Arguments& arguments, const Work& work, int wave, int lane,
                                   Acc& acc, Meanwhile meanwhile) {
    const Tile& tile = work.tile;
    const StepRange steps = work.steps;
    const auto rows_a = arguments.template rows_a<RowsA>(tile);
    const auto rows_b = arguments.template rows_b<RowsB>(tile);
    const A a(arguments.a, tile.batch, rows_a, lane);
    const B b(arguments.b, tile.batch, rows_b, lane);
    const int begin_k = (steps.first + wave) * kStepK,
              end_k = lesser(steps.end * kStepK, arguments.k);
    if (begin_k >= end_k) return meanwhile();

#pragma unroll 1
    for (int first_k = begin_k; first_k < end_k; first_k += kTileK) {
      constexpr int kStride = kWaves * kStepK;
      typename A::Step a_steps[kUnroll];
      typename B::Step b_steps[kUnroll];
      typename Acc::Scales scales[kUnroll][kSpans];
      const auto load = [&]<bool kWhole>() {
#pragma unroll
        for (int step = 0; step < kUnroll; ++step)
          b.template load<kWhole>(b_steps[step], first_k, step * kStride, end_k);
#pragma unroll
        for (int step = 0; step < kUnroll; ++step)
          a.template load<kWhole>(a_steps[step], first_k, step * kStride, end_k);
      };
      if (!kPredicatesLoads && end_k - first_k >= kTileK - kStride + kStepK) {
        load.template operator()<true>();
      } else {
        load.template operator()<false>();
      }
      const Scales source(arguments, tile.batch, rows_a, rows_b, 0, 0);
#pragma unroll
      for (int i = 0; i < kUnroll * kSpans; ++i) {
        const int k = first_k + i / kSpans * kStride + i % kSpans * kMxBlock;
        source.read(scales[i / kSpans][i % kSpans], lesser(k, end_k - 1), lane);
      }
      if (first_k == begin_k) meanwhile();
      scheduling_barrier();  // Every load is in flight before the first is waited for.

#pragma unroll
      for (int step = 0; step < kUnroll; ++step) {
#pragma unroll
        for (int round = 0; round < A::kRounds; ++round) {
          typename Acc::Slice slices[A::kRoundSlices];
          a.convert(a_steps[step], round, [&](int s) { return slices[s].a; });
          b.convert(b_steps[step], round, [&](int s) { return slices[s].b; });
          if constexpr (kScaling == Scaling::fine) {
            multiply_by_spans(slices, scales[step] + round * Mma::kGroups / 2, lane, acc);
          } else {
#pragma unroll
            for (int s = 0; s < A::kRoundSlices; ++s) acc.multiply(slices[s], scales[step][0]);
          }
        }
        if (kScaling != Scaling::fine) acc.promote(scales[step][0]);
      }
    }
  }

  // Starts the first of b on its way while the previous kernel is still running.
  static FP8_DEVICE void prefetch(const Arguments& arguments, const Work& work) {
    constexpr int kBytes = kPrefetchBytes / kTileN;
    // A wave's lanes issue these one after another, so all waves help.
    const int row = threadIdx.x % Arch::kWave * kWaves + threadIdx.x / Arch::kWave;
    const int first_k = work.steps.first * kStepK,
              end_k = lesser(work.steps.end * kStepK, arguments.k);
    if (row >= kTileN || first_k >= end_k) return;
    const auto rows = arguments.template rows_b<RowsB>(work.tile);
    prefetch_to_cache(arguments.b.address(work.tile.batch, rows.first + rows.offset(row), first_k),
                      lesser((end_k - first_k) * size_of(arguments.b.type), kBytes));
  }

  static FP8_DEVICE void write(const Acc& acc, int lane, float (&rows)[kTileM][kTileN + 4]) {
#pragma unroll
    for (int i = 0; i < Acc::kTilesM * Acc::kTilesN; ++i) {
      const int down = i / Acc::kTilesN, across = i % Acc::kTilesN;
#pragma unroll
      for (int r = 0; r < Mma::kResults; ++r) {
        float value = acc.at(down, across, r);
        if constexpr (requires { Mma::total(value); }) {
          value = Mma::total(value);
          if (Mma::group(lane) != 0) continue;
        }
        rows[down * Mma::kM + Mma::out_row(lane, r)][across * Mma::kN + out_column<Mma>(lane, r)] =
            value;
      }
    }
  }

  // Adds up the waves' accumulators in a fixed order.
  static FP8_DEVICE void reduce(const Shared& shared, VectorTile<Layout>& total) {
#pragma unroll
    for (int i = 0; i < kWaves * kParts; ++i) {
      const int part = i % kParts;
      const auto more = Packed<Type::fp32, 4>::load(
          &shared.of_wave[i / kParts][total.row][part * kTileN / kParts + total.column]);
#pragma unroll
      for (int j = 0; j < 4; ++j)
        total.value[4 * part + j] = Epilogue::add(total.value[4 * part + j], more[j]);
    }
  }

  static FP8_DEVICE void finish(const Arguments& arguments, const Work& work,
                                const Shared& shared) {
    VectorTile<Layout> total = {{work.tile, arguments.scheduler.n / kParts,
                                 Layout::first_row(threadIdx.x),
                                 Layout::first_column(threadIdx.x)}};
    if (total.row >= kTileM || !total.is_in_output(0)) return;
    reduce(shared, total);
    if (arguments.partials.first.data) return arguments.partials.store(total, work.split);
    shared.factors.scale(arguments.epilogue, total);
    shared.factors.finish(arguments.epilogue, total);
  }

  static FP8_DEVICE void run(const Arguments& arguments) {
    arguments.template preload_for_first_load<Math, kScaling>();
    if (arguments.scheduler.groups) wait_for_previous_kernel();
    Work work;
    if (!arguments.find(blockIdx.x, work)) return;
    if (kOverlapsLaunches && !arguments.scheduler.groups) {
      // A row of 4-bit codes need not start on the 16 bytes that a prefetch asks for.
      if (Math::B::kColumnShift == 0) prefetch(arguments, work);
      wait_for_previous_kernel();
    }

    const int wave = uniform(threadIdx.x / Arch::kWave), lane = threadIdx.x % Arch::kWave;
    typename Factors::template Loader<kThreads> loader;
    const auto load_factors = [&] { loader.load(arguments, work.tile, threadIdx.x); };
    // Loading a factor waits for it, which must not hold up b. A prefetch has seen to that.
    if (kOverlapsLaunches) load_factors();
    Acc acc;
    const auto meanwhile = [&] {
      if (!kOverlapsLaunches) load_factors();
    };
    // Each copy of the loop loses its own tests of the type.
    if (Math::kHasLoopForE2m1 && arguments.b.type == Type::e2m1) {
      main_loop(arguments, work, wave, lane, acc, meanwhile);
    } else {
      main_loop(arguments, work, wave, lane, acc, meanwhile);
    }

    launch_dependents();
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
    write(acc, lane, shared.of_wave[wave]);
    loader.store(shared.factors, arguments.epilogue, threadIdx.x);
    barrier();
    finish(arguments, work, shared);
  }
};

}  // namespace fp8
