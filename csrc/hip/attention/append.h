// Quantises new keys and values into a paged cache. A wave takes one head of one token.
#pragma once

#include "hip/arch/platform.h"

namespace fp8 {

template <class Family>
struct AppendKernel {
  using Arch = Family;
  using Arguments = CacheAppend;
  static constexpr int kThreads = 256, kResident = 4, kSharedBytes = 0;
  static constexpr int kWaves = kThreads / Arch::kWave, kLaneValues = kMaxHeadSize / Arch::kWave;

  static FP8_DEVICE void run(const CacheAppend& job) {
    const uint32_t index = blockIdx.x / 2 * kWaves + threadIdx.x / Arch::kWave;
    const int token = index / job.heads, head = index % job.heads, lane = threadIdx.x % Arch::kWave;
    const auto& [in, cache, static_scale, cache_scale] = job.parts[blockIdx.x % 2];
    wait_for_previous_kernel();
    launch_dependents();
    const KeySlot slot = token < job.tokens ? job.locate(token) : KeySlot();
    if (!slot.exists()) return;

    float values[kLaneValues];
    uint32_t amax = 0;
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) {
      const int column = i * Arch::kWave + lane;
      values[i] = column < job.size ? in.factor({0, head}, token, column, 0) : 0;
      amax = max_magnitude(amax, values[i]);
    }
    const BatchIndex batch = {slot.page, head};
    float scale = static_scale.factor(batch, slot.row, 0, 1);
    if (cache_scale.data) {
#pragma unroll
      for (int mask = 1; mask < Arch::kWave; mask *= 2)
        amax = greater(amax, shuffle_xor(amax, mask));
      scale = scale_for(amax, largest_value(cache.type), false);
      if (lane == 0) store_scale(cache_scale.address(batch, slot.row, 0), Type::fp32, scale);
    }
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) {
      if (const int column = i * Arch::kWave + lane; column < job.size)
        *cache.address(batch, slot.row, column) =
            encode(values[i] / scale, format_of(cache.type), true);
    }
  }

  static const char* start(const CacheAppend& job, const Context& context) {
    const int64_t blocks = 2 * ceil_div(int64_t(job.tokens) * job.heads, kWaves);
    return blocks > max_blocks(kThreads) ? "there are too many tokens for one launch"
                                         : launch<AppendKernel>(job, blocks, context);
  }
};

}  // namespace fp8
