// Small helpers that compile for the host and for every GPU.
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(__CUDACC__) || defined(__HIP__)
#define FP8_INLINE __attribute__((host, device, always_inline)) inline
#else
#define FP8_INLINE __attribute__((always_inline)) inline
#endif

namespace fp8 {

template <class To, class From>
FP8_INLINE constexpr To bit_cast(const From& from) {
  return __builtin_bit_cast(To, from);
}

FP8_INLINE uint32_t bits_of(float value) { return bit_cast<uint32_t>(value); }
FP8_INLINE float float_from(uint32_t bits) { return bit_cast<float>(bits); }

template <class T, class U>
FP8_INLINE constexpr T ceil_div(T value, U divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T, class U>
FP8_INLINE constexpr T round_up(T value, U multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class T>
FP8_INLINE constexpr T lesser(T x, T y) {
  return y < x ? y : x;
}

template <class T>
FP8_INLINE constexpr T greater(T x, T y) {
  return x < y ? y : x;
}

}  // namespace fp8
