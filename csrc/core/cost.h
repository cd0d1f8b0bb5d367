// A cost model for tiled kernels. It chooses a configuration where nothing has been measured.
#pragma once

#include <algorithm>
#include <cmath>

#include "core/library.h"

namespace fp8 {

// What a main loop costs beyond its arithmetic and its bytes, in cycles. The kernels' figures are
// fitted to measurements on an H100.
struct Overheads {
  float step;           // The latency of one step of K. Other resident blocks hide it.
  float tile;           // Starting a tile. Other resident blocks hide this too.
  float per_output;     // Storing one result.
  float reduction = 0;  // A second kernel that adds up the splits of K.
};

// The offsets are unknown on the host, so this takes groups to be equal.
inline int64_t active_groups(const Problem& problem) {
  return std::clamp(problem.groups, 1, std::max(problem.m, 1));
}

inline int64_t expected_tiles(const Kernel& kernel, const Problem& problem) {
  const int64_t groups = active_groups(problem);
  const int64_t down = ceil_div(ceil_div<int64_t>(problem.m, groups), kernel.tile_m);
  return problem.batch.count() * groups * down * ceil_div(problem.n, kernel.tile_n);
}

// A maximum that still grows with the lesser term: no two resources overlap perfectly.
inline float soft_max(double x, double y) {
  return std::sqrt(std::sqrt(x * x * x * x + y * y * y * y));
}

// `slots` is how many blocks the device holds at once.
inline float model_us(const Kernel& kernel, const Problem& problem, const Config& config,
                      const Rates& rates, int units, int slots, const Overheads& overheads) {
  constexpr float kLaunchUs = 1.5f;
  const float groups = active_groups(problem), batches = problem.batch.count();
  const float m = problem.m, n = problem.n, k = problem.mean_k(), splits = config.split_k;
  const float a_size = width_of(problem.a.values.type) / 8.f,
              b_size = width_of(problem.b.values.type) / 8.f;
  const float rows = std::min<float>(kernel.tile_m, m / groups),
              outputs = kernel.tile_m * kernel.tile_n;
  const float steps = ceil_div(ceil_div(problem.mean_k(), config.split_k), kernel.tile_k);
  const int64_t blocks = expected_tiles(kernel, problem) * config.split_k,
                rounds = ceil_div(blocks, slots);
  const float per_unit =
      std::max(ceil_div(blocks, units), (rounds - 1) * kernel.resident_blocks + 1);

  // One unit alone can draw somewhat more than its share of the cache's bandwidth.
  const float a_bytes = k / splits * rows * a_size, b_bytes = k / splits * kernel.tile_n * b_size;
  const float loop = soft_max(steps * kernel.tile_k * outputs / kernel.macs_per_cycle,
                              (a_bytes + b_bytes) / (1.3f * rates.cache_bytes_per_cycle));
  const float busy = per_unit * (loop + rows * kernel.tile_n * overheads.per_output);
  const float waiting = rounds * (steps * overheads.step + overheads.tile);
  const float cycles = soft_max(soft_max(busy, waiting),
                                blocks * (a_bytes + b_bytes) / units / rates.cache_bytes_per_cycle);

  // A convolution reads each pixel from memory once.
  const Window& window = problem.im2col.window;
  const float rows_of_a = problem.im2col ? std::min(m, float(window.pixels()) / window.taps()) : m;
  const float from_memory =
      batches * (k * (rows_of_a * a_size + groups * n * b_size) +
                 m * problem.out_columns() * size_of(problem.epilogue.out.type));
  const float workspace = kernel.workspace_bytes(kernel, problem, config, units);
  return kLaunchUs +
         soft_max(cycles / rates.cycles_per_us, from_memory / rates.memory_bytes_per_us) +
         2 * workspace / rates.memory_bytes_per_us +
         (splits > 1) * overheads.reduction / rates.cycles_per_us;
}

}  // namespace fp8
