// The arguments of the cast kernels, and how they come by a patch's scale.
#pragma once

#include "hip/cast/patch.h"

namespace fp8 {

enum class ScaleSource : uint8_t {
  given,   // A cast.
  patch,   // Quantisation in one pass.
  maxima,  // One scale for a large tensor: the second of two passes.
};

struct CastArguments {
  Quantize job;
  PatchGrid grid;
  ScaleSource source;
  uint32_t* maxima;  // The largest magnitude that each block of the first pass saw.
  int maxima_count;
};

template <class Family>
struct CastKernel {
  using Arch = Family;
  using Arguments = CastArguments;
  static constexpr int kThreads = kMaxTeam, kResident = 1;
  static constexpr int kSharedBytes = kThreads / Arch::kWave * sizeof(uint32_t);

  // The largest value among `team` threads, which are a power of two or the whole block. Two calls
  // need a barrier between them.
  static FP8_DEVICE uint32_t team_max(uint32_t value, int team) {
#pragma unroll
    for (int mask = 1; mask < Arch::kWave; mask *= 2) {
      if (mask >= team) return value;
      value = greater(value, shuffle_xor(value, mask));
    }
    if (team == Arch::kWave) return value;
    uint32_t* of_wave = reinterpret_cast<uint32_t*>(shared_memory);
    if (threadIdx.x % Arch::kWave == 0) of_wave[threadIdx.x / Arch::kWave] = value;
    barrier();
    if (threadIdx.x >= team) of_wave += (threadIdx.x & -team) / Arch::kWave;
#pragma unroll 4
    for (int wave = 0; wave < team / Arch::kWave; ++wave) value = greater(value, of_wave[wave]);
    return value;
  }

  // Where a thread reads its patch's scale or writes it. Null if it does neither.
  static FP8_DEVICE void* scale_address(const Arguments& arguments, const Patch& patch) {
    const PatchGrid& grid = arguments.grid;
    const bool writes =
        grid.member() == 0 && (arguments.source == ScaleSource::patch || grid.own_patch() == 0);
    const bool uses = arguments.job.scale.data && patch.rows &&
                      (arguments.source == ScaleSource::given || writes);
    return uses ? arguments.job.scale.address(patch.batch, patch.row, patch.column) : nullptr;
  }

  // Turns each thread's largest magnitude into its team's, and stores the scale for it.
  static FP8_DEVICE float derive_scale(const Arguments& arguments, void* address, uint32_t& amax) {
    const PatchGrid& grid = arguments.grid;
    const bool one_for_all = arguments.source == ScaleSource::maxima;
#pragma unroll 1
    for (int i = threadIdx.x; i < arguments.maxima_count; i += grid.threads()) {
      amax = greater(amax, arguments.maxima[i]);
    }
    amax = team_max(amax, one_for_all ? grid.threads() : grid.team);
    const float scale = arguments.job.scale_for(amax);
    if (address) arguments.job.store_scale(address, scale);
    return scale;
  }

  // For what a vector path declines: converts a thread's octets by the definition.
  static FP8_DEVICE void convert_slowly(const Arguments& arguments, uint32_t index, float scale) {
    const PatchGrid& grid = arguments.grid;
    const Patch patch = grid.locate(arguments.job, opaque(index));
#pragma unroll 1
    for (Walk walk = grid.walk(patch); walk.left > 0; walk.left -= grid.stride) {
#pragma unroll 1
      for (int i = 0; i < kOctet; ++i)
        arguments.job.convert(patch.batch, walk.row, walk.column + i, scale);
      walk.row += grid.patch_rows == 1 ? 0 : grid.stride;
      walk.column += grid.patch_rows == 1 ? grid.stride : 0;
    }
  }
};

}  // namespace fp8
