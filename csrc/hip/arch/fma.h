// Stand-ins for a matrix instruction, made of fp32 FMAs on 16-bit operands or of v_dot4 on int8.
#pragma once

#include "hip/arch/mma.h"

namespace fp8 {

template <class Family, Type kType>
struct FmaBase {
  static constexpr const char* kName = "fma";
  static constexpr Type kTypeA = kType, kTypeB = kType;
  static constexpr int kLaneVecs = 1, kInstructions = 0, kMacsPerCycle = 128, kColumnRun = 1;
  using Accumulator = float;

  // These FMAs keep subnormals, whatever the family's matrix unit does.
  struct Arch : Family {
    static constexpr bool multiplies_exactly(Type, Type) { return true; }
  };

  static FP8_DEVICE Float2 unpack(uint32_t pair) {
    if constexpr (kType == Type::fp16) return unpack_fp16(pair);
    return {float_from(pair << 16), float_from(pair & 0xffff0000)};
  }

  static FP8_DEVICE float dot(const Vec128& a, const Vec128& b, float sum) {
    // Or pairs of these become v_dot2, which flushes subnormals on some cards.
#pragma clang fp contract(off)
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Float2 x = unpack(a.word[i]), y = unpack(b.word[i]);
      sum = __builtin_fmaf(x.y, y.y, __builtin_fmaf(x.x, y.x, sum));
    }
    return sum;
  }
};

template <class Family>
struct FmaBase<Family, Type::int8> {
  static constexpr const char* kName = "dot4";
  static constexpr Type kTypeA = Type::int8, kTypeB = Type::int8;
  static constexpr int kLaneVecs = 1, kInstructions = 0, kMacsPerCycle = 512, kColumnRun = 1;
  using Accumulator = int;
  using Arch = Family;

  static FP8_DEVICE int dot(const Vec128& a, const Vec128& b, int sum) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sum = __builtin_amdgcn_sdot4(a.word[i], b.word[i], sum, false);
    return sum;
  }
};

// For the tiled kernel: each lane has a few rows and four columns of a 16x16 tile.
template <class Family, Type kType>
struct FmaTile : FmaBase<Family, kType> {
  using typename FmaBase<Family, kType>::Accumulator;
  static constexpr int kRowLanes = Family::kWave / 4;
  static constexpr int kM = 16, kN = 16, kGroups = 1, kColumnLanes = 4;
  static constexpr int kLaneRowsA = kM / kRowLanes, kLaneRowsB = 4;
  static constexpr int kLaneRowsOut = kLaneRowsA, kResults = kLaneRowsA * kLaneRowsB;

  static FP8_DEVICE int group(int) { return 0; }
  static FP8_DEVICE int a_row(int lane, int i) { return lane % kRowLanes + i * kRowLanes; }
  static FP8_DEVICE int b_row(int lane, int i) { return lane / kRowLanes + i * 4; }
  static FP8_DEVICE int out_row(int lane, int r) { return a_row(lane, r % kLaneRowsA); }

  static FP8_DEVICE void multiply(const Fragment<kLaneRowsA, 1>& a, const Fragment<4, 1>& b,
                                  Accumulator (&acc)[kResults]) {
#pragma unroll
    for (int r = 0; r < kResults; ++r) {
      acc[r] = FmaTile::dot(a.vec[r % kLaneRowsA][0], b.vec[r / kLaneRowsA][0], acc[r]);
    }
  }
};

// For the skinny kernel: eight lanes share a row of b, so that loads are coalesced and no element
// of b is converted twice. Each keeps the sum of its own part of K until `total`.
template <class Family, Type kType>
struct FmaDot : FmaBase<Family, kType> {
  using typename FmaBase<Family, kType>::Accumulator;
  static constexpr int kM = 1, kGroups = 8, kN = Family::kWave / kGroups, kColumnLanes = kN;
  static constexpr int kLaneRowsA = 1, kLaneRowsB = 1, kLaneRowsOut = 1, kResults = 1;

  static FP8_DEVICE int group(int lane) { return lane % kGroups; }
  static FP8_DEVICE int a_row(int, int) { return 0; }
  static FP8_DEVICE int b_row(int lane, int) { return lane / kGroups; }
  static FP8_DEVICE int out_row(int, int) { return 0; }

  static FP8_DEVICE void multiply(const Fragment<1, 1>& a, const Fragment<1, 1>& b,
                                  Accumulator (&acc)[1]) {
    acc[0] = FmaDot::dot(a.vec[0][0], b.vec[0][0], acc[0]);
  }

  // An integer comes and goes as its bits.
  static FP8_DEVICE float total(float bits) {
    auto sum = bit_cast<Accumulator>(bits);
#pragma unroll
    for (int mask = 1; mask < kGroups; mask *= 2)
      sum += bit_cast<Accumulator>(shuffle_xor(bit_cast<uint32_t>(sum), mask));
    return bit_cast<float>(sum);
  }
};

}  // namespace fp8
