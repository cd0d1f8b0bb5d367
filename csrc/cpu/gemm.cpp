// The CPU's kernel table, and the division of problems among threads.
#include <algorithm>
#include <atomic>
#include <cstdio>
#include <vector>

#include "core/cost.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"
#include "cpu/tile.h"

namespace fp8::cpu {
namespace {

// Rows of one matrix or group, to be cut into tiles.
struct Strip {
  const Problem* problem;
  BatchIndex batch;
  int row, row_end;
  bool is_filler;
};

// Numbers the tiles of some problems. A strip stands for all matrices of its problem's batch.
class Tiles {
 public:
  Tiles(const Kernel& kernel, std::span<const Problem> problems) : kernel_(kernel) {
    for (const Problem& problem : problems) {
      if (!problem.groups) add({&problem, {}, 0, problem.m, false});
      for (int group = 0, start = 0; problem.groups && group <= problem.groups; ++group) {
        const int end = greater(problem.group_end(group), start);
        add({&problem,
             {0, lesser(group, problem.groups - 1)},
             start,
             end,
             group == problem.groups});
        start = end;
      }
    }
  }

  int64_t count() const { return starts_.back(); }

  Tile operator[](int64_t index) const {
    const size_t at = std::upper_bound(starts_.begin(), starts_.end(), index) - starts_.begin() - 1;
    const Strip& strip = strips_[at];
    const Problem& problem = *strip.problem;
    index -= starts_[at];
    // Tiles are of equal size, so that the last is no sliver.
    const int height = strip.row_end - strip.row, down = ceil_div(height, kernel_.tile_m);
    const int across = ceil_div(problem.n, kernel_.tile_n);
    const int rows = lesser(round_up(ceil_div(height, down), kTileRows), kernel_.tile_m);
    const int columns = round_up(ceil_div(problem.n, across), kTileColumns);
    const int row = strip.row + index % down * rows, column = index / down % across * columns;
    return {.problem = &problem,
            .batch = problem.groups ? strip.batch : problem.batch.locate(index / down / across),
            .row = row,
            .rows = lesser(rows, strip.row_end - row),
            .column = column,
            .columns = lesser(columns, problem.n - column),
            .is_filler = strip.is_filler};
  }

 private:
  void add(const Strip& strip) {
    strips_.push_back(strip);
    starts_.push_back(count() + strip.problem->batch.count() *
                                    ceil_div(strip.row_end - strip.row, kernel_.tile_m) *
                                    ceil_div(strip.problem->n, kernel_.tile_n));
  }

  const Kernel& kernel_;
  std::vector<Strip> strips_;
  std::vector<int64_t> starts_ = {0};
};

// Threads whose scratch fits in the 64 MiB that a call may take.
int workers(const Kernel& kernel, int threads) {
  return lesser<int>(threads, (64 << 20) / (scratch_floats(kernel) * sizeof(float)));
}

size_t workspace_bytes(const Kernel& kernel, const Problem&, const Config&, int threads) {
  return workers(kernel, threads) * scratch_floats(kernel) * sizeof(float);
}

const char* launch_list(const Kernel& kernel, const Problem* problems, int count,
                        const Context& context) {
  const Tiles tiles(kernel, {problems, size_t(count)});
  std::atomic<int64_t> next = 0;
  const int64_t threads = lesser<int64_t>(workers(kernel, context.compute_units), tiles.count());
  return parallel_for(context, threads, 1, [&](int64_t worker, int64_t) {
    float* scratch = static_cast<float*>(context.workspace) + worker * scratch_floats(kernel);
    for (int64_t index; (index = next++) < tiles.count();)
      compute_tile(kernel, tiles[index], scratch);
  });
}

float estimate_us(const Kernel& kernel, const Problem& problem, const Config&, const Rates& rates,
                  int threads) {
  const float height = ceil_div<int64_t>(problem.m, active_groups(problem));
  const float rows = height / std::ceil(height / kernel.tile_m);
  const float columns = float(problem.n) / ceil_div(problem.n, kernel.tile_n);
  // In multiply-adds: widening an element, summing a block's lanes, and a tile's bookkeeping.
  const float widen = 6, sum_lanes = 6 * kLanes, start = 2e4;
  const float tile = problem.k * (rows * columns +
                                  widen * (rows + columns * (rows <= streaming_rows() ? .5f : 1))) +
                     rows * columns * sum_lanes * ceil_div(problem.k, kernel.tile_k) + start;
  // An SMT sibling or a small L2 leaves about this much for the rows of a.
  const bool spills = rows * lesser(problem.k, kernel.tile_k) * sizeof(float) > kLanes * (50 << 10);
  return ceil_div(expected_tiles(kernel, problem, Multicast::none), workers(kernel, threads)) *
         tile * (spills ? 1.15f : 1) / kernel.macs_per_cycle / rates.cycles_per_us;
}

Kernel make_kernel(int tile_m, int tile_n, int tile_k) {
  Kernel kernel = {
      .tile_m = tile_m,
      .tile_n = tile_n,
      .tile_k = tile_k,
      .threads = 1,
      .resident_blocks = 1,
      .macs_per_cycle = 2 * kLanes,
      .accepts = [](const Problem&) { return true; },
      .supports =
          [](const Kernel&, const Problem&, const Config& config) {
            return config.split_k == 1 && config.multicast == Multicast::none;
          },
      .estimate_us = estimate_us,
      .workspace_bytes = workspace_bytes,
      .launch = [](const Kernel& self, const Problem& problem, const Config&,
                   const Context& context) { return launch_list(self, &problem, 1, context); },
      .launch_list = launch_list};
  snprintf(kernel.name, sizeof(kernel.name), "%s_%dx%dx%d",
           tile_m <= streaming_rows() ? "skinny" : "tiled", tile_m, tile_n, tile_k);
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
