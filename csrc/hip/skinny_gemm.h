// The skinny GEMM, for small M, where the time is that of reading b once. Every wave computes the
// block's whole tile over its own steps of K, loading fragments straight from memory.
#pragma once

#include "core/cost.h"
#include "hip/accumulator.h"
#include "hip/loop_scales.h"
#include "hip/operand.h"
#include "hip/split_k.h"

namespace fp8 {

// A block's tile, its waves, the steps that a wave loads at once, and the blocks to leave room for.
template <int kM, int kN, int kWaveCount, int kStepsAtOnce, int kBlocks = 2>
struct SkinnyShape {
  static constexpr int kTileM = kM, kTileN = kN, kWaves = kWaveCount;
  static constexpr int kBurst = kStepsAtOnce, kResident = kBlocks;
};

// One lane's part of one operand: the kpacks of its rows, for one step of K at a time.
template <class Mma, class Source, bool kIsA, int kRows, int kStepK>
class DirectOperand {
  static constexpr int kTileRows = kIsA ? Mma::kM : Mma::kN, kTiles = kRows / kTileRows;
  static constexpr int kLaneRows = kIsA ? Mma::kLaneRowsA : Mma::kLaneRowsB;
  static constexpr int kKPackStride = Mma::kGroups * kKPack, kKPacks = kStepK / kKPackStride;

 public:
  // A round converts whole kpacks into the fragments of whole multiplies.
  static constexpr int kRoundKPacks = ceil_div(Mma::kLaneVecs, Source::kVecs);
  static constexpr int kRounds = kKPacks / kRoundKPacks;
  static constexpr int kRoundSlices = kRoundKPacks * Source::kVecs / Mma::kLaneVecs;
  using Fragments = Fragment<kLaneRows, Mma::kLaneVecs>[kTiles];

  struct Step {
    typename Source::Raw raw[kTiles][kLaneRows][kKPacks];
  };

  FP8_DEVICE DirectOperand(const Matrix& matrix, BatchIndex batch, int first_row, int row_end,
                           int lane)
      : source_{matrix.type}, column_(Mma::group(lane) * kKPack) {
    const char* origin = matrix.address(batch, 0, 0);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) {
        const int row =
            first_row + tile * kTileRows + (kIsA ? Mma::a_row(lane, i) : Mma::b_row(lane, i));
        rows_[tile][i] = origin + (lesser(row, row_end - 1) * matrix.row_stride + column_) *
                                      source_.element_bytes();
      }
    }
  }

  FP8_DEVICE void load(Step& step, int first_k, int end_k) const {
    step = {};
#pragma unroll
    for (int kpack = 0; kpack < kKPacks; ++kpack) {
      const int k = first_k + kpack * kKPackStride;
      if (k + column_ >= end_k) continue;
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
        for (int i = 0; i < kLaneRows; ++i) {
          // b bypasses the cache if a load takes at least 64 bytes of each row.
          step.raw[tile][i][kpack] =
              source_.template load < !kIsA &&
              Mma::kGroups >= 4 > (rows_[tile][i] + int64_t(k) * source_.element_bytes());
        }
      }
    }
  }

  // `of_slice(s)` gives the fragments to fill for the round's s-th multiply.
  template <class OfSlice>
  FP8_DEVICE void convert(const Step& step, int round, OfSlice of_slice) const {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) {
#pragma unroll
        for (int kpack = 0; kpack < kRoundKPacks; ++kpack) {
          const auto converted = source_.convert(step.raw[tile][i][round * kRoundKPacks + kpack]);
#pragma unroll
          for (int c = 0; c < Source::kVecs; ++c) {
            const int vec = kpack * Source::kVecs + c;
            of_slice(vec / Mma::kLaneVecs)[tile].vec[i][vec % Mma::kLaneVecs] = converted.vec[c];
          }
        }
      }
    }
  }

 private:
  Source source_;
  int column_;
  const char* rows_[kTiles][kLaneRows];
};

template <class MathType, class Shape, Scaling kLoopScaling>
struct SkinnyGemm {
  using Math = MathType;
  using Mma = typename Math::Mma;
  using Arch = typename Math::Arch;
  using Arguments = GemmArguments;
  static constexpr const char* kName = "skinny";
  static constexpr Scaling kScaling = kLoopScaling;
  static constexpr int kTileM = Shape::kTileM, kTileN = Shape::kTileN;
  static constexpr int kWaves = Shape::kWaves, kBurst = Shape::kBurst;
  static constexpr int kThreads = kWaves * Arch::kWave, kResident = Shape::kResident;
  static constexpr int kStepK = lesser(kScaleBlock, 2 * Mma::kGroups * kKPack);
  static constexpr int kTileK = kStepK * kWaves * kBurst;
  static constexpr Overheads kOverheads = {
      .step = 1700, .tile = 800, .per_output = .3f, .reduction = 3200};
  static constexpr int kSpans = kScaling == Scaling::fine ? kStepK / kMxBlock : 1;  // In a step.

  using Sums = Accumulator<Mma, kTileM, kTileN, kScaling>;
  using A = DirectOperand<Mma, typename Math::A, true, kTileM, kStepK>;
  using B = DirectOperand<Mma, typename Math::B, false, kTileN, kStepK>;

  static constexpr int kStride = kTileN + 4;
  struct alignas(16) WaveSums {
    float rows[kTileM * kStride];
  };
  using Factors = TileFactors<kTileM, kTileN>;
  static constexpr int kSharedBytes = kWaves * sizeof(WaveSums) + sizeof(Factors);
  static constexpr int kRowThreads = kTileN / 4;
  static_assert(kTileM * kRowThreads <= kThreads, "A thread stores four results at most.");

  static_assert(Factors::kEntries <= kThreads, "A thread fetches one factor at most.");

  static bool reaches(const Problem& problem) {
    return LoopScales<Mma, kScaling>::reaches(problem, kTileM, kTileN);
  }

  // Each two groups of lanes hold their own 32 elements of K, with their own scales. They are
  // multiplied in turn, with zeros in the other lanes: the matrix unit has the time to spare.
  static FP8_DEVICE void multiply_by_spans(const typename Sums::Slice (&slices)[A::kRoundSlices],
                                           const typename Sums::Scales* scales, int lane,
                                           Sums& sums) {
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
        sums.multiply(bit_cast<typename Sums::Slice>(words), scales[span]);
      }
      sums.promote(scales[span]);
    }
  }

  static FP8_DEVICE void main_loop(const Problem& problem, const Tile& tile, StepRange steps,
                                   int wave, int lane, Sums& sums) {
    const A a(problem.a, tile.batch, tile.row, tile.row_end, lane);
    const B b(problem.b, tile.batch, tile.column, problem.n, lane);
    const LoopScales<Mma, kScaling> source(problem, tile, 0, 0);
    const int end_k = lesser(steps.end * kStepK, problem.k);

#pragma unroll 1
    for (int first_k = (steps.first + wave) * kStepK; first_k < end_k; first_k += kTileK) {
      const auto k_of = [&](int step) { return first_k + step * kWaves * kStepK; };
      typename A::Step a_steps[kBurst];
      typename B::Step b_steps[kBurst];
      typename Sums::Scales scales[kBurst][kSpans];
#pragma unroll
      for (int step = 0; step < kBurst; ++step) b.load(b_steps[step], k_of(step), end_k);
#pragma unroll
      for (int step = 0; step < kBurst; ++step) {
        a.load(a_steps[step], k_of(step), end_k);
#pragma unroll
        for (int span = 0; span < kSpans; ++span)
          source.read(scales[step][span], lesser(k_of(step) + span * kMxBlock, end_k - 1), lane);
      }

#pragma unroll
      for (int step = 0; step < kBurst; ++step) {
#pragma unroll
        for (int round = 0; round < A::kRounds; ++round) {
          typename Sums::Slice slices[A::kRoundSlices];
          a.convert(a_steps[step], round, [&](int s) { return slices[s].a; });
          b.convert(b_steps[step], round, [&](int s) { return slices[s].b; });
          if constexpr (kScaling == Scaling::fine) {
            multiply_by_spans(slices, scales[step] + round * Mma::kGroups / 2, lane, sums);
          } else {
#pragma unroll
            for (int s = 0; s < A::kRoundSlices; ++s) sums.multiply(slices[s], scales[step][0]);
          }
        }
        if (kScaling != Scaling::fine) sums.promote(scales[step][0]);
      }
    }
  }

  // Starts the first of b on its way while the previous kernel is still running.
  static FP8_DEVICE void prefetch(const Problem& problem, const Tile& tile, StepRange steps) {
    constexpr int kBytes = kPrefetchBytes / kTileN;
    // A wave's lanes issue these one after another, so all waves help.
    const int own = threadIdx.x % Arch::kWave * kWaves + threadIdx.x / Arch::kWave;
    const int row = tile.column + own, first_k = steps.first * kStepK;
    const int bytes = (lesser(steps.end * kStepK, problem.k) - first_k) * size_of(problem.b.type);
    if (own < kTileN && row < problem.n && bytes > 0) {
      prefetch_to_cache(problem.b.address(tile.batch, row, first_k), lesser(bytes, kBytes));
    }
  }

  static FP8_DEVICE void run(const Arguments& arguments) {
    const Problem& problem = arguments.problem;
    if (problem.groups) wait_for_previous_kernel();
    const Tile tile = arguments.grid.template locate<kTileM, kTileN>(problem, blockIdx.x);
    if (tile.row >= tile.row_end) return;
    const StepRange steps =
        steps_of_split(ceil_div(problem.k, kStepK), tile.split, arguments.grid.splits);
    if (kOverlapsLaunches && !problem.groups) {
      prefetch(problem, tile, steps);
      wait_for_previous_kernel();
    }

    const int wave = uniform(threadIdx.x / Arch::kWave), lane = threadIdx.x % Arch::kWave;
    const float factor =
        threadIdx.x < Factors::kEntries ? Factors::fetch(problem, tile, threadIdx.x) : 0;
    Sums sums;
    if (!tile.is_filler) main_loop(problem, tile, steps, wave, lane, sums);

    launch_dependents();
    WaveSums* of_wave = reinterpret_cast<WaveSums*>(shared_memory);
#pragma unroll
    for (int i = 0; i < Sums::kTilesM; ++i) {
      sums.template write<kStride>(i, lane, of_wave[wave].rows + i * Mma::kM * kStride);
    }
    Factors& factors = *reinterpret_cast<Factors*>(of_wave + kWaves);
    factors.put(problem, threadIdx.x, factor);
    barrier();

    const int offset = threadIdx.x % kRowThreads * 4, column = tile.column + offset;
    const int row = threadIdx.x / kRowThreads;
    if (row >= kTileM || !arguments.contains(tile, tile.row + row, column)) return;
    Float4 total = {};
#pragma unroll
    for (int w = 0; w < kWaves; ++w) {
      add_to(total, bit_cast<Float4>(load128(of_wave[w].rows + row * kStride + offset)));
    }
    arguments.deliver(tile, tile.row + row, column, total, factors.row[row],
                      factors.columns(offset));
  }
};

}  // namespace fp8
