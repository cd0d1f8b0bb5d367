// The warpgroup that widens keys and values into the layout that wgmma reads.
#pragma once

#include "hip/arch/nvidia.h"
#include "hopper/attention/layout.h"

namespace fp8::hopper {

// A thread's share of a step: eight columns of each box, for a few keys of one page. A key that no
// query sees gets zeros.
template <class L>
class WideningSource {
  using Boxes = typename L::Keys;
  static constexpr int kRun = L::kKeys / 16;
  static_assert(kPageRun % kRun == 0);

 public:
  static FP8_DEVICE int first_key(uint32_t thread) { return thread / 8 * kRun; }

  FP8_DEVICE void load(const VisibleKeys& keys, const Matrix& matrix, int key, KeySlot slot,
                       uint32_t thread) {
    const char* row = keys.row(matrix, slot) + thread % 8 * sizeof(Vec64);
    const auto load_each = [&](auto load) {
#pragma unroll
      for (int i = 0; i < kRun; ++i, row += matrix.row_stride) {
#pragma unroll
        for (int box = 0; box < Boxes::kCount; ++box) raw_[i][box] = load(i, box * Boxes::kDepth);
      }
    };
    const bool is_whole = slot.exists() & keys.range.has(key) & keys.range.has(key + kRun - 1);
    if (keys.job.size == L::kSize && __all_sync(~0u, is_whole))
      return load_each([&](int, int column) { return load64(row + column); });
    load_each([&](int i, int column) {
      return load_or_zeros(row + column, slot.exists() & keys.range.has(key + i) &
                                             (column + thread % 8 * 8 < keys.job.size));
    });
  }

  template <Type kTo>
  FP8_DEVICE void store(Boxes& boxes, Type type, uint32_t thread) const {
    with_fp8_type(type, [&]<Type kFrom>() {
      unrolled<kRun * Boxes::kCount>([&](auto index) {
        constexpr int kKey = index / Boxes::kCount, kBox = index % Boxes::kCount;
        const auto [low, high] = raw_[kKey][kBox].word;
        store128(
            boxes.box[kBox] + Boxes::offset(first_key(thread) + kKey, thread % 8),
            {widen_pair<Nvidia, kFrom, kTo, false>(low), widen_pair<Nvidia, kFrom, kTo, true>(low),
             widen_pair<Nvidia, kFrom, kTo, false>(high),
             widen_pair<Nvidia, kFrom, kTo, true>(high)});
      });
    });
  }

 private:
  // The compiler would make a branch for each.
  static FP8_DEVICE Vec64 load_or_zeros(const char* address, bool exists) {
    Vec64 vec = {};
    asm volatile(
        "{.reg .pred exists; setp.ne.b32 exists, %3, 0; @exists ld.global.v2.u32 {%0, %1}, [%2];}"
        : "+r"(vec.word[0]), "+r"(vec.word[1])
        : "l"(address), "r"(int(exists)));
    return vec;
  }

  Vec64 raw_[kRun][Boxes::kCount];
};

// The factors of a step. The threads that share a run each take those of one of its keys.
template <class L>
class FactorSource {
 public:
  FP8_DEVICE explicit FactorSource(uint32_t thread) : thread_(thread) {}

  // These are the first key of the thread's run, and its slot.
  FP8_DEVICE void load(const VisibleKeys& keys, int key, KeySlot slot) {
    own_.load(keys, key + in_run(), {has_key() ? slot.page : -1, slot.row + in_run()});
  }

  FP8_DEVICE void store(typename L::Factors& factors, const Attention& job) {
    const uint32_t unseen = ballot(has_key() && !own_.is_seen());
    if (thread_ % 32 == 0) factors.unseen.word[thread_ / 32] = unseen;
    own_.scale_keys(job.softmax_scale * kLog2E);
    if (has_head_scales(job)) own_.leave_values_unscaled();
    if (has_key())
      own_.store(factors, L::Factors::place_of(WideningSource<L>::first_key(thread_) + in_run()));
  }

 private:
  FP8_DEVICE int in_run() const { return thread_ % 8; }
  FP8_DEVICE bool has_key() const { return in_run() < L::kKeys / 16; }

  uint32_t thread_;
  typename KeyFactors<L::kKeys>::Source own_;
};

// Keys and values take turns in the same registers. Each load starts as soon as they are free, and
// the block table is read before that.
template <class L>
FP8_DEVICE void produce_keys(const Attention& job, const AttentionWork& work, uint32_t thread) {
  auto& shared = L::shared();
  const VisibleKeys visible = {job, work.tile.sequence, work.tile.kv_head, work.range};
  const int own = WideningSource<L>::first_key(thread);
  const auto locate = [&](int key) {
    return key < work.range.end ? job.locate(work.tile.sequence, key) : KeySlot();
  };
  WideningSource<L> keys, values;
  FactorSource<L> factors(thread);
  const auto load_keys = [&](int first, KeySlot slot) {
    keys.load(visible, job.k.values, first + own, slot, thread);
    factors.load(visible, first + own, slot);
  };
  KeySlot slot = locate(work.first_key + own);
  load_keys(work.first_key, slot);
  Ring<L::kStages> ring;
  Ring<L::kStages + 1> factor_ring;
#pragma unroll 1
  for (int key = work.first_key; key < work.range.end; ring.advance(), factor_ring.advance()) {
    const KeySlot next = locate(key + L::kKeys + own);
    shared.of_keys.empty[ring.stage].wait(ring.parity ^ 1);
    factors.store(shared.factors[factor_ring.stage], job);
    keys.template store<L::kTypeQ>(shared.keys[ring.stage], job.k.values.type, thread);
    shared.of_keys.full[ring.stage].arrive();
    values.load(visible, job.v.values, key + own, slot, thread);

    shared.of_values.empty[ring.stage].wait(ring.parity ^ 1);
    values.template store<Type::bf16>(shared.values[ring.stage], job.v.values.type, thread);
    shared.of_values.full[ring.stage].arrive();
    key += L::kKeys, slot = next;
    load_keys(key, slot);
  }
}

}  // namespace fp8::hopper
