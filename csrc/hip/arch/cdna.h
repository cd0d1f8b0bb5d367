// The Instinct families, and their MFMA instructions.
#pragma once

#include "hip/arch/amd.h"

namespace fp8 {

// MI100
struct Cdna1 : Amd<64, 32> {
  static constexpr int kGeneration = 1;
};

// MI210, MI250
struct Cdna2 : Amd<64, 32> {
  static constexpr int kGeneration = 2;

  // Its MFMA flushes subnormal inputs, which the smallest e5m2 values are in fp16.
  static constexpr bool multiplies_exactly(Type from, Type to) {
    return to != Type::fp16 || (from != Type::e5m2 && from != Type::e5m2fnuz);
  }
};

// What the families from CDNA3 on share.
template <int kBanks, Type kOwnE4m3, Type kOwnE5m2>
struct Chiplets : Amd<64, kBanks, kOwnE4m3, kOwnE5m2> {
  static constexpr int kChiplets = 8;

  // Packed fp32 arithmetic waits for the matrix unit, so this keeps the compiler from pairing it.
  static FP8_DEVICE float beside_matrix_unit(float result) {
    asm("" : "+v"(result));
    return result;
  }
};

// MI300X, MI325X
struct Cdna3 : Chiplets<32, Type::e4m3fnuz, Type::e5m2fnuz> {
  static constexpr int kGeneration = 3;
};

template <class Family, int kTile, Type kA, Type kB, int kVecs = 1>
struct MfmaLayout : SquareMma<Family, kTile, kA, kB, 64 / kTile, kVecs> {
  static constexpr int kColumnRun = 4;
};

// 16x16 on fp16 or bf16, up to CDNA3.
template <class Family, Type kType>
struct MfmaHalf : MfmaLayout<Family, 16, kType, kType> {
  static constexpr const char* kName = "mfma16";
  static constexpr bool kHalfRate = Family::kGeneration == 1 && kType == Type::bf16;
  static constexpr int kInstructions = kHalfRate ? 4 : 2;
  static constexpr int kMacsPerCycle = Family::kGeneration == 3 ? 1024 : kHalfRate ? 256 : 512;

  static FP8_DEVICE void multiply(const Fragment<1, 1>& a, const Fragment<1, 1>& b,
                                  float (&acc)[4]) {
    if constexpr (kType == Type::fp16) {
      MfmaHalf::template feed<Vector<_Float16, 4>>(a, b, acc, [](auto x, auto y, auto c) {
        return __builtin_amdgcn_mfma_f32_16x16x16f16(x, y, c, 0, 0, 0);
      });
    } else if constexpr (kHalfRate) {
      MfmaHalf::template feed<Vector<short, 2>>(a, b, acc, [](auto x, auto y, auto c) {
        return __builtin_amdgcn_mfma_f32_16x16x8bf16(x, y, c, 0, 0, 0);
      });
    } else {
      MfmaHalf::template feed<Vector<short, 4>>(a, b, acc, [](auto x, auto y, auto c) {
        return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(x, y, c, 0, 0, 0);
      });
    }
  }
};

// 16x16 on int8, up to CDNA3.
template <class Family>
struct MfmaInt8 : MfmaLayout<Family, 16, Type::int8, Type::int8> {
  static constexpr const char* kName = "mfma16";
  static constexpr bool kIsDeep = Family::kGeneration == 3;
  static constexpr int kInstructions = kIsDeep ? 2 : 4, kMacsPerCycle = kIsDeep ? 2048 : 512;

  static FP8_DEVICE void multiply(const Fragment<1, 1>& a, const Fragment<1, 1>& b, int (&acc)[4]) {
    if constexpr (kIsDeep) {
      MfmaInt8::template feed<long>(a, b, acc, [](auto x, auto y, auto c) {
        return __builtin_amdgcn_mfma_i32_16x16x32_i8(x, y, c, 0, 0, 0);
      });
    } else {
      MfmaInt8::template feed<int>(a, b, acc, [](auto x, auto y, auto c) {
        return __builtin_amdgcn_mfma_i32_16x16x16i8(x, y, c, 0, 0, 0);
      });
    }
  }
};

// 16x16x32 or 32x32x16 on FNUZ data.
template <int kTile, Type kA = Type::e4m3fnuz, Type kB = kA>
struct MfmaFp8 : MfmaLayout<Cdna3, kTile, kA, kB> {
  static constexpr const char* kName = kTile == 16 ? "mfma16" : "mfma32";
  static constexpr int kInstructions = 2, kMacsPerCycle = 2048;

  static FP8_DEVICE void multiply(const Fragment<1, 1>& a, const Fragment<1, 1>& b,
                                  float (&acc)[kTile * kTile / 64]) {
    MfmaFp8::template feed<long>(a, b, acc, [](auto x, auto y, auto c) {
      if constexpr (kTile == 16) {
        FP8_RETURN_BY_FORMATS(__builtin_amdgcn_mfma_f32_16x16x32_, , x, y, c, 0, 0, 0)
      } else {
        FP8_RETURN_BY_FORMATS(__builtin_amdgcn_mfma_f32_32x32x16_, , x, y, c, 0, 0, 0)
      }
    });
  }
};

}  // namespace fp8
