// The element types.
#pragma once

#include "core/basics.h"

namespace fp8 {

enum class Type : uint8_t {
  e4m3fn,
  e5m2,
  e4m3fnuz,
  e5m2fnuz,
  int8,
  fp16,
  bf16,
  fp32,
  e8m0,
  int32,
  int64,
  // Two codes in each byte, the first in its low half. A matrix of them counts bytes.
  e2m1,
  int4,
  other,
};

// As a kernel's template argument: whichever type the call has, chosen by a uniform branch.
constexpr Type kAnyType = Type::other;

struct TypeInfo {
  const char* name;
  int bits;
};

// In the order of Type.
inline constexpr TypeInfo kTypes[] = {
    {"e4m3fn", 8}, {"e5m2", 8},  {"e4m3fnuz", 8}, {"e5m2fnuz", 8}, {"int8", 8},
    {"fp16", 16},  {"bf16", 16}, {"fp32", 32},    {"e8m0", 8},     {"int32", 32},
    {"int64", 64}, {"e2m1", 4},  {"int4", 4},     {"other", 0},
};

constexpr const char* name_of(Type type) { return kTypes[int(type)].name; }
constexpr int width_of(Type type) { return kTypes[int(type)].bits; }

FP8_INLINE constexpr bool is_fp8(Type type) { return type <= Type::e5m2fnuz; }
FP8_INLINE constexpr bool is_fnuz(Type type) {
  return type == Type::e4m3fnuz || type == Type::e5m2fnuz;
}
FP8_INLINE constexpr bool is_four_bit(Type type) {
  return type == Type::e2m1 || type == Type::int4;
}
FP8_INLINE constexpr bool is_half(Type type) { return type == Type::fp16 || type == Type::bf16; }
FP8_INLINE constexpr bool is_wide(Type type) { return is_half(type) || type == Type::fp32; }

// Each type's bytes in one nibble, so that a kernel looks a size up without reading memory.
constexpr uint64_t kSizeNibbles = [] {
  uint64_t nibbles = 0;
  for (int i = 0; i <= int(Type::other); ++i)
    nibbles |= uint64_t(ceil_div(kTypes[i].bits, 8)) << 4 * i;
  return nibbles;
}();

FP8_INLINE constexpr int size_of(Type type) { return kSizeNibbles >> 4 * int(type) & 15; }

}  // namespace fp8
