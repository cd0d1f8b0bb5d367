// What a Hopper kernel multiplies: the types that wgmma takes, and those of b in memory.
#pragma once

#include <type_traits>

#include "core/features.h"

namespace fp8::hopper {

// wgmma keeps about 14 bits of an FP8 sum, so by default each step's sum is added to fp32 apart.
// That is also when scales along K are applied: `scale` has one of b for each block of 128 rows,
// and `fine` one for each row.
enum class Promotion { none, add, scale, fine };

// wgmma reads both operands from shared memory.
template <Type kA, Type kB = kA>
struct Direct {
  static constexpr Type kTypeA = kA, kTypeB = kB;
  static constexpr int kBitsB = width_of(kB);
  static constexpr bool kWidens = false, kHasGroupScales = false;
  static constexpr bool kTransposesA = false, kTransposesB = false, kIsSkinny = false;
  static constexpr const char* kNameB = name_of(kB);
  static constexpr Capabilities kCapabilities = {{kA}, {kB}};
  using Accumulator = std::conditional_t<kA == Type::int8, int, float>;
};

// 16-bit wgmma can also read an operand that runs along M or N, as backward products have them.
template <Type kHalf, bool kBoth>
struct Transposed : Direct<kHalf> {
  static constexpr bool kTransposesA = kBoth, kTransposesB = true;
  static constexpr Capabilities kCapabilities = {
      .a = {kHalf},
      .b = {kHalf},
      .required = {Feature::transposed_b, kBoth ? Feature::transposed_a : Feature::row_major_b}};
};

// The others widen b in registers, to the 16 bits of a.
template <Type kHalf>
struct WidenedE4m3 : Direct<kHalf> {
  static constexpr int kBitsB = 8;
  static constexpr bool kWidens = true;
  static constexpr Type kFrom = Type::e4m3fn;
  static constexpr const char* kNameB = name_of(kFrom);
  static constexpr Capabilities kCapabilities = {{kHalf}, {kFrom}};
};

inline constexpr Types kEveryByte = kEveryFp8 | Types{Type::int8};

template <Type kHalf>
struct WidenedAny : WidenedE4m3<kHalf> {
  static constexpr Type kFrom = kAnyType;
  static constexpr const char* kNameB = "any";
  static constexpr Capabilities kCapabilities = {{kHalf}, kEveryByte};

  static Matrix group_scales(const Problem&) { return {}; }
};

// It also applies b's scales along K, MX or fp32, if it has them. fp16 lacks their range.
struct WidenedMx : WidenedAny<Type::bf16> {
  static constexpr bool kHasGroupScales = true;
  static constexpr const char* kNameB = "anymx";
  static constexpr Capabilities kCapabilities = {
      {Type::bf16}, kEveryByte, {Feature::mx_scales, Feature::block_scales, Feature::fine_scales}};

  static Matrix group_scales(const Problem& problem) {
    return problem.b.scale.column_stride ? problem.b.scale : Matrix();
  }
};

template <Type kHalf>
struct WidenedFourBit : WidenedAny<kHalf> {
  static constexpr int kBitsB = 4;
  static constexpr bool kHasGroupScales = true;
  static constexpr const char* kNameB = "4bit";
  static constexpr Capabilities kCapabilities = {{kHalf}, kEveryFourBit};

  static Matrix group_scales(const Problem& problem) { return problem.group_scales; }
};

// The same on mma.sync, for a few rows of a.
template <Type kHalf>
struct SkinnyFourBit : WidenedFourBit<kHalf> {
  static constexpr bool kIsSkinny = true;
};

}  // namespace fp8::hopper
