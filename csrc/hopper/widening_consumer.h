// The Hopper main loop for a b that is widened in registers.
//
// A wgmma that reads registers holds up its warp until it starts, so a warp widens mostly while
// another warpgroup multiplies. To keep that short, two slices take turns: the codes of one are on
// their way from shared memory while the other is multiplied.
#pragma once

#include "hopper/fragments.h"
#include "hopper/lane_scales.h"
#include "hopper/stage_reader.h"

namespace fp8::hopper {

template <class L>
class WideningConsumer : StageReader<L> {
  using Base = StageReader<L>;
  using Base::shared_, Base::warp_, Base::lane_, Base::ring_;
  using Accumulators = typename L::Accumulators;
  using Slice = Fragments<typename L::BoxesB, L::kTypeX>;
  static constexpr bool kHasGroupScales = L::Math::kHasGroupScales;
  static constexpr int kTurns = L::kParts * L::kSlices;  // In a step.

 public:
  static constexpr int kAccRegisters =
      L::kAcc + 2 * sizeof(Slice) / sizeof(float) + L::kScales * L::kPartAcc * 3 / 2;

  FP8_DEVICE WideningConsumer(const typename L::Params& params, int warp, int lane, int rank,
                              int first_step)
      : Base(params, warp, lane, rank), params_(params), group_scales_([&] {
          if constexpr (kHasGroupScales) {
            return StagedGroupScales<L>(params.widening.group_scales, shared_.scales, first_step);
          } else {
            return Absent<StagedGroupScales<L>>();
          }
        }()) {}

  FP8_DEVICE void accumulate(int steps, Accumulators& acc) {
#pragma unroll
    for (int i = 0; i < L::kAcc; ++i) acc[i] = 0;
    if (steps == 0) return;
    if constexpr (kHasGroupScales) group_scales_.start_tile(warp_, lane_);
    if constexpr (L::kPromotion == Promotion::fine && L::kScalesA) {
      params_.scale_a.column_stride ? run<true>(steps, acc) : run<false>(steps, acc);
    } else {
      run<L::kScalesA>(steps, acc);
    }
    if constexpr (kHasGroupScales) group_scales_.end_tile(lane_);
  }

 private:
  FP8_DEVICE void read(Slice& x, int turn) {
    if (turn == 0) shared_.full[ring_.stage].wait(ring_.parity);
    x.read(shared_.stages[ring_.stage].b, turn / L::kSlices * L::kPartN + warp_ * 16,
           turn % L::kSlices, lane_);
  }

  FP8_DEVICE void widen(Slice& x, int turn) const {
    const auto& b = params_.widening;
    if constexpr (!L::kWidensAny) {
      x.template widen<L::Math::kFrom>();
    } else if constexpr (!kHasGroupScales) {
      x.widen(b.type);
    } else {
      const SliceScales scales = group_scales_.of(turn / L::kSlices, turn % L::kSlices);
      const Type type = b.group_scales.type;
      if constexpr (L::Math::kBitsB == 8) {
        if (!b.group_scales.data) return x.widen(b.type);
        const typename Slice::Exponents exponents(scales);
        x.widen(b.type);
        x.scale_mx(exponents);
      } else if (b.type == Type::e2m1) {
        type == Type::e8m0 ? x.dequantize_mxfp4(scales) : x.dequantize_nvfp4(scales);
      } else if (scales.shift >= kSliceShift) {
        x.template dequantize_int4<1>(scales, type);
      } else {
        x.template dequantize_int4<kSliceK / kLeastGroup>(scales, type);
      }
    }
  }

  template <class Scales>
  FP8_DEVICE void read_scales(Scales& scales, int step, bool has_next) {
    if constexpr (L::kScales) {
      scales.read(this->acquire_scales(), step, warp_, lane_);
      if ((step + 1) % L::kScaleSteps == 0 || !has_next) this->release_scales();
    }
  }

  // A part is promoted in the turn after its last, when its multiplies have surely ended.
  template <bool kScalesA>
  FP8_DEVICE void run(int steps, Accumulators& acc) {
    Slice x[2];
    float fresh[L::kPartAcc] = {};
    std::conditional_t<L::kScales, LaneScales<L, kScalesA>, Absent<void>> scales = {};
    const auto promote = [&](int part) {
      if constexpr (L::kScales) {
        pin(fresh);
#pragma unroll
        for (int i = 0; i < L::kPartAcc; ++i) acc.part[part][i] += fresh[i] * scales.of(0, part, i);
      }
    };
    int step = 0, previous = -1;
    // False after the last step.
    const auto run_step = [&]<int kFirst>() {
      const int stage = ring_.stage;
      const bool has_next = step + 1 < steps;
      unrolled<kTurns>([&](auto turn) {
        constexpr int kPart = turn / L::kSlices, kSlice = turn % L::kSlices;
        Slice &own = x[(kFirst + turn) % 2], &other = x[(kFirst + turn + 1) % 2];
        widen(own, turn), own.pin();
        wgmma_wait<0>();
        if (turn == 0 && previous >= 0) this->release(previous);
        if (kSlice == 0) promote((kPart + L::kParts - 1) % L::kParts);
        if (turn + 1 == kTurns) ring_.advance();
        if (turn + 1 < kTurns || has_next) read(other, (turn + 1) % kTurns);
        this->issue(L::kScales ? fresh : acc.part[kPart], own,
                    Descriptors(shared_address(shared_.stages[stage].a.box[kSlice])),
                    !L::kScales || kSlice > 0);
        if (turn == 0) read_scales(scales, step, has_next);
      });
      previous = stage, ++step;
      if constexpr (kHasGroupScales) {
        if (has_next) group_scales_.next_step(warp_, lane_);
      }
      return has_next;
    };
    read(x[0], 0);
#pragma unroll 1
    while (run_step.template operator()<0>()) {
      if constexpr (kTurns % 2) {
        if (!run_step.template operator()<1>()) break;
      }
    }
    wgmma_wait<0>();
    this->release(previous);
    promote(L::kParts - 1);
    for (auto& part : acc.part) pin(part);
  }

  const typename L::Params& params_;
  Optional<kHasGroupScales, StagedGroupScales<L>> group_scales_;
};

}  // namespace fp8::hopper
