// The Hopper main loop for FP8 by int4. A code less its zero point is exact in e4m3, so b is
// recoded in registers and meets a on the FP8 instruction. Its groups' scales are applied by
// promotion.
#pragma once

#include "hopper/group_scales.h"
#include "hopper/stage_reader.h"

namespace fp8::hopper {

template <class L>
class RecodingConsumer : StageReader<L> {
  using Base = StageReader<L>;
  using Base::shared_, Base::warp_, Base::lane_, Base::ring_;
  using Accumulators = typename L::Accumulators;
  static_assert(L::kParts == 1 && L::kPromotion == Promotion::add);

  // Word w of a fragment has row lane / 4 + 8 (w % 2) of the warp's 16, and four elements of K from
  // 4 (lane % 4) + 16 (w / 2) on.
  struct Step {
    Vec128 fragments[4];
    float scales[2];
  };

 public:
  static constexpr int kAccRegisters = 2 * L::kAcc + 2 * sizeof(Step) / sizeof(float);

  FP8_DEVICE RecodingConsumer(const typename L::Params& params, int warp, int lane, int rank,
                              int first_step)
      : Base(params, warp, lane, rank),
        params_(params),
        group_scales_(params.widening.group_scales, shared_.scales, first_step) {}

  // A step is recoded while the one before it is multiplied.
  FP8_DEVICE void accumulate(int steps, Accumulators& acc) {
#pragma unroll
    for (int i = 0; i < L::kAcc; ++i) acc[i] = 0;
    if (steps == 0) return;
    Step x[2];
    const auto run_step = [&](Step& own, Step& next) {
      const int stage = ring_.stage;
      float fresh[L::kAcc];
      ring_.advance();
      if (--steps > 0) group_scales_.next_step(warp_, lane_), read(next);
      this->issue(fresh, own.fragments, Descriptors(shared_address(&shared_.stages[stage].a)),
                  false);
      scheduling_barrier();  // Or recoding would come between the multiplies.
      recode(next);
      wgmma_wait<0>();
      pin(fresh);
      this->release(stage);
#pragma unroll
      for (int i = 0; i < L::kAcc; ++i) acc[i] += fresh[i] * own.scales[i / 2 % 2];
      return steps > 0;
    };
    group_scales_.start_tile(warp_, lane_);
    read(x[0]), recode(x[0]);
    x[1] = x[0];
#pragma unroll 1
    while (run_step(x[0], x[1]) && run_step(x[1], x[0])) {
    }
    group_scales_.end_tile(lane_);
  }

 private:
  FP8_DEVICE void read(Step& x) const {
    using Boxes = typename L::BoxesB;
    const uint32_t lane = lane_;
    const SliceScales scales = group_scales_.of(0, 0);
    const char* rows = shared_.stages[ring_.stage].b.box[0] + warp_ * 16 * Boxes::kRowBytes;
    for (int h = 0; h < 2; ++h) x.scales[h] = float_from(scales.of<uint32_t>(0, h));
    shared_.full[ring_.stage].wait(ring_.parity);
    unrolled<16>([&](auto index) {
      constexpr int kWord = index % 4;
      x.fragments[index / 4].word[kWord] = *reinterpret_cast<const uint16_t*>(
          rows + kWord % 2 * 8 * Boxes::kRowBytes + Boxes::offset(lane / 4, index / 4) +
          kWord / 2 * 8 + lane % 4 * 2);
    });
  }

  // e4m3's first 16 codes are the multiples of 2^-9. The sign that comes most cheaply is the
  // opposite one.
  FP8_DEVICE void recode(Step& x) const {
    constexpr uint32_t kSigns = 0x80808080;
    constexpr float kCorrection = -512;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const auto group = Int4Group::of(bits_of(x.scales[h]), params_.widening.group_scales.type);
      const uint32_t zero_points = group.zero_point * 0x01010101;
      x.scales[h] = kCorrection * group.scale;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        uint32_t& word = x.fragments[i / 2].word[i % 2 * 2 + h];
        const uint32_t codes = permute_bytes<0x5140>(word, word >> 4) & 0x0f0f0f0f;
        word = opaque(__vabsdiffu4(codes, zero_points) | ((kSigns - zero_points + codes) & kSigns));
      }
    }
  }

  const typename L::Params& params_;
  StagedGroupScales<L> group_scales_;
};

}  // namespace fp8::hopper
