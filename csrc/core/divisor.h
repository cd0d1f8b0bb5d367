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
  FP8_INLINE Divisor(float value, float rounded_reciprocal)
      : divisor(value), reciprocal(rounded_reciprocal) {}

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

  // For a magnitude so small that its remainder may underflow.
  FP8_INLINE float divide_tiny(float x) const {
    const bool is_tiny = x < 0x1p-64f;
    return divide(x * (is_tiny ? 0x1p64f : 1)) * (is_tiny ? 0x1p-64f : 1);
  }
};

// For a divisor of any size: a power of two brings it, and each dividend, into Divisor's range.
class ScaledDivisor {
 public:
  ScaledDivisor() = default;
  FP8_INLINE explicit ScaledDivisor(float value)
      : factor_(factor_for(value)), scaled_(value * factor_) {}

  // `invert` rounds correctly, but need do so only within Divisor's range.
  template <class Invert>
  FP8_INLINE ScaledDivisor(float value, Invert invert)
      : factor_(factor_for(value)), scaled_(value * factor_, invert(value * factor_)) {}

  // An infinite quotient gives NaN.
  FP8_INLINE float divide_finite(float x) const { return scaled_.divide(x * factor_); }

  FP8_INLINE float divide(float x) const {
    const float corrected = divide_finite(x);
    return corrected == corrected ? corrected : x * factor_ * scaled_.reciprocal;
  }

 private:
  static FP8_INLINE float factor_for(float value) {
    const float magnitude = __builtin_fabsf(value);
    return magnitude < 0x1p-64f ? 0x1p64f : magnitude > 0x1p64f ? 0x1p-64f : 1;
  }

  float factor_;
  Divisor scaled_;
};

}  // namespace fp8
