// Applies fp32 scales along K with no second set of accumulators, and so no promotion.
//
// A scale is a power of two times a rest. The power goes into the widened b, which is exact in
// bf16. The accumulators count in units of the rest, and are rescaled when that changes.
#pragma once

#include "hopper/group_scales.h"
#include "hopper/wgmma.h"

namespace fp8::hopper {

// Those of a lane's two rows of b.
class Rescaler {
  // Every 8-bit code times such a power is exact. What lies beyond stays in the rest.
  static constexpr int kLeastExponent = 127 - 116, kMostExponent = 127 + 112;

 public:
  // In bf16, one for each row.
  FP8_DEVICE uint32_t powers() const { return powers_; }

  // Starts a block. Returns what brings the accumulators into its units.
  FP8_DEVICE Float2 advance(const auto& scales) {
    uint32_t power[2];
    float ratio[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const uint32_t bits = scales.template of<uint32_t>(0, h);
      const int exponent = lesser(greater<int>(bits >> 23 & 255, kLeastExponent), kMostExponent);
      const bool is_zero = float_from(bits) == 0;
      const float unit = is_zero ? unit_[h] : float_from(bits) * float_from((254 - exponent) << 23);
      power[h] = is_zero ? 0 : exponent << 7;
      ratio[h] = unit == unit_[h] ? 1 : __fdividef(unit_[h], unit);
      unit_[h] = unit;
    }
    powers_ = power[0] | power[1] << 16;
    return {ratio[0], ratio[1]};
  }

  // What brings the accumulators back to units of 1.
  FP8_DEVICE Float2 units() const { return {unit_[0], unit_[1]}; }

  template <int kCount>
  static FP8_DEVICE void rescale(float (&acc)[kCount], Float2 of_rows) {
    pin(acc);
#pragma unroll
    for (int i = 0; i < kCount; ++i) acc[i] *= i / 2 % 2 ? of_rows.y : of_rows.x;
  }

 private:
  float unit_[2] = {1, 1};
  uint32_t powers_ = 0;
};

}  // namespace fp8::hopper
