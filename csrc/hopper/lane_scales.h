// The block scales that one lane of a multiplying warp holds in registers.
#pragma once

#include "hopper/layout.h"

namespace fp8::hopper {

template <class L>
class LaneScales {
  static constexpr int kRun = L::kScaleColumns / 2;  // The sums that share a scale of b.
  static constexpr int kCountY = L::kSwapped ? L::kSums / 2 : L::kSums / kRun;

  static_assert(!L::kSwapped || L::kScaleColumns == L::kTileN);

 public:
  // Reads of shared memory queue behind wgmma's. Where registers allow, one serves a whole quad.
  static constexpr int kSteps = kCountY <= 4 && L::kResident == 1 ? 4 : 1;

  // A step past the end of the buffer reads its start.
  FP8_DEVICE void read(const typename L::ScaleQuad* quads, unsigned step, int warp, int lane) {
    const auto& quad = quads[step % L::kScaleSteps / 4];
    const auto of_steps = [&](const float (&four)[4]) {
      if constexpr (kSteps == 4) {
        return bit_cast<Steps>(load128(four));
      } else {
        return Steps{four[step % 4]};
      }
    };
#pragma unroll
    for (int h = 0; h < 2; ++h)
      x_[h] = of_steps(L::kSwapped ? quad.b[0] : quad.a[warp * 16 + lane / 4 + 8 * h]);
#pragma unroll
    for (int j = 0; j < kCountY; ++j) {
      y_[j] = of_steps(L::kSwapped ? quad.a[j / 2 * 8 + lane % 4 * 2 + j % 2] : quad.b[j]);
    }
  }

  FP8_DEVICE float of_sum(int step, int i) const {
    return x_[i / 2 % 2].value[step] * y_[L::kSwapped ? i / 4 * 2 + i % 2 : i / kRun].value[step];
  }

 private:
  struct Steps {
    float value[kSteps];
  };
  Steps x_[2], y_[kCountY];
};

}  // namespace fp8::hopper
