// What differs between HIP and CUDA whatever the card: the runtime, barriers, loads and launches.
#pragma once

#ifdef __CUDACC__
#include <cuda_runtime.h>
#else
#include <hip/hip_runtime.h>
#endif

#include <utility>

#include "core/library.h"

#define FP8_DEVICE __device__ __forceinline__

namespace fp8 {

// The unit of every load that matters: 16 bytes.
struct alignas(16) Vec128 {
  uint32_t word[4];
};

struct alignas(8) Vec64 {
  uint32_t word[2];
};

struct alignas(16) Float4 {
  float value[4];
};

struct Float2 {
  float x, y;
};

// Calls `body(i)` for each i below kCount, as a constant. A long loop under `#pragma unroll` is
// unrolled too late for the arrays that it indexes to become registers.
template <int kCount, class Body>
FP8_DEVICE void unrolled(Body body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    (body(std::integral_constant<int, kIndex>()), ...);
  }(std::make_integer_sequence<int, kCount>());
}

// HIP counts a grid's threads in 32 bits.
constexpr int64_t max_blocks(int threads) {
  return lesser<int64_t>(UINT32_MAX / threads, INT32_MAX);
}

// What a skinny block prefetches while it waits for the previous kernel. That hides its first
// misses, and more would take bandwidth from the kernel that is running.
constexpr int kPrefetchBytes = 16 << 10;

// A kernel's shared memory, or LDS. `launch` sizes it by the kernel's `kSharedBytes`.
extern __shared__ __attribute__((aligned(1024))) char shared_memory[];

}  // namespace fp8

#ifdef __CUDACC__
#include "hip/arch/platform_cuda.h"
#else
#include "hip/arch/platform_hip.h"
#endif
