// Arithmetic on two 16-bit numbers in a word, and short ways to make them from two codes.
#pragma once

#include "hip/tile/packed.h"

namespace fp8::hopper {

template <Type kType>
struct Pairs {
  static constexpr bool kIsBf16 = kType == Type::bf16;
  static constexpr int kMantissaBits = kIsBf16 ? 7 : 10, kBias = kIsBf16 ? 127 : 15;

  template <int kExponent>
  static constexpr uint32_t kPowerOfTwo = ((kExponent + kBias) << kMantissaBits) * 0x10001u;
  static constexpr uint32_t kOne = kPowerOfTwo<0>, kSigns = 0x80008000;
  // An integer in the low bits of this makes a number that exceeds it by so much.
  static constexpr uint32_t kIntegerBase = kPowerOfTwo<kMantissaBits>;
  static constexpr uint32_t kE2m1Gain = kPowerOfTwo<kBias - 1>;

  static FP8_DEVICE uint32_t multiply(uint32_t x, uint32_t y) {
    if constexpr (!kIsBf16) return multiply_fp16(x, y);
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
    return x;
  }

  static FP8_DEVICE uint32_t multiply_add(uint32_t x, uint32_t y, uint32_t z) {
    if constexpr (kIsBf16) {
      asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
    } else {
      asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
    }
    return x;
  }

  static FP8_DEVICE uint32_t subtract(uint32_t x, uint32_t y) {
    if constexpr (kIsBf16) {
      asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
    } else {
      asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
    }
    return x;
  }

  // An operand can name a half of its register, so this is mostly free.
  static FP8_DEVICE uint32_t twice(uint32_t pair, bool is_high) {
    if (is_high) {
      asm("{.reg .b16 x, y; mov.b32 {x, y}, %0; mov.b32 %0, {y, y};}" : "+r"(pair));
    } else {
      asm("{.reg .b16 x, y; mov.b32 {x, y}, %0; mov.b32 %0, {x, x};}" : "+r"(pair));
    }
    return pair;
  }

  static FP8_DEVICE uint32_t sign_extended(uint32_t codes) {
    asm("prmt.b32 %0, %0, 0, 0x9180;" : "+r"(codes));
    return codes;
  }

  // A magnitude's bits go to the bottom of the exponent and the top of the mantissa. Multiplying
  // corrects the bias, and makes subnormal codes normal.
  template <Type kFrom>
  static FP8_DEVICE uint32_t from_finite_fnuz(uint32_t extended) {
    constexpr bool kIsE4m3 = kFrom == Type::e4m3fnuz;
    constexpr int kShift = kMantissaBits - (kIsE4m3 ? 3 : 2);
    return multiply(extended << kShift & (kSigns | 0x7f007f << kShift),
                    kPowerOfTwo<kBias - (kIsE4m3 ? 8 : 16)>);
  }

  // The same, but the caller multiplies by kE2m1Gain. 4-bit codes come in the first byte of each
  // half.
  static FP8_DEVICE uint32_t tiny_from_e2m1(uint32_t codes, bool is_high = false) {
    const int place = 4 * is_high;
    const uint32_t apart = codes & 0x000f000f << place;
    if constexpr (kIsBf16) return apart * (0x1040 >> place) & 0x81c081c0;
    return (apart << (9 - place) | apart << (12 - place)) & 0x8e008e00;
  }

  static FP8_DEVICE uint32_t biased_from_int4(uint32_t codes) {
    return masked_xor(codes, 0x000f000f, kIntegerBase);
  }

  // bf16 has room for seven bits, so the eighth is subtracted.
  static FP8_DEVICE uint32_t from_int8(uint32_t codes) {
    constexpr uint32_t kByteSigns = 0x00800080;
    const uint32_t apart = sign_extended(codes);
    if constexpr (kIsBf16)
      return subtract(masked_xor(apart, 0x007f007f, kIntegerBase),
                      masked_xor(apart, kByteSigns, kIntegerBase));
    return subtract(masked_xor(apart, 0x00ff00ff, kIntegerBase | kByteSigns),
                    kIntegerBase | kByteSigns);
  }

  // From a code in each half. Code 0 is subnormal, and adding 0 times infinity makes code 255 NaN.
  static FP8_DEVICE uint32_t from_e8m0(uint32_t codes) {
    static_assert(kIsBf16);
    const uint32_t pair = max_of_halves(codes << kMantissaBits, 0x00400040);
    return multiply_add(pair, 0, pair);
  }

 private:
  // The compiler would make two instructions of it.
  static FP8_DEVICE uint32_t masked_xor(uint32_t x, uint32_t mask, uint32_t bits) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(x) : "r"(mask), "r"(bits));
    return x;
  }
};

}  // namespace fp8::hopper
