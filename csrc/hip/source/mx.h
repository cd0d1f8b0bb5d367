// Applies MX scales as e4m3 is widened to bf16, for cards or operands that no scaled instruction
// serves. A scale is a power of two, so nothing is rounded, and the main loop has none to apply.
#pragma once

#include "hip/source/conversion.h"

namespace fp8 {

// Reads the scales of one thread's kpacks, which lie in kRows rows.
template <int kRows>
class MxScaleReader {
 public:
  // The thread's kpacks start `column` elements into a step.
  FP8_DEVICE MxScaleReader(const BlockScaledOperand& operand, BatchIndex batch, int first_row,
                           int column)
      : scales_(operand.group_scales),
        origin_(reinterpret_cast<const uint8_t*>(
            row_address(scales_, batch, first_row >> scales_.row_shift, 1))),
        first_row_(first_row),
        column_(column) {}

  FP8_DEVICE void place(int index, int row) {
    const int shift = scales_.row_shift;
    offsets_[index] = (((first_row_ + row) >> shift) - (first_row_ >> shift)) * scales_.row_stride;
  }

  template <class Raw>
  FP8_DEVICE void load(Raw& raw, int index, int k) const {
    const uint32_t block = uint32_t(k + column_) >> scales_.column_shift;
    raw.scale = origin_[offsets_[index] + block * uint32_t(scales_.column_stride)];
  }

 private:
  const Matrix& scales_;
  const uint8_t* origin_;
  uint32_t first_row_, column_, offsets_[kRows];
};

template <class Arch>
struct MxConversion {
  // A card that converts FNUZ takes both encodings, and recodes OCP's.
  static constexpr bool kRecodes = Arch::converts(Type::e4m3fnuz);
  static constexpr Type kFrom = kRecodes ? Type::e4m3fnuz : Type::e4m3fn;
  static constexpr float kCorrection = 1, kInstructions = 5;
  static constexpr int kLoads = 2, kVecs = 2, kColumnShift = 0;
  static constexpr Type kTarget = Type::bf16;
  static constexpr const char* kName = "mxbf16";

  using Operand = BlockScaledOperand;
  template <int kRows>
  using GroupScales = MxScaleReader<kRows>;

  // Where the epilogue applies the scale, any readable address keeps a branch out of the loop.
  static Operand operand_of(const fp8::Operand& operand, const Problem&) {
    return {operand.values,
            operand.scale.column_stride ? operand.scale : Matrix{operand.values.data}};
  }

  struct Raw {
    Vec128 codes;
    uint32_t scale;
  };
  struct Converted {
    Vec128 vec[kVecs];
  };

  static constexpr Types accepted_types() { return {kFrom, Type::e4m3fn}; }

  // Numbers in place of flags, which the compiler would turn into branches in the main loop.
  uint32_t scale_mask, recode_ones;
  float recode_gain;

  static FP8_DEVICE MxConversion of(const Operand& operand) {
    const bool halves = kRecodes && operand.type != kFrom;
    return {operand.group_scales.column_stride ? ~0u : 0, halves * 0x01010101u, 1.f + halves};
  }

  FP8_DEVICE int element_bytes() const { return 1; }

  template <bool kNontemporal = false>
  FP8_DEVICE Raw load(const char* address) const {
    return {kNontemporal ? load128_nontemporal(address) : load128(address)};
  }

  FP8_DEVICE Converted convert(const Raw& raw) const {
    const float scale = recode_gain * decode_e8m0((raw.scale & scale_mask) | (127 & ~scale_mask));
    Converted wide;
    unrolled<8>([&](auto i) {
      const uint32_t own = raw.codes.word[i / 2];
      const uint32_t codes = kRecodes ? halve_to_fnuz(own, recode_ones) : own;
      const Float2 values = Arch::template to_fp32<kFrom, i % 2>(codes);
      wide.vec[i / 4].word[i % 4] =
          permute_bytes<0x7632>(bits_of(values.x * scale), bits_of(values.y * scale));
    });
    return wide;
  }
};

// a is e4m3fn, which stands for each encoding that MxConversion takes, or bf16.
template <concepts::Mma Instruction, Type kFromA>
struct MxMath : Math<Instruction, kFromA, Type::e4m3fn> {
  static_assert(Instruction::kTypeA == Type::bf16, "fp16 lacks the range of a scale.");
  using B = MxConversion<typename Instruction::Arch>;
  using A = std::conditional_t<kFromA == Type::bf16, typename Math<Instruction>::A, B>;
  static constexpr Capabilities kCapabilities = {
      .a = A::accepted_types(), .b = B::accepted_types(), .required = {Feature::mx_scales}};
};

}  // namespace fp8
