// Loads, converts and stores vectors of eight elements, which are 16 bytes of a 16-bit type.
#pragma once

#include <type_traits>

#include "core/conversion.h"
#include "core/divisor.h"
#include "hip/tile/packed.h"

namespace fp8 {

constexpr int kVectorWidth = 8;

inline bool has_aligned_vectors(const Matrix& matrix) {
  return matrix.rows_aligned(lesser<int>(kVectorWidth * size_of(matrix.type), sizeof(Vec128)));
}

// Calls `body.operator()<type>()` for a wide type.
template <class Body>
const char* with_wide_type(Type type, Body body) {
  return type == Type::bf16   ? body.template operator()<Type::bf16>()
         : type == Type::fp16 ? body.template operator()<Type::fp16>()
                              : body.template operator()<Type::fp32>();
}

// Likewise for an FP8 type, by a uniform branch.
template <class Body>
FP8_DEVICE auto with_fp8_type(Type type, Body body) {
  if (type == Type::e4m3fn) return body.template operator()<Type::e4m3fn>();
  if (type == Type::e4m3fnuz) return body.template operator()<Type::e4m3fnuz>();
  if (type == Type::e5m2) return body.template operator()<Type::e5m2>();
  return body.template operator()<Type::e5m2fnuz>();
}

struct FloatX8 {
  float value[kVectorWidth];

  // Calls `body(value, i)` for each element, unrolled so that the elements stay in registers.
  template <class Body>
  FP8_DEVICE void for_each(Body body) {
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i) body(value[i], i);
  }

  static FP8_DEVICE FloatX8 all(float x) { return {{x, x, x, x, x, x, x, x}}; }

  FP8_DEVICE FloatX8 operator+(FloatX8 other) const {
    other.for_each([&](float& x, int i) { x += value[i]; });
    return other;
  }

  FP8_DEVICE FloatX8 operator*(FloatX8 other) const {
    other.for_each([&](float& x, int i) { x *= value[i]; });
    return other;
  }

  template <class Result, class Combine>
  FP8_DEVICE Result fold(Result result, Combine combine) const {
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i) result = combine(result, value[i]);
    return result;
  }

  FP8_DEVICE float sum() const {
    return fold(0.f, [](float sum, float x) { return sum + x; });
  }
  FP8_DEVICE float sum_of_squares() const {
    return fold(0.f, [](float sum, float x) { return fmaf(x, x, sum); });
  }
  FP8_DEVICE uint32_t amax_bits() const {
    return fold(0u, [](uint32_t largest, float x) { return max_magnitude(largest, x); });
  }
};

// The divisor of the lane whose index differs by `mask`.
FP8_DEVICE Divisor shuffled(Divisor divisor, int mask) {
  divisor.divisor = float_from(shuffle_xor(bits_of(divisor.divisor), mask));
  divisor.reciprocal = float_from(shuffle_xor(bits_of(divisor.reciprocal), mask));
  return divisor;
}

// Rounds to bf16 or fp16.
FP8_DEVICE Vec128 pack_halves(const FloatX8& x, Type type) {
  Vec128 halves;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float low = x.value[2 * i], high = x.value[2 * i + 1];
    halves.word[i] = type == Type::bf16 ? pack_bf16(low, high) : pack_fp16(low, high);
  }
  return halves;
}

// Eight elements of a wide type. They stay packed, because that saves registers.
template <Type kType>
struct WideX8 {
  static constexpr int kElementBytes = size_of(kType), kVecs = kElementBytes / 2;
  Vec128 vec[kVecs];

  static FP8_DEVICE WideX8 load(const char* address) {
    WideX8 loaded;
#pragma unroll
    for (int i = 0; i < kVecs; ++i) loaded.vec[i] = load128(address + i * sizeof(Vec128));
    return loaded;
  }

  // Loads `count` elements that are `stride` apart, at any alignment. The others are zeros.
  static FP8_DEVICE WideX8 gather(const char* address, int64_t stride, int count) {
    using Element = std::conditional_t<is_half(kType), uint16_t, uint32_t>;
    WideX8 loaded = {};
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i) {
      const uint32_t bits = i < count ? reinterpret_cast<const Element*>(address)[i * stride] : 0;
      const int byte = i * kElementBytes;
      loaded.vec[byte / 16].word[byte / 4 % 4] |= bits << byte % 4 * 8;
    }
    return loaded;
  }

  FP8_DEVICE void store(char* address) const {
#pragma unroll
    for (int i = 0; i < kVecs; ++i) store128(address + i * sizeof(Vec128), vec[i]);
  }

  static FP8_DEVICE WideX8 from(const FloatX8& x) {
    if constexpr (kType == Type::fp32) {
      return bit_cast<WideX8>(x);
    } else {
      return {pack_halves(x, kType)};
    }
  }

  FP8_DEVICE FloatX8 values() const {
    if constexpr (kType == Type::fp32) {
      return bit_cast<FloatX8>(*this);
    } else {
      FloatX8 x;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Float2 pair = unpack_pair<kType>(vec[0].word[i]);
        x.value[2 * i] = pair.x, x.value[2 * i + 1] = pair.y;
      }
      return x;
    }
  }

  // Updates a running maximum of magnitudes. For a 16-bit type that is two packed maxima, so that
  // one instruction serves two elements.
  FP8_DEVICE uint32_t update_max(uint32_t largest) const {
#pragma unroll
    for (int i = 0; i < 4 * kVecs; ++i) largest = max_of_words(largest, vec[i / 4].word[i % 4]);
    return largest;
  }

  // Keeps the larger magnitude at each of the eight positions.
  FP8_DEVICE void update_each_max(const WideX8& other) {
#pragma unroll
    for (int i = 0; i < 4 * kVecs; ++i) {
      uint32_t& own = vec[i / 4].word[i % 4];
      own = max_of_words(own, other.vec[i / 4].word[i % 4]);
    }
  }

  static FP8_DEVICE uint32_t max_of_words(uint32_t largest, uint32_t word) {
    return is_half(kType) ? max_of_halves(largest, word & 0x7fff7fff)
                          : greater(largest, word & kMagnitudeMask);
  }

  // Converts a running maximum to the bits of an fp32, which is how kernels compare magnitudes.
  static FP8_DEVICE uint32_t amax_bits(uint32_t largest) {
    if (kType == Type::fp32) return largest;
    largest = greater(largest >> 16, largest & 0xffff);
    return kType == Type::bf16 ? largest << 16 : bits_of(unpack_fp16(largest).x) & kMagnitudeMask;
  }
  FP8_DEVICE uint32_t amax_bits() const { return amax_bits(update_max(0)); }
};

// Reads a vector of whichever wide type `matrix` has. Unless `aligned`, it reads only `count`
// elements, one at a time.
FP8_DEVICE FloatX8 load_wide(const Matrix& matrix, const char* address, bool aligned, int count) {
  const auto load = [&]<class Loaded>() {
    return aligned ? Loaded::load(address) : Loaded::gather(address, matrix.column_stride, count);
  };
  if (matrix.type == Type::fp32) return load.template operator()<WideX8<Type::fp32>>().values();
  const auto halves = load.template operator()<WideX8<Type::bf16>>();
  return matrix.type == Type::bf16 ? halves.values()
                                   : bit_cast<WideX8<Type::fp16>>(halves).values();
}

FP8_DEVICE void store_wide(char* address, const FloatX8& x, Type type) {
  if (type == Type::fp32) return WideX8<Type::fp32>::from(x).store(address);
  store128(address, pack_halves(x, type));
}

struct Fp8X8 {
  static constexpr int kElementBytes = 1;
  Vec64 codes;

  static FP8_DEVICE Fp8X8 load(const char* address) {
    return {*reinterpret_cast<const Vec64*>(address)};
  }

  template <class Arch>
  FP8_DEVICE WideX8<Type::fp32> decode(Type type) const {
    return with_fp8_type(type, [&]<Type kType>() { return decode<Arch, kType>(); });
  }

  template <class Arch, Type kType>
  FP8_DEVICE WideX8<Type::fp32> decode() const {
    const struct {
      Float2 pair[4];
    } pairs = {{Arch::template to_fp32<kType, false>(codes.word[0]),
                Arch::template to_fp32<kType, true>(codes.word[0]),
                Arch::template to_fp32<kType, false>(codes.word[1]),
                Arch::template to_fp32<kType, true>(codes.word[1])}};
    return bit_cast<WideX8<Type::fp32>>(pairs);
  }
};

// Rounds four finite values to FP8 with the card's instruction for kType, or in software for
// kAnyType. `random` is read only if kStochastic.
template <class Arch, Type kType, bool kStochastic>
FP8_DEVICE uint32_t encode_four(const Cast& cast, const float* x, const uint32_t* random) {
  if constexpr (kType == kAnyType) {
    const Format format = format_of(cast.out.type);
    uint32_t codes = 0;
    if (!kStochastic && cast.out.type == Type::int8) {
#pragma unroll
      for (int i = 0; i < 4; ++i) codes |= encode_int8(x[i]) << 8 * i;
      return codes;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      codes |= (kStochastic ? encode_stochastic(x[i], format, cast.saturate, random[i])
                            : encode(x[i], format, cast.saturate))
               << 8 * i;
    }
    return codes;
  } else if constexpr (kStochastic) {
    return Arch::template from_fp32_stochastic<kType>(x, random);
  } else {
    return Arch::template from_fp32<kType>(x);
  }
}

// Divides and rounds a vector. The instructions always saturate, so kTo is kAnyType for a cast that
// must not. The place of the result, `out`, keys the random bits.
template <class Arch, Type kTo, bool kStochastic>
FP8_DEVICE Vec64 narrow(const Cast& cast, FloatX8 x, const Divisor& divisor, const char* out) {
  constexpr bool kInHardware =
      kTo != kAnyType && Arch::converts(kTo) && (!kStochastic || Arch::kRoundsStochastically);
  constexpr Type kEncoder = kInHardware ? kTo : kAnyType;
  uint32_t random[kVectorWidth];
#pragma unroll
  for (int i = 0; i < kVectorWidth; ++i) {
    x.value[i] = divisor.divide(x.value[i]);
    if constexpr (kStochastic)
      random[i] = cast.random_bits(*cast.seed, out + i - static_cast<char*>(cast.out.data));
  }
  return {encode_four<Arch, kEncoder, kStochastic>(cast, x.value, random),
          encode_four<Arch, kEncoder, kStochastic>(cast, x.value + 4, random + 4)};
}

template <class Arch, Type kTo, bool kStochastic>
FP8_DEVICE void store_narrowed(const Cast& cast, FloatX8 x, const Divisor& divisor, char* out) {
  *reinterpret_cast<Vec64*>(out) = narrow<Arch, kTo, kStochastic>(cast, x, divisor, out);
}

// Multiplies, rounds and stores a vector that came from FP8.
template <class Arch>
FP8_DEVICE void store_widened(const Cast& cast, FloatX8 x, float scale, char* out) {
  const Type type = cast.out.type;
  if (!is_fp8(type) && cast.may_overflow(largest_value(Type::e5m2), scale)) {
#pragma unroll
    for (float& value : x.value) value = Cast::widen(value, scale, cast.widening_limit());
  } else {
#pragma unroll
    for (float& value : x.value) value *= scale;
  }
  if (is_fp8(type)) {
    *reinterpret_cast<Vec64*>(out) = {
        encode_four<Arch, kAnyType, false>(cast, x.value, nullptr),
        encode_four<Arch, kAnyType, false>(cast, x.value + 4, nullptr)};
  } else {
    store_wide(out, x, type);
  }
}

}  // namespace fp8
