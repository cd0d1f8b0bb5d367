// The figures are fitted together to timings of random problems on an H100. So they rank kernels,
// and no one of them is a measurement. benchmarks/cost_model.py judges the picks. Times are in
// cycles, unless a name says otherwise.
#include "hopper/cost.h"

#include <algorithm>
#include <cmath>

namespace fp8::hopper {
namespace {

// The longest of times that overlap, and some of the others.
template <class... Times>
float overlapped(Times... times) {
  return std::cbrt(((float(times) * float(times) * float(times)) + ...));
}

// How many run at once. One of more than two blocks must fit in a GPC. Cards differ in those, and
// these sizes explain the timings of one with 132 SMs.
int clusters_at_once(const Cluster& cluster, int resident, int units) {
  if (cluster.blocks <= 2) return std::max(units * resident / cluster.blocks, 1);
  int count = 0;
  for (int size : {18, 18, 16, 16, 16, 16, 16, 8}) count += size * resident / cluster.blocks;
  return std::max(count * units / 132, 1);
}

// The offsets are unknown on the host, so rows are taken to choose their groups at random.
float groups_with_rows(const Problem& problem) {
  if (!problem.groups) return 1;
  return std::max(-problem.groups * std::expm1(-float(problem.m) / problem.groups), 1.f);
}

bool rescales(const Traits& kernel, const Problem& problem) {
  const Matrix& scale = problem.b.scale;
  return kernel.has_group_scales && scale.column_stride && scale.type == Type::fp32;
}

// What one warpgroup spends on widening b in a step.
float widening(const Traits& kernel, const Problem& problem) {
  if (kernel.b_bits == kernel.a_bits) return 0;
  const float slices = kernel.parts * kernel.tile_k / 64;
  if (kernel.is_skinny) {
    const int rows = problem.m <= kernel.width - 8 ? kernel.width - 8 : kernel.width;
    return slices * (83 + 3.15f * rows);
  }
  const bool is_nvfp4 = problem.group_scales.type == Type::e4m3fn;
  const float of_scales = kernel.b_bits == 4          ? 80 + 50 * is_nvfp4
                          : rescales(kernel, problem) ? 58
                          : kernel.has_group_scales && problem.b.scale.column_stride ? 70
                                                                                     : 0;
  return 126 + slices * (79 + of_scales + 44 * is_fnuz(problem.b.values.type)) *
                   (problem.a.values.type == Type::fp16 ? .836f : 1);
}

// Likewise on promotion, for each accumulator.
float promotion(const Traits& kernel, const Problem& problem) {
  if (kernel.promotion == Promotion::none)
    return rescales(kernel, problem) ? 2.46f * kernel.tile_k / kScaleBlock : 0;
  if (kernel.promotion == Promotion::add) return kernel.width <= kernel.widest_paired ? 0 : .091f;
  const bool has_two_scales = kernel.b_bits == kernel.a_bits || problem.a.scale.column_stride;
  if (kernel.promotion == Promotion::fine && has_two_scales) return 9.67f;
  return kernel.b_bits < kernel.a_bits ? 3.39f : kernel.is_swapped ? 4.02f : 2.37f;
}

// One block's work on one tile.
struct TileCosts {
  // Of a step. Blocks that share an SM add up the first two, and hide each other's latency.
  float arithmetic, loads, latency;
  float traffic;  // What a step adds when every SM runs, as L2 and the limit on power are shared.
  float epilogue, start;
};

// TMA is slow to fill in the rows past the edge of a, and the block that has them ends last.
int rows_past_edge(const Traits& kernel, const Problem& problem, const Cluster& cluster) {
  if (problem.groups || (problem.m <= kernel.tile_m && cluster.blocks_n == 1)) return 0;
  return round_up<int64_t>(problem.m, kernel.tile_m) - problem.m;
}

TileCosts tile_costs(const Traits& kernel, const Problem& problem, const Config& config) {
  const Cluster cluster(config);
  const bool is_flexible = kernel.least_tile_m < kernel.tile_m;
  const float rows = std::min<float>(problem.m / groups_with_rows(problem), kernel.tile_m);
  const float width = problem.groups && is_flexible
                          ? std::clamp<float>(rows + 16, kernel.least_tile_m, kernel.width)
                          : kernel.width;
  const float a_row = kernel.tile_k * kernel.a_bits / 8, b_row = kernel.tile_k * kernel.b_bits / 8;
  const bool has_whole_box = cluster.blocks_n > 1 || problem.m > kernel.tile_m;
  const float a_bytes = (has_whole_box ? kernel.tile_m : rows) * a_row;
  const float b_bytes = kernel.tile_n * b_row;
  const float cache_bytes =
      a_bytes * (problem.im2col ? 2.21f : 1) / cluster.blocks_n + b_bytes / cluster.blocks_m;
  const float shared_bytes =
      kernel.warpgroups * kernel.parts * (64 * b_row + width * a_row) + a_bytes + b_bytes;
  const float wgmma = kernel.is_skinny ? 0 : kernel.parts * width * a_row / 64;
  const float vector =
      widening(kernel, problem) + promotion(kernel, problem) * kernel.parts * width / 2;
  // Rows that are not whole boxes of 64 bytes take TMA longer.
  const float store = kernel.is_swapped ? .148f : .053f + .054f * (kernel.tile_n % 32 != 0);
  const bool quantizes = problem.epilogue.out_scaling != Scaling::tensor;
  const bool splits = config.split_k > 1;
  return {.arithmetic = kernel.warpgroups *
                        overlapped((kernel.warpgroups == 3 ? .358f : .477f) * wgmma, vector),
          .loads = 24 + cache_bytes / 99 + a_bytes * (cluster.blocks_n > 1) / 212 +
                   rows_past_edge(kernel, problem, cluster) * a_row / cluster.blocks_n / 77,
          .latency = overlapped(94 + vector, 931.f / (kernel.stages - 1)),
          .traffic = cache_bytes / 4840 + shared_bytes / 358,
          .epilogue = kernel.tile_m * kernel.tile_n * (store + .045f * quantizes + .188f * splits),
          .start = float(607 + 1140 * (kernel.promotion >= Promotion::scale) +
                         484 * kernel.has_group_scales + 1780 * kernel.is_skinny +
                         277 * config.split_k * splits)};
}

// A launch's blocks, and how many of them run at once.
struct Grid {
  float blocks, slots;

  float whole_waves() const { return std::floor(blocks / slots); }
  float in_short_wave() const { return blocks - whole_waves() * slots; }
};

Grid grid_of(const Traits& kernel, const Problem& problem, const Config& config, int units) {
  const Cluster cluster(config);
  const float groups = groups_with_rows(problem);
  const float down = problem.m / groups / (kernel.tile_m * cluster.blocks_m);
  const float tiles_m = problem.groups ? groups * std::max(down + .606f, 1.f) : std::ceil(down);
  return {tiles_m * ceil_div(problem.n, kernel.tile_n * cluster.blocks_n) * cluster.blocks *
              problem.batch.count(),
          float(clusters_at_once(cluster, kernel.resident, units) * cluster.blocks)};
}

float compute_cycles(const Traits& kernel, const Problem& problem, const Config& config, int steps,
                     const Grid& grid, int units) {
  const TileCosts tile = tile_costs(kernel, problem, config);
  const int own_steps = ceil_div(
      problem.k_offsets.data ? ceil_div(steps, problem.batch.inner) : steps, config.split_k);
  const float usable = Cluster(config).blocks <= 2 ? units : units * 10.f / 11;
  const auto wave = [&](float blocks) {
    const float each = blocks / usable;
    float sharers =
        problem.groups ? std::max(each, 1.f) : std::min<float>(std::ceil(each), kernel.resident);
    // Blocks start while the last kernel's still run, so some share an SM though others are free.
    if (kernel.resident > sharers && kernel.b_bits < kernel.a_bits)
      sharers += .431f * std::pow(std::min(each, 1.f), 4.f);
    const float step = overlapped(sharers * tile.arithmetic, sharers * tile.loads, tile.latency) +
                       blocks / units * tile.traffic;
    return own_steps * step + sharers * tile.epilogue + tile.start;
  };
  if (problem.groups && grid.blocks > .9f * grid.slots)
    return (grid.blocks / grid.slots + .155f) * wave(grid.slots);
  const float rest = grid.in_short_wave();
  return grid.whole_waves() * wave(grid.slots) + (rest > 0 ? wave(std::max(rest, 1.f)) : 0);
}

// The operands' bytes, and more where SMs take unequal shares. A convolution reads each pixel once.
float memory_bytes(const Traits& kernel, const Problem& problem, const Config& config,
                   const Grid& grid, int units) {
  const float a =
      float(problem.m) * kernel.a_bits / (problem.im2col ? problem.im2col.window.taps() : 1);
  const float b = groups_with_rows(problem) * problem.n * kernel.b_bits;
  const float waves = std::ceil(grid.blocks / grid.slots), each = grid.blocks / units;
  const float idle = waves > 1 ? 1 - grid.blocks / (waves * grid.slots) : 0;
  const float alone = kernel.resident == 2 && each > 1 ? std::max(2 - each, 0.f) : 0;
  return problem.batch.count() * problem.mean_k() * (a + b) / 8 *
         (1 + .207f * idle + .204f * alone + .044f * (config.split_k - 1));
}

// What a launch spends once. A block cannot start on a full SM before the last kernel's has ended.
float launch_cycles(const Traits& kernel, const Config& config, const Grid& grid, int units) {
  const float full = std::clamp(grid.blocks / units - (kernel.resident - 1), 0.f, 1.f);
  return .066f * kernel.tile_m * kernel.tile_n + 607 * (config.multicast == Multicast::a) +
         100 * (config.multicast == Multicast::b) +
         (kernel.resident == 1 ? 637 + 1110 * full : 1150 * full);
}

}  // namespace

int tile_height(const Traits& kernel, const Problem& problem, const Config& config, int units) {
  constexpr int kRowsOfOverhead = 48;  // A tile loads all its b, however few rows it has.
  if (kernel.least_tile_m == kernel.tile_m || problem.groups) return kernel.tile_m;
  const Cluster cluster(config);
  const int64_t slots = clusters_at_once(cluster, kernel.resident, units);
  const int64_t across =
      ceil_div(problem.n, kernel.tile_n * cluster.blocks_n) * problem.batch.count();
  const auto cost = [&](int height) {
    const int64_t waves = ceil_div(across * ceil_div(problem.m, height * cluster.blocks_m), slots);
    return waves * (height + kRowsOfOverhead);
  };
  int best = kernel.tile_m;
  const int step = (kernel.tile_m - kernel.least_tile_m) / (kHeights - 1);
  for (int height = best - step; height >= kernel.least_tile_m; height -= step)
    best = cost(height) < cost(best) ? height : best;
  return best;
}

float modelled_us(const Traits& tallest, const Problem& problem, const Config& config, int steps,
                  const Rates& rates, int units) {
  Traits kernel = tallest;
  if (kernel.is_swapped)
    kernel.width = kernel.tile_m = tile_height(tallest, problem, config, units);
  const Grid grid = grid_of(kernel, problem, config, units);
  const float compute_us =
      compute_cycles(kernel, problem, config, steps, grid, units) / rates.cycles_per_us;
  const float memory_us =
      memory_bytes(kernel, problem, config, grid, units) / (1.19f * rates.memory_bytes_per_us);
  const float elements_of_a = float(problem.batch.count()) * problem.m * problem.k;
  const bool widens_a = width_of(problem.a.values.type) < kernel.a_bits;
  return .602f + overlapped(compute_us, memory_us) +
         launch_cycles(kernel, config, grid, units) / rates.cycles_per_us +
         widens_a * (1.16f + 3.31f * elements_of_a / rates.memory_bytes_per_us);
}

}  // namespace fp8::hopper
