// Eight consecutive elements of a row: the unit of the cast and quantise kernels.
#pragma once

#include "core/conversion.h"
#include "core/divisor.h"
#include "hip/source/conversion.h"

namespace fp8 {

constexpr int kOctet = 8;

struct Values {
  float value[kOctet];
};

// An octet of a wide type, as it was loaded.
template <Type kType>
struct Octet {
  static constexpr int kElementBytes = size_of(kType), kVecs = kElementBytes / 2;
  Vec128 vec[kVecs];

  static FP8_DEVICE Octet load(const char* address) {
    Octet octet;
#pragma unroll
    for (int i = 0; i < kVecs; ++i) octet.vec[i] = load128(address + i * sizeof(Vec128));
    return octet;
  }

  FP8_DEVICE Values values() const {
    if constexpr (kType == Type::fp32) {
      return bit_cast<Values>(*this);
    } else {
      Values x;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t word = vec[0].word[i];
        const Float2 pair = kType == Type::fp16
                                ? unpack_fp16(word)
                                : Float2{float_from(word << 16), float_from(word & 0xffff0000)};
        x.value[2 * i] = pair.x, x.value[2 * i + 1] = pair.y;
      }
      return x;
    }
  }

  // Raises a running maximum of magnitudes, which for a 16-bit type is a pair of them.
  FP8_DEVICE uint32_t raise(uint32_t largest) const {
#pragma unroll
    for (int i = 0; i < 4 * kVecs; ++i) largest = raised(largest, vec[i / 4].word[i % 4]);
    return largest;
  }

  // Raises each element to the magnitude of `other`'s.
  FP8_DEVICE void raise_each(const Octet& other) {
#pragma unroll
    for (int i = 0; i < 4 * kVecs; ++i) {
      uint32_t& own = vec[i / 4].word[i % 4];
      own = raised(own, other.vec[i / 4].word[i % 4]);
    }
  }

  static FP8_DEVICE uint32_t raised(uint32_t largest, uint32_t word) {
    return is_half(kType) ? max_of_halves(largest, word & 0x7fff7fff)
                          : greater(largest, word & kMagnitudeMask);
  }

  // A running maximum as the bits of an fp32.
  static FP8_DEVICE uint32_t amax_bits(uint32_t largest) {
    if (kType == Type::fp32) return largest;
    largest = greater(largest >> 16, largest & 0xffff);
    return kType == Type::bf16 ? largest << 16 : bits_of(unpack_fp16(largest).x) & kMagnitudeMask;
  }
  FP8_DEVICE uint32_t amax_bits() const { return amax_bits(raise(0)); }
};

// An octet of FP8 codes.
struct CodeOctet {
  static constexpr int kElementBytes = 1;
  Vec64 codes;

  static FP8_DEVICE CodeOctet load(const char* address) {
    return {*reinterpret_cast<const Vec64*>(address)};
  }

  template <class Arch>
  FP8_DEVICE Octet<Type::fp32> decode(Type type) const {
    if (type == Type::e4m3fn) return decode<Arch, Type::e4m3fn>();
    if (type == Type::e5m2) return decode<Arch, Type::e5m2>();
    if (type == Type::e4m3fnuz) return decode<Arch, Type::e4m3fnuz>();
    return decode<Arch, Type::e5m2fnuz>();
  }

  template <class Arch, Type kType>
  FP8_DEVICE Octet<Type::fp32> decode() const {
    const struct {
      Float2 pair[4];
    } pairs = {{Arch::template to_fp32<kType, false>(codes.word[0]),
                Arch::template to_fp32<kType, true>(codes.word[0]),
                Arch::template to_fp32<kType, false>(codes.word[1]),
                Arch::template to_fp32<kType, true>(codes.word[1])}};
    return bit_cast<Octet<Type::fp32>>(pairs);
  }
};

// Rounds four finite values to FP8: with the card's instruction for kType, or for kAnyType in
// software. `random` is read only if kStochastic.
template <class Arch, Type kType, bool kStochastic>
FP8_DEVICE uint32_t encode_four(const Cast& cast, const float* x, const uint32_t* random) {
  if constexpr (kType == kAnyType) {
    const Format format = format_of(cast.out.type);
    uint32_t codes = 0;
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

// Divides, rounds and stores an octet. kTo is the type of the output if that saturates, or
// kAnyType.
template <class Arch, Type kTo, bool kStochastic>
FP8_DEVICE void store_narrowed(const Cast& cast, Values x, const Divisor& divisor, char* out) {
  constexpr bool kInHardware =
      kTo != kAnyType && Arch::converts(kTo) && (!kStochastic || Arch::kRoundsStochastically);
  constexpr Type kEncoder = kInHardware ? kTo : kAnyType;
  uint32_t random[kOctet];
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    x.value[i] = divisor.divide(x.value[i]);
    if constexpr (kStochastic)
      random[i] = cast.random_bits(*cast.seed, out + i - static_cast<char*>(cast.out.data));
  }
  *reinterpret_cast<Vec64*>(out) = {
      encode_four<Arch, kEncoder, kStochastic>(cast, x.value, random),
      encode_four<Arch, kEncoder, kStochastic>(cast, x.value + 4, random + 4)};
}

// Multiplies, rounds and stores values that came from FP8.
template <class Arch>
FP8_DEVICE void store_widened(const Cast& cast, Values x, float scale, char* out) {
#pragma unroll
  for (int i = 0; i < kOctet; ++i) x.value[i] *= scale;
  const Type type = cast.out.type;
  if (is_fp8(type)) {
    *reinterpret_cast<Vec64*>(out) = {
        encode_four<Arch, kAnyType, false>(cast, x.value, nullptr),
        encode_four<Arch, kAnyType, false>(cast, x.value + 4, nullptr)};
  } else if (type == Type::fp32) {
    const auto floats = bit_cast<Octet<Type::fp32>>(x);
    store128(out, floats.vec[0]);
    store128(out + sizeof(Vec128), floats.vec[1]);
  } else {
    Vec128 halves;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float low = x.value[2 * i], high = x.value[2 * i + 1];
      halves.word[i] = type == Type::bf16 ? pack_bf16(low, high) : pack_fp16(low, high);
    }
    store128(out, halves);
  }
}

}  // namespace fp8
