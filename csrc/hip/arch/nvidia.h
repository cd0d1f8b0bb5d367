// NVIDIA cards from sm_80 on, through mma.sync.
#pragma once

#include "hip/arch/mma.h"
#include "hip/arch/software_fp8.h"

namespace fp8 {

struct Nvidia {
  static constexpr int kWave = 32;
  static constexpr int kLanesPerCycle = 128;
  static constexpr float kExposedShare = 1;
  // Of a skinny loop, which cannot hide a conversion in software.
  static constexpr float kFnuzSlowdown = 1.8f;
  static constexpr bool kPinsSharedReads = false;
  static constexpr int kChiplets = 1;
  static constexpr Type kE4m3 = Type::e4m3fn, kE5m2 = Type::e5m2;
#if __CUDA_ARCH__ >= 890
  static constexpr bool converts(Type type) { return type == Type::e4m3fn || type == Type::e5m2; }
#else
  static constexpr bool converts(Type) { return false; }
#endif
  static constexpr bool kRoundsStochastically = false;
  static constexpr bool multiplies_exactly(Type, Type) { return true; }

  static constexpr bool kHasWaveMax = true;
  static FP8_DEVICE uint32_t wave_max(uint32_t value) { return __reduce_max_sync(~0u, value); }

  // A 16-byte load serves 8 lanes at once: four vectors from each of two rows.
  static constexpr int kSwizzlePeriod = 2;
  template <int kRowVecs>
  static FP8_DEVICE int swizzle(int row, int) {
    return kRowVecs >= 8 ? row % 2 * 5 : 0;
  }

  template <int kMatrixOps, int kVectorOps>
  static FP8_DEVICE void fill_gaps() {}

  static FP8_DEVICE float beside_matrix_unit(float result) { return result; }

  template <int kMatrixOps, int kSharedStores, int kGlobalLoads>
  static FP8_DEVICE void interleave() {}

  template <Type kType, bool kHigh>
  static FP8_DEVICE uint32_t to_fp16(uint32_t codes) {
    if constexpr (kType == Type::e4m3fn && converts(kType)) {
      uint32_t pair;
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(uint16_t(codes >> 16 * kHigh)));
      return pair;
    } else {
      return software_to_fp16<kType, kHigh>(codes);
    }
  }

  template <Type kType, bool kHigh>
  static FP8_DEVICE Float2 to_fp32(uint32_t codes) {
    return unpack_fp16(to_fp16<kType, kHigh>(codes));
  }

  // Rounds to nearest, saturating. NaN is always kept.
  template <Type kType>
  static FP8_DEVICE uint16_t pair_from_fp32(float x, float y) {
    uint16_t pair;
    if constexpr (kType == Type::e4m3fn) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(x), "f"(y));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(x), "f"(y));
    }
    return pair;
  }

  template <Type kType, bool kKeepsNan = false>
  static FP8_DEVICE uint32_t from_fp32(const float* x) {
    return pair_from_fp32<kType>(x[0], x[1]) | uint32_t(pair_from_fp32<kType>(x[2], x[3])) << 16;
  }
};

// m16n8k16, on four accumulators.
template <Type kType>
FP8_DEVICE void mma_sync(float* acc, const Vec128& x, const Vec64& y) {
#define FP8_MMA_SYNC(type)                                                              \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                            \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"            \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])                          \
      : "r"(x.word[0]), "r"(x.word[1]), "r"(x.word[2]), "r"(x.word[3]), "r"(y.word[0]), \
        "r"(y.word[1]))
  if constexpr (kType == Type::bf16) {
    FP8_MMA_SYNC("bf16");
  } else {
    FP8_MMA_SYNC("f16");
  }
#undef FP8_MMA_SYNC
}

// FP8 fragments are widened to fp16 first, as sm_90 does for its own FP8 mma.sync, so
// accumulators keep fp32's precision on every card.
template <Type kA, Type kB = kA>
struct MmaSync {
  using Arch = Nvidia;
  static constexpr const char* kName = "mma";
  static constexpr Type kTypeA = kA, kTypeB = kB;
  static constexpr int kM = 8, kN = 16, kGroups = 4, kLaneVecs = 1;
  static constexpr int kLaneRowsA = 1, kLaneRowsB = 2, kLaneRowsOut = 2, kResults = 4;
  static constexpr int kColumnLanes = 8, kColumnRun = 1;
  using Accumulator = float;
  static constexpr int kMacsPerCycle = 1000, kInstructions = 4 / size_of(kA);

  static FP8_DEVICE int group(int lane) { return lane % 4; }
  static FP8_DEVICE int a_row(int lane, int) { return lane / 4; }
  static FP8_DEVICE int b_row(int lane, int i) { return lane / 4 + 8 * i; }
  static FP8_DEVICE int out_row(int lane, int r) { return lane % 4 * 2 + r % 2; }

  static FP8_DEVICE void multiply(const Fragment<1, 1>& a, const Fragment<2, 1>& b,
                                  float (&acc)[4]) {
#pragma unroll
    for (int i = 0; i < 4 / size_of(kA); ++i) {
      const Vec64 x = four<kA>(a.vec[0][0], i);
      const Vec64 top = four<kB, true>(b.vec[0][0], i), bottom = four<kB, true>(b.vec[1][0], i);
      mma_sync<kA == Type::bf16 ? kA : Type::fp16>(
          acc, {top.word[0], bottom.word[0], top.word[1], bottom.word[1]}, x);
    }
  }

 private:
  // The instruction wants two rows of b in alternate registers. ptxas would move them there anew
  // for each instruction, but keeps the result of arithmetic: x * 1 - 0.
  template <Type kType>
  static FP8_DEVICE uint32_t copied(uint32_t pair) {
    if constexpr (kType == Type::bf16) {
      asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(0x3f803f80), "r"(0x80008000));
    } else {
      asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(0x3c003c00), "r"(0x80008000));
    }
    return pair;
  }

  // The i-th four elements of a vector, 16 bits each.
  template <Type kType, bool kCopies = false>
  static FP8_DEVICE Vec64 four(const Vec128& vec, int i) {
    if constexpr (is_half(kType)) {
      if (kCopies) return {copied<kType>(vec.word[2 * i]), copied<kType>(vec.word[2 * i + 1])};
      return {vec.word[2 * i], vec.word[2 * i + 1]};
    } else {
      return {Nvidia::to_fp16<kType, false>(vec.word[i]),
              Nvidia::to_fp16<kType, true>(vec.word[i])};
    }
  }
};

// m16n8k32 on int8, whose fragments have the same lanes.
struct MmaSyncInt8 : MmaSync<Type::int8> {
  using Accumulator = int;
  static constexpr int kMacsPerCycle = 2000, kInstructions = 2;

  static FP8_DEVICE void multiply(const Fragment<1, 1>& a, const Fragment<2, 1>& b, int (&acc)[4]) {
    const Vec128 &x = a.vec[0][0], &top = b.vec[0][0], &bottom = b.vec[1][0];
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
          "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+r"(acc[0]), "+r"(acc[1]), "+r"(acc[2]), "+r"(acc[3])
          : "r"(top.word[i]), "r"(bottom.word[i]), "r"(top.word[i + 1]), "r"(bottom.word[i + 1]),
            "r"(x.word[i]), "r"(x.word[i + 1]));
    }
  }
};

}  // namespace fp8
