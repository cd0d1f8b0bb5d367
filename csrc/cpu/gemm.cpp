// The CPU's kernel table, and the division of problems among threads.
#include <algorithm>
#include <atomic>
#include <cstdio>
#include <vector>

#include "core/cost.h"
#include "cpu/epilogue.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"
#include "cpu/tile.h"

namespace fp8::cpu {
namespace {

// A problem's tiles, which follow those of the problems before it in a list.
struct Schedule {
  const Problem& problem;
  TileScheduler scheduler;
  int64_t end;
};

// Tiles are of equal size, so that the last is no sliver, and they hold whole blocks of out_scales.
TileScheduler cover(const Kernel& kernel, const Problem& problem) {
  const auto even = [](int size, int most, int multiple) {
    return round_up(ceil_div(size, ceil_div(size, most)), multiple);
  };
  const Epilogue& epilogue = problem.epilogue;
  const int block = greater(1 << layout_of(epilogue.out_scaling).column_shift, kTileColumns);
  const int rows = problem.groups ? kernel.tile_m : even(problem.m, kernel.tile_m, kTileRows);
  return TileScheduler::cover(problem, lesser(rows, kernel.tile_m),
                              even(problem.n, kernel.tile_n, block * epilogue.parts()), INT32_MAX);
}

// Threads whose scratch fits in the 64 MiB that a call may take.
int workers(const Kernel& kernel, int threads) {
  return lesser<int>(threads, (64 << 20) / (scratch_floats(kernel) * sizeof(float)));
}

size_t workspace_bytes(const Kernel& kernel, const Problem&, const Config&, int threads) {
  return workers(kernel, threads) * scratch_floats(kernel) * sizeof(float);
}

const char* launch_list(const Kernel& kernel, const Problem* problems, int count,
                        const Context& context) {
  std::vector<Schedule> schedules;
  int64_t tiles = 0;
  for (const Problem& problem : std::span(problems, count)) {
    const TileScheduler scheduler = cover(kernel, problem);
    tiles += TileScheduler::count(problem, scheduler.tile_m.value, scheduler.tile_n);
    schedules.push_back({problem, scheduler, tiles});
  }
  std::atomic<int64_t> next = 0;
  const int64_t threads = lesser<int64_t>(workers(kernel, context.compute_units), tiles);
  return parallel_for(context, threads, 1, [&](int64_t worker, int64_t) {
    float* scratch = static_cast<float*>(context.workspace) + worker * scratch_floats(kernel);
    int64_t first = 0, index = next++;
    for (const auto& [problem, scheduler, end] : schedules) {
      TileScheduler::Group group;
      for (Tile tile; index < end && scheduler.advance(group, index - first, tile); index = next++)
        compute_tile(kernel, problem, scheduler, tile, scratch);
      first = end;
    }
  });
}

float estimate_us(const Kernel& kernel, const Problem& problem, const Config&, const Rates& rates,
                  int threads) {
  const float height = ceil_div<int64_t>(problem.m, active_groups(problem));
  const float rows = height / std::ceil(height / kernel.tile_m);
  const float columns = float(problem.n) / ceil_div(problem.n, kernel.tile_n);
  // In multiply-adds: widening an element, summing a block's lanes, and a tile's bookkeeping.
  const float widen = 6, sum_lanes = 6 * kLanes, start = 2e4;
  const int k = problem.mean_k();
  const float tile =
      k * (rows * columns + widen * (rows + columns * (rows <= streaming_rows() ? .5f : 1))) +
      rows * columns * sum_lanes * ceil_div(k, kernel.tile_k) + start;
  // An SMT sibling or a small L2 leaves about this much for the rows of a.
  const bool spills = rows * lesser(k, kernel.tile_k) * sizeof(float) > kLanes * (50 << 10);
  return ceil_div(expected_tiles(kernel, problem), workers(kernel, threads)) * tile *
         (spills ? 1.15f : 1) / kernel.macs_per_cycle / rates.cycles_per_us;
}

constexpr Types kOperandTypes = kEveryFp8 | Types{Type::int8, Type::fp16, Type::bf16};
constexpr Capabilities kCapabilities =
    TileScheduler::kCapabilities | loop_capabilities(Scaling::fine) | kEpilogueCapabilities |
    Capabilities{kOperandTypes | Types{Type::e2m1},
                 kOperandTypes | kEveryFourBit,
                 {Feature::list, Feature::ragged_k, Feature::k_groups, Feature::gathered_a,
                  Feature::interleaved, Feature::integer_sums, Feature::im2col}};

Kernel make_kernel(int tile_m, int tile_n, int tile_k) {
  Kernel kernel = {
      .tile_m = tile_m,
      .tile_n = tile_n,
      .tile_k = tile_k,
      .threads = 1,
      .resident_blocks = 1,
      .macs_per_cycle = 2 * kLanes,
      .capabilities = kCapabilities,
      .supports =
          [](const Kernel& self, const Problem& problem, const Config& config) {
            return config.split_k == 1 && config.multicast == Multicast::none &&
                   TileScheduler::count(problem, self.tile_m, self.tile_n) <=
                       TileScheduler::kMaxTiles;
          },
      .estimate_us = estimate_us,
      .workspace_bytes = workspace_bytes,
      .launch = [](const Kernel& self, const Problem& problem, const Config&,
                   const Context& context) { return launch_list(self, &problem, 1, context); },
      .launch_list = launch_list};
  snprintf(kernel.name, sizeof(kernel.name), "%s_%dx%dx%d",
           tile_m <= streaming_rows() ? "skinny" : "tiled", tile_m, tile_n, tile_k);
  snprintf(kernel.summation, sizeof(kernel.summation), "k%d", tile_k);
  return kernel;
}

}  // namespace

std::span<const Kernel> gemm_kernels() {
  static const std::vector<Kernel> kernels = [] {
    std::vector<Kernel> all;
    for (int tile_n : {32, 96, 256})
      all.push_back(make_kernel(streaming_rows(), tile_n, 8192 / streaming_rows()));
    for (int tile_m : {24, 96, 192}) {
      for (int tile_n : {64, 192, 512}) {
        for (int tile_k : {512, 1024}) all.push_back(make_kernel(tile_m, tile_n, tile_k));
      }
    }
    return all;
  }();
  return kernels;
}

}  // namespace fp8::cpu
