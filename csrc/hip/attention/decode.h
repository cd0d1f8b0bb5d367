// Attention for a few queries, where the time is that of reading the cache once. Every wave has all
// of the block's queries and its own steps of keys, so the main loop has no barrier.
#pragma once

#include "hip/attention/direct.h"
#include "hip/attention/parts.h"
#include "hip/attention/softmax.h"

namespace fp8 {

template <class Family, template <Type> class Half, Type kTypeQ, int kSize>
struct DecodeKernel {
  using Arch = Family;
  using Arguments = AttentionArguments;
  using ScoreMma = Half<kTypeQ>;
  using ValueMma = Half<Type::bf16>;
  static constexpr int kWaves = 4, kRows = ScoreMma::kM, kKeys = kDepth<ValueMma>;
  static constexpr int kThreads = kWaves * Arch::kWave;

  using Keys = DirectKeys<ScoreMma, kSize>;
  using Values = DirectValues<ValueMma, kSize>;
  using Softmax = OnlineSoftmax<ScoreMma, kRows, kKeys>;
  using Acc = Accumulators<ValueMma, kRows, kSize, 1, Scaling::row>;

  // Where registers are short, keys and values take turns in the same ones.
  static constexpr int kAccRegisters = Acc::kTilesN * ValueMma::kResults;
  static constexpr int kKeyRegisters = sizeof(Keys) / sizeof(float);
  static constexpr bool kTakesTurns = kAccRegisters + 2 * kKeyRegisters > 128;
  static constexpr int kHeldRegisters = kAccRegisters + (2 - kTakesTurns) * kKeyRegisters;
  static constexpr int kResident = kHeldRegisters <= 96 && Arch::kWave == 32 ? 3 : 2;
  static constexpr bool kFits = kHeldRegisters <= 128;

  struct Shared {
    SharedTile<ScoreMma, kRows, kSize> queries;
    SharedTile<ValueMma, kRows, kKeys> weights[kWaves];
    KeyFactors<kKeys> factors[kWaves];
    float largest[kWaves][kRows], total[kRows];
    float acc[kRows][kSize + 1];  // The padding staggers the rows over the banks.
  };
  static constexpr int kSharedBytes = sizeof(Shared);

  static FP8_DEVICE void main_loop(const Attention& job, const AttentionWork& work, int wave,
                                   int lane, Softmax& softmax, Acc& acc) {
    constexpr int kStride = kWaves * kKeys;
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
    const VisibleKeys visible = {job, work.tile.sequence, work.tile.kv_head, work.range};
    // A run of values starts on a slot that may lie before the range.
    const auto locate = [&](int key) {
      const bool exists = lane < kKeys && key + lane < work.range.end;
      return exists ? job.locate(work.tile.sequence, key + lane) : KeySlot();
    };
    const int first_key = work.first_key + wave * kKeys;
    Keys keys;
    Values values;
    typename KeyFactors<kKeys>::Source factors;
    KeySlot slot = locate(first_key), next_slot = locate(first_key + kStride);
    keys.load(visible, slot, lane), factors.load(visible, first_key + lane, slot);
    if (!kTakesTurns) values.load(visible, first_key, slot, lane);
    load_queries<ScoreMma, kRows, kSize, kThreads>(shared.queries, job, work.tile,
                                                   [](int vec) { return Keys::place_of(vec); });
    barrier();

    // Each load starts as soon as its registers are free, and the block table is read before that.
#pragma unroll 1
    for (int key = first_key; key < work.range.end; key += kStride) {
      const uint32_t unseen = ballot(lane < kKeys && !factors.is_seen());
      factors.store(shared.factors[wave], lane);
      typename Softmax::Scores scores;
      keys.multiply(scores, shared.queries, job.k.values.type, lane);
      kTakesTurns ? values.load(visible, key, slot, lane) : keys.load(visible, next_slot, lane);
      slot = next_slot, next_slot = locate(key + 2 * kStride);
      factors.load(visible, key + kStride + lane, slot);
      wave_barrier();
      softmax.update(job, scores, shared.factors[wave], shared.weights[wave]);
      wave_barrier();
      FragmentA<ValueMma> weights;
      shared.weights[wave].template read<true>(weights, 0, 0, lane);
      acc.scale_rows([&](int r) { return softmax.rows[r].decay; });
      if (unseen) values.clear(unseen, lane);
      values.multiply(acc, weights, job.v.values.type);
      kTakesTurns ? keys.load(visible, slot, lane)
                  : values.load(visible, key + kStride, slot, lane);
    }
  }

  static FP8_DEVICE float largest_of(const Shared& shared, int row) {
    float largest = shared.largest[0][row];
#pragma unroll
    for (int wave = 1; wave < kWaves; ++wave) largest = fmaxf(largest, shared.largest[wave][row]);
    return largest;
  }

  // The waves add their accumulators to the block's in turn.
  static FP8_DEVICE void join_waves(const Softmax& softmax, const Acc& acc, int wave) {
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
    const bool leads_row = softmax.column(0) == 0;
    float totals[Softmax::kLaneRows];
    unrolled<Softmax::kLaneRows>([&](auto r) {
      totals[r] = softmax.total(r);
      if (leads_row) shared.largest[wave][softmax.tile_row(r)] = softmax.rows[r].largest;
    });
#pragma unroll 1
    for (int turn = 0; turn < kWaves; ++turn) {
      barrier();
      if (turn != wave) continue;
      unrolled<Softmax::kLaneRows>([&](auto r) {
        const int row = softmax.tile_row(r);
        const float weight =
            Softmax::exp(softmax.rows[r].largest - softmax_shift(largest_of(shared, row)));
        const auto add = [&](float& sum, float own) { sum = (turn ? sum : 0) + weight * own; };
        if (leads_row) add(shared.total[row], totals[r]);
#pragma unroll
        for (int i = 0; i < kSize / ValueMma::kColumnLanes; ++i)
          add(shared.acc[row][Values::column_of(softmax.column(i))], Softmax::value(acc, r, i));
      });
    }
    barrier();
  }

  static FP8_DEVICE void store(const Arguments& arguments, const AttentionWork& work, int wave,
                               int lane) {
    const Attention& job = arguments.job;
    const Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
#pragma unroll 1
    for (int row = wave; row < work.tile.rows; row += kWaves) {
      const RowDestination to(arguments, work, row, shared.total[row]);
      if (lane == 0) to.store_more(largest_of(shared, row));
#pragma unroll 1
      for (int column = lane; column < job.size; column += Arch::kWave)
        to.store(column, shared.acc[row][column]);
    }
  }

  static FP8_DEVICE void run(const Arguments& arguments) {
    wait_for_previous_kernel();
    launch_dependents();
    AttentionWork work;
    if (!arguments.template find<kRows, kKeys>(work)) return;
    const int wave = uniform(threadIdx.x / Arch::kWave), lane = threadIdx.x % Arch::kWave;
    Softmax softmax(arguments.job, work.tile, 0, lane, work.part == 0 && wave == 0);
    Acc acc;
    if (work.range.first < work.range.end) main_loop(arguments.job, work, wave, lane, softmax, acc);
    join_waves(softmax, acc, wave);
    store(arguments, work, wave, lane);
  }
};

}  // namespace fp8
