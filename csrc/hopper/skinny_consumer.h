// The Hopper main loop for a 4-bit b and a few rows of a, on mma.sync.
//
// A narrow wgmma takes as long as one of 64 rows, and fixes the order of K. Here a lane takes one
// kpack of each slice as it lies, and brings a into the order in which those codes unpack cheaply.
// The accumulators have wgmma's layout.
#pragma once

#include "hopper/fragments.h"
#include "hopper/stage_reader.h"

namespace fp8::hopper {

template <class L>
class SkinnyConsumer : StageReader<L> {
  using Base = StageReader<L>;
  using Base::shared_, Base::warp_, Base::lane_, Base::ring_;
  using Accumulators = typename L::Accumulators;
  using Slice = Fragments<typename L::BoxesB, L::kTypeX, true>;
  static_assert(L::kPromotion == Promotion::none);

 public:
  static constexpr int kAccRegisters = L::kAcc;

  FP8_DEVICE SkinnyConsumer(const typename L::Params& params, int warp, int lane, int rank,
                            int first_step)
      : Base(params, warp, lane, rank),
        params_(params),
        group_scales_(params.widening.group_scales, shared_.scales, first_step) {}

  FP8_DEVICE void accumulate(int steps, Accumulators& acc) {
#pragma unroll
    for (int i = 0; i < L::kAcc; ++i) acc[i] = 0;
    if (steps == 0) return;
    const Type type = params_.widening.group_scales.type;
    group_scales_.start_tile(warp_, lane_);
    if (params_.widening.type == Type::int4) {
      run(steps, acc,
          [&](Slice& x, SliceScales scales) { x.template dequantize_int4<1>(scales, type); });
    } else if (type == Type::e8m0) {
      run(steps, acc, [](Slice& x, SliceScales scales) { x.dequantize_mxfp4(scales); });
    } else {
      run(steps, acc, [](Slice& x, SliceScales scales) { x.dequantize_nvfp4(scales); });
    }
    group_scales_.end_tile(lane_);
  }

 private:
  template <class Dequantize>
  FP8_DEVICE void run(int steps, Accumulators& acc, Dequantize dequantize) {
#pragma unroll 1
    for (; steps > 0; --steps, ring_.advance()) {
      const auto& stage = shared_.stages[ring_.stage];
      shared_.full[ring_.stage].wait(ring_.parity);
#pragma unroll
      for (int slice = 0; slice < L::kSlices; ++slice) {
        Slice x[L::kParts];
#pragma unroll
        for (int part = 0; part < L::kParts; ++part) {
          SliceScales scales = group_scales_.of(part, slice);
          scales.k += uint32_t(lane_) % 4 * kKPack;
          x[part].read(stage.b, part * L::kPartN + warp_ * 16, slice, lane_);
          dequantize(x[part], scales);
        }
#pragma unroll
        for (int row = 0; row < L::kWidth; row += 8) {
          if (row == 0 || row < params_.scheduler.m) multiply(acc, x, stage.a.box[slice], row);
        }
      }
      wave_barrier();
      this->release(ring_.stage);
      if (steps > 1) group_scales_.next_step(warp_, lane_);
    }
  }

  // For eight rows of a. A pair of x has elements j and j + 4 of a vector.
  FP8_DEVICE void multiply(Accumulators& acc, const Slice (&x)[L::kParts], const char* a,
                           int row) const {
    const uint32_t lane = lane_;
#pragma unroll
    for (int vec = 0; vec < 2; ++vec) {
      const Vec128 y = load128(a + row * 128 + L::BoxesA::offset(lane / 4, lane % 4 * 2 + vec));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Vec64 pairs = {permute_bytes<0x5410>(y.word[i], y.word[i + 2]),
                             permute_bytes<0x7632>(y.word[i], y.word[i + 2])};
#pragma unroll
        for (int part = 0; part < L::kParts; ++part)
          mma_sync<L::kTypeX>(acc.part[part] + row / 2, x[part][2 * vec + i], pairs);
      }
    }
  }

  const typename L::Params& params_;
  StagedGroupScales<L> group_scales_;
};

}  // namespace fp8::hopper
