// The figures are fitted together to timings of random problems on an H100. So they rank kernels,
// and no one of them is a measurement. Times are in cycles, unless a name says otherwise.
#include "hopper/cost.h"

#include <algorithm>
#include <cmath>

namespace fp8::hopper {
namespace {

// The longest of times that overlap, and some of the others.
template <class... Times>
float overlapped(Times... times) {
  return std::sqrt(((float(times) * float(times)) + ...));
}

// One block's work on one tile.
struct TileCosts {
  float multiplies;   // Of a step, for the rows that exist.
  float busy;         // What a step takes of an SM, whichever blocks share it.
  float latency;      // Of a step. Another resident block hides it.
  float step_bytes;   // That come to the block.
  float cache_bytes;  // That leave L2, which multicast lowers.
  float epilogue, start;
};

// What one warpgroup spends on widening b in a step.
float widening(const Traits& kernel, const Problem& problem) {
  if (kernel.b_bits == kernel.a_bits) return 0;
  const float of_any = kernel.b_bits == 4 ? 123
                                          : 38.4f + 64.5f * (problem.scaling() == Scaling::mx) +
                                                50 * is_fnuz(problem.b.values.type);
  const int skinny_rows = problem.m <= kernel.width - 8 ? kernel.width - 8 : kernel.width;
  const float slice =
      kernel.is_skinny ? 83 + 3.35f * skinny_rows : 129 + kernel.widens_any * of_any;
  return slice * kernel.parts * kernel.tile_k / 64;
}

// Likewise on promotion.
float promotion(const Traits& kernel, const Problem& problem) {
  const bool has_two_scales = kernel.b_bits == kernel.a_bits || problem.a.scale.column_stride;
  const float each = kernel.promotion == Promotion::none  ? 0
                     : kernel.promotion == Promotion::add ? (kernel.pairs_steps ? .0025f : .57f)
                     : kernel.promotion == Promotion::fine && has_two_scales ? 6.26f
                                                                             : .33f;
  return each * kernel.parts * kernel.width / 2;
}

TileCosts tile_costs(const Traits& kernel, const Problem& problem, const Config& config,
                     float rows) {
  const bool scales = kernel.promotion >= Promotion::scale;
  const float a_row = kernel.tile_k * kernel.a_bits / 8, b_row = kernel.tile_k * kernel.b_bits / 8;
  const float a_bytes = rows * a_row, b_bytes = kernel.tile_n * b_row;
  const float wgmma =
      kernel.is_skinny ? 0 : kernel.parts * kernel.width * a_row / 64;  // Of a warpgroup.
  const float shared_bytes =
      kernel.warpgroups * kernel.parts * (64 * b_row + kernel.width * a_row) +
      kernel.tile_m * a_row + b_bytes;
  const float widen = widening(kernel, problem), promote = promotion(kernel, problem);
  // Rows that are not whole boxes of 64 bytes take TMA longer.
  const float store = kernel.is_swapped ? .12f : .074f + .027f * (kernel.tile_n % 32 != 0);
  return {
      .multiplies = kernel.warpgroups * wgmma * rows / kernel.tile_m,
      .busy = overlapped(kernel.warpgroups * wgmma * (scales ? .68f : .42f), shared_bytes / 332,
                         kernel.warpgroups * (widen + .66f * promote)),
      .latency = 5.41f + .0059f * wgmma + widen + promote +
                 5.49f * (config.multicast != Multicast::none) + float(1040) / kernel.stages,
      .step_bytes = a_bytes + b_bytes,
      .cache_bytes = a_bytes / (config.multicast == Multicast::a ? 2 : 1) +
                     b_bytes / (config.multicast == Multicast::b ? 2 : 1),
      .epilogue = kernel.tile_m * kernel.tile_n *
                  (store + .029f * kernel.quantizes + .12f * (config.split_k > 1)),
      .start = float(434 + 1700 * scales + 1100 * kernel.is_skinny + 1000 * (problem.groups > 0))};
}

// What a launch spends once, on filling and draining its pipeline and on its clusters.
float launch_cycles(const Traits& kernel, const Config& config) {
  const float stage_bytes =
      kernel.tile_k * (kernel.tile_m * kernel.a_bits + kernel.tile_n * kernel.b_bits) / 8;
  const float multicast = config.multicast == Multicast::a   ? 1110
                          : config.multicast == Multicast::b ? 287
                                                             : 0;
  // With one block on an SM, it cannot start before the last kernel's has ended.
  return .0018f * stage_bytes + .044f * kernel.tile_m * kernel.tile_n + multicast +
         425 * config.split_k * (config.split_k > 1) + 702 * (kernel.resident == 1);
}

// `groups` have rows. A convolution reads each pixel from memory once.
float memory_bytes(const Traits& kernel, const Problem& problem, float groups) {
  const float a =
      float(problem.m) * kernel.a_bits / (problem.im2col ? problem.im2col.window.taps() : 1);
  return problem.batch.count() *
         (problem.mean_k() * (a + groups * problem.n * kernel.b_bits) / 8 +
          float(problem.m) * problem.out_columns() * size_of(problem.epilogue.out.type));
}

}  // namespace

int tile_height(const Traits& kernel, const Problem& problem, const Config& config, int units) {
  constexpr int kRowsOfOverhead = 48;
  if (kernel.least_tile_m == kernel.tile_m || problem.groups) return kernel.tile_m;
  const int blocks_m = config.multicast == Multicast::b ? 2 : 1,
            blocks_n = config.multicast == Multicast::a ? 2 : 1;
  const int cluster = config.split_k * blocks_m * blocks_n;
  const int slots = std::max(cluster <= 2 ? units / cluster : 8 * (units / 8 / cluster), 1);
  const int64_t across = ceil_div(problem.n, kernel.tile_n * blocks_n) * problem.batch.count();
  const auto cost = [&](int height) {
    return ceil_div(across * ceil_div(problem.m, height * blocks_m), slots) *
           (height + kRowsOfOverhead);
  };
  int best = kernel.tile_m;
  for (int height = best - kHeightStep; height >= kernel.least_tile_m; height -= kHeightStep)
    best = cost(height) < cost(best) ? height : best;
  return best;
}

float modelled_us(const Traits& tallest, const Problem& problem, const Config& config, int steps,
                  const Rates& rates, int units) {
  Traits kernel = tallest;
  if (kernel.is_swapped)
    kernel.width = kernel.tile_m = tile_height(tallest, problem, config, units);
  // The offsets are unknown on the host, so rows are taken to choose their groups at random.
  const bool is_grouped = problem.groups;
  const float groups =
      is_grouped ? std::max(-problem.groups * std::expm1(-float(problem.m) / problem.groups), 1.f)
                 : 1;
  const float rows = problem.m / groups;
  const int blocks_m = config.multicast == Multicast::b ? 2 : 1,
            blocks_n = config.multicast == Multicast::a ? 2 : 1;
  const float down = rows / (kernel.tile_m * blocks_m);
  const int cluster = config.split_k * blocks_m * blocks_n;
  const float blocks =
      (is_grouped ? groups * std::max<float>(down + .22f + .028f * (blocks_m > 1), 1)
                  : std::ceil(down)) *
      ceil_div(problem.n, kernel.tile_n * blocks_n) * cluster * problem.batch.count();

  // A cluster lies within one of eight groups of about 16 SMs, so large ones leave some idle.
  const int usable = cluster <= 2 ? units : units - units / 9 - 1;
  const int in_groups = 8 * (units / 8 * kernel.resident / cluster) * cluster;
  const float slots =
      std::max(std::min(cluster <= 2 ? INT32_MAX : in_groups, usable * kernel.resident), cluster);

  const TileCosts tile = tile_costs(kernel, problem, config, std::min<float>(kernel.tile_m, rows));
  const int own_steps = ceil_div(
      problem.k_offsets.data ? ceil_div(steps, problem.batch.inner) : steps, config.split_k);
  // The last term stands for the card's limit on power.
  const auto round = [&](float running) {
    const float share = is_grouped ? std::max(running / usable, 1.f) : std::ceil(running / usable);
    const float load = running / units;
    const float step = overlapped(share * tile.busy, tile.latency, share * tile.step_bytes / 145,
                                  load * tile.cache_bytes / (1.11f * rates.cache_bytes_per_cycle),
                                  .36f * load * tile.multiplies);
    return own_steps * step + overlapped(share * tile.epilogue, tile.epilogue + tile.start);
  };
  const float whole = std::floor(blocks / slots), rest = blocks - whole * slots;
  const float cycles = is_grouped && blocks > .9f * slots
                           ? (blocks / slots + .5f) * round(slots)
                           : whole * round(slots) + (rest > 0 ? round(std::max(rest, 1.f)) : 0);

  const double compute_us = cycles / rates.cycles_per_us;
  const double memory_us =
      memory_bytes(kernel, problem, groups) / (1.12f * rates.memory_bytes_per_us);
  const float widened_bytes = 3.f * problem.batch.count() * problem.m * problem.k;
  const bool widens_a = width_of(problem.a.values.type) < kernel.a_bits;
  return .99f + std::cbrt(std::pow(compute_us, 3) + std::pow(memory_us, 3)) +
         launch_cycles(kernel, config) / rates.cycles_per_us +
         widens_a * (1.5f + widened_bytes / rates.memory_bytes_per_us);
}

}  // namespace fp8::hopper
