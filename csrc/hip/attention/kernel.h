// Attention. Each wave has 16 rows of a block's queries, and the block walks through their keys.
#pragma once

#include "hip/attention/parts.h"
#include "hip/attention/softmax.h"

namespace fp8 {

// Heads of up to kSize columns. `Half<type>` is the family's 16-bit instruction.
template <class Family, template <Type> class Half, Type kTypeQ, int kSize>
struct AttentionKernel {
  using Arch = Family;
  using Arguments = AttentionArguments;
  using ScoreMma = Half<kTypeQ>;
  using ValueMma = Half<Type::bf16>;
  static constexpr int kWaves = 4, kWaveRows = 16, kRows = kWaves * kWaveRows;
  static constexpr int kKeys = kSize > 128 || Arch::kWave == 32 ? 32 : 64;  // For the registers.
  static constexpr int kThreads = kWaves * Arch::kWave, kResident = kSize > 128 ? 1 : 2;

  using Keys = KeySource<ScoreMma, kKeys, kSize, kThreads>;
  using Values = ValueSource<ValueMma, kKeys, kSize, kThreads>;
  using Softmax = OnlineSoftmax<ScoreMma, kWaveRows, kKeys>;
  using Scores = typename Softmax::Scores;
  using Acc = Accumulators<ValueMma, kWaveRows, kSize, 1, Scaling::row>;
  using Queries = SharedTile<ScoreMma, kRows, kSize>;
  using QueryFragments = FragmentA<ScoreMma>[kSize / kDepth<ScoreMma>][Scores::kTilesM];

  // Where they are few enough, the queries stay in registers and leave shared memory to a second
  // block.
  static constexpr bool kHoldsQueries = sizeof(QueryFragments) <= 128 && kSize <= 128;

  // Where the accumulators take half of the registers, keys and values take turns in the same ones,
  // and are loaded only half a step ahead.
  static constexpr bool kTakesTurns = kWaveRows * kSize / Arch::kWave >= 128;

  struct Shared {
    union {
      typename Keys::Shared keys;
      typename Values::Shared values;
    };
    SharedTile<ValueMma, kRows, kKeys> weights;
    KeyFactors<kKeys> factors;
  };
  static constexpr int kQueriesAt = kHoldsQueries ? 0 : sizeof(Shared);
  static constexpr int kSharedBytes = greater(sizeof(Shared), kQueriesAt + sizeof(Queries));

  // Multiplies the wave's rows of `a`, a slice at a time, by all of `b`.
  template <class Mma, int kDepthOfTile, bool kUnrolls, class Acc, class ReadA, class B>
  static FP8_DEVICE void multiply(Acc& acc, ReadA read_a, B& b, int lane) {
    const auto multiply_slice = [&](int slice) {
      FragmentA<Mma> of_a[Acc::kTilesM];
      read_a(of_a, slice);
#pragma unroll
      for (int j = 0; j < Acc::kTilesN; ++j) {
        FragmentB<Mma> of_b;
        b.template read<false>(of_b, j * Mma::kN, slice, lane);
#pragma unroll
        for (int i = 0; i < Acc::kTilesM; ++i) acc.multiply(i, j, of_a[i], of_b, {});
        if (Mma::kInstructions == 0) scheduling_barrier();  // FMAs leave no room to read ahead.
      }
    };
    if constexpr (kUnrolls) {
      unrolled<kDepthOfTile / kDepth<Mma>>(multiply_slice);
    } else {
#pragma unroll 1
      for (int slice = 0; slice < kDepthOfTile / kDepth<Mma>; ++slice) multiply_slice(slice);
    }
  }

  static FP8_DEVICE void main_loop(const Attention& job, const QueryTile& tile,
                                   const VisibleKeys& visible, int first_key, int first_row,
                                   int lane, Softmax& softmax, Acc& acc) {
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
    Queries& queries = *reinterpret_cast<Queries*>(shared_memory + kQueriesAt);
    Keys keys;
    Values values;
    typename KeyFactors<kKeys>::Source factors;
    const auto load_factors = [&](int first) {
      const int key = first + threadIdx.x;
      factors.load(visible, key, threadIdx.x < kKeys ? visible.locate(key) : KeySlot());
    };
    keys.load(visible, first_key), load_factors(first_key);
    if (!kTakesTurns) values.load(visible, first_key);
    load_queries<ScoreMma, kRows, kSize, kThreads>(queries, job, tile, [](int vec) { return vec; });
    barrier();

    QueryFragments held;
    if constexpr (kHoldsQueries) {
      unrolled<kSize / kDepth<ScoreMma>>(
          [&](auto slice) { queries.template read<true>(held[slice], first_row, slice, lane); });
      barrier();
    }
    const auto read_queries = [&](auto& fragments, int slice) {
      if constexpr (kHoldsQueries) {
#pragma unroll
        for (int i = 0; i < Scores::kTilesM; ++i) fragments[i] = held[slice][i];
      } else {
        queries.template read<true>(fragments, first_row, slice, lane);
      }
    };
    const auto read_weights = [&](auto& fragments, int slice) {
      shared.weights.template read<true>(fragments, first_row, slice, lane);
    };

    // A wave that has no rows still loads and converts.
    const bool has_rows = first_row < tile.rows;
#pragma unroll 1
    for (int key = first_key; key < visible.range.end; key += kKeys) {
      keys.store(shared.keys, job.k.values.type), factors.store(shared.factors, threadIdx.x);
      kTakesTurns ? values.load(visible, key) : keys.load(visible, key + kKeys);
      load_factors(key + kKeys);
      barrier();
      if (has_rows) {
        Scores scores;
        multiply<ScoreMma, kSize, kHoldsQueries>(scores, read_queries, shared.keys, lane);
        softmax.update(job, scores, shared.factors, shared.weights);
      }
      barrier();
      values.store(shared.values, job.v.values.type);
      kTakesTurns ? keys.load(visible, key + kKeys) : values.load(visible, key + kKeys);
      barrier();
      if (has_rows) {
        acc.scale_rows([&](int r) { return softmax.rows[r].decay; });
        multiply<ValueMma, kKeys, ValueMma::kInstructions != 0>(acc, read_weights, shared.values,
                                                                lane);
      }
      barrier();
    }
  }

  static FP8_DEVICE void finish(const Arguments& arguments, const AttentionWork& work,
                                const Softmax& softmax, const Acc& acc) {
    const Attention& job = arguments.job;
    unrolled<Softmax::kLaneRows>([&](auto r) {
      const RowDestination to(arguments, work, softmax.tile_row(r), softmax.total(r));
      if (softmax.tile_row(r) >= work.tile.rows) return;
      if (softmax.column(0) == 0) to.store_more(softmax.rows[r].largest);
#pragma unroll
      for (int i = 0; i < kSize / ValueMma::kColumnLanes; ++i) {
        if (softmax.column(i) < job.size) to.store(softmax.column(i), Softmax::value(acc, r, i));
      }
    });
  }

  static FP8_DEVICE void run(const Arguments& arguments) {
    const Attention& job = arguments.job;
    wait_for_previous_kernel();
    launch_dependents();
    AttentionWork work;
    if (!arguments.template find<kRows, kKeys>(work)) return;
    const auto& [tile, part, first_key, range] = work;
    const VisibleKeys visible = {job, tile.sequence, tile.kv_head, range};
    const int first_row = uniform(threadIdx.x / Arch::kWave) * kWaveRows;
    const int lane = threadIdx.x % Arch::kWave;
    Softmax softmax(job, tile, first_row, lane, part == 0);
    Acc acc;
    if (visible.range.first < visible.range.end)
      main_loop(job, tile, visible, first_key, first_row, lane, softmax, acc);
    finish(arguments, work, softmax, acc);
  }
};

}  // namespace fp8
