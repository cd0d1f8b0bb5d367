// Split-K within a cluster. The owner of a warp's results adds the splits' accumulators in
// their order, so the bits do not depend on who owns a result. A block that splits K has one tile,
// so after that tile its stages are free to receive them.
#pragma once

#include "hopper/layout.h"

namespace fp8::hopper {

template <class L>
class ClusterReduction {
 public:
  FP8_DEVICE ClusterReduction(const typename L::Params& params, const typename L::Cursor& cursor,
                              int warp, int lane) {
    const int splits = params.k_split.splits, split = cursor.split();
    const int owner = warp % L::owners(splits);
    is_owner_ = owner == split, split_ = split;
    const int index =
        warp / L::owners(splits) * (splits - 1) + (is_owner_ ? 0 : split - (split > owner));
    slot_ = index * L::kSlotBytes + lane * sizeof(Float4);
    if (is_owner_) return;
    const int rank = owner * params.multicast() + cursor.multicast_rank();
    slot_ = in_block(shared_address(shared_memory) + slot_, rank);
    landed_ = in_block(L::shared().partials_landed[warp].address(), rank);
  }

  FP8_DEVICE bool is_owner() const { return is_owner_; }

  FP8_DEVICE void run(int splits, typename L::Accumulators& acc, int warp, int lane) const {
    constexpr int kVecs = L::kAcc / 4, kVecStride = 32 * sizeof(Float4);
    Mbarrier& landed = L::shared().partials_landed[warp];
    if (is_owner_ && lane == 0) landed.arrive_expecting((splits - 1) * L::kSlotBytes);
    cluster_barrier();
    if (!is_owner_) {
#pragma unroll
      for (int i = 0; i < kVecs; ++i) {
        const auto bits = [&](int j) { return bit_cast<float>(acc[4 * i + j]); };
        send128(slot_ + i * kVecStride, bits(0), bits(1), bits(2), bits(3), landed_);
      }
      return;
    }
    struct Vector {
      typename L::Accumulator value[4];
    };
    const auto at = [&](int other, int i) {
      return shared_memory + slot_ + other * L::kSlotBytes + i * kVecStride;
    };
    const auto add = [&](typename L::Accumulator* total, int other, int i) {
      const auto more = bit_cast<Vector>(load128(at(other, i)));
#pragma unroll
      for (int j = 0; j < 4; ++j) total[j] += more.value[j];
    };
    landed.wait(0);
    // The splits before this one are first summed into the last of their slots.
#pragma unroll 2
    for (int i = 0; i < (split_ > 1 ? kVecs : 0); ++i) {
      auto total = bit_cast<Vector>(load128(at(0, i)));
#pragma unroll 1
      for (int other = 1; other < split_; ++other) add(total.value, other, i);
      store128(at(split_ - 1, i), bit_cast<Vec128>(total));
    }
#pragma unroll 1
    for (int other = greater(split_ - 1, 0); other < splits - 1; ++other) {
#pragma unroll
      for (int i = 0; i < kVecs; ++i) add(&acc[4 * i], other, i);
    }
  }

 private:
  bool is_owner_;
  int split_;
  uint32_t slot_, landed_;  // For the owner, its first slot. For the others, where to send.
};

}  // namespace fp8::hopper
