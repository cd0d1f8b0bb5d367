// A slice of x in registers, on its way from 8 or 4 bits to the 16 that wgmma takes. Each pass is
// unrolled, and is chosen by one uniform branch.
#pragma once

#include "hip/arch/nvidia.h"
#include "hip/source/conversion.h"
#include "hopper/group_scales.h"
#include "hopper/pairs.h"

namespace fp8::hopper {

// Word w of a fragment has row lane / 4 + 8 (w % 2) of the warp's 16, and two elements of K from
// 2 (lane % 4) + 8 (w / 2) on. With kByKPacks, a lane's words have one kpack of each row instead.
template <class Boxes, Type kTo, bool kByKPacks = false>
class Fragments {
  using Pair = Pairs<kTo>;
  static constexpr bool kIsBf16 = kTo == Type::bf16;
  static constexpr int kCount = kSliceK / kKPack, kPairBytes = Boxes::kBits / 4;
  static constexpr int kMxBlocks = kByKPacks ? 1 : kSliceK / kMxBlock;

 public:
  // Each word gets its two codes.
  FP8_DEVICE void read(const Boxes& boxes, int first_row, uint32_t slice, uint32_t lane) {
    const char* rows = boxes.box[0] + first_row * Boxes::kRowBytes;
    const auto address = [&](int h, int k, uint32_t own_bytes) {
      const uint32_t byte = (slice * kSliceK + k) / 2 * kPairBytes;
      return rows + h * 8 * Boxes::kRowBytes + Boxes::offset(lane / 4, byte / 16 + own_bytes / 16) +
             byte % 16 + own_bytes % 16;
    };
    if constexpr (kByKPacks) {
      const Vec64 codes[] = {load64(address(0, 0, lane % 4 * 8)),
                             load64(address(1, 0, lane % 4 * 8))};
      map([&](uint32_t, int i, int w) { return codes[w % 2].word[i / 2] >> i % 2 * 8; });
    } else {
      using Codes = std::conditional_t<kPairBytes == 1, uint8_t, uint16_t>;
      map([&](uint32_t, int i, int w) {
        return *reinterpret_cast<const Codes*>(
            address(w % 2, i * kKPack + w / 2 * 8, lane % 4 * kPairBytes));
      });
    }
  }

  FP8_DEVICE const Vec128& operator[](int i) const { return fragment_[i]; }

  // Keeps the compiler from leaving any widening until between the multiplies.
  FP8_DEVICE void pin() {
    map([](uint32_t word, int, int) { return opaque(word); });
  }

  template <Type kFrom>
  FP8_DEVICE void widen() {
    if constexpr (kFrom == Type::int8) {
      map([](uint32_t codes, int, int) { return Pair::from_int8(codes); });
    } else if constexpr (kFrom == Type::e4m3fnuz || (kFrom == Type::e5m2fnuz && kIsBf16)) {
      widen_fnuz<kFrom>();
    } else {
      map([](uint32_t codes, int, int) { return widen_pair<Nvidia, kFrom, kTo, false>(codes); });
    }
  }

  FP8_DEVICE void widen(Type type) {
    if (type == Type::e4m3fn) return widen<Type::e4m3fn>();
    if (type == Type::int8) return widen<Type::int8>();
    if (type == Type::e5m2) return widen<Type::e5m2>();
    type == Type::e4m3fnuz ? widen<Type::e4m3fnuz>() : widen<Type::e5m2fnuz>();
  }

  // The two exponents of each of the slice's MX blocks.
  struct Exponents {
    uint32_t pair[kMxBlocks];

    FP8_DEVICE explicit Exponents(const auto& scales) {
#pragma unroll
      for (int i = 0; i < kMxBlocks; ++i)
        pair[i] = scales.template of<uint8_t>(2 * i, 0) | scales.template of<uint8_t>(2 * i, 1)
                                                              << 16;
    }
  };

  FP8_DEVICE void scale_mx(const auto& scales) {
    const auto [first, second] = Exponents(scales).pair;
    by_group({Pair::from_e8m0(first), Pair::from_e8m0(second)}, Pair::multiply);
  }

  FP8_DEVICE void scale_rows(uint32_t pair) { by_group({pair}, Pair::multiply); }

  template <class Decoder>
  FP8_DEVICE void decode(const Decoder& decoder) {
    static_assert(kByKPacks);
    map([&](uint32_t codes, int, int w) { return decoder.decode(codes, w / 2, w % 2); });
  }

  FP8_DEVICE void dequantize_mxfp4(const auto& scales) {
    const Exponents exponents(scales);
    map([](uint32_t codes, int, int w) { return Pair::tiny_from_e2m1(apart(codes, w)); });
    if constexpr (kIsBf16 && !kByKPacks) {
      // A scale below 4 has room for the bias's correction, which saves a pass.
      uint32_t gains[kMxBlocks], overflows = 0;
#pragma unroll
      for (int i = 0; i < kMxBlocks; ++i) {
        gains[i] = (exponents.pair[i] << 7) + Pair::kE2m1Gain - Pair::kOne;
        overflows |= (gains[i] + 0x800080) & 0x80008000;
      }
      if (__builtin_expect(__all_sync(~0u, !overflows), true))
        return by_group(gains, Pair::multiply);
    }
    by_group({Pair::kE2m1Gain}, Pair::multiply);
    Float2 each[kMxBlocks];
#pragma unroll
    for (int i = 0; i < kMxBlocks; ++i)
      each[i] = {decode_e8m0(exponents.pair[i] & 255), decode_e8m0(exponents.pair[i] >> 16)};
    scale(each);
  }

  FP8_DEVICE void dequantize_nvfp4(const auto& scales) {
    uint32_t pairs[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      pairs[i] = scales.template of<uint8_t>(i, 0) | scales.template of<uint8_t>(i, 1) << 8;
    map([](uint32_t codes, int, int w) {
      return Pair::multiply(Pair::tiny_from_e2m1(apart(codes, w)), Pair::kE2m1Gain);
    });
    for (uint32_t& pair : pairs) pair = widen_pair<Nvidia, Type::e4m3fn, kTo, false>(pair);
    by_group(pairs, Pair::multiply);
  }

  template <int kGroups>
  FP8_DEVICE void dequantize_int4(const auto& scales, Type type) {
    Float2 each[kGroups];
    uint32_t zeros[kGroups];
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      const Int4Group top =
          Int4Group::of(scales.template of<uint32_t>(i * kCount / kGroups, 0), type);
      const Int4Group bottom =
          Int4Group::of(scales.template of<uint32_t>(i * kCount / kGroups, 1), type);
      each[i] = {top.scale, bottom.scale};
      zeros[i] = Pair::kIntegerBase | top.zero_point | bottom.zero_point << 16;
    }
    map([](uint32_t codes, int, int w) { return Pair::biased_from_int4(apart(codes, w)); });
    by_group(zeros, Pair::subtract);
    scale(each);
  }

 private:
  // Two 4-bit codes, at the bottom of each half.
  static FP8_DEVICE uint32_t apart(uint32_t codes, int w) {
    return kByKPacks ? codes >> w / 2 * 4 : codes * 0x1001;
  }

  template <class Body>
  FP8_DEVICE void map(Body body) {
    unrolled<4 * kCount>([&](auto index) {
      uint32_t& word = fragment_[index / 4].word[index % 4];
      word = body(word, index / 4, index % 4);
    });
  }

  // Each pair has a number for each of the lane's rows.
  template <int kGroups, class Operation>
  FP8_DEVICE void by_group(const uint32_t (&pairs)[kGroups], Operation operation) {
    map([&](uint32_t x, int i, int w) {
      return operation(x, Pair::twice(pairs[i * kGroups / kCount], w % 2));
    });
  }

  // Rounds once, so a scale that has more than 16 bits is applied in fp32.
  template <int kGroups>
  FP8_DEVICE void scale(const Float2 (&scales)[kGroups]) {
    uint32_t pairs[kGroups];
    bool is_exact = true;
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      const Float2 rounded = unpack_pair<kTo>(pairs[i] = pack_pair<kTo>(scales[i].x, scales[i].y));
      is_exact &= rounded.x == scales[i].x && rounded.y == scales[i].y;
    }
    if (!kByKPacks && __builtin_expect(__all_sync(~0u, is_exact), true))
      return by_group(pairs, Pair::multiply);
    map([&](uint32_t x, int i, int w) {
      const Float2 values = unpack_pair<kTo>(x), of_rows = scales[i * kGroups / kCount];
      const float own = w % 2 ? of_rows.y : of_rows.x;
      return pack_pair<kTo>(values.x * own, values.y * own);
    });
  }

  // NaN has the code that is least as an integer. One anywhere in a row makes all of its sums NaN,
  // so only the row's first word needs to show it.
  template <Type kFrom>
  FP8_DEVICE void widen_fnuz() {
    uint32_t least[2] = {};
    map([&](uint32_t codes, int, int w) {
      const uint32_t extended = Pair::sign_extended(codes);
      least[w % 2] = __vmins2(least[w % 2], extended);
      return Pair::template from_finite_fnuz<kFrom>(extended);
    });
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if (int16_t(least[h]) == INT8_MIN || int16_t(least[h] >> 16) == INT8_MIN)
        fragment_[0].word[h] = 0x7fff7fff;
    }
  }

  Vec128 fragment_[kCount] = {};
};

}  // namespace fp8::hopper
