// The main loop of attention on wgmma, as one of the warps that multiply sees it. Its warpgroup
// issues a step's keys and the last step's values in one turn. Its softmax then runs while those
// values are multiplied, and while the other warpgroup has its turn.
#pragma once

#include "hopper/attention/softmax.h"
#include "hopper/turns.h"
#include "hopper/wgmma.h"

namespace fp8::hopper {

template <class L>
class AttentionConsumer {
  static constexpr int kKeys = L::kKeys, kRows = L::kRows, kSize = L::kSize;
  using Softmax = LaneSoftmax<L>;

 public:
  using Acc = float[kSize / 2];

  // Stages that are not copied have been written by ordinary stores.
  FP8_DEVICE AttentionConsumer(int warp, int lane, bool shares_turns, bool is_copied)
      : warp_(warp), lane_(lane), is_copied_(is_copied), turns_(warp, shares_turns) {}

  FP8_DEVICE void accumulate(const Attention& job, const AttentionWork& work, Softmax& softmax,
                             Acc& acc) {
    const int first_key = uniform(work.first_key), end = uniform(work.range.end);
    L::shared().queries_full.wait(queries_parity_);
    queries_parity_ ^= 1;
    fence_async_proxy();
    if (uniform(work.range.first) >= end) return release_queries();
    typename Softmax::Scores scores = {};
    typename Softmax::Weights weights;
    issue_scores(scores, softmax, first_key);
    turns_.pass();
    wgmma_wait<0>();
    softmax.start(job, scores, finish_scores(scores));
    Softmax::round(scores, weights);
#pragma unroll 1
    for (int key = first_key + kKeys; key < end; key += kKeys) {
      issue_scores(scores, softmax, key);
      issue_values(acc, weights);
      turns_.pass();
      wgmma_wait<1>();
      const auto decay = softmax.update(job, scores, finish_scores(scores));
      pin(scores);
      scheduling_barrier();  // Or the wait for the values would come before the softmax.
      finish_values(acc);
      if (decay.is_needed) {
#pragma unroll
        for (int i = 0; i < kSize / 2; ++i) acc[i] *= decay.of_row[i / 2 % 2];
      }
      pin(scores);
      Softmax::round(scores, weights);
    }
    release_queries();
    turns_.take();
    issue_values(acc, weights);
    turns_.pass();
    finish_values(acc);
  }

 private:
  // In the producer, this fence would wait for the loads of the next step.
  FP8_DEVICE void wait_for(typename L::Stages& stages, Ring<L::kStages> ring) const {
    stages.full[ring.stage].wait(ring.parity);
    if (!is_copied_) fence_async_proxy();
  }

  // It starts a turn.
  FP8_DEVICE void issue_scores(typename Softmax::Scores& scores, Softmax& softmax, int key) const {
    auto& shared = L::shared();
    const Descriptors queries(shared_address(&shared.queries) + warp_ / 4 * 64 * 128);
    const Descriptors keys(shared_address(&shared.keys[keys_.stage]));
    wait_for(shared.of_keys, keys_);
    softmax.prepare(shared.factors[factors_.stage], key);
    turns_.take();
    pin(scores);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kSize / 16; ++i) {
      Wgmma<kKeys>::template multiply<L::kTypeQ, L::kTypeQ>(
          scores, queries.after(i / 4 * kRows * 128)[i % 4], keys.after(i / 4 * kKeys * 128)[i % 4],
          i > 0);
    }
    wgmma_commit();
  }

  // Returns their keys' factors.
  FP8_DEVICE const typename L::Factors& finish_scores(typename Softmax::Scores& scores) {
    const auto& factors = L::shared().factors[factors_.stage];
    pin(scores);
    // This also frees the last step's factors, which every lane read.
    L::shared().of_keys.empty[keys_.stage].arrive();
    keys_.advance(), factors_.advance();
    return factors;
  }

  FP8_DEVICE void release_queries() const { L::shared().queries_empty.arrive(); }

  FP8_DEVICE void issue_values(Acc& acc, const typename Softmax::Weights& weights) const {
    const Descriptors values(shared_address(&L::shared().values[values_.stage]), kKeys * 128);
    wait_for(L::shared().of_values, values_);
    pin(acc);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
      Wgmma<kSize>::template multiply<Type::bf16, Type::bf16, true>(
          acc, weights[i], values.after(i * 16 * 128)[0], true);
    }
    wgmma_commit();
  }

  FP8_DEVICE void finish_values(Acc& acc) {
    wgmma_wait<0>();
    pin(acc);
    if (lane_ == 0) L::shared().of_values.empty[values_.stage].arrive();
    values_.advance();
  }

  int warp_, lane_;
  bool is_copied_;
  Turns<2> turns_;
  uint32_t queries_parity_ = 0;
  Ring<L::kStages> keys_, values_;
  Ring<L::kStages + 1> factors_;
};

}  // namespace fp8::hopper
