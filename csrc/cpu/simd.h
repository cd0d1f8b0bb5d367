// Vectors of fp32, and widening into them. The library is built once for each instruction set.
#pragma once

#include <array>
#include <cstring>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "core/formats.h"

namespace fp8::cpu {

// kTileRows x kTileColumns accumulators, with a vector of each row and one of a column, fill the
// registers.
#if defined(__AVX512BW__)
constexpr const char* kTarget = "avx512";
constexpr int kLanes = 16, kTileRows = 6, kTileColumns = 4;
#elif defined(__AVX2__)
constexpr const char* kTarget = "avx2";
constexpr int kLanes = 8, kTileRows = 3, kTileColumns = 4;
#else
constexpr const char* kTarget = "portable";
constexpr int kLanes = 4, kTileRows = 3, kTileColumns = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(sizeof(Floats))));
using Four = float __attribute__((vector_size(16)));

// The elements that are widened at once.
constexpr int kRun = 2 * kLanes;
struct Run {
  Floats low, high;
};

template <class T>
FP8_INLINE T load(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof(T));
  return value;
}

template <class T>
FP8_INLINE void store(void* address, T value) {
  std::memcpy(address, &value, sizeof(T));
}

template <Type kType>
FP8_INLINE Run widen_portably(const char* source) {
  float values[kRun];
  for (int i = 0; i < kRun; ++i) values[i] = load_value(source, i, kType);
  return {load<Floats>(values), load<Floats>(values + kLanes)};
}

#ifdef __AVX2__

using Halves = int16_t __attribute__((vector_size(2 * kRun)));

#ifdef __AVX512BW__
FP8_INLINE Halves sign_extend(const char* bytes) {
  return Halves(_mm512_cvtepi8_epi16(load<__m256i>(bytes)));
}
FP8_INLINE Floats from_int8(const char* bytes) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load<__m128i>(bytes)));
}
FP8_INLINE Halves subtract_saturating(Halves x, int16_t y) {
  return Halves(_mm512_subs_epu16(__m512i(x), _mm512_set1_epi16(y)));
}
FP8_INLINE Run from_fp16(Halves codes) {
  return {_mm512_cvtph_ps(_mm512_castsi512_si256(__m512i(codes))),
          _mm512_cvtph_ps(_mm512_extracti64x4_epi64(__m512i(codes), 1))};
}
FP8_INLINE Halves to_fp16(Floats low, Floats high) {
  return Halves(_mm512_inserti64x4(_mm512_castsi256_si512(_mm512_cvtps_ph(low, 0)),
                                   _mm512_cvtps_ph(high, 0), 1));
}
FP8_INLINE void store_bytes(char* bytes, Halves codes) {
  store(bytes, _mm512_cvtepi16_epi8(__m512i(codes)));
}
FP8_INLINE __m256 fold_to_eight(Floats x) {
  return _mm512_castps512_ps256(x) + _mm512_extractf32x8_ps(x, 1);
}
#else
FP8_INLINE Halves sign_extend(const char* bytes) {
  return Halves(_mm256_cvtepi8_epi16(load<__m128i>(bytes)));
}
FP8_INLINE Floats from_int8(const char* bytes) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(bytes))));
}
FP8_INLINE Halves subtract_saturating(Halves x, int16_t y) {
  return Halves(_mm256_subs_epu16(__m256i(x), _mm256_set1_epi16(y)));
}
FP8_INLINE Run from_fp16(Halves codes) {
  return {_mm256_cvtph_ps(_mm256_castsi256_si128(__m256i(codes))),
          _mm256_cvtph_ps(_mm256_extracti128_si256(__m256i(codes), 1))};
}
FP8_INLINE Halves to_fp16(Floats low, Floats high) {
  return Halves(_mm256_set_m128i(_mm256_cvtps_ph(high, 0), _mm256_cvtps_ph(low, 0)));
}
FP8_INLINE void store_bytes(char* bytes, Halves codes) {
  store(bytes, _mm_packus_epi16(_mm256_castsi256_si128(__m256i(codes)),
                                _mm256_extracti128_si256(__m256i(codes), 1)));
}
FP8_INLINE __m256 fold_to_eight(Floats x) { return x; }
#endif

FP8_INLINE Floats rounded_to_fp16(Floats x) { return from_fp16(to_fp16(x, x)).low; }

// `widen` gives values divided by this: e4m3 bits are read as fp16, whose bias is larger.
template <Type kType>
constexpr float kGain = kType == Type::e4m3fn     ? 256
                        : kType == Type::e4m3fnuz ? 128
                                                  : 1;

template <Type kType>
FP8_INLINE Run widen(const char* source) {
  if constexpr (kType == Type::e4m3fn) {
    // Bit 14 holds a copy of the sign. The sum clears it, unless a carry from NaN's code sets it.
    const Halves shifted = sign_extend(source) << 7;
    return from_fp16(shifted ^ ((shifted + 0x80) & 0x4000));
  } else if constexpr (kType == Type::e4m3fnuz) {
    const Halves codes = sign_extend(source);
    return from_fp16((codes << 7 & int16_t(0xbf80)) | (codes == -128));
  } else if constexpr (kType == Type::e5m2) {
    return from_fp16(sign_extend(source) << 8);
  } else if constexpr (kType == Type::e5m2fnuz) {
    // Its bias is fp16's plus one. So the codes below 8 are fp16's subnormals, in steps of 128, and
    // the rest go on in steps of 256.
    const Halves codes = sign_extend(source), shifted = codes << 7 & int16_t(0xbf80);
    return from_fp16((shifted + subtract_saturating(shifted & 0x7fff, 8 << 7)) |
                     ((codes == -128) & int16_t(format_of(Type::fp16).nan)));
  } else if constexpr (kType == Type::int8) {
    return {from_int8(source), from_int8(source + kLanes)};
  } else if constexpr (kType == Type::fp16) {
    return from_fp16(load<Halves>(source));
  } else {
    return widen_portably<kType>(source);
  }
}

// The types whose codes are the top bits of an fp16, once the value is divided by kGain.
template <Type kType>
constexpr bool kNarrows = is_fp8(kType) && kType != Type::e5m2fnuz;

// As `encode`, in 16-bit lanes.
template <Type kType>
FP8_INLINE void narrow(const float* values, char* out, bool saturate) {
  using Codes = uint16_t __attribute__((vector_size(sizeof(Halves))));
  constexpr Format kFormat = format_of(kType);
  constexpr uint16_t kDropped = 10 - kFormat.mantissa_bits;
  // Rounding to odd at five bits first makes the step to fp16 exact, so that the next is the only
  // one.
  const auto shorten = [](const float* at) {
    const Words bits = load<Words>(at);
    return Floats((bits | ((bits & 0x3ffff) + 0x3ffff)) & ~0x3ffffu) * (1 / kGain<kType>);
  };
  const Codes halves = Codes(to_fp16(shorten(values), shorten(values + kLanes)));
  const Codes magnitude = halves & 0x7fff, limit = Codes{} + uint16_t(kFormat.largest + !saturate);
  Codes codes =
      (magnitude + uint16_t((1 << (kDropped - 1)) - 1) + (magnitude >> kDropped & 1)) >> kDropped;
  codes = codes < limit ? codes : limit;
  codes = Halves(magnitude) > 0x7c00 ? Codes{} + uint16_t(kFormat.nan) : codes;
  const Codes sign = halves >> 8 & 0x80;
  store_bytes(out, Halves(kFormat.is_fnuz() ? codes | (sign & Codes(codes != 0)) : codes | sign));
}

// The sum of the lanes of each of four vectors.
FP8_INLINE Four sum_lanes(const Floats (&x)[4]) {
  const __m256 sums = _mm256_hadd_ps(_mm256_hadd_ps(fold_to_eight(x[0]), fold_to_eight(x[1])),
                                     _mm256_hadd_ps(fold_to_eight(x[2]), fold_to_eight(x[3])));
  return _mm256_castps256_ps128(sums) + _mm256_extractf128_ps(sums, 1);
}

#else

FP8_INLINE Floats rounded_to_fp16(Floats x) {
  constexpr Format kFormat = format_of(Type::fp16);
  for (int i = 0; i < kLanes; ++i) x[i] = decode(encode(x[i], kFormat, false), kFormat);
  return x;
}

template <Type>
constexpr float kGain = 1;

template <Type>
constexpr bool kNarrows = false;
template <Type>
void narrow(const float* values, char* out, bool saturate);

// One load from a table takes less than the arithmetic of `decode` on so short a vector.
template <Type kType>
inline const auto kValueOfCode = [] {
  std::array<float, 256> values;
  for (int i = 0; i < 256; ++i) {
    const uint8_t code = i;
    values[i] = load_value(&code, 0, kType);
  }
  return values;
}();

// As `decode`, which compilers leave scalar for these vectors.
FP8_INLINE Floats from_fp16(const char* source) {
  using Integers = int32_t __attribute__((vector_size(sizeof(Floats))));
  using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
  constexpr Format kFormat = format_of(Type::fp16);
  constexpr int kInfinity = kFormat.largest + 1;
  const Integers codes = __builtin_convertvector(load<Halves>(source), Integers);
  const Integers magnitude = codes & 0x7fff;
  const Floats subnormal =
      __builtin_convertvector(magnitude, Floats) * power_of_two(kFormat.smallest_exponent());
  const Words normal = Words(magnitude << kFormat.dropped_bits()) + kFormat.rebias();
  const Words finite = magnitude < 1 << kFormat.mantissa_bits ? Words(subnormal) : normal;
  const Words special = kInfinityBits | (Words(magnitude > kInfinity) & kNanBits);
  return Floats((magnitude < kInfinity ? finite : special) | Words(codes ^ magnitude) << 16);
}

template <Type kType>
FP8_INLINE Run widen(const char* source) {
  if constexpr (kType == Type::fp16) {
    return {from_fp16(source), from_fp16(source + 2 * kLanes)};
  } else if constexpr (size_of(kType) == 1) {
    const auto value = [=](int i) { return kValueOfCode<kType>[uint8_t(source[i])]; };
    return {Floats{value(0), value(1), value(2), value(3)},
            Floats{value(4), value(5), value(6), value(7)}};
  } else {
    return widen_portably<kType>(source);
  }
}

FP8_INLINE Four sum_lanes(const Floats (&x)[4]) {
  Four sums;
  for (int i = 0; i < 4; ++i) sums[i] = (x[i][0] + x[i][1]) + (x[i][2] + x[i][3]);
  return sums;
}

#endif

// Calls `body.operator()<type>()` for an operand type.
template <class Body>
FP8_INLINE void with_type(Type type, Body body) {
  using enum Type;
  switch (type) {
    case e4m3fn:
      return body.template operator()<e4m3fn>();
    case e5m2:
      return body.template operator()<e5m2>();
    case e4m3fnuz:
      return body.template operator()<e4m3fnuz>();
    case e5m2fnuz:
      return body.template operator()<e5m2fnuz>();
    case int8:
      return body.template operator()<int8>();
    case fp16:
      return body.template operator()<fp16>();
    case bf16:
      return body.template operator()<bf16>();
    default:
      return body.template operator()<fp32>();
  }
}

}  // namespace fp8::cpu
