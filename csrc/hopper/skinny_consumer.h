// The Hopper main loop for a 4-bit b and a few rows of a, on mma.sync.
//
// A narrow wgmma takes as long as one of 64 rows, and fixes the order of K. Here a lane takes one
// kpack of each slice as it lies, and brings a into the order in which those codes unpack cheaply.
// That serves two runs of b's rows: a gate and its up projection, or else the warp's own and its
// neighbour's, with which it takes turns along K. The accumulators have wgmma's layout.
#pragma once

#include "hopper/fragments.h"
#include "hopper/kpack_decoders.h"
#include "hopper/stage_reader.h"
#include "hopper/staging.h"

namespace fp8::hopper {

template <class L>
class SkinnyConsumer : public StageReader<L> {
  using Base = StageReader<L>;
  using Base::shared_, Base::warp_, Base::lane_, Base::ring_;
  using Accumulators = typename L::Accumulators;
  using Slice = Fragments<typename L::BoxesB, L::kTypeX, true>;
  static constexpr int kRuns = L::kRowRuns, kOwnSlices = L::kSlices / L::kSharers;
  using Partials = float[kRuns][L::kPartAcc];
  static_assert(L::kPromotion == Promotion::none);

 public:
  static constexpr int kAccRegisters = kRuns * L::kPartAcc;

  FP8_DEVICE SkinnyConsumer(const typename L::Params& params, int warp, int lane, int rank,
                            int first_step)
      : Base(params, warp, lane, rank),
        params_(params),
        group_scales_(params.widening.group_scales, shared_.scales, first_step) {}

  FP8_DEVICE void accumulate(int steps, Accumulators& acc) {
#pragma unroll
    for (int i = 0; i < L::kAcc; ++i) acc[i] = 0;
    if (steps == 0) return;
    Partials partials = {};
    group_scales_.start_tile(warp_, lane_);
    if (params_.widening.type == Type::int4) {
      run<Int4Decoder<L::kTypeX>>(steps, partials);
    } else if (params_.widening.decoding == Decoding::mxfp4) {
      run<Mxfp4Decoder<L::kTypeX>>(steps, partials);
    } else {
      run<Nvfp4Decoder<L::kTypeX>>(steps, partials);
    }
    group_scales_.end_tile();
    if constexpr (L::kSharers > 1) exchange(partials);
#pragma unroll
    for (int i = 0; i < L::kAcc; ++i) acc[i] = partials[i / L::kPartAcc][i % L::kPartAcc];
  }

 private:
  FP8_DEVICE int slice_at(int turn) const { return turn * L::kSharers + warp_ % L::kSharers; }

  FP8_DEVICE SliceScales scales_of(int run, int turn) const {
    SliceScales scales = group_scales_.of(run, slice_at(turn));
    scales.k += uint32_t(lane_) % 4 * kKPack;
    return scales;
  }

  template <class Decoder>
  FP8_DEVICE void run(int steps, Partials& partials) {
    if (params_.scheduler.m <= L::kWidth - 8) {
      run<Decoder, L::kWidth - 8>(steps, partials);
    } else {
      run<Decoder, L::kWidth>(steps, partials);
    }
    for (auto& of_run : partials) {
#pragma unroll
      for (float& value : of_run) value *= Decoder::kCorrection;
    }
  }

  // One vote covers a step's scales, so that the usual step is straight-line code.
  template <class Decoder, int kRows>
  FP8_DEVICE void run(int steps, Partials& partials) {
    const Type type = params_.widening.group_scales.type;
#pragma unroll 1
    for (; steps > 0; --steps, ring_.advance()) {
      Decoder decoders[kOwnSlices][kRuns];
      uint32_t unusual = 0;
      unrolled<kOwnSlices * kRuns>([&](auto i) {
        decoders[i / kRuns][i % kRuns].read(scales_of(i % kRuns, i / kRuns), type, unusual);
      });
      shared_.full[ring_.stage].wait(ring_.parity);
      if (__builtin_expect(Decoder::kSuitsAllScales || __all_sync(~0u, !unusual), true)) {
#pragma unroll
        for (int turn = 0; turn < kOwnSlices; ++turn)
          multiply<kRows>(partials, turn,
                          [&](Slice& x, int run) { x.decode(decoders[turn][run]); });
      } else if constexpr (!Decoder::kSuitsAllScales) {
#pragma unroll 1
        for (int turn = 0; turn < kOwnSlices; ++turn) {
          multiply<kRows>(partials, turn, [&](Slice& x, int run) {
            Decoder::general(x, scales_of(run, turn), type);
          });
        }
      }
      wave_barrier();
      this->release(ring_.stage);
      if (steps > 1) group_scales_.next_step(warp_, lane_);
    }
  }

  // A pair of x has elements j and j + 4 of a vector of a.
  template <int kRows, class Dequantize>
  FP8_DEVICE void multiply(Partials& partials, int turn, Dequantize dequantize) const {
    const auto& stage = shared_.stages[ring_.stage];
    const uint32_t lane = lane_, slice = slice_at(turn);
    Slice x[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      x[run].read(stage.b, L::first_row_of(run, warp_), slice, lane);
      dequantize(x[run], run);
    }
#pragma unroll
    for (int vec = 0; vec < 2; ++vec) {
#pragma unroll
      for (int row = 0; row < kRows; row += 8) {
        const Vec128 y = load128(stage.a.box[slice] + row * 128 +
                                 L::BoxesA::offset(lane / 4, lane % 4 * 2 + vec));
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const Vec64 pairs = {permute_bytes<0x5410>(y.word[i], y.word[i + 2]),
                               permute_bytes<0x7632>(y.word[i], y.word[i + 2])};
#pragma unroll
          for (int run = 0; run < kRuns; ++run)
            mma_sync<L::kTypeX>(partials[run] + row / 2, x[run][2 * vec + i], pairs);
        }
      }
    }
  }

  // Through the second half of each warp's staging buffer, as the first may hold an addend.
  FP8_DEVICE void exchange(Partials& partials) const {
    constexpr int kHalf = L::kStagingBytes / 2, kAtOnce = kHalf / 32 / sizeof(float);
    static_assert(L::kWarpRows * L::kWarpColumns * 2 <= kHalf && L::kPartAcc % kAtOnce == 0);
    const auto slots = [&](int warp) {
      return reinterpret_cast<float*>(Staging<L>::of(warp) + kHalf) + lane_;
    };
#pragma unroll
    for (int first = 0; first < L::kPartAcc; first += kAtOnce) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) slots(warp_)[32 * i] = partials[1][first + i];
      named_barrier<kConsumerBarrier, 32 * L::kWarps>();
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) partials[0][first + i] += slots(warp_ ^ 1)[32 * i];
      named_barrier<kConsumerBarrier, 32 * L::kWarps>();
    }
  }

  const typename L::Params& params_;
  StagedGroupScales<L> group_scales_;
};

}  // namespace fp8::hopper
