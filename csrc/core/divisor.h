// Division of many numbers by one.
#pragma once

#include "core/basics.h"

namespace fp8 {

// Correctly rounded, for three operations instead of a dozen: a quotient by the rounded reciprocal,
// corrected once by its exact remainder.
struct Divisor {
  float divisor, reciprocal;

  Divisor() = default;
  FP8_INLINE explicit Divisor(float value) : divisor(value), reciprocal(1 / value) {}

  // Whether no step can underflow or overflow in a quotient that FP8 can hold.
  FP8_INLINE bool is_in_range() const { return divisor >= 0x1p-60f && divisor <= 0x1p60f; }
  // A given scale does not bound the quotient, so then the dividend must be bounded.
  FP8_INLINE bool is_exact_up_to(uint32_t amax_bits) const {
    return is_in_range() && amax_bits <= bits_of(0x1p66f);
  }

  FP8_INLINE float divide(float x) const {
    const float quotient = x * reciprocal;
    // This order keeps -0.
    return __builtin_fmaf(-__builtin_fmaf(quotient, divisor, -x), reciprocal, quotient);
  }
};

// For a divisor of any size: a power of two brings it, and each dividend, into Divisor's range.
class ScaledDivisor {
 public:
  ScaledDivisor() = default;
  FP8_INLINE explicit ScaledDivisor(float value)
      : factor_(__builtin_fabsf(value) < 0x1p-64f  ? 0x1p64f
                : __builtin_fabsf(value) > 0x1p64f ? 0x1p-64f
                                                   : 1),
        scaled_(value * factor_) {}

  // An infinite quotient gives NaN.
  FP8_INLINE float divide_finite(float x) const { return scaled_.divide(x * factor_); }

  FP8_INLINE float divide(float x) const {
    const float corrected = divide_finite(x);
    return corrected == corrected ? corrected : x * factor_ * scaled_.reciprocal;
  }

 private:
  float factor_;
  Divisor scaled_;
};

}  // namespace fp8
