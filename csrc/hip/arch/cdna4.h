// MI350X and MI355X. These builtins need ROCm 7, so only this family's table includes them.
#pragma once

#include "hip/arch/cdna.h"

namespace fp8 {

struct Cdna4 : Chiplets<64, Type::e4m3fn, Type::e5m2> {
  static constexpr int kMaxSharedBytes = 160 << 10;

  // For the 64-byte rows of 4-bit tiles. LDS reads rows 0 to 3 and 12 to 15 of one group of lanes
  // together with rows 4 to 11 of the next, which the usual swizzle would put in the same banks.
  static FP8_DEVICE int four_bit_swizzle(int row) { return row >> 2 & 2; }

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

  // s_waitcnt takes every counter at once. This leaves all but vmcnt at their largest values.
  static FP8_DEVICE void wait_for_copies() { __builtin_amdgcn_s_waitcnt(0x0f70); }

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

// How the scaled instructions name an operand's type.
constexpr int format_code(Type type) { return type == Type::e2m1 ? 4 : !is_e4m3(type); }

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
      constexpr int kFormatX = format_code(kB), kFormatY = format_code(kA);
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

// 16x16x128 on an e2m1 b. A lane of group g holds elements 32 * g to 32 * g + 31 of a 4-bit row,
// whatever the other operand's type. The rate doubles only if both have 4 bits.
template <Type kA>
struct MfmaFp4 : MfmaLayout<Cdna4, 16, kA, Type::e2m1, is_four_bit(kA) ? 1 : 2> {
  using A = Fragment<1, MfmaFp4::kLaneVecs>;
  using Scaled = MfmaScaled<16, kA, Type::e2m1>;
  static constexpr const char* kName = Scaled::kName;
  static constexpr int kInstructions = 1, kMacsPerCycle = Scaled::kMacsPerCycle << is_four_bit(kA);

  static FP8_DEVICE void multiply(const A& a, const Fragment<1, 1>& b, float (&acc)[4]) {
    Scaled::multiply(padded(a), padded(b), acc);
  }

  static FP8_DEVICE void multiply_scaled(const A& a, const Fragment<1, 1>& b, float (&acc)[4],
                                         uint32_t scale_a, uint32_t scale_b) {
    Scaled::multiply_scaled(padded(a), padded(b), acc, scale_a, scale_b);
  }

 private:
  // The builtin takes eight registers of any type. The compiler drops the four that e2m1 leaves.
  static FP8_DEVICE Fragment<1, 2> padded(const Fragment<1, 1>& x) { return {{{x.vec[0][0]}}}; }
  static FP8_DEVICE Fragment<1, 2> padded(const Fragment<1, 2>& x) { return x; }
};

}  // namespace fp8
