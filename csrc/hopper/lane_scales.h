// The block scales that one lane of a multiplying warp holds in registers.
#pragma once

#include "hopper/layout.h"

namespace fp8::hopper {

// Without kScalesY, those of y are taken to be 1.
template <class L, bool kScalesY = true>
class LaneScales {
  static constexpr bool kIsFine = L::kPromotion == Promotion::fine;
  // The accumulators that share a scale of b.
  static constexpr int kRun = ceil_div(L::kScaleColumns, 2);
  // A lane has two rows of x in each part. Those of b share a block's scale.
  static constexpr int kCountX = L::kSwapped ? L::kParts << kIsFine : 2;
  static constexpr int kCountY = L::kSwapped ? L::kPartAcc / 2 : L::kAcc / kRun;

  static_assert(!L::kSwapped || kIsFine || L::kScaleColumns == L::kPartN);

 public:
  // Reads of shared memory queue behind wgmma's. Where registers allow, one serves four steps.
  // A loop that widens takes one step at a time.
  static constexpr int kSteps =
      kCountY <= 4 && L::kResident == 1 && !kIsFine && !L::Math::kWidens ? 4 : 1;

  // A step past the end of the buffer reads its start.
  FP8_DEVICE void read(const typename L::ScalesX4* x4, unsigned step, int warp, int lane) {
    const auto& scales = x4[step % L::kScaleSteps / 4];
    const auto of_steps = [&](const float (&four)[4]) {
      if constexpr (kSteps == 4) {
        return bit_cast<Steps>(load128(four));
      } else {
        return Steps{four[step % 4]};
      }
    };
#pragma unroll
    for (int h = 0; h < kCountX; ++h) {
      const int row = h / 2 * L::kPartN + warp * 16 + lane / 4 + h % 2 * 8;
      x_[h] = of_steps(L::kSwapped ? scales.b[kIsFine ? row : h] : scales.a[row]);
    }
#pragma unroll
    for (int j = 0; j < kScalesY * kCountY; ++j) {
      y_[j] = of_steps(L::kSwapped ? scales.a[j / 2 * 8 + lane % 4 * 2 + j % 2] : scales.b[j]);
    }
  }

  // For accumulator i of a part.
  FP8_DEVICE float of(int part, int i) const {
    static_assert(kSteps == 1);
    return product(0, index_of(part, i));
  }

  // One step's, multiplied out.
  struct Products {
    float value[kCountX * kCountY];

    FP8_DEVICE float of(int part, int i) const { return value[index_of(part, i)]; }
  };

  // The compiler cannot put this off until the promotion.
  FP8_DEVICE Products multiply(int step) const {
    Products products;
#pragma unroll
    for (int i = 0; i < kCountX * kCountY; ++i) products.value[i] = opaque_float(product(step, i));
    return products;
  }

 private:
  static FP8_DEVICE int index_of(int part, int i) {
    const int x = !L::kSwapped ? i / 2 % 2 : kIsFine ? 2 * part + i / 2 % 2 : part;
    return x * kCountY + (L::kSwapped ? i / 4 * 2 + i % 2 : (part * L::kPartAcc + i) / kRun);
  }

  FP8_DEVICE float product(int step, int index) const {
    const float of_x = x_[index / kCountY].value[step];
    return kScalesY ? of_x * y_[index % kCountY].value[step] : of_x;
  }

  struct Steps {
    float value[kSteps];
  };
  Steps x_[kCountX], y_[kCountY];
};

}  // namespace fp8::hopper
