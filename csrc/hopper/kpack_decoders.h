// Dequantises 4-bit codes where they lie in a word, with no branch and few shifts. A pair of codes
// is the low or the high nibble of each half's first byte.
//
// A decoder is made for a lane's two rows and one kpack. If their scales do not suit it, it sets
// bits in `unusual`, and the caller takes `general` instead, which gives the same values. One that
// suits all scales has no `general`.
#pragma once

#include "hip/arch/nvidia.h"
#include "hip/source/conversion.h"
#include "hopper/group_scales.h"
#include "hopper/pairs.h"

namespace fp8::hopper {

// A masked code is a subnormal number, in either nibble. One FMA scales it up and subtracts the
// zero point, exactly.
template <Type kTo>
class Int4Decoder {
  using Pair = Pairs<kTo>;
  static constexpr uint32_t kLargest = Pair::template kPowerOfTwo<Pair::kBias>;
  static constexpr uint32_t kSixteenth = Pair::template kPowerOfTwo<Pair::kBias - 4>;
  // What the largest gain leaves a code short of.
  static constexpr uint32_t kRest = Pair::template kPowerOfTwo<Pair::kMantissaBits - 1>;

 public:
  static constexpr float kCorrection = 1;
  static constexpr bool kSuitsAllScales = false;

  FP8_DEVICE void read(const SliceScales& scales, Type type, uint32_t& unusual) {
    const uint32_t top = scales.of<uint32_t>(0, 0), bottom = scales.of<uint32_t>(0, 1);
    const uint32_t low_halves = permute_bytes<0x5410>(top, bottom);
    if constexpr (Pair::kIsBf16) {
      scale_ = permute_bytes<0x7632>(top, bottom);
      unusual |= low_halves & 0xfff0fff0;
    } else {
      scale_ = pack_fp16(float_from(top & ~15u), float_from(bottom & ~15u));
      const Float2 rounded = unpack_fp16(scale_);
      unusual |= ((bits_of(rounded.x) ^ top) | (bits_of(rounded.y) ^ bottom)) & ~15u;
    }
    scale_ = Pair::multiply(scale_, kRest);
    unusual |= Pair::multiply(scale_, 0) & ~Pair::kSigns;  // NaN, if that has overflowed.
    const uint32_t zero_points = type == Type::int32 ? low_halves & 0x000f000f : 0x00080008;
    offset_ = Pair::multiply(zero_points, kLargest | Pair::kSigns);
  }

  FP8_DEVICE uint32_t decode(uint32_t codes, bool is_high, int h) const {
    const uint32_t centred =
        Pair::multiply_add(codes & (is_high ? 0x00f000f0 : 0x000f000f),
                           is_high ? kSixteenth : kLargest, Pair::twice(offset_, h));
    return Pair::multiply(centred, Pair::twice(scale_, h));
  }

  template <class Slice>
  static FP8_DEVICE void general(Slice& x, const SliceScales& scales, Type type) {
    x.template dequantize_int4<1>(scales, type);
  }

 private:
  uint32_t scale_, offset_;
};

// Both e2m1 formats take one multiplication, by a scale that also corrects the exponent's bias.
template <Type kTo>
class E2m1Decoder {
 public:
  FP8_DEVICE uint32_t decode(uint32_t codes, bool is_high, int h) const {
    return Pair::multiply(Pair::tiny_from_e2m1(codes, is_high), Pair::twice(gain_, h));
  }

 protected:
  using Pair = Pairs<kTo>;
  uint32_t gain_;
};

template <Type kTo>
struct Mxfp4Decoder : E2m1Decoder<kTo> {
  using Pair = Pairs<kTo>;
  static constexpr float kCorrection = 1;
  static constexpr bool kSuitsAllScales = false;

  FP8_DEVICE void read(const SliceScales& scales, Type, uint32_t& unusual) {
    // The gain's exponent field is the scale's code plus this, and must be that of a normal number.
    constexpr int kOffset = 2 * Pair::kBias - 1 - 127;
    constexpr uint32_t kBoth = 0x10001, kLeast = greater(1 - kOffset, 0),
                       kMost = 2 * Pair::kBias - kOffset;
    const uint32_t codes = scales.of<uint8_t>(0, 0) | scales.of<uint8_t>(0, 1) << 16;
    unusual |= (codes + (0x7fff - kMost) * kBoth) & Pair::kSigns;
    if constexpr (kLeast > 0) unusual |= ((0x7fff + kLeast) * kBoth - codes) & Pair::kSigns;
    this->gain_ = (codes + uint32_t(kOffset) * kBoth) << Pair::kMantissaBits;
  }

  template <class Slice>
  static FP8_DEVICE void general(Slice& x, const SliceScales& scales, Type) {
    x.dequantize_mxfp4(scales);
  }
};

// The largest scale leaves no room for the whole correction, so the accumulators get the rest.
template <Type kTo>
struct Nvfp4Decoder : E2m1Decoder<kTo> {
  using Pair = Pairs<kTo>;
  static constexpr int kShortBy = 7;
  static constexpr float kCorrection = 1 << kShortBy;
  static constexpr bool kSuitsAllScales = true;

  FP8_DEVICE void read(const SliceScales& scales, Type, uint32_t&) {
    const uint32_t codes = scales.of<uint8_t>(0, 0) | scales.of<uint8_t>(0, 1) << 8;
    this->gain_ = Pair::multiply(widen_pair<Nvidia, Type::e4m3fn, kTo, false>(codes),
                                 Pair::template kPowerOfTwo<Pair::kBias - 1 - kShortBy>);
  }
};

}  // namespace fp8::hopper
