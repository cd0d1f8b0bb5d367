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

// An int4 weight is (code - zero_point) * scale. The scale keeps 20 bits, so that product is exact
// in fp32. As an int32 it is such an fp32 with the zero point in the four bits that are left.
struct Int4Group {
  float scale;
  uint32_t zero_point;

  static FP8_INLINE Int4Group of(uint32_t bits, Type type) {
    return {float_from(bits & ~15u), type == Type::int32 ? bits & 15 : 8};
  }
};

// What 4-bit weights are rounded to, against an `a` of this type.
FP8_INLINE constexpr Type half_for(Type a) { return a == Type::fp16 ? a : Type::bf16; }

}  // namespace fp8
