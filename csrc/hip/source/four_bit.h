// Dequantises 4-bit weights in registers, on their way to a 16-bit matrix instruction. A kpack
// lies in one group, so it comes with one scale, and the main loop has none of b's to apply.
#pragma once

#include "hip/source/conversion.h"
#include "hip/tile/packed.h"

namespace fp8 {

// Reads the scales of one thread's kpacks, which lie in kRows rows. Those of int4 have 32 bits
// here, as packing widens others.
template <int kRows>
class GroupScaleReader {
 public:
  // The thread's kpacks start `column` elements into a step.
  FP8_DEVICE GroupScaleReader(const BlockScaledOperand& operand, BatchIndex batch, int first_row,
                              int column)
      : bytes_(operand.type == Type::e2m1 ? 1 : 4),
        origin_(row_address(operand.group_scales, batch, first_row, bytes_)),
        row_bytes_(operand.group_scales.row_stride * bytes_),
        group_bytes_(operand.group_scales.column_stride * bytes_),
        shift_(operand.group_scales.column_shift),
        column_(column) {}

  FP8_DEVICE void place(int index, int row) { offsets_[index] = row * row_bytes_; }

  template <class Raw>
  FP8_DEVICE void load(Raw& raw, int index, int k) const {
    const uint32_t group = uint32_t(k + column_) >> shift_;
    const char* address = origin_ + (offsets_[index] + group * group_bytes_);
    raw.scale = bytes_ == 1 ? *reinterpret_cast<const uint8_t*>(address)
                            : *reinterpret_cast<const uint32_t*>(address);
  }

 private:
  int bytes_;
  const char* origin_;
  uint32_t row_bytes_, group_bytes_, shift_, column_, offsets_[kRows];
};

template <class Arch, Type kTo>
struct FourBitConversion {
  static constexpr float kCorrection = 1, kInstructions = 5;
  static constexpr int kLoads = 2, kVecs = 2, kColumnShift = 1;
  static constexpr Type kTarget = kTo;
  static constexpr const char* kName = "4bit";

  using Operand = BlockScaledOperand;
  template <int kRows>
  using GroupScales = GroupScaleReader<kRows>;
  static Operand operand_of(const fp8::Operand& b, const Problem& problem) {
    return {b.values, problem.group_scales};
  }

  struct Raw {
    Vec64 codes;
    uint32_t scale;
  };
  struct Converted {
    Vec128 vec[kVecs];
  };

  bool is_e2m1;
  Type scale_type;

  static FP8_DEVICE FourBitConversion of(const Operand& operand) {
    return {operand.type == Type::e2m1, operand.group_scales.type};
  }

  FP8_DEVICE int element_bytes() const { return 1; }

  // The next kpack shares the cache line, so no load bypasses the cache.
  template <bool = false>
  FP8_DEVICE Raw load(const char* address) const {
    return {load64(address)};
  }

  FP8_DEVICE Converted convert(const Raw& raw) const {
    return is_e2m1 ? from_e2m1(raw) : from_int4(raw);
  }

 private:
  // The eight magnitudes are scaled once. Each code then looks up its low and its high byte.
  FP8_DEVICE Converted from_e2m1(const Raw& raw) const {
    const float of_e4m3 = Arch::template to_fp32<Type::e4m3fn, false>(raw.scale).x;
    const float of_e8m0 = decode_e8m0(raw.scale);
    const float scale = scale_type == Type::e8m0 ? of_e8m0 : of_e4m3;
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float x = e2m1_magnitude(2 * i) * scale, y = e2m1_magnitude(2 * i + 1) * scale;
      // These have at most six bits, so bf16 needs no rounding.
      pairs[i] =
          kTo == Type::bf16 ? permute_bytes<0x7632>(bits_of(x), bits_of(y)) : pack_fp16(x, y);
    }
    const Vec64 lows = {permute_bytes<0x6420>(pairs[0], pairs[1]),
                        permute_bytes<0x6420>(pairs[2], pairs[3])};
    const Vec64 highs = {permute_bytes<0x7531>(pairs[0], pairs[1]),
                         permute_bytes<0x7531>(pairs[2], pairs[3])};
    Converted wide;
    unrolled<4>([&](auto i) {
      const uint32_t codes = raw.codes.word[i / 2], in_nibbles = codes >> i % 2 * 16;
      const uint32_t in_bytes = permute_bytes<i % 2 ? 0x7362 : 0x5140>(codes, codes >> 4);
      const uint32_t low = look_up_bytes(lows, in_nibbles, in_bytes);
      const uint32_t high =
          look_up_bytes(highs, in_nibbles, in_bytes) ^ (in_bytes << 4 & 0x80808080);
      wide.vec[i / 2].word[i % 2 * 2] = permute_bytes<0x5140>(low, high);
      wide.vec[i / 2].word[i % 2 * 2 + 1] = permute_bytes<0x7362>(low, high);
    });
    return wide;
  }

  // A code in the low byte of 2^23 is that float plus the code, which needs no conversion.
  FP8_DEVICE Converted from_int4(const Raw& raw) const {
    constexpr uint32_t kBase = 0x4b000000;
    const Int4Group group = Int4Group::of(raw.scale, scale_type);
    const float zero = float_from(kBase | group.zero_point);
    Converted wide;
    unrolled<8>([&](auto i) {
      constexpr uint32_t kSelector = 0x7440 + i % 4;
      const uint32_t codes = raw.codes.word[i / 4];
      const auto value = [&](uint32_t nibbles) {
        const uint32_t biased = permute_bytes<kSelector>(nibbles & 0x0f0f0f0f, kBase);
        return (float_from(biased) - zero) * group.scale;
      };
      wide.vec[i / 4].word[i % 4] = pack_pair<kTo>(value(codes), value(codes >> 4));
    });
    return wide;
  }
};

// With kAnyType, a is FP8.
template <concepts::Mma Instruction, Type kFromA = Instruction::kTypeA>
struct FourBitMath : Math<Instruction, kFromA> {
  static constexpr bool kHasLoopForE2m1 = kFromA != kAnyType;
  using B = FourBitConversion<typename Instruction::Arch, Instruction::kTypeB>;
  static constexpr Capabilities kCapabilities = {kFromA == kAnyType ? kEveryFp8 : Types{kFromA},
                                                 kEveryFourBit};
};

}  // namespace fp8
