// Division by a number that the host knows, as a multiplication. GPUs have no integer divider.
#pragma once

#include "core/basics.h"

namespace fp8 {

struct FastDivisor {
  uint32_t value = 1;
  uint32_t multiplier = 1;
  int shift = 0;

  FastDivisor() = default;
  // Granlund and Montgomery's round-up method, which is exact for every 32-bit dividend.
  FP8_INLINE explicit FastDivisor(uint32_t divisor) : value(divisor) {
    while (uint64_t(1) << shift < divisor) ++shift;
    multiplier = (((uint64_t(1) << shift) - divisor) << 32) / divisor + 1;
  }

  FP8_INLINE uint32_t divide(uint32_t x) const {
    return ((uint64_t(x) * multiplier >> 32) + x) >> shift;
  }
};

}  // namespace fp8
