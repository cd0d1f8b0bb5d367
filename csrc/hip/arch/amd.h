// What all AMD families share.
#pragma once

#include "hip/arch/mma.h"
#include "hip/arch/software_fp8.h"

namespace fp8 {

// kOwnE4m3 and kOwnE5m2 are the encodings that the card converts in hardware, if any.
template <int kWaveSize, int kBanks, Type kOwnE4m3 = Type::other, Type kOwnE5m2 = Type::other>
struct Amd {
  static constexpr int kWave = kWaveSize;
  static constexpr int kLanesPerCycle =
      kWave == 64 ? 64 : 128;  // Of a compute unit's vector pipes.
  // How much of the tiled loop's reads of LDS and promotion no other wave hides.
  static constexpr float kExposedShare = 1;
  static constexpr bool kPinsSharedReads = true;  // With load128_shared.
  static constexpr int kChiplets = 1;
  static constexpr int kMaxSharedBytes = 64 << 10;
  static constexpr float kFnuzSlowdown = 1;
  static constexpr Type kE4m3 = kOwnE4m3, kE5m2 = kOwnE5m2;
  static constexpr bool converts(Type type) { return type == kE4m3 || type == kE5m2; }
  static constexpr bool kRoundsStochastically = true;
  static constexpr bool kHasWaveMax = false;  // No instruction reduces a whole wave.
  // Whether the matrix unit keeps every value of an 8-bit type once it is widened to a 16-bit one.
  static constexpr bool multiplies_exactly(Type, Type) { return true; }

  // Four SIMDs share an LDS: a compute unit on CDNA, a workgroup processor on RDNA.
  static constexpr int waves_per_simd(int threads, int blocks) {
    return ceil_div(threads / kWave * blocks, 4);
  }

  // What to XOR a vector's place in its row with. The first term spreads a column of them over all
  // banks, for reading. The second does the same for the even vectors that widening stores
  // together.
  static constexpr int kSwizzlePeriod = kBanks / 4;
  template <int kRowVecs>
  static FP8_DEVICE int swizzle(int row, int vec) {
    constexpr int kBankVecs = kBanks / 4, kRowsAbreast = greater(kBankVecs / kRowVecs, 1);
    const int for_stores = kRowVecs > 8                        ? vec >> 3 & 1
                           : kRowVecs == 8 && kRowsAbreast > 1 ? row & 1
                                                               : 0;
    return row / kRowsAbreast % lesser(kRowVecs, kBankVecs) ^ for_stores;
  }

  // Asks the scheduler to spread the stores and loads since the last barrier among the matrix
  // instructions, which then hide their issue time.
  template <int kMatrixOps, int kSharedStores, int kGlobalLoads>
  static FP8_DEVICE void interleave() {
    constexpr int kMatrix = 0x8, kGlobalLoad = 0x20, kSharedStore = 0x200;
#pragma unroll
    for (int i = 0; i < (kMatrixOps ? kGlobalLoads : 0); ++i) {
      __builtin_amdgcn_sched_group_barrier(kSharedStore, ceil_div(kSharedStores, kGlobalLoads), 0);
      __builtin_amdgcn_sched_group_barrier(kGlobalLoad, 1, 0);
      __builtin_amdgcn_sched_group_barrier(kMatrix, greater(kMatrixOps / kGlobalLoads, 1), 0);
    }
  }

  // Asks the scheduler to put the work since the last barrier in the gaps between its matrix
  // instructions: memory accesses in the early ones, and arithmetic on earlier results in the late.
  template <int kMatrixOps, int kVectorOps>
  static FP8_DEVICE void fill_gaps() {
    constexpr int kMatrix = 0x8, kVector = 0x2, kScalarOrMemory = 0x4 | 0x10 | 0x80, kInGap = 3;
    constexpr int kLate = ceil_div(kVectorOps, kInGap);
    unrolled<kMatrixOps>([](auto i) {
      constexpr int kGapsAfter = kMatrixOps - 1 - i;
      __builtin_amdgcn_sched_group_barrier(kMatrix, 1, 0);
      if constexpr (kGapsAfter >= kLate) {
        __builtin_amdgcn_sched_group_barrier(kScalarOrMemory, kInGap, 0);
      } else {
        __builtin_amdgcn_sched_group_barrier(kVector,
                                             lesser(kVectorOps - kGapsAfter * kInGap, kInGap), 0);
      }
    });
  }

  // Marks the result of arithmetic that should run while the matrix unit does.
  static FP8_DEVICE float beside_matrix_unit(float result) { return result; }

  template <Type kType, bool kHigh>
  static FP8_DEVICE Float2 to_fp32(uint32_t codes) {
    if constexpr (kType == kE4m3) {
      return bit_cast<Float2>(__builtin_amdgcn_cvt_pk_f32_fp8(codes, kHigh));
    } else if constexpr (kType == kE5m2) {
      return bit_cast<Float2>(__builtin_amdgcn_cvt_pk_f32_bf8(codes, kHigh));
    } else {
      return unpack_fp16(software_to_fp16<kType, kHigh>(codes));
    }
  }

  template <Type kType, bool kHigh>
  static FP8_DEVICE uint32_t to_fp16(uint32_t codes) {
    if constexpr (converts(kType) && kType != Type::e5m2) {
      const Float2 values = to_fp32<kType, kHigh>(codes);
      return pack_exact_fp16(values.x, values.y);
    } else {
      return software_to_fp16<kType, kHigh>(codes);
    }
  }

  // Rounds four values to nearest, saturating. The clamp loses a NaN, which kKeepsNan restores.
  template <Type kType, bool kKeepsNan = false>
  static FP8_DEVICE uint32_t from_fp32(const float* values) {
    float x[4];
    clamp<kType>(values, x);
#pragma unroll
    for (int i = 0; i < 4 * kKeepsNan; ++i) x[i] = values[i] == values[i] ? x[i] : values[i];
    if constexpr (kType == kE4m3) {
      const int low = __builtin_amdgcn_cvt_pk_fp8_f32(x[0], x[1], 0, false);
      return __builtin_amdgcn_cvt_pk_fp8_f32(x[2], x[3], low, true);
    } else {
      const int low = __builtin_amdgcn_cvt_pk_bf8_f32(x[0], x[1], 0, false);
      return __builtin_amdgcn_cvt_pk_bf8_f32(x[2], x[3], low, true);
    }
  }

  template <Type kType>
  static FP8_DEVICE uint32_t from_fp32_stochastic(const float* values, const uint32_t* random) {
    float x[4];
    clamp<kType>(values, x);
    int codes = insert_stochastic<kType, 0>(x[0], random[0], 0);
    codes = insert_stochastic<kType, 1>(x[1], random[1], codes);
    codes = insert_stochastic<kType, 2>(x[2], random[2], codes);
    return insert_stochastic<kType, 3>(x[3], random[3], codes);
  }

 private:
  // The conversions turn overflow into NaN or infinity, so they never see any.
  template <Type kType>
  static FP8_DEVICE void clamp(const float* values, float (&clamped)[4]) {
    const float largest = largest_value(kType);
#pragma unroll
    for (int i = 0; i < 4; ++i) clamped[i] = __builtin_amdgcn_fmed3f(values[i], largest, -largest);
  }

  template <Type kType, int kByte>
  static FP8_DEVICE int insert_stochastic(float x, uint32_t random, int codes) {
    if constexpr (kType == kE4m3) {
      return __builtin_amdgcn_cvt_sr_fp8_f32(x, random, codes, kByte);
    } else {
      return __builtin_amdgcn_cvt_sr_bf8_f32(x, random, codes, kByte);
    }
  }
};

// The operand layout of MFMA and WMMA: lane l holds row l % kTile of both, and of the result.
template <class Family, int kTile, Type kA, Type kB, int kGroupCount, int kVecs>
struct SquareMma {
  using Arch = Family;
  static constexpr Type kTypeA = kA, kTypeB = kB;
  static constexpr int kM = kTile, kN = kTile, kGroups = kGroupCount, kLaneVecs = kVecs;
  static constexpr int kLaneRowsA = 1, kLaneRowsB = 1, kLaneRowsOut = 1;
  static constexpr int kResults = kTile * kTile / Family::kWave;
  static constexpr int kColumnLanes = Family::kWave / kTile;
  using Accumulator = std::conditional_t<kA == Type::int8, int, float>;

  static FP8_DEVICE int group(int lane) { return lane / kTile % kGroups; }
  static FP8_DEVICE int a_row(int lane, int) { return lane % kTile; }
  static FP8_DEVICE int b_row(int lane, int) { return lane % kTile; }
  static FP8_DEVICE int out_row(int lane, int) { return lane % kTile; }

  // Feeds two fragments to `instruction(b, a, acc)`, one `Part` of each at a time.
  template <class Part, class Instruction>
  static FP8_DEVICE void feed(const Fragment<1, kVecs>& a, const Fragment<1, kVecs>& b,
                              Accumulator (&acc)[kResults], Instruction instruction) {
    struct Parts {
      Part part[sizeof(a) / sizeof(Part)];
    };
    const auto a_parts = bit_cast<Parts>(a), b_parts = bit_cast<Parts>(b);
    Vector<Accumulator, kResults> vector;
#pragma unroll
    for (int r = 0; r < kResults; ++r) vector[r] = acc[r];
#pragma unroll
    for (size_t i = 0; i < sizeof(a) / sizeof(Part); ++i) {
      vector = instruction(b_parts.part[i], a_parts.part[i], vector);
    }
#pragma unroll
    for (int r = 0; r < kResults; ++r) acc[r] = vector[r];
  }
};

constexpr bool is_e4m3(Type type) { return type == Type::e4m3fn || type == Type::e4m3fnuz; }

// Expands to the one of four builtins, named PREFIX{fp8,bf8}_{fp8,bf8}SUFFIX, that takes kB and kA.
#define FP8_RETURN_BY_FORMATS(PREFIX, SUFFIX, ...) \
  if constexpr (is_e4m3(kB) && is_e4m3(kA)) {      \
    return PREFIX##fp8_fp8##SUFFIX(__VA_ARGS__);   \
  } else if constexpr (is_e4m3(kB)) {              \
    return PREFIX##fp8_bf8##SUFFIX(__VA_ARGS__);   \
  } else if constexpr (is_e4m3(kA)) {              \
    return PREFIX##bf8_fp8##SUFFIX(__VA_ARGS__);   \
  } else {                                         \
    return PREFIX##bf8_bf8##SUFFIX(__VA_ARGS__);   \
  }

}  // namespace fp8
