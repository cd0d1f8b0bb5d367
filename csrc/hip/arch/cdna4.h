// MI350X and MI355X. These builtins need ROCm 7, so only this family's table includes them.
#pragma once

#include "hip/arch/cdna.h"

namespace fp8 {

struct Cdna4 : Chiplets<64, Type::e4m3fn, Type::e5m2> {
  static constexpr int kMaxSharedBytes = 160 << 10;

  // Starts copying 16 bytes for each lane from `origin + lane_offset + offset` to `shared[lane]`,
  // without passing through registers.
  static FP8_DEVICE void copy_to_shared(Vec128* shared, const char* origin, uint32_t lane_offset,
                                        uint32_t offset) {
    constexpr int kDataFormat32 = 4 << 15;
    const auto buffer =
        __builtin_amdgcn_make_buffer_rsrc(const_cast<char*>(origin), 0, UINT32_MAX, kDataFormat32);
    __builtin_amdgcn_raw_ptr_buffer_load_lds(buffer,
                                             (__attribute__((address_space(3))) void*)shared,
                                             sizeof(Vec128), lane_offset, offset, 0, 0);
  }

  // s_waitcnt takes every counter at once. These leave all but one at their largest values.
  static FP8_DEVICE void wait_for_copies() { __builtin_amdgcn_s_waitcnt(0x0f70); }
  static FP8_DEVICE void wait_for_shared_reads() { __builtin_amdgcn_s_waitcnt(0xc07f); }

  // A barrier that waits for no memory access, and that the compiler moves nothing across.
  static FP8_DEVICE void bare_barrier() {
    asm volatile("" ::: "memory");
    __builtin_amdgcn_sched_barrier(0);
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_sched_barrier(0);
    asm volatile("" ::: "memory");
  }

  template <int kPriority>
  static FP8_DEVICE void set_priority() {
    __builtin_amdgcn_s_setprio(kPriority);
  }
};

// 16x16x32 on fp16 or bf16.
template <Type kType>
struct MfmaHalfWide : MfmaLayout<Cdna4, 16, kType, kType> {
  static constexpr const char* kName = "mfma16";
  static constexpr int kInstructions = 1, kMacsPerCycle = 2048;

  static FP8_DEVICE void multiply(const Fragment<1, 1>& a, const Fragment<1, 1>& b,
                                  float (&acc)[4]) {
    if constexpr (kType == Type::fp16) {
      MfmaHalfWide::template feed<Vector<_Float16, 8>>(a, b, acc, [](auto x, auto y, auto c) {
        return __builtin_amdgcn_mfma_f32_16x16x32_f16(x, y, c, 0, 0, 0);
      });
    } else {
      MfmaHalfWide::template feed<Vector<__bf16, 8>>(a, b, acc, [](auto x, auto y, auto c) {
        return __builtin_amdgcn_mfma_f32_16x16x32_bf16(x, y, c, 0, 0, 0);
      });
    }
  }
};

// 16x16x64 on int8.
struct MfmaInt8Wide : MfmaLayout<Cdna4, 16, Type::int8, Type::int8> {
  static constexpr const char* kName = "mfma16";
  static constexpr int kInstructions = 1, kMacsPerCycle = 4096;

  static FP8_DEVICE void multiply(const Fragment<1, 1>& a, const Fragment<1, 1>& b, int (&acc)[4]) {
    feed<Vector<int, 4>>(a, b, acc, [](auto x, auto y, auto c) {
      return __builtin_amdgcn_mfma_i32_16x16x64_i8(x, y, c, 0, 0, 0);
    });
  }
};

// 16x16x128 or 32x32x64 on OCP data, with an e8m0 scale for each 32 elements of a row. Here the K
// order matters, and the fragment's order is the instruction's own.
template <int kTile, Type kA = Type::e4m3fn, Type kB = kA>
struct MfmaScaled : MfmaLayout<Cdna4, kTile, kA, kB, 2> {
  static constexpr const char* kName = kTile == 16 ? "mfma16" : "mfma32";
  static constexpr int kInstructions = 1, kMacsPerCycle = 4096;
  using Results = float[kTile * kTile / 64];

  // A constant 0 selects the instruction that has no scales. The code of 1 would not do: the card
  // reads a constant scale from bits 30 to 23, and ROCm 7.0 leaves it in the low byte.
  static FP8_DEVICE void multiply(const Fragment<1, 2>& a, const Fragment<1, 2>& b, Results& acc) {
    constexpr std::integral_constant<int, 0> kUnscaled;
    multiply_scaled(a, b, acc, kUnscaled, kUnscaled);
  }

  template <class Scale>
  static FP8_DEVICE void multiply_scaled(const Fragment<1, 2>& a, const Fragment<1, 2>& b,
                                         Results& acc, Scale scale_a, Scale scale_b) {
    MfmaScaled::template feed<Vector<int, 8>>(a, b, acc, [=](auto x, auto y, auto c) {
      constexpr int kFormatX = !is_e4m3(kB), kFormatY = !is_e4m3(kA);
      if constexpr (kTile == 16) {
        return __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(x, y, c, kFormatX, kFormatY, 0,
                                                                scale_b, 0, scale_a);
      } else {
        return __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4(x, y, c, kFormatX, kFormatY, 0,
                                                               scale_b, 0, scale_a);
      }
    });
  }
};

}  // namespace fp8
