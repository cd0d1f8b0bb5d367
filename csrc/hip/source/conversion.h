// Brings an operand from its type in memory to the type that the matrix instruction takes.
#pragma once

#include "core/features.h"
#include "hip/arch/mma.h"
#include "hip/arch/software_fp8.h"

namespace fp8 {

// Widens the low or the high two of four codes to a pair of 16-bit values, exactly.
template <class Arch, Type kFrom, Type kTo, bool kHigh>
FP8_DEVICE uint32_t widen_pair(uint32_t codes) {
  if constexpr (kTo == Type::fp16) {
    return Arch::template to_fp16<kFrom, kHigh>(codes);
  } else {
    const Float2 values = Arch::template to_fp32<kFrom, kHigh>(codes);
    return permute_bytes<0x7632>(bits_of(values.x), bits_of(values.y));
  }
}

// Matrix::address for an operand, which has no shifts and whose type is mostly a constant.
FP8_DEVICE const char* row_address(const Matrix& operand, BatchIndex batch, int row,
                                   int element_bytes) {
  return static_cast<const char*>(operand.data) +
         (operand.batch_offset(batch) + row * operand.row_stride) * element_bytes;
}

// An operand whose source applies the scales of its groups, each of which holds whole kpacks.
struct BlockScaledOperand : Matrix {
  Matrix group_scales;
};

// Offsets between the scales of a tile have 32 bits.
inline bool reaches_group_scales(const Matrix&, int, int64_t) { return true; }
inline bool reaches_group_scales(const BlockScaledOperand& operand, int k, int64_t last_row) {
  const Matrix& scales = operand.group_scales;
  return last_row * scales.row_stride + (k >> scales.column_shift) * scales.column_stride <
         INT32_MAX / 4;
}

// For an operand whose kpacks need nothing but their own bytes.
struct NoGroupScales {
  FP8_DEVICE NoGroupScales(const Matrix&, BatchIndex, int, int) {}
  FP8_DEVICE void place(int, int) {}
  template <class Raw>
  FP8_DEVICE void load(Raw&, int, int) const {}
};

// Handles a kpack, which is kpack_of(kTo) consecutive elements of one row.
template <class Arch, Type kFrom, Type kTo>
struct Conversion {
  static constexpr bool kIsAny = kFrom == kAnyType;
  static constexpr bool kRecodes = kFrom == Type::e4m3fn && kTo == Type::e4m3fnuz;
  static_assert(kFrom == kTo || kRecodes || is_half(kTo));

  // What the epilogue multiplies by to undo `convert`.
  static constexpr float kCorrection = kRecodes ? 2 : 1;
  // For the cost model, and for one element.
  static constexpr float kInstructions = kIsAny ? 5 : kFrom == kTo ? 0 : 2.5f;
  static constexpr int kLoads = kIsAny ? 2 : size_of(kFrom);
  static constexpr int kVecs = size_of(kTo);
  static constexpr int kColumnShift = is_four_bit(kFrom);
  static constexpr Type kTarget = kTo;
  static constexpr const char* kName = !kIsAny             ? name_of(kFrom)
                                       : kTo == Type::fp16 ? "anyfp16"
                                                           : "anybf16";

  using Operand = Matrix;
  template <int>
  using GroupScales = NoGroupScales;
  static Operand operand_of(const fp8::Operand& operand, const Problem&) { return operand.values; }

  struct Raw {
    Vec128 vec[kLoads];
  };
  struct Converted {
    Vec128 vec[kVecs];
  };

  static constexpr Types accepted_types() {
    if (!kIsAny) return {kFrom};
    Types types = {kTo};
    for (Type type : {Type::e4m3fn, Type::e5m2, Type::e4m3fnuz, Type::e5m2fnuz, Type::int8})
      types.add(type, Arch::multiplies_exactly(type, kTo));
    return types;
  }

  Type type;

  static FP8_DEVICE Conversion of(const Operand& operand) { return {operand.type}; }

  FP8_DEVICE int element_bytes() const { return size_of(kIsAny ? type : kFrom); }

  template <bool kNontemporal = false>
  FP8_DEVICE Raw load(const char* address) const {
    Raw raw = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (i >= element_bytes()) continue;
      // The two loads of a 16-bit kpack share cache lines, so they go through the cache.
      raw.vec[i] = kNontemporal && kLoads == 1 ? load128_nontemporal(address)
                                               : load128(address + i * sizeof(Vec128));
    }
    return raw;
  }

  FP8_DEVICE Converted convert(const Raw& raw) const {
    if constexpr (kFrom == kTo) {
      return bit_cast<Converted>(raw);
    } else if constexpr (kRecodes) {
      Converted converted;
#pragma unroll
      for (int i = 0; i < 4; ++i) converted.vec[0].word[i] = halve_to_fnuz(raw.vec[0].word[i]);
      return converted;
    } else if constexpr (!kIsAny) {
      return widen<kFrom>(raw.vec[0]);
    } else {
      Converted converted;
      with_type([&](auto convert_one) { converted = convert_one(raw); });
      return converted;
    }
  }

  // Passes `body` a function like `convert`, so that many kpacks share one test of the type.
  template <class Body>
  FP8_DEVICE void with_type(Body body) const
    requires kIsAny
  {
    using enum Type;
    if (type == e4m3fn) return body([](const Raw& raw) { return widen<e4m3fn>(raw.vec[0]); });
    if (type == e5m2) return body([](const Raw& raw) { return widen<e5m2>(raw.vec[0]); });
    if (type == e4m3fnuz) return body([](const Raw& raw) { return widen<e4m3fnuz>(raw.vec[0]); });
    if (type == e5m2fnuz) return body([](const Raw& raw) { return widen<e5m2fnuz>(raw.vec[0]); });
    if (type == int8) return body([](const Raw& raw) { return widen<int8>(raw.vec[0]); });
    body([](const Raw& raw) { return bit_cast<Converted>(raw); });
  }

 private:
  template <Type kType>
  static FP8_DEVICE Converted widen(const Vec128& codes) {
    Converted wide;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      wide.vec[i / 2].word[i % 2 * 2] = widen_pair<Arch, kType, kTo, false>(codes.word[i]);
      wide.vec[i / 2].word[i % 2 * 2 + 1] = widen_pair<Arch, kType, kTo, true>(codes.word[i]);
    }
    return wide;
  }
};

// A matrix instruction, and the types in memory that a kernel feeds it from.
template <concepts::Mma Instruction, Type kFromA = Instruction::kTypeA,
          Type kFromB = Instruction::kTypeB>
struct Math {
  using Mma = Instruction;
  using Arch = typename Mma::Arch;
  using A = Conversion<Arch, kFromA, Mma::kTypeA>;
  using B = Conversion<Arch, kFromB, Mma::kTypeB>;
  static constexpr Type kTypeA = kFromA, kTypeB = kFromB;
  static constexpr Capabilities kCapabilities = {A::accepted_types(), B::accepted_types()};
  static constexpr float kCorrection = A::kCorrection * B::kCorrection;
  // A kernel for both 4-bit types may call its main loop from both arms of a test of the type. The
  // compiler then drops that test from each copy, and the two still share one epilogue.
  static constexpr bool kHasLoopForE2m1 = false;
};

}  // namespace fp8
