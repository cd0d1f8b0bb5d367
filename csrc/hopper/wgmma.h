// Warpgroup matrix instructions. Each multiplies 64 rows of x by kWidth rows of y over 32 bytes of
// K.
#pragma once

#include "hip/arch/platform.h"

namespace fp8::hopper {

// Describes each 32 bytes of rows of 128 in shared memory, swizzled as TMA leaves them.
class Descriptors {
  static constexpr uint64_t kEightRows = 1024 >> 4, kSwizzle128 = 1;

 public:
  FP8_DEVICE explicit Descriptors(uint32_t address)
      : first_(address >> 4 | kEightRows << 32 | kSwizzle128 << 62) {}

  // A transposed operand has a row for each k, and a box for each 64 of its width. In a cluster, an
  // address has its block's rank where the distance between boxes goes.
  FP8_DEVICE Descriptors(uint32_t address, uint32_t box_bytes) : Descriptors(address & 0x3ffff) {
    first_ |= box_bytes >> 4 << 16;
  }

  FP8_DEVICE uint64_t operator[](int i) const { return first_ + 2 * i; }

  FP8_DEVICE void pin() { asm volatile("" : "+l"(first_)); }

  FP8_DEVICE Descriptors after(int bytes) const {
    Descriptors later = *this;
    later.first_ += bytes >> 4;
    return later;
  }

 private:
  uint64_t first_;
};

FP8_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FP8_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
FP8_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of asynchronously written registers across this point.
template <int kCount>
FP8_DEVICE void pin(float (&acc)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(acc[i])::"memory");
}
template <int kCount>
FP8_DEVICE void pin(int (&acc)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(acc[i])::"memory");
}

// multiply<x's type, y's type>(acc, x, y, add): x is a descriptor, or four registers of y's type.
// The first kWidth / 2 accumulators take part.
template <int kWidth>
struct Wgmma;

// Inline assembly must spell out every register, so the lists are built up by macros.
#define FP8_ACC_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define FP8_ACC_32 FP8_ACC_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define FP8_ACC_48 FP8_ACC_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define FP8_ACC_64 FP8_ACC_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define FP8_ACC_80 FP8_ACC_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define FP8_ACC_96 FP8_ACC_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define FP8_ACC_112 FP8_ACC_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define FP8_ACC_128 FP8_ACC_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define FP8_ACC_144 FP8_ACC_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define FP8_ACC_160 FP8_ACC_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define FP8_ACC_176 FP8_ACC_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define FP8_ACC_192 FP8_ACC_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define FP8_ACC_208 FP8_ACC_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define FP8_ACC_224 FP8_ACC_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define FP8_ACC_240 FP8_ACC_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define FP8_ACC_256 FP8_ACC_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define FP8_BIND(r, i) \
  r(d[i]), r(d[i + 1]), r(d[i + 2]), r(d[i + 3]), r(d[i + 4]), r(d[i + 5]), r(d[i + 6]), r(d[i + 7])
#define FP8_BIND_16(r) FP8_BIND(r, 0)
#define FP8_BIND_32(r) FP8_BIND_16(r), FP8_BIND(r, 8)
#define FP8_BIND_48(r) FP8_BIND_32(r), FP8_BIND(r, 16)
#define FP8_BIND_64(r) FP8_BIND_48(r), FP8_BIND(r, 24)
#define FP8_BIND_80(r) FP8_BIND_64(r), FP8_BIND(r, 32)
#define FP8_BIND_96(r) FP8_BIND_80(r), FP8_BIND(r, 40)
#define FP8_BIND_112(r) FP8_BIND_96(r), FP8_BIND(r, 48)
#define FP8_BIND_128(r) FP8_BIND_112(r), FP8_BIND(r, 56)
#define FP8_BIND_144(r) FP8_BIND_128(r), FP8_BIND(r, 64)
#define FP8_BIND_160(r) FP8_BIND_144(r), FP8_BIND(r, 72)
#define FP8_BIND_176(r) FP8_BIND_160(r), FP8_BIND(r, 80)
#define FP8_BIND_192(r) FP8_BIND_176(r), FP8_BIND(r, 88)
#define FP8_BIND_208(r) FP8_BIND_192(r), FP8_BIND(r, 96)
#define FP8_BIND_224(r) FP8_BIND_208(r), FP8_BIND(r, 104)
#define FP8_BIND_240(r) FP8_BIND_224(r), FP8_BIND(r, 112)
#define FP8_BIND_256(r) FP8_BIND_240(r), FP8_BIND(r, 120)

#define FP8_WGMMA(width, bind, types, add, operands, ...)                            \
  asm volatile("{.reg .pred add; setp.ne.b32 add, %" #add                            \
               ", 0;"                                                                \
               "wgmma.mma_async.sync.aligned.m64n" #width types " {" FP8_ACC_##width \
               "}, " operands ";}"                                                   \
               : FP8_BIND_##width(bind)                                              \
               : __VA_ARGS__)

#define FP8_FROM_SHARED(width, bind, types, modifiers, i0, i1, i2)                              \
  FP8_WGMMA(width, bind, types, i0, "%" #i2 ", %" #i1 ", add" modifiers, "r"(int(add)), "l"(y), \
            "l"(x), "n"(int(kTransposesX)), "n"(int(kTransposesY)))

#define FP8_FROM_REGISTERS(width, types, i0, i1, i2, i3, i4, i5, i6)                               \
  FP8_WGMMA(width, "+f", "k16.f32." types, i0,                                                     \
            "{%" #i2 ", %" #i3 ", %" #i4 ", %" #i5 "}, %" #i1 ", add, 1, 1, %" #i6, "r"(int(add)), \
            "l"(y), "r"(x.word[0]), "r"(x.word[1]), "r"(x.word[2]), "r"(x.word[3]),                \
            "n"(int(kTransposesY)))

// The numbers are those of the operands that follow the accumulators.
#define FP8_DEFINE_WGMMA(width, i0, i1, i2, i3, i4, i5, i6)                                       \
  template <>                                                                                     \
  struct Wgmma<width> {                                                                           \
    template <Type kX, Type kY, bool kTransposesY = false, bool kTransposesX = false, class T,    \
              int kCount>                                                                         \
    static FP8_DEVICE void multiply(T (&d)[kCount], uint64_t x, uint64_t y, bool add) {           \
      static_assert(kCount >= width / 2);                                                         \
      static_assert(kX == Type::e4m3fn || kY == Type::e4m3fn || (kX == kY && !is_fp8(kX)));       \
      static_assert(is_half(kX) || !(kTransposesX || kTransposesY));                              \
      if constexpr (kX == Type::int8) {                                                           \
        FP8_FROM_SHARED(width, "+r", "k32.s32.s8.s8", "", i0, i1, i2);                            \
      } else if constexpr (kX == Type::bf16) {                                                    \
        FP8_FROM_SHARED(width, "+f", "k16.f32.bf16.bf16", ", 1, 1, %" #i3 ", %" #i4, i0, i1, i2); \
      } else if constexpr (kX == Type::fp16) {                                                    \
        FP8_FROM_SHARED(width, "+f", "k16.f32.f16.f16", ", 1, 1, %" #i3 ", %" #i4, i0, i1, i2);   \
      } else if constexpr (kX == Type::e5m2) {                                                    \
        FP8_FROM_SHARED(width, "+f", "k32.f32.e5m2.e4m3", ", 1, 1", i0, i1, i2);                  \
      } else if constexpr (kY == Type::e5m2) {                                                    \
        FP8_FROM_SHARED(width, "+f", "k32.f32.e4m3.e5m2", ", 1, 1", i0, i1, i2);                  \
      } else {                                                                                    \
        FP8_FROM_SHARED(width, "+f", "k32.f32.e4m3.e4m3", ", 1, 1", i0, i1, i2);                  \
      }                                                                                           \
    }                                                                                             \
    template <Type kX, Type kY, bool kTransposesY = false, int kCount>                            \
    static FP8_DEVICE void multiply(float (&d)[kCount], const Vec128& x, uint64_t y, bool add) {  \
      static_assert(kCount >= width / 2);                                                         \
      if constexpr (kY == Type::bf16) {                                                           \
        FP8_FROM_REGISTERS(width, "bf16.bf16", i0, i1, i2, i3, i4, i5, i6);                       \
      } else {                                                                                    \
        FP8_FROM_REGISTERS(width, "f16.f16", i0, i1, i2, i3, i4, i5, i6);                         \
      }                                                                                           \
    }                                                                                             \
  };

FP8_DEFINE_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
FP8_DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
FP8_DEFINE_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
FP8_DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
FP8_DEFINE_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
FP8_DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
FP8_DEFINE_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
FP8_DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
FP8_DEFINE_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
FP8_DEFINE_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
FP8_DEFINE_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
FP8_DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
FP8_DEFINE_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
FP8_DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)

}  // namespace fp8::hopper
