// What a pooling thread keeps of its window, for kWidth neighbouring channels.
#pragma once

#include "hip/cast/vectors.h"

namespace fp8 {

template <int kWidth>
using Fp8Codes = Packed<Type::int8, kWidth>;

// Compares the codes as integers, two at a time, and never decodes them.
template <class Arch, int kWidth>
class WindowMax {
  static constexpr int kWords = Fp8Codes<kWidth>::kWords;

 public:
  // The NaNs that are least as int8 wrap round, so that every NaN ranks above every number.
  FP8_DEVICE explicit WindowMax(const Pool& job)
      : is_fnuz_(is_fnuz(job.in.type)),
        to_rank_(opaque(job.in.type == Type::e5m2 ? 0x7d007d00 : 0x7f007f00)) {}

  FP8_DEVICE void fold(const Fp8Codes<kWidth>& codes) {
    const Fp8Codes<kWidth> ordered = mirror_negatives(codes);
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      even_[i] = max_of_halves(even_[i], even_bytes(ordered.word[i]) + to_rank_);
      odd_[i] = max_of_halves(odd_[i], odd_bytes(ordered.word[i]) + to_rank_);
    }
  }

  FP8_DEVICE void store(const Place&, char* out) const {
    const uint32_t from_rank = 0x01000100 + odd_bytes(~to_rank_);
    Fp8Codes<kWidth> ordered;
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      ordered.word[i] = permute_bytes<0x7351>(even_[i] + from_rank, odd_[i] + from_rank);
    mirror_negatives(ordered).store(out);
  }

 private:
  // Each goes to the top of a half, where a carry from the other half cannot reach it.
  static FP8_DEVICE uint32_t even_bytes(uint32_t word) { return permute_bytes<0x2404>(word, 0); }
  static FP8_DEVICE uint32_t odd_bytes(uint32_t word) { return word & 0xff00ff00; }

  // Between codes and int8s that have the values' order, either way. FNUZ's NaN stays the least.
  FP8_DEVICE Fp8Codes<kWidth> mirror_negatives(Fp8Codes<kWidth> codes) const {
    constexpr uint32_t kSigns = 0x80808080;
    const auto negative = [](uint32_t word) { return (word & kSigns) >> 7; };
#pragma unroll
    for (uint32_t& word : codes.word) word ^= negative(word) * 0x7f;
    if (is_fnuz_) {
#pragma unroll
      for (uint32_t& word : codes.word)
        word = (((word & ~kSigns) + negative(word)) & ~kSigns) | (word & kSigns);
    }
    return codes;
  }

  bool is_fnuz_;
  uint32_t to_rank_;
  uint32_t even_[kWords] = {}, odd_[kWords] = {};
};

template <class Arch, int kWidth>
class WindowMean {
  static constexpr int kVectors = ceil_div(kWidth, kVectorWidth);

 public:
  FP8_DEVICE explicit WindowMean(const Pool& job) : job_(job) {}

  FP8_DEVICE void fold(const Fp8Codes<kWidth>& codes) {
    with_fp8_type(job_.in.type, [&]<Type kType>() {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        Fp8X8 own = {codes.word[2 * i]};
        if constexpr (kWidth > 1) own.codes.word[1] = codes.word[2 * i + 1];
        sums_[i] = sums_[i] + own.decode<Arch, kType>().values();
      }
    });
  }

  FP8_DEVICE void store(const Place& corner, char* out) {
    const Type type = job_.out.type;
    const ScaledDivisor divisor(job_.divisor_at(corner));
    for (FloatX8& x : sums_) x.for_each([&](float& sum, int) { sum = divisor.divide(sum); });
    if constexpr (kWidth == 1) {
      store_value(out, 0, type, sums_[0].value[0], true);
    } else if (type == kNativeFp8<Arch>) {
      float means[kWidth];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) means[i] = sums_[i / kVectorWidth].value[i % kVectorWidth];
      Packed<kNativeFp8<Arch>, kWidth>::template round<Arch>(means).store(out);
    } else {
#pragma unroll
      for (int i = 0; i < kVectors; ++i)
        store_vector(out + i * kVectorWidth * size_of(type), sums_[i], type);
    }
  }

 private:
  static FP8_DEVICE void store_vector(char* out, const FloatX8& x, Type type) {
    if (is_wide(type)) return store_wide(out, x, type);
    Vec64 codes = {};
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i)
      codes.word[i / 4] |= encode(x.value[i], format_of(type), true) << i % 4 * 8;
    store64(out, codes);
  }

  const Pool& job_;
  FloatX8 sums_[kVectors] = {};
};

}  // namespace fp8
