// What the main loops share: a multiplying warp's place in the rings of stages and of scales.
#pragma once

#include "hip/tile/register_tile.h"
#include "hopper/layout.h"
#include "hopper/wgmma.h"

namespace fp8::hopper {

template <class L>
class StageReader {
 public:
  FP8_DEVICE void set_next_tile_rows(int rows) {
    width_steps_ =
        uniform(uint32_t(greater(rows - L::kLeastWidth, 0) + L::kWidthStep - 1) / L::kWidthStep);
  }

 protected:
  FP8_DEVICE StageReader(const typename L::Params& params, int warp, int lane, int rank)
      : shared_(L::shared_once()),
        warp_(warp),
        lane_(L::kScales || L::Math::kWidens ? kept_in_register(lane) % 32 : lane),
        release_to_(kept_in_register(lane < params.multicast() ? rank ^ lane : -1)) {}

  // Calls `body(width)` with the width of this tile's wgmma, as a constant.
  template <class Body>
  FP8_DEVICE void with_width(Body body) const {
    with_constant<L::kIsFlexible ? kHeights : 1>(width_steps_, [&](auto steps) {
      body(std::integral_constant<int, L::kLeastWidth + steps * L::kWidthStep>());
    });
  }

  // Four multiplies, which take 128 bytes of each row of y.
  template <int kWidth, class Accumulators, class X>
  static FP8_DEVICE void issue(Accumulators& acc, const X& x, Descriptors y, bool add) {
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i)
      Wgmma<kWidth>::template multiply<L::kTypeX, L::kTypeY>(acc, x[i], y[i], add || i > 0);
    wgmma_commit();
  }

  // Both blocks of a multicast group write to this stage, so both are told. The other lanes get an
  // address that they never use.
  FP8_DEVICE uint32_t empty_barrier(int stage) const {
    return in_block(shared_.empty[stage].address(), release_to_);
  }
  FP8_DEVICE void release_at(uint32_t barrier) const {
    if (release_to_ >= 0) Mbarrier::arrive_in_cluster(barrier);
  }
  FP8_DEVICE void release(int stage) const {
    if (release_to_ >= 0) Mbarrier::arrive_in_cluster(empty_barrier(stage));
  }

  FP8_DEVICE void acquire_scales() const {
    shared_.scales.full[scale_ring_.stage].wait(scale_ring_.parity);
  }
  FP8_DEVICE const typename L::ScalesX4* scales() const {
    return shared_.scales.x4[scale_ring_.stage];
  }

  FP8_DEVICE void release_scales() {
    shared_.scales.empty[scale_ring_.stage].arrive();
    scale_ring_.advance();
  }

  typename L::Shared& shared_;
  int warp_, lane_;
  int release_to_;       // The block that this lane tells of a free stage, or -1.
  int width_steps_ = 0;  // Of wgmma, in steps above the least.
  Ring<L::kStages> ring_;
  Ring<2> scale_ring_;
};

}  // namespace fp8::hopper
