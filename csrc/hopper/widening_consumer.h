// The Hopper main loop for a b that is widened in registers.
//
// Two slices take turns: one is read and widened while the other is multiplied. A warp has no other
// to hide its latencies, and each branch costs it about 30 cycles. So a tile chooses once among
// copies of the loop, of which those for the usual weights have no test of a type.
#pragma once

#include "hopper/fragments.h"
#include "hopper/lane_scales.h"
#include "hopper/rescaler.h"
#include "hopper/stage_reader.h"

namespace fp8::hopper {

template <class L>
class WideningConsumer : public StageReader<L> {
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
    using enum Decoding;
#pragma unroll
    for (int i = 0; i < L::kAcc; ++i) acc[i] = 0;
    if (steps == 0) return;
    if constexpr (L::Math::kBitsB == 4) {
      const Decoding own = params_.widening.decoding;
      own == int4    ? run<int4>(steps, acc)
      : own == mxfp4 ? run<mxfp4>(steps, acc)
      : own == nvfp4 ? run<nvfp4>(steps, acc)
                     : run<int4_by_kpack>(steps, acc);
    } else if constexpr (kHasGroupScales) {
      const Decoding own = params_.widening.decoding;
      const Type type = params_.widening.type;
      (own == unscaled && type == Type::e4m3fnuz) ? run<unscaled, Type::e4m3fnuz>(steps, acc)
      : own == unscaled                           ? run<unscaled>(steps, acc)
      : type != Type::e4m3fn                      ? run<mx_or_fp32>(steps, acc)
      : own == mx                                 ? run<mx, Type::e4m3fn>(steps, acc)
                                                  : run<fp32_blocks, Type::e4m3fn>(steps, acc);
    } else if constexpr (L::kPromotion == Promotion::fine && L::kScalesA) {
      params_.scale_a.column_stride ? run<unscaled>(steps, acc)
                                    : run<unscaled, L::Math::kFrom, false>(steps, acc);
    } else {
      run<unscaled>(steps, acc);
    }
  }

 private:
  template <Decoding kDecoding>
  FP8_DEVICE bool rescales() const {
    if constexpr (kDecoding == Decoding::mx_or_fp32)
      return params_.widening.decoding == Decoding::fp32_blocks;
    return kDecoding == Decoding::fp32_blocks;
  }

  FP8_DEVICE void wait_for_stage() const { shared_.full[ring_.stage].wait(ring_.parity); }

  FP8_DEVICE void read(Slice& x, int turn) const {
    x.read(shared_.stages[ring_.stage].b, turn / L::kSlices * L::kPartN + warp_ * 16,
           turn % L::kSlices, lane_);
  }

  // A slice's scales are read ahead with its codes, unless they are too many or of either type.
  template <Decoding kDecoding>
  FP8_DEVICE auto group_scales_of(int turn) const {
    using enum Decoding;
    if constexpr (kDecoding == unscaled) {
      return Absent<SliceScales>();
    } else {
      const SliceScales staged = group_scales_.of(turn / L::kSlices, turn % L::kSlices);
      if constexpr (kDecoding == mx || kDecoding == mxfp4) {
        return HeldScales<uint8_t>(staged);
      } else if constexpr (kDecoding == fp32_blocks || kDecoding == int4) {
        return HeldScales<uint32_t>(staged);
      } else {
        return staged;
      }
    }
  }

  template <Decoding kDecoding, bool kStartsBlock>
  FP8_DEVICE Float2 start_block(Rescaler& rescaler, const auto& scales) const {
    if constexpr (kStartsBlock) {
      if (rescales<kDecoding>()) return rescaler.advance(scales);
    }
    return {1, 1};
  }

  template <Decoding kDecoding, Type kFrom>
  FP8_DEVICE void widen(Slice& x, const auto& scales, const Rescaler& rescaler) const {
    using enum Decoding;
    if constexpr (kFrom != kAnyType) {
      x.template widen<kFrom>();
    } else if constexpr (L::Math::kBitsB == 8) {
      x.widen(params_.widening.type);
    }
    if constexpr (kDecoding != unscaled) {
      if constexpr (kDecoding == mxfp4) {
        x.dequantize_mxfp4(scales);
      } else if constexpr (kDecoding == nvfp4) {
        x.dequantize_nvfp4(scales);
      } else if constexpr (L::Math::kBitsB == 4) {
        constexpr int kGroups = kDecoding == int4 ? 1 : kSliceK / kLeastGroup;
        x.template dequantize_int4<kGroups>(scales, params_.widening.group_scales.type);
      } else if (rescales<kDecoding>()) {
        x.scale_rows(rescaler.powers());
      } else if constexpr (kDecoding != fp32_blocks) {
        x.scale_mx(scales);
      }
    }
  }

  template <class Scales>
  FP8_DEVICE void read_scales(Scales& scales, int step, bool has_next) {
    if constexpr (L::kScales) {
      this->acquire_scales();
      scales.read(this->scales(), step, warp_, lane_);
      if ((step + 1) % L::kScaleSteps == 0 || !has_next) this->release_scales();
    }
  }

  // A part is promoted in the turn after its last, when its multiplies have surely ended.
  template <Decoding kDecoding, Type kFrom = L::Math::kFrom, bool kScalesA = L::kScalesA>
  FP8_DEVICE void run(int steps, Accumulators& acc) {
    constexpr bool kIsScaled = kDecoding != Decoding::unscaled;
    constexpr bool kMayRescale =
        kDecoding == Decoding::fp32_blocks || kDecoding == Decoding::mx_or_fp32;
    static_assert(!kMayRescale || L::kTileK <= kScaleBlock);
    // Steps differ in which slice is first, or in whether they start a block.
    constexpr bool kHasOddSteps = kTurns % 2 || (kMayRescale && L::kTileK < kScaleBlock);
    Slice x[2];
    float fresh[L::kPartAcc] = {};
    std::conditional_t<L::kScales, LaneScales<L, kScalesA>, Absent<void>> scales = {};
    Rescaler rescalers[L::kParts];
    const auto promote = [&](int part) {
      if constexpr (L::kScales) {
        pin(fresh);
#pragma unroll
        for (int i = 0; i < L::kPartAcc; ++i) acc.part[part][i] += fresh[i] * scales.of(part, i);
      }
    };
    int step = 0, previous = -1;
    if constexpr (kIsScaled) group_scales_.start_tile(warp_, lane_);
    auto of_groups = group_scales_of<kDecoding>(0);
    wait_for_stage(), read(x[0], 0);
    // False after the last step.
    const auto run_step = [&]<bool kIsOdd>() {
      const int stage = ring_.stage;
      const bool has_next = step + 1 < steps;
      unrolled<kTurns>([&](auto turn) {
        constexpr int kTurn = decltype(turn)::value, kOwn = (kIsOdd * kTurns + kTurn) % 2;
        constexpr int kPart = kTurn / L::kSlices, kSlice = kTurn % L::kSlices;
        constexpr bool kStartsBlock = kMayRescale && kSlice == 0 && !kIsOdd;
        const Float2 ratios = start_block<kDecoding, kStartsBlock>(rescalers[kPart], of_groups);
        widen<kDecoding, kFrom>(x[kOwn], of_groups, rescalers[kPart]), x[kOwn].pin();
        // Unless a branch parts them, ptxas moves the wait for wgmma ahead of the widening.
        if (kTurn + 1 == kTurns) {
          ring_.advance();
          if (has_next) {
            if constexpr (kIsScaled) group_scales_.next_step(warp_, lane_);
            wait_for_stage();
          }
        }
        wgmma_wait<0>();
        if (kTurn == 0 && previous >= 0) this->release(previous);
        if (kSlice == 0) promote((kPart + L::kParts - 1) % L::kParts);
        if (kStartsBlock && rescales<kDecoding>()) Rescaler::rescale(acc.part[kPart], ratios);
        // With several loops and no branch here, ptxas widens early, runs out of registers and
        // serialises wgmma. There are always steps.
        const bool is_in_step = kTurn + 1 < kTurns && (!kHasGroupScales || steps > opaque(0u));
        if (has_next || is_in_step) {
          read(x[1 - kOwn], (kTurn + 1) % kTurns);
          of_groups = group_scales_of<kDecoding>((kTurn + 1) % kTurns);
        }
        auto& into = L::kScales ? fresh : acc.part[kPart];
        const Descriptors y(shared_address(shared_.stages[stage].a.box[kSlice]));
        pin(into);
        this->with_width([&](auto width) {
          Base::template issue<width>(into, x[kOwn], y, !L::kScales || kSlice > 0);
        });
        if (kTurn == 0) read_scales(scales, step, has_next);
      });
      previous = stage, ++step;
      return has_next;
    };
#pragma unroll 1
    while (run_step.template operator()<false>()) {
      if constexpr (kHasOddSteps) {
        if (!run_step.template operator()<true>()) break;
      }
    }
    if constexpr (kIsScaled) group_scales_.end_tile();
    wgmma_wait<0>();
    this->release(previous);
    promote(L::kParts - 1);
#pragma unroll
    for (int part = 0; part < L::kParts; ++part) {
      pin(acc.part[part]);
      if constexpr (kMayRescale) Rescaler::rescale(acc.part[part], rescalers[part].units());
    }
  }

  const typename L::Params& params_;
  Optional<kHasGroupScales, StagedGroupScales<L>> group_scales_;
};

}  // namespace fp8::hopper
