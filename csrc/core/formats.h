// Exact conversions between the element types' codes and fp32.
// The conversions have no branches, so that CPU compilers vectorise loops over them.
#pragma once

#include "core/types.h"

namespace fp8 {

constexpr uint32_t kMagnitudeMask = 0x7fffffff;
constexpr uint32_t kInfinityBits = 0x7f800000;
constexpr uint32_t kNanBits = 0x7fc00000;

// A float format narrower than fp32: the FP8 types and fp16.
struct Format {
  int mantissa_bits;
  int bias;
  uint32_t sign_bit;
  uint32_t largest;  // The code of the largest finite value. The next is infinity, or else NaN.
  uint32_t nan;

  // FNUZ has one zero, and spends the code of -0 on NaN.
  FP8_INLINE constexpr bool is_fnuz() const { return nan == sign_bit; }
  FP8_INLINE constexpr int dropped_bits() const { return 23 - mantissa_bits; }
  FP8_INLINE constexpr int smallest_exponent() const { return 1 - bias - mantissa_bits; }
  FP8_INLINE constexpr uint32_t rebias() const { return uint32_t(127 - bias) << 23; }
};

FP8_INLINE constexpr Format format_of(Type type) {
  return type == Type::e4m3fn     ? Format{3, 7, 0x80, 0x7e, 0x7f}
         : type == Type::e5m2     ? Format{2, 15, 0x80, 0x7b, 0x7e}
         : type == Type::e4m3fnuz ? Format{3, 8, 0x80, 0x7f, 0x80}
         : type == Type::e5m2fnuz ? Format{2, 16, 0x80, 0x7f, 0x80}
                                  : Format{10, 15, 0x8000, 0x7bff, 0x7e00};
}

FP8_INLINE float power_of_two(int exponent) { return float_from(uint32_t(127 + exponent) << 23); }

FP8_INLINE float decode(uint32_t code, Format format) {
  const uint32_t magnitude = code & (format.sign_bit - 1);
  const uint32_t normal = (magnitude << format.dropped_bits()) + format.rebias();
  const float subnormal = float(int(magnitude)) * power_of_two(format.smallest_exponent());
  uint32_t bits = magnitude >> format.mantissa_bits ? normal : bits_of(subnormal);
  bits = magnitude > format.largest + 1 ? kNanBits : bits;
  bits = magnitude == format.largest + 1 ? kInfinityBits : bits;
  bits = (format.is_fnuz() ? code : magnitude) == format.nan ? kNanBits : bits;
  return float_from(bits | (code & format.sign_bit ? ~kMagnitudeMask : 0));
}

FP8_INLINE float largest_value(Type type) {
  return decode(format_of(type).largest, format_of(type));
}

// Completes the code of `value` from its rounded magnitude, which may be out of range.
FP8_INLINE uint32_t finish_code(float value, uint32_t magnitude, Format format, bool saturate) {
  uint32_t code = lesser(magnitude, format.largest + !saturate);
  code = (bits_of(value) & kMagnitudeMask) > kInfinityBits ? format.nan : code;
  const uint32_t sign = int32_t(bits_of(value)) < 0 ? format.sign_bit : 0;
  return code | (code == 0 ? (format.is_fnuz() ? 0 : sign) : sign);
}

// Rounds to nearest, ties to even.
FP8_INLINE uint32_t encode(float value, Format format, bool saturate) {
  const uint32_t bits = bits_of(value) & kMagnitudeMask;
  const int dropped = format.dropped_bits();
  const uint32_t half = (1u << (dropped - 1)) - 1 + (bits >> dropped & 1);
  const uint32_t normal = (bits + half - format.rebias()) >> dropped;
  // The last place of `anchor` is the format's smallest value, so the fp32 adder does the rounding.
  const float anchor = power_of_two(format.smallest_exponent() + 23);
  const uint32_t subnormal = bits_of(float_from(bits) + anchor) - bits_of(anchor);
  const bool is_subnormal = bits < format.rebias() + (1u << 23);
  return finish_code(value, is_subnormal ? subnormal : normal, format, saturate);
}

// Rounds away from zero with a probability equal to the dropped fraction. FP8 only.
FP8_INLINE uint32_t encode_stochastic(float value, Format format, bool saturate, uint32_t random) {
  const uint32_t bits = bits_of(value) & kMagnitudeMask;
  const uint32_t smallest_normal = format.rebias() + (1u << 23);
  const int dropped = format.dropped_bits();
  const uint32_t normal = (bits + (random >> (32 - dropped)) - format.rebias()) >> dropped;
  const int32_t fixed_point = int32_t(float_from(lesser(bits, smallest_normal)) *
                                      power_of_two(24 - format.smallest_exponent()));
  const uint32_t subnormal = (fixed_point + (random >> 8)) >> 24;
  return finish_code(value, bits < smallest_normal ? subnormal : normal, format, saturate);
}

FP8_INLINE float decode_bf16(uint32_t code) { return float_from(code << 16); }

FP8_INLINE uint32_t encode_bf16(float value) {
  const uint32_t bits = bits_of(value);
  const uint32_t rounded = bits + 0x7fff + (bits >> 16 & 1);
  return ((bits & kMagnitudeMask) > kInfinityBits ? bits | kNanBits : rounded) >> 16;
}

FP8_INLINE float decode_e8m0(uint32_t code) {
  // Code 0 is 2^-127, a subnormal in fp32, and code 255 is NaN: both set the top mantissa bit.
  return float_from(code << 23 | (code == 0 || code == 255 ? 1u << 22 : 0));
}

// `value` is a power of two, or not finite.
FP8_INLINE uint32_t encode_e8m0(float value) { return bits_of(value) >> 23 & 255; }

// Reads an element of a type that scales, biases and addends may have.
FP8_INLINE float load_factor(const void* data, int64_t index, Type type) {
  if (type == Type::fp32) return static_cast<const float*>(data)[index];
  if (type == Type::e8m0) return decode_e8m0(static_cast<const uint8_t*>(data)[index]);
  const uint32_t code = static_cast<const uint16_t*>(data)[index];
  return type == Type::bf16 ? decode_bf16(code) : decode(code, format_of(Type::fp16));
}

// Reads an element of any type but int32 and int64.
FP8_INLINE float load_value(const void* data, int64_t index, Type type) {
  if (is_fp8(type)) return decode(static_cast<const uint8_t*>(data)[index], format_of(type));
  if (type == Type::int8) return static_cast<const int8_t*>(data)[index];
  return load_factor(data, index, type);
}

// Reads an element of int32 or int64.
FP8_INLINE int64_t load_integer(const void* data, int64_t index, Type type) {
  return type == Type::int32 ? static_cast<const int32_t*>(data)[index]
                             : static_cast<const int64_t*>(data)[index];
}

// Writes an element of a wide or FP8 type. Only FP8 saturates.
FP8_INLINE void store_value(void* data, int64_t index, Type type, float value, bool saturate) {
  if (type == Type::fp32) {
    static_cast<float*>(data)[index] = value;
  } else if (type == Type::bf16) {
    static_cast<uint16_t*>(data)[index] = encode_bf16(value);
  } else if (type == Type::fp16) {
    static_cast<uint16_t*>(data)[index] = encode(value, format_of(Type::fp16), false);
  } else {
    static_cast<uint8_t*>(data)[index] = encode(value, format_of(type), saturate);
  }
}

}  // namespace fp8
