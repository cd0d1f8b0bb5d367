// The Hopper main loop for operands that wgmma reads from shared memory, as one of the warps that
// multiply sees it.
//
// With promotion, two warpgroups take turns on the matrix unit. It stays busy only if all else that
// one does fits in the other's turn, so barriers and scales are read ahead, while multiplies run.
#pragma once

#include "hopper/lane_scales.h"
#include "hopper/stage_reader.h"

namespace fp8::hopper {

template <class L>
class Consumer : public StageReader<L> {
  using Base = StageReader<L>;
  using Base::shared_, Base::warp_, Base::lane_, Base::ring_, Base::release;
  static constexpr bool kPromotes = L::kPromotion != Promotion::none;
  static constexpr bool kScales = L::kScales, kIsFine = L::kPromotion == Promotion::fine;
  static constexpr int kPartAcc = L::kPartAcc;
  using Accumulators = typename L::Accumulators;
  using Stage = typename L::Stage;

 public:
  // A narrow tile's step is too short to hide the wait for it, so two are issued together.
  // With block scales that was measured to be slower.
  static constexpr int kWidestPaired =
      L::kPromotion != Promotion::add || L::kParts > 1 || L::kResident > 1 ? 0
      : L::kWarpgroups == 3                                                ? 96
                                                                           : 128;
  static constexpr int kAccRegisters =
      L::kAcc + (kPromotes + (L::kWidth <= kWidestPaired)) * kPartAcc + kIsFine * kPartAcc / 2;

  FP8_DEVICE Consumer(const typename L::Params& params, int warp, int lane, int rank, int)
      : Base(params, warp, lane, rank) {}

  FP8_DEVICE void accumulate(int steps, Accumulators& acc) {
#pragma unroll
    for (int i = 0; i < L::kAcc; ++i) acc[i] = 0;
    if constexpr (kScales) {
#pragma unroll 1
      for (; steps > 0; steps -= L::kScaleSteps)
        accumulate_buffer(lesser(steps, L::kScaleSteps), acc);
    } else if constexpr (kPromotes) {
      this->with_width([&](auto width) { accumulate_promoted<width>(steps, acc); });
    } else {
      accumulate_unpromoted(steps, acc);
    }
  }

 private:
  template <int kWidth>
  FP8_DEVICE void issue_part(typename L::Accumulator (&acc)[kWidth / 2], int part, bool add) const {
    const Stage& stage = shared_.stages[ring_.stage];
    const uint32_t a = shared_address(&stage.a), b = shared_address(&stage.b);
    const int part_bytes = part * L::kPartN * 128, own_bytes = warp_ / 4 * 64 * 128;
    pin(acc);
    if constexpr (L::Math::kTransposesB) {
      static_assert(L::kParts == 1);
      issue_transposed(acc, a + own_bytes, b, add);
    } else if constexpr (L::kSwapped) {
      static_assert(L::BoxesA::kCount == 1);
      Base::template issue<kWidth>(acc, Descriptors(b + own_bytes).after(part_bytes),
                                   Descriptors(a), add);
    } else {
      static_assert(L::BoxesA::kCount == 1 || kWidth > kWidestPaired,
                    "Each box is a group to wait for.");
#pragma unroll
      for (int box = 0; box < L::BoxesA::kCount; ++box) {
        Base::template issue<kWidth>(
            acc, Descriptors(a + own_bytes).after(box * sizeof(stage.a.box[0])),
            Descriptors(b).after(part_bytes + box * sizeof(stage.b.box[0])), add || box);
      }
    }
  }

  // A multiply takes 16 rows of each box of a transposed operand.
  static FP8_DEVICE void issue_transposed(float (&acc)[kPartAcc], uint32_t a, uint32_t b,
                                          bool add) {
    constexpr bool kBoth = L::Math::kTransposesA;
    const Descriptors x(a), y(b, L::kTileK * 128);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Wgmma<L::kWidth>::template multiply<L::kTypeA, L::kTypeB, true, kBoth>(
          acc, kBoth ? x.after(i * 16 * 128)[0] : x[i], y.after(i * 16 * 128)[0], add || i > 0);
    }
    wgmma_commit();
  }

  // Without promotion, a step's multiplies are issued before the last step's have ended.
  FP8_DEVICE void accumulate_unpromoted(int steps, Accumulators& acc) {
    int previous = -1;
#pragma unroll 1
    for (; steps > 0; --steps, ring_.advance()) {
      shared_.full[ring_.stage].wait(ring_.parity);
#pragma unroll
      for (int part = 0; part < L::kParts; ++part)
        issue_part<L::kWidth>(acc.part[part], part, true);
      wgmma_wait<L::kParts>();
      if (previous >= 0) release(previous);
      previous = ring_.stage;
    }
    wgmma_wait<0>();
    for (auto& part : acc.part) pin(part);
    if (previous >= 0) release(previous);
  }

  // Each width has a loop of its own, as ptxas serialises wgmma if promotion follows a branch.
  template <int kWidth>
  FP8_DEVICE void accumulate_promoted(int steps, Accumulators& acc) {
    if constexpr (kWidth <= kWidestPaired) {
#pragma unroll 1
      for (; steps > 1; steps -= 2) accumulate_two_steps<kWidth>(acc);
    }
#pragma unroll 1
    for (; steps > 0; --steps) accumulate_step<kWidth>(acc, [](int, int) { return 1.f; }, [] {});
  }

  // `meanwhile` runs during the step's first multiplies.
  template <int kWidth = L::kWidth, class Factor, class Meanwhile>
  FP8_DEVICE void accumulate_step(Accumulators& acc, Factor factor, Meanwhile meanwhile) {
    const int stage = ring_.stage;
    if (!landed_) shared_.full[stage].wait(ring_.parity);
#pragma unroll
    for (int part = 0; part < L::kParts; ++part) {
      float fresh[kWidth / 2];
      issue_part<kWidth>(fresh, part, false);
      if (part == 0) meanwhile();
      if (part == L::kParts - 1) {
        ring_.advance();
        landed_ = shared_.full[ring_.stage].has_ended(ring_.parity);
      }
      wgmma_wait<0>();
      pin(fresh);
      if (part == L::kParts - 1) release(stage);
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) acc.part[part][i] += fresh[i] * factor(part, i);
    }
  }

  // The second step is multiplied while the first is promoted.
  template <int kWidth>
  FP8_DEVICE void accumulate_two_steps(Accumulators& acc) {
    float fresh[2][kWidth / 2];
    int stages[2];
#pragma unroll
    for (int s = 0; s < 2; ++s) {
      stages[s] = ring_.stage;
      if (!landed_) shared_.full[ring_.stage].wait(ring_.parity);
      issue_part<kWidth>(fresh[s], 0, false);
      ring_.advance();
      landed_ = shared_.full[ring_.stage].has_ended(ring_.parity);
    }
#pragma unroll
    for (int s = 0; s < 2; ++s) {
      s == 0 ? wgmma_wait<1>() : wgmma_wait<0>();
      pin(fresh[s]);
      release(stages[s]);
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) acc[i] += fresh[s][i];
    }
  }

  // The steps of one buffer of scales.
  FP8_DEVICE void accumulate_buffer(int steps, Accumulators& acc) {
    const auto* x4 = this->acquire_scales();
    if constexpr (kIsFine) {
      accumulate_fine(x4, steps, acc);
    } else {
      accumulate_blocks(x4, steps, acc);
    }
    this->release_scales();
  }

  // There is no room for the scales of two steps.
  FP8_DEVICE void accumulate_fine(const typename L::ScalesX4* x4, int steps, Accumulators& acc) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      LaneScales<L> scales;
      accumulate_step(
          acc, [&](int part, int i) { return scales.of(0, part, i); },
          [&] { scales.read(x4, step, warp_, lane_); });
    }
  }

  FP8_DEVICE void accumulate_blocks(const typename L::ScalesX4* x4, int steps, Accumulators& acc) {
    using Scales = LaneScales<L>;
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
  }

  bool landed_ = false;  // The ring's next stage is already known to be full.
};

}  // namespace fp8::hopper
