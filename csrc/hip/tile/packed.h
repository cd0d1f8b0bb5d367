// A few consecutive elements of a row, as they lie in memory.
#pragma once

#include <type_traits>

#include "hip/arch/platform.h"

namespace fp8 {

// Lets a rolled loop step through an array, which a run-time index would move out of registers.
template <class T, int kCount>
FP8_DEVICE void shift_down(T (&items)[kCount]) {
#pragma unroll
  for (int i = 1; i < kCount; ++i) items[i - 1] = items[i];
}

// The FP8 type that a family's epilogues write from unrolled code.
template <class Arch>
constexpr Type kNativeFp8 = is_fp8(Arch::kE4m3) ? Arch::kE4m3 : Type::e4m3fn;

template <Type kType>
FP8_DEVICE uint32_t pack_pair(float x, float y) {
  return kType == Type::bf16 ? pack_bf16(x, y) : pack_fp16(x, y);
}

template <Type kType>
FP8_DEVICE Float2 unpack_pair(uint32_t pair) {
  if constexpr (kType == Type::fp16) return unpack_fp16(pair);
  return {float_from(pair << 16), float_from(pair & 0xffff0000)};
}

template <Type kType, int kCount>
struct Packed {
  static constexpr int kBytes = kCount * size_of(kType), kWords = ceil_div(kBytes, 4);
  static constexpr int kAlignment = lesser<int>(kBytes, sizeof(Vec128));
  using Scalar =
      std::conditional_t<kBytes == 1, uint8_t, std::conditional_t<kBytes == 2, uint16_t, uint32_t>>;

  uint32_t word[kWords];

  // FP8 saturates.
  template <class Arch>
  static FP8_DEVICE Packed round(const float* x) {
    Packed packed = {};
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kType == Type::fp32) {
        packed.word[i] = bits_of(x[i]);
      } else if constexpr (is_half(kType)) {
        packed.word[i] = pack_pair<kType>(x[2 * i], x[2 * i + 1]);
      } else if constexpr (Arch::converts(kType) && kCount >= 4) {
        packed.word[i] = Arch::template from_fp32<kType, true>(x + 4 * i);
      } else {
#pragma unroll
        for (int j = 0; j < lesser(kCount, 4); ++j)
          packed.word[i] |= encode(x[4 * i + j], format_of(kType), true) << 8 * j;
      }
    }
    return packed;
  }

  FP8_DEVICE float operator[](int i) const {
    if constexpr (kType == Type::fp32) {
      return float_from(word[i]);
    } else {
      const Float2 pair = unpack_pair<kType>(word[i / 2]);
      return i % 2 ? pair.y : pair.x;
    }
  }

  static FP8_DEVICE Packed load(const void* address) {
    if constexpr (kBytes <= 4) {
      return {*static_cast<const Scalar*>(address)};
    } else if constexpr (kBytes == 8) {
      return bit_cast<Packed>(load64(address));
    } else {
      Packed packed;
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        const Vec128 vec = load128(static_cast<const uint32_t*>(address) + i);
#pragma unroll
        for (int j = 0; j < 4; ++j) packed.word[i + j] = vec.word[j];
      }
      return packed;
    }
  }

  FP8_DEVICE void store(void* address) const {
    if constexpr (kBytes <= 4) {
      *static_cast<Scalar*>(address) = word[0];
    } else if constexpr (kBytes == 8) {
      store64(address, {word[0], word[1]});
    } else {
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        store128(static_cast<uint32_t*>(address) + i,
                 {word[i], word[i + 1], word[i + 2], word[i + 3]});
      }
    }
  }
};

// Stores the first `count` of some consecutive values in an output of any type and strides, as one
// vector if they are whole and aligned. Callers run it in a rolled loop, to have one copy of it.
template <class Arch, int kCount>
FP8_DEVICE void store_any(const Matrix& out, char* address, int count, float (&x)[kCount]) {
  const auto next = [&] {
    const float first = x[0];
    shift_down(x);
    return first;
  };
  if (count < kCount || out.column_stride != 1 ||
      reinterpret_cast<uintptr_t>(address) & (kCount * size_of(out.type) - 1)) {
#pragma unroll 1
    for (int i = 0; i < lesser(count, kCount); ++i)
      store_value(address, i * out.column_stride, out.type, next(), true);
  } else if (out.type == Type::bf16) {
    Packed<Type::bf16, kCount>::template round<Arch>(x).store(address);
  } else if (out.type == Type::fp16) {
    Packed<Type::fp16, kCount>::template round<Arch>(x).store(address);
  } else if (out.type == Type::fp32) {
    Packed<Type::fp32, kCount>::template round<Arch>(x).store(address);
  } else {
    Packed<Type::int8, kCount> codes = {};
#pragma unroll 1
    for (int i = 0; i < kCount; ++i)
      codes.word[0] |= encode(next(), format_of(out.type), true) << 8 * i;
    codes.store(address);
  }
}

}  // namespace fp8
