// Eight consecutive elements of a row: the unit of the cast and quantise kernels.
#pragma once

#include "core/conversion.h"
#include "hip/operand.h"

namespace fp8 {

constexpr int kOctet = 8;

struct Values {
  float value[kOctet];
};

// Correctly rounded division by one number, for three operations instead of a dozen: a quotient by
// the rounded reciprocal, corrected once by its exact remainder.
struct Divisor {
  float divisor, reciprocal;

  FP8_DEVICE explicit Divisor(float value) : divisor(value), reciprocal(1 / value) {}

  // Whether no step can overflow, and none can underflow in a quotient that FP8 can hold.
  FP8_DEVICE bool is_exact_up_to(uint32_t amax_bits) const {
    return divisor >= 0x1p-60f && divisor <= 0x1p60f && amax_bits <= bits_of(0x1p66f);
  }

  FP8_DEVICE float divide(float x) const {
    const float quotient = x * reciprocal;
    return fmaf(-fmaf(quotient, divisor, -x), reciprocal, quotient);  // This order keeps -0.
  }
};

// An octet of a wide type, as it was loaded.
template <Type kType>
struct Octet {
  static constexpr int kChunks = size_of(kType) / 2;
  Chunk chunk[kChunks];

  static FP8_DEVICE Octet load(const char* address) {
    Octet octet;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) octet.chunk[i] = load_chunk(address + i * sizeof(Chunk));
    return octet;
  }

  FP8_DEVICE Values values() const {
    if constexpr (kType == Type::fp32) {
      return bit_cast<Values>(*this);
    } else {
      Values x;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t word = chunk[0].word[i];
        const Float2 pair = kType == Type::fp16
                                ? unpack_fp16(word)
                                : Float2{float_from(word << 16), float_from(word & 0xffff0000)};
        x.value[2 * i] = pair.x, x.value[2 * i + 1] = pair.y;
      }
      return x;
    }
  }

  FP8_DEVICE uint32_t amax_bits() const {
    const Values x = values();
    uint32_t amax = 0;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) amax = greater(amax, bits_of(x.value[i]) & kMagnitudeMask);
    return amax;
  }
};

template <class Arch, Type kType>
FP8_DEVICE bool encode_in_hardware(const Cast& cast, const Values& x, const uint32_t* random,
                                   HalfChunk& codes) {
  if constexpr (Arch::converts(kType)) {
    if (cast.out.type != kType || !cast.saturate) return false;
    if (!random) {
      codes = {Arch::template from_fp32<kType>(x.value), Arch::template from_fp32<kType>(x.value + 4)};
      return true;
    }
    if constexpr (Arch::kRoundsStochastically) {
      codes = {Arch::template from_fp32_stochastic<kType>(x.value, random),
               Arch::template from_fp32_stochastic<kType>(x.value + 4, random + 4)};
      return true;
    }
  }
  return false;
}

// Rounds finite values to FP8: stochastically if there are `random` bits.
template <class Arch>
FP8_DEVICE HalfChunk encode_octet(const Cast& cast, const Values& x, const uint32_t* random) {
  HalfChunk codes = {};
  if (encode_in_hardware<Arch, Type::e4m3fn>(cast, x, random, codes) ||
      encode_in_hardware<Arch, Type::e5m2>(cast, x, random, codes) ||
      encode_in_hardware<Arch, Type::e4m3fnuz>(cast, x, random, codes) ||
      encode_in_hardware<Arch, Type::e5m2fnuz>(cast, x, random, codes)) {
    return codes;
  }
  const Format format = format_of(cast.out.type);
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    const uint32_t code = random ? encode_stochastic(x.value[i], format, cast.saturate, random[i])
                                 : encode(x.value[i], format, cast.saturate);
    codes.word[i / 4] |= code << i % 4 * 8;
  }
  return codes;
}

// Divides, rounds and stores the octet that belongs at `index` of the output.
template <class Arch, bool kStochastic>
FP8_DEVICE void store_narrowed(const Cast& cast, int64_t index, Values x, const Divisor& divisor) {
  uint32_t random[kOctet];
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    x.value[i] = divisor.divide(x.value[i]);
    if constexpr (kStochastic) random[i] = cast.random_bits(*cast.seed, index + i);
  }
  *reinterpret_cast<HalfChunk*>(static_cast<char*>(cast.out.data) + index) =
      encode_octet<Arch>(cast, x, kStochastic ? random : nullptr);
}

// Whether whole octets of the input and of the output can be moved as vectors.
inline bool moves_octets(const Cast& cast) {
  const auto aligned = [](const Matrix& matrix) {
    return matrix.rows_aligned(lesser<int>(kOctet * size_of(matrix.type), sizeof(Chunk)));
  };
  return aligned(cast.in) && aligned(cast.out);
}

}  // namespace fp8
