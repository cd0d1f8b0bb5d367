// Exact widening of 8-bit codes by bit manipulation, for cards and formats with no instruction.
#pragma once

#include "hip/arch/platform.h"

namespace fp8 {

// Widens the low or the high two of four codes to a pair of fp16 values.
template <Type kType, bool kHigh>
FP8_DEVICE uint32_t software_to_fp16(uint32_t codes) {
  // Each code in the top byte of its half, where its sign is already in place.
  const uint32_t top = permute_bytes<kHigh ? 0x3424 : 0x1404>(codes, 0);
  if constexpr (kType == Type::e5m2) {
    return top;
  } else if constexpr (kType == Type::e4m3fn) {
    // An fp16 is the sign, a bit that is set for NaN alone, and the code's other seven bits. Its
    // two bytes are made for all four codes at once, so the two calls share that work.
    constexpr uint32_t kTops = 0x80808080;
    const uint32_t magnitudes = codes & ~kTops;
    const uint32_t marked = ((magnitudes + 0x01010101) & kTops) | magnitudes;
    const uint32_t rotated = marked >> 1 | marked << 31;
    const uint32_t high = (codes & kTops) | (rotated & ~kTops), low = rotated & kTops;
    // Multiplying by 2^8 corrects the bias and makes subnormal codes normal.
    return multiply_fp16(permute_bytes<kHigh ? 0x7261 : 0x5043>(low, high), 0x5c005c00);
  } else if constexpr (kType == Type::e4m3fnuz) {
    const uint32_t magnitude = (top & 0x7f007f00) >> 1;
    const uint32_t sign = top & 0x80008000;
    // Adding carries into bit 14 from every magnitude but zero.
    const uint32_t nan = ((sign >> 1 & ~(magnitude + 0x3f803f80)) >> 14) * 0x7e00;
    return multiply_fp16(sign | magnitude | nan, 0x58005800);
  } else if constexpr (kType == Type::e5m2fnuz) {
    return pack_exact_fp16(decode(top >> 8 & 255, format_of(kType)),
                           decode(top >> 24, format_of(kType)));
  } else {
    static_assert(kType == Type::int8);
    return pack_exact_fp16(float(int8_t(top >> 8)), float(int8_t(top >> 24)));
  }
}

// Rewrites four e4m3fn codes as the e4m3fnuz codes of half their values. Only -0 and NaN change.
// With `ones` of 0 none does, which lets a kernel take either encoding without a branch.
FP8_DEVICE uint32_t halve_to_fnuz(uint32_t codes, uint32_t ones = 0x01010101) {
  const uint32_t magnitude = codes & 0x7f7f7f7f;
  const uint32_t is_nan = (magnitude + ones) >> 7 & 0x01010101;
  const uint32_t sign_unless_zero = codes & (magnitude + (0x80808080 - ones)) & 0x80808080;
  return (magnitude + is_nan) | sign_unless_zero;
}

}  // namespace fp8
