// The cost model of the Hopper kernels.
#pragma once

#include "core/library.h"
#include "hopper/math.h"

namespace fp8::hopper {

// A flexible tile has one of kHeights heights, which are evenly spaced.
constexpr int kHeights = 4;

// The blocks of a cluster: a multicast group for each split of K.
struct Cluster {
  int blocks_m, blocks_n, blocks;

  explicit Cluster(const Config& config)
      : blocks_m(config.multicast == Multicast::b ? 2 : 1),
        blocks_n(config.multicast == Multicast::a ? 2 : 1),
        blocks(config.split_k * blocks_m * blocks_n) {}
};

// What it needs to know of a Layout.
struct Traits {
  int tile_m, least_tile_m, tile_n, tile_k;
  int warpgroups, parts, width, resident, stages;
  int a_bits, b_bits;
  Promotion promotion;
  bool is_swapped, has_group_scales, is_skinny;
  int widest_paired;  // Wider wgmma are issued one step at a time.
};

// The rows of a that a launch gives each tile.
int tile_height(const Traits& kernel, const Problem& problem, const Config& config, int units);

// `steps` are those of all of K. If a is narrower than the kernel takes it, widening it counts too.
float modelled_us(const Traits& kernel, const Problem& problem, const Config& config, int steps,
                  const Rates& rates, int units);

}  // namespace fp8::hopper
