// The Hopper main loop for operands that wgmma reads from shared memory, as one of the warps that
// multiply sees it.
//
// With promotion, the warpgroups take turns on the matrix unit. It stays busy only if all else that
// one does fits in the others' turns, so scales are read ahead, while multiplies run.
#pragma once

#include "hopper/lane_scales.h"
#include "hopper/stage_reader.h"
#include "hopper/turns.h"

namespace fp8::hopper {

template <class L>
class Consumer : public StageReader<L> {
  using Base = StageReader<L>;
  using Base::shared_, Base::warp_, Base::lane_, Base::ring_, Base::release;
  static constexpr bool kPromotes = L::kPromotion != Promotion::none;
  static constexpr bool kScales = L::kScales, kIsFine = L::kPromotion == Promotion::fine;
  // Fine scales, and four warpgroups on an SM, leave no room for the scales of two steps.
  static constexpr bool kReadsAhead = !kIsFine && L::kWarpgroups * L::kResident < 4;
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
  // Only a long multiply hides the barrier's latency.
  static constexpr bool kTakesTurns = kPromotes && !kIsFine && L::kWarpgroups > 1 &&
                                      L::kParts == 1 && L::kWidth > greater(kWidestPaired, 96);

  FP8_DEVICE Consumer(const typename L::Params& params, int warp, int lane, int rank, int)
      : Base(params, warp, lane, rank), turns_(warp, kTakesTurns) {}

  FP8_DEVICE void accumulate(int steps, Accumulators& acc) {
#pragma unroll
    for (int i = 0; i < L::kAcc; ++i) acc[i] = 0;
    if constexpr (kScales) {
      if (steps > 0) accumulate_scaled(steps, acc);
    } else if constexpr (kPromotes) {
      this->with_width([&](auto width) { accumulate_promoted<width>(steps, acc); });
    } else {
      accumulate_unpromoted(steps, acc);
    }
  }

 private:
  // The warpgroup's share of a stage.
  struct Operands {
    Descriptors x, y;
  };

  FP8_DEVICE Operands operands() const {
    const Stage& stage = shared_.stages[ring_.stage];
    const uint32_t a = shared_address(&stage.a), b = shared_address(&stage.b);
    const int own_bytes = warp_ / 4 * 64 * 128;
    if constexpr (L::Math::kTransposesB)
      return {Descriptors(a + own_bytes), Descriptors(b, L::kTileK * 128)};
    return {Descriptors((L::kSwapped ? b : a) + own_bytes), Descriptors(L::kSwapped ? a : b)};
  }

  template <int kWidth>
  static FP8_DEVICE void issue_part(typename L::Accumulator (&acc)[kWidth / 2], Operands operands,
                                    int part, bool add) {
    const auto [x, y] = operands;
    const int part_bytes = part * L::kPartN * 128;
    pin(acc);
    if constexpr (L::Math::kTransposesB) {
      static_assert(L::kParts == 1);
      issue_transposed(acc, x, y, add);
    } else if constexpr (L::kSwapped) {
      static_assert(L::BoxesA::kCount == 1);
      Base::template issue<kWidth>(acc, x.after(part_bytes), y, add);
    } else {
      static_assert(L::BoxesA::kCount == 1 || kWidth > kWidestPaired,
                    "Each box is a group to wait for.");
#pragma unroll
      for (int box = 0; box < L::BoxesA::kCount; ++box) {
        Base::template issue<kWidth>(acc, x.after(box * sizeof(Stage::a.box[0])),
                                     y.after(part_bytes + box * sizeof(Stage::b.box[0])),
                                     add || box);
      }
    }
  }

  // A multiply takes 16 rows of each box of a transposed operand.
  static FP8_DEVICE void issue_transposed(float (&acc)[kPartAcc], Descriptors x, Descriptors y,
                                          bool add) {
    constexpr bool kBoth = L::Math::kTransposesA;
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
        issue_part<L::kWidth>(acc.part[part], operands(), part, true);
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
      for (; steps > 1; steps -= 2) accumulate_together<kWidth, 2>(acc);
      if (steps > 0) accumulate_together<kWidth, 1>(acc);
    } else if (steps > 0) {
      landed_ = false;  // A flexible kernel's next tile may be narrow again.
      accumulate_in_turn<kWidth, 1>(steps, acc, [](int, int) {}, [](int, int) { return 1.f; });
    }
  }

  // Each cycle between the end of one multiply and the start of the next can idle the matrix unit.
  // So the loop turns and ends while one runs, and no branch is taken between two.
  // `start_step(step, step % kUnroll)` runs during a step's first multiplies.
  template <int kWidth, int kUnroll, class StartStep, class Factor>
  FP8_DEVICE void accumulate_in_turn(int steps, Accumulators& acc, StartStep start_step,
                                     Factor factor) {
    float fresh[kWidth / 2];
    int step = 0;
    uint32_t empty;  // The barrier of the stage that is being multiplied.
    const auto promote = [&](int part) {
      wgmma_wait<0>();
      pin(fresh);
      if (part == L::kParts - 1) this->release_at(empty);
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) acc.part[part][i] += fresh[i] * factor(part, i);
    };
    Operands from = operands();
    const auto issue_first_part = [&](auto s) {
      shared_.full[ring_.stage].wait(ring_.parity);
      turns_.take();
      issue_part<kWidth>(fresh, from, 0, false);
      turns_.pass();
      // Before the loop turns, ptxas can put the reads between the multiplies.
      if (!kReadsAhead) start_step(step, s);
    };
    // False at the last step, whose last part is left running.
    const auto run_step = [&](auto s) {
      if (kReadsAhead) start_step(step, s);
#pragma unroll
      for (int part = 1; part < L::kParts; ++part)
        promote(part - 1), issue_part<kWidth>(fresh, from, part, false);
      // Or the compiler would work these out after the wait.
      empty = opaque(this->empty_barrier(ring_.stage));
      ring_.advance(), from = operands(), from.x.pin(), from.y.pin();
      if (++step == steps) return false;
      promote(L::kParts - 1), issue_first_part(std::integral_constant<int, (s + 1) % kUnroll>());
      return true;
    };
    issue_first_part(std::integral_constant<int, 0>());
    [&]<int... kSteps>(std::integer_sequence<int, kSteps...>) {
#pragma unroll 1
      while ((run_step(std::integral_constant<int, kSteps>()) && ...)) continue;
    }(std::make_integer_sequence<int, kUnroll>());
    promote(L::kParts - 1);
  }

  // The second step is multiplied while the first is promoted.
  template <int kWidth, int kCount>
  FP8_DEVICE void accumulate_together(Accumulators& acc) {
    float fresh[kCount][kWidth / 2];
    int stages[kCount];
#pragma unroll
    for (int s = 0; s < kCount; ++s) {
      stages[s] = ring_.stage;
      if (!landed_) shared_.full[ring_.stage].wait(ring_.parity);
      issue_part<kWidth>(fresh[s], operands(), 0, false);
      ring_.advance();
      landed_ = shared_.full[ring_.stage].has_ended(ring_.parity);
    }
#pragma unroll
    for (int s = 0; s < kCount; ++s) {
      s + 1 < kCount ? wgmma_wait<1>() : wgmma_wait<0>();
      pin(fresh[s]);
      release(stages[s]);
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) acc[i] += fresh[s][i];
    }
  }

  FP8_DEVICE void accumulate_scaled(int steps, Accumulators& acc) {
    using Scales = LaneScales<L>;
    // The scales are multiplied under the wgmma, where registers allow, and not in the promotion.
    constexpr bool kHasRoomForProducts = !kIsFine || (L::kParts == 1 && L::kWarpgroups < 3);
    Scales held;
    typename Scales::Products products;
    const auto read = [&](int step) { held.read(this->scales(), step, warp_, lane_); };
    this->acquire_scales();
    if (kReadsAhead) read(0);
    const auto start_step = [&](int step, auto s) {
      if (!kReadsAhead) read(step);
      if constexpr (kHasRoomForProducts) products = held.multiply(s);
      if (s < Scales::kSteps - 1) return;
      // && would take two branches.
      if (((step + 1) % L::kScaleSteps == 0) & (step + 1 < steps))
        this->release_scales(), this->acquire_scales();
      if (kReadsAhead) read(step + 1);
    };
    accumulate_in_turn<L::kWidth, Scales::kSteps>(steps, acc, start_step, [&](int part, int i) {
      if constexpr (kHasRoomForProducts) {
        return products.of(part, i);
      } else {
        return held.of(part, i);
      }
    });
    this->release_scales();
  }

  const Turns<L::kWarpgroups> turns_;
  bool landed_ = false;  // The ring's next stage is already known to be full.
};

}  // namespace fp8::hopper
