// 4-bit weights. Each is dequantised by the scale of its group along K, and rounded to 16 bits.
#pragma once

#include "core/formats.h"

namespace fp8 {

// A group has a power of two of elements, and at least this many.
constexpr int kLeastGroup = 16;

// By the three low bits of a code. The fourth is the sign.
FP8_INLINE constexpr float e2m1_magnitude(int code) {
  return code < 4 ? code * .5f : code < 7 ? code - 2 : 6;
}

// The bits of a group's scale. Kernels decode them later, so that nothing waits for the load.
FP8_INLINE uint32_t load_group_scale(const void* address, int bytes) {
  if (bytes == 1) return *static_cast<const uint8_t*>(address);
  if (bytes == 2) return *static_cast<const uint16_t*>(address);
  return *static_cast<const uint32_t*>(address);
}

// An int4 weight is (code - zero_point) * scale. The scale keeps 20 bits, so that product is exact
// in fp32. As an int32 it is such an fp32 with the zero point in the four bits that are left.
struct Int4Group {
  float scale;
  uint32_t zero_point;

  // `from_fp16` is the value that `bits` would have in that type.
  static FP8_INLINE Int4Group of(uint32_t bits, Type type, float from_fp16) {
    const uint32_t scale = type == Type::fp16   ? bits_of(from_fp16)
                           : type == Type::bf16 ? bits << 16
                                                : bits & ~15u;
    return {float_from(scale), type == Type::int32 ? bits & 15 : 8};
  }
};

// What 4-bit weights are rounded to, against an `a` of this type.
FP8_INLINE constexpr Type half_for(Type a) { return a == Type::fp16 ? a : Type::bf16; }

}  // namespace fp8
