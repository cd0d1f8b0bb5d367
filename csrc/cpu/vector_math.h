// The functions that activations and softmax need.
#pragma once

#include "core/basics.h"

namespace fp8::cpu {

// The compiler vectorises loops over these, which it cannot do with libm's.
struct VectorMath {
  static FP8_INLINE float reciprocal(float x) { return 1 / x; }

  // The clamp gives 0 below 2^-126 and infinity from 2^128 on.
  static FP8_INLINE float exp2(float x) {
    constexpr float kRounder = 0x1.8p23f;
    x = x < -127 ? -127 : x > 128 ? 128 : x;
    const float rounded = x + kRounder, y = (x - (rounded - kRounder)) * 0.693147181f;
    // Taylor's series for e^y, with |y| at most ln(2) / 2.
    float series = ((y * (1.f / 5040) + 1.f / 720) * y + 1.f / 120) * y + 1.f / 24;
    series = (((series * y + 1.f / 6) * y + 0.5f) * y + 1) * y + 1;
    return series * float_from((bits_of(rounded) + 127) << 23);
  }
};

}  // namespace fp8::cpu
