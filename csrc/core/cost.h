// A cost model for tiled kernels. It chooses a configuration where nothing has been measured.
#pragma once

#include <algorithm>
#include <cmath>

#include "core/library.h"

namespace fp8 {

// What a main loop costs beyond its arithmetic and its bytes, in cycles.
struct Overheads {
  float step;        // The latency of one step of K. Other resident blocks hide it.
  float tile;        // Starting a tile. Other resident blocks hide this too.
  float per_output;  // Storing one result.
  float split;       // Adding up the splits of K, apart from their bytes.
};

// The offsets are unknown on the host, so this takes groups to be equal.
inline int64_t active_groups(const Problem& problem) {
  return std::clamp(problem.groups, 1, std::max(problem.m, 1));
}

inline int64_t expected_tiles(const Kernel& kernel, const Problem& problem) {
  const int64_t groups = active_groups(problem);
  return problem.batch.count() * groups * ceil_div(ceil_div<int64_t>(problem.m, groups), kernel.tile_m) *
         ceil_div(problem.n, kernel.tile_n);
}

// A maximum that still grows with the lesser term: no two resources overlap perfectly.
inline float soft_max(float x, float y) {
  const float x2 = x * x, y2 = y * y;
  return std::sqrt(std::sqrt(x2 * x2 + y2 * y2));
}

inline float model_us(const Kernel& kernel, const Problem& problem, const Config& config,
                      const Rates& rates, int units, const Overheads& overheads) {
  const float groups = active_groups(problem), batches = problem.batch.count();
  const float m = problem.m, n = problem.n, k = problem.k;
  const float a_bytes = size_of(problem.a.type), b_bytes = size_of(problem.b.type);
  const float rows = std::min<float>(kernel.tile_m, m / groups);
  const float steps = ceil_div(ceil_div(problem.k, config.split_k), kernel.tile_k);
  const float depth = steps * kernel.tile_k;

  const float multiply = depth * kernel.tile_m * kernel.tile_n / kernel.macs_per_cycle;
  const float step_bytes = rows * a_bytes / (config.multicast == Multicast::a ? 2 : 1) +
                           kernel.tile_n * b_bytes / (config.multicast == Multicast::b ? 2 : 1);
  const float feed = k / config.split_k * step_bytes / rates.cache_bytes_per_cycle;
  const float busy = soft_max(multiply, feed) + rows * kernel.tile_n * overheads.per_output;

  const int64_t per_unit = ceil_div(expected_tiles(kernel, problem) * config.split_k, units);
  const float waiting =
      ceil_div(per_unit, kernel.resident_blocks) * (steps * overheads.step + overheads.tile);
  const float compute_us = soft_max(per_unit * busy / rates.cycles_per_us, waiting / rates.cycles_per_us);
  const float bytes = batches * (k * (m * a_bytes + groups * n * b_bytes) + m * n * size_of(problem.out.type));
  const float workspace = kernel.workspace_bytes(kernel, problem, config, units);
  return soft_max(compute_us, bytes / rates.memory_bytes_per_us) +
         2 * workspace / rates.memory_bytes_per_us +
         (config.split_k > 1 ? overheads.split / rates.cycles_per_us : 0);
}

}  // namespace fp8
