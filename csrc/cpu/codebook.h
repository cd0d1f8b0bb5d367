// The sixteen values that the 4-bit codes of one group stand for, as a lookup table in registers.
#pragma once

#include "core/four_bit.h"
#include "cpu/simd.h"

namespace fp8::cpu {

// Consecutive elements, as many as the smallest group has.
struct Sixteen {
  static constexpr int kVectors = kLeastGroup / kLanes;
  Floats vectors[kVectors];
};

template <Type kHalf>
FP8_INLINE Floats rounded(Floats x) {
  if constexpr (kHalf == Type::bf16) {
    const Words bits = Words(x), nearest = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
    return x == x ? Floats(nearest) : x;
  } else {
    return rounded_to_fp16(x);
  }
}

// `of` rounds the values to kHalf. `look_up` reads sixteen codes out of eight bytes.
template <Type kHalf>
struct Codebook;

#if defined(__AVX2__) && !defined(__AVX512BW__)

// AVX2's only shuffle with sixteen entries is of bytes, so each byte of the values has a table.
template <Type kHalf>
struct Codebook {
  __m128i low_bytes, high_bytes;

  static FP8_INLINE Codebook of(const Sixteen& values) {
    const auto [first, second] = values.vectors;
    const auto top = [](Floats x) { return __m256i(Words(rounded<Type::bf16>(x)) >> 16); };
    const __m256i halves =
        kHalf == Type::fp16
            ? __m256i(to_fp16(first, second))
            : _mm256_permute4x64_epi64(_mm256_packus_epi32(top(first), top(second)), 0xd8);
    const __m128i apart = _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
    const __m256i bytes =
        _mm256_permute4x64_epi64(_mm256_shuffle_epi8(halves, _mm256_set_m128i(apart, apart)), 0xd8);
    return {_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1)};
  }

  FP8_INLINE Sixteen look_up(uint64_t packed) const {
    const __m256i bytes = _mm256_set1_epi64x(packed);
    const __m256i nibbles =
        _mm256_unpacklo_epi8(bytes, _mm256_srli_epi16(bytes, 4)) & _mm256_set1_epi8(15);
    // fp16 is converted in order. For bf16, word i holds elements i and i + 8.
    const __m256i order = kHalf == Type::fp16
                              ? _mm256_set_epi64x(0, 0x0f0e0d0c0b0a0908, 0, 0x0706050403020100)
                              : _mm256_set_epi64x(0, 0x0f070e060d050c04, 0, 0x0b030a0209010800);
    const __m256i codes = _mm256_shuffle_epi8(nibbles, order);
    const __m256i halves =
        _mm256_unpacklo_epi8(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(low_bytes), codes),
                             _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(high_bytes), codes));
    const Run run = kHalf == Type::fp16
                        ? from_fp16(Halves(halves))
                        : Run{Floats(Words(halves) << 16), Floats(Words(halves) & 0xffff0000)};
    return {run.low, run.high};
  }
};

#else

template <Type kHalf>
struct Codebook {
  Sixteen values;

  static FP8_INLINE Codebook of(Sixteen values) {
    for (Floats& each : values.vectors) each = rounded<kHalf>(each);
    return {values};
  }

  FP8_INLINE Sixteen look_up(uint64_t packed) const {
#ifdef __AVX512BW__
    // The shuffle reads only the four low bits of each word.
    const __m512i pairs = _mm512_cvtepu8_epi64(_mm_cvtsi64_si128(packed));
    return {_mm512_permutexvar_ps(pairs | pairs << 28, values.vectors[0])};
#else
    const auto value = [&](int i) {
      return load<float>(reinterpret_cast<const float*>(&values) + (packed >> 4 * i & 15));
    };
    const auto four = [&](int i) {
      return Floats{value(i), value(i + 1), value(i + 2), value(i + 3)};
    };
    return {four(0), four(4), four(8), four(12)};
#endif
  }
};

#endif

}  // namespace fp8::cpu
