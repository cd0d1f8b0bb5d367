// The Hopper main loop, as one of the warps that multiply sees it.
//
// With promotion, two warpgroups take turns on the matrix unit. It stays busy only if all else that
// one does fits in the other's turn, so barriers and scales are read ahead, while multiplies run.
#pragma once

#include "hip/arch/nvidia.h"
#include "hip/source/conversion.h"
#include "hopper/lane_scales.h"
#include "hopper/wgmma.h"

namespace fp8::hopper {

template <class L>
class Consumer {
  static constexpr bool kWidens = is_half(L::kTypeY);
  static constexpr bool kPromotes = L::kPromotion != Promotion::none;
  static constexpr bool kScales = L::kPromotion == Promotion::scale;
  static constexpr int kMultiplies = 4 * size_of(L::kTypeY);  // In one step.
  static constexpr int kPartAcc = L::kPartAcc;
  using Accumulators = typename L::Accumulators;
  using Stage = typename L::Stage;

 public:
  // A narrow tile's step is too short to hide the wait for it, so two are issued together.
  // With block scales that was measured to be slower.
  static constexpr bool kPairsSteps =
      L::kPromotion == Promotion::add && L::kParts == 1 && L::kWidth <= 128 && L::kResident == 1;
  static constexpr int kAccRegisters = L::kAcc + (kPromotes + kPairsSteps) * kPartAcc;

  FP8_DEVICE Consumer(int warp, int lane, int multicast, int rank)
      : shared_(L::shared_once()),
        warp_(warp),
        lane_(kScales ? kept_in_register(lane) % 32 : lane),
        release_to_(kept_in_register(lane < multicast ? rank ^ lane : -1)) {}

  FP8_DEVICE void accumulate(int steps, Accumulators& acc) {
#pragma unroll
    for (int i = 0; i < L::kAcc; ++i) acc[i] = 0;
    if constexpr (kScales) {
#pragma unroll 1
      for (; steps > 0; steps -= L::kScaleSteps)
        accumulate_scaled(lesser(steps, L::kScaleSteps), acc);
    } else if constexpr (kPromotes || kWidens) {
      if constexpr (kPairsSteps) {
#pragma unroll 1
        for (; steps > 1; steps -= 2) accumulate_two_steps(acc);
      }
#pragma unroll 1
      for (; steps > 0; --steps) accumulate_step(acc, [](int, int) { return 1.f; }, [] {});
    } else {
      accumulate_unpromoted(steps, acc);
    }
  }

 private:
  // This warpgroup's x for one step: a descriptor, or fragments that were widened in registers.
  struct SharedX {
    uint64_t descriptor;
    FP8_DEVICE uint64_t operator[](int i) const { return descriptor + 2 * i; }
  };
  struct WidenedX {
    Vec128 fragment[kMultiplies];
    FP8_DEVICE const Vec128& operator[](int i) const { return fragment[i]; }
  };

  FP8_DEVICE auto read_x(int part = 0) const {
    const Stage& stage = shared_.stages[ring_.stage];
    const char* tile = L::kSwapped ? stage.b[0] + part * L::kPartN * 128 : stage.a[0];
    if constexpr (kWidens) {
      const int row = warp_ * 16 + lane_ / 4;
      WidenedX x;
#pragma unroll
      for (int i = 0; i < kMultiplies; ++i) {
        const char* codes = tile + row * 128 + (i ^ row % 8) * 16 + lane_ % 4 * 2;
#pragma unroll
        for (int w = 0; w < 4; ++w) {
          const uint32_t pair =
              *reinterpret_cast<const uint16_t*>(codes + w % 2 * 1024 + w / 2 * 8);
          x.fragment[i].word[w] = widen_pair<Nvidia, L::kTypeX, L::kTypeY, false>(pair);
        }
      }
      return x;
    } else {
      return SharedX{tile_descriptor(shared_address(tile) + warp_ / 4 * 64 * 128)};
    }
  }

  template <class X>
  FP8_DEVICE void issue(float (&acc)[kPartAcc], const X& x, int part, bool add) const {
    const Stage& stage = shared_.stages[ring_.stage];
    const uint64_t y = tile_descriptor(shared_address(L::kSwapped ? stage.a[0] : stage.b[0]));
    pin(acc);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kMultiplies; ++i) {
      const int offset =
          (L::kSwapped ? i / 4 : i / 4 * L::kParts + part) * L::kWidth * 128 + i % 4 * 32;
      Wgmma<L::kWidth>::template multiply<L::kTypeX, L::kTypeY>(acc, x[i], y + (offset >> 4),
                                                                add || i > 0);
    }
    wgmma_commit();
  }

  // Both blocks of a multicast group write to this stage, so both are told.
  FP8_DEVICE void release(int stage) const {
    if (release_to_ >= 0) shared_.empty[stage].arrive_in_block(release_to_);
  }

  // Without promotion, a step's multiplies are issued before the last step's have ended.
  FP8_DEVICE void accumulate_unpromoted(int steps, Accumulators& acc) {
    static_assert(L::kParts == 1);
    int previous = -1;
#pragma unroll 1
    for (; steps > 0; --steps, ring_.advance()) {
      shared_.full[ring_.stage].wait(ring_.parity);
      issue(acc.part[0], read_x(), 0, true);
      wgmma_wait<1>();
      if (previous >= 0) release(previous);
      previous = ring_.stage;
    }
    wgmma_wait<0>();
    pin(acc.part[0]);
    if (previous >= 0) release(previous);
  }

  // `meanwhile` runs during the step's first multiplies.
  template <class Factor, class Meanwhile>
  FP8_DEVICE void accumulate_step(Accumulators& acc, Factor factor, Meanwhile meanwhile) {
    const int stage = ring_.stage;
    if (!landed_) shared_.full[stage].wait(ring_.parity);
#pragma unroll
    for (int part = 0; part < L::kParts; ++part) {
      float fresh[kPartAcc];
      float (&target)[kPartAcc] = kPromotes ? fresh : acc.part[part];
      issue(target, read_x(part), part, !kPromotes);
      if (part == 0) meanwhile();
      if (part == L::kParts - 1) {
        ring_.advance();
        landed_ = shared_.full[ring_.stage].has_ended(ring_.parity);
      }
      wgmma_wait<0>();
      pin(target);
      if (part == L::kParts - 1) release(stage);
#pragma unroll
      for (int i = 0; i < (kPromotes ? kPartAcc : 0); ++i)
        acc.part[part][i] += fresh[i] * factor(part, i);
    }
  }

  // The second step is multiplied while the first is promoted.
  FP8_DEVICE void accumulate_two_steps(Accumulators& acc) {
    float fresh[2][kPartAcc];
    int stages[2];
#pragma unroll
    for (int s = 0; s < 2; ++s) {
      stages[s] = ring_.stage;
      if (!landed_) shared_.full[ring_.stage].wait(ring_.parity);
      issue(fresh[s], read_x(), 0, false);
      ring_.advance();
      landed_ = shared_.full[ring_.stage].has_ended(ring_.parity);
    }
#pragma unroll
    for (int s = 0; s < 2; ++s) {
      s == 0 ? wgmma_wait<1>() : wgmma_wait<0>();
      pin(fresh[s]);
      release(stages[s]);
#pragma unroll
      for (int i = 0; i < kPartAcc; ++i) acc[i] += fresh[s][i];
    }
  }

  // The steps of one buffer of scales.
  FP8_DEVICE void accumulate_scaled(int steps, Accumulators& acc) {
    using Scales = LaneScales<L>;
    auto& buffers = shared_.scales;
    const auto* x4 = buffers.x4[scale_ring_.stage];
    buffers.full[scale_ring_.stage].wait(scale_ring_.parity);
    Scales held;
    held.read(x4, 0, warp_, lane_);
#pragma unroll 1
    for (int first = 0; first < steps; first += Scales::kSteps) {
#pragma unroll
      for (int s = 0; s < Scales::kSteps; ++s) {
        if (s > 0 && first + s == steps) break;
        const Scales scales = held;
        const auto read_ahead = [&] {
          if (s == Scales::kSteps - 1) held.read(x4, first + Scales::kSteps, warp_, lane_);
        };
        accumulate_step(acc, [&](int part, int i) { return scales.of(s, part, i); }, read_ahead);
      }
    }
    wave_barrier();
    if (lane_ == 0) buffers.empty[scale_ring_.stage].arrive();
    scale_ring_.advance();
  }

  typename L::Shared& shared_;
  int warp_, lane_;
  int release_to_;  // The block that this lane tells of a free stage, or -1.
  Ring<L::kStages> ring_;
  bool landed_ = false;  // The ring's next stage is already known to be full.
  Ring<2> scale_ring_;
};

}  // namespace fp8::hopper
