// The Radeon families, and their WMMA instructions.
#pragma once

#include "hip/arch/amd.h"

namespace fp8 {

// RX 6800, RX 6900
struct Rdna2 : Amd<32, 32> {
  // It has no matrix instruction to gain from that, and would run out of registers.
  static constexpr bool kPinsSharedReads = false;
};

// RX 7000, Strix Point, Strix Halo
struct Rdna3 : Amd<32, 32> {
  static constexpr float kExposedShare = .2f;
};

// RX 9000, R9700
struct Rdna4 : Amd<32, 32, Type::e4m3fn, Type::e5m2> {
  static constexpr float kExposedShare = .2f;
};

// HIP counts workgroup processors as RDNA's compute units, so the rates below are for one of those.

// 16x16x16 on fp16 or bf16. Both halves of the wave hold the same operands.
template <Type kType>
struct WmmaRdna3 : SquareMma<Rdna3, 16, kType, kType, 1, 2> {
  static constexpr const char* kName = "wmma";
  static constexpr int kInstructions = 1, kMacsPerCycle = 512;
  static constexpr int kColumnRun = 1;

  static FP8_DEVICE void multiply(const Fragment<1, 2>& a, const Fragment<1, 2>& b,
                                  float (&acc)[8]) {
    if constexpr (kType == Type::fp16) {
      WmmaRdna3::template feed<Vector<_Float16, 16>>(a, b, acc, [](auto x, auto y, auto c) {
        return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(x, y, c);
      });
    } else {
      WmmaRdna3::template feed<Vector<short, 16>>(a, b, acc, [](auto x, auto y, auto c) {
        return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(x, y, c);
      });
    }
  }
};

// 16x16x16 on int8. Each `true` says that the operand after it is signed.
template <class Family, bool kIsRdna3 = std::is_same_v<Family, Rdna3>>
struct WmmaInt8 : SquareMma<Family, 16, Type::int8, Type::int8, kIsRdna3 ? 1 : 2, 1> {
  static constexpr const char* kName = "wmma";
  static constexpr int kInstructions = kIsRdna3 ? 1 : 2, kMacsPerCycle = kIsRdna3 ? 512 : 2048;
  static constexpr int kColumnRun = kIsRdna3 ? 1 : 8;

  static FP8_DEVICE void multiply(const Fragment<1, 1>& a, const Fragment<1, 1>& b, int (&acc)[8]) {
    if constexpr (kIsRdna3) {
      WmmaInt8::template feed<Vector<int, 4>>(a, b, acc, [](auto x, auto y, auto c) {
        return __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(true, x, true, y, c, false);
      });
    } else {
      WmmaInt8::template feed<Vector<int, 2>>(a, b, acc, [](auto x, auto y, auto c) {
        return __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(true, x, true, y, c, false);
      });
    }
  }
};

// 16x16x16 on OCP data, fp16 or bf16.
template <Type kA, Type kB = kA>
struct WmmaRdna4 : SquareMma<Rdna4, 16, kA, kB, 2, 1> {
  static constexpr const char* kName = "wmma";
  static constexpr int kInstructions = 2 / size_of(kA), kMacsPerCycle = 2048 / size_of(kA);
  static constexpr int kColumnRun = 8;

  static FP8_DEVICE void multiply(const Fragment<1, 1>& a, const Fragment<1, 1>& b,
                                  float (&acc)[8]) {
    if constexpr (kA == Type::fp16) {
      WmmaRdna4::template feed<Vector<_Float16, 8>>(a, b, acc, [](auto x, auto y, auto c) {
        return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(x, y, c);
      });
    } else if constexpr (kA == Type::bf16) {
      WmmaRdna4::template feed<Vector<short, 8>>(a, b, acc, [](auto x, auto y, auto c) {
        return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(x, y, c);
      });
    } else {
      WmmaRdna4::template feed<Vector<int, 2>>(a, b, acc, [](auto x, auto y, auto c) {
        FP8_RETURN_BY_FORMATS(__builtin_amdgcn_wmma_f32_16x16x16_, _w32_gfx12, x, y, c)
      });
    }
  }
};

}  // namespace fp8
