// A barrier for a whole grid. It is apart from platform.h, as CUDA's header is slow to compile.
#pragma once

#include "hip/arch/platform.h"

#ifdef __CUDACC__
#include <cooperative_groups.h>
#endif

namespace fp8 {

#ifdef __CUDACC__
// For a kernel that declares kCooperates, and whose blocks are all resident.
constexpr bool kHasGridBarrier = true;
FP8_DEVICE void grid_barrier() { cooperative_groups::this_grid().sync(); }
#else
// No AMD card has shown that a cooperative launch pays, so two launches are used in its place.
constexpr bool kHasGridBarrier = false;
FP8_DEVICE void grid_barrier() {}
#endif

}  // namespace fp8
