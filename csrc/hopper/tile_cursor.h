// The tiles that each persistent block of the Hopper kernel computes.
#pragma once

#include "hip/gemm/arguments.h"
#include "hopper/arguments.h"

namespace fp8::hopper {

// Clusters take turns through the tiles. In a cluster, rank = split * multicast + multicast rank.
// Each warp that loads walks its own cursor, so none waits for another.
template <class L>
class TileCursor {
 public:
  FP8_DEVICE explicit TileCursor(const Arguments<L>& arguments)
      : arguments_(arguments), index_(__clusterIdx().x - arguments.first_block) {}

  FP8_DEVICE int rank() const { return __clusterRelativeBlockRank(); }
  FP8_DEVICE int multicast_rank() const { return rank() & (arguments_.multicast() - 1); }
  FP8_DEVICE int split() const { return rank() >> (arguments_.multicast() - 1); }

  FP8_DEVICE StepRange steps(const Tile& tile) const {
    if constexpr (L::kTakesKGroups) {
      if (__builtin_expect(arguments_.k_offsets.data != nullptr, false)) {
        wait_for_previous_kernel();
        const Offsets& offsets = arguments_.k_offsets;
        const int group = tile.batch.inner;
        if constexpr (!L::Math::kTransposesA) return steps_of_group<L::kTileK>(offsets, group);
        // Such operands have no gaps, and their steps count from the group's start.
        return {
            0, ceil_div(uniform(greater(offsets.end(group) - offsets.start(group), 0)), L::kTileK)};
      }
    }
    return arguments_.k_split.range(tile, split());
  }

  // For a whole warp. One block of a multicast group may get a tile past the edge: it still loads
  // for the other.
  FP8_DEVICE bool next(Tile& tile) {
    const TileScheduler& scheduler = arguments_.scheduler;
    if (__builtin_expect(scheduler.groups == 0, true) ? !scheduler.in_batch(index_, tile)
                                                      : !in_groups(tile))
      return false;
    tile.row += (multicast_rank() & (arguments_.blocks_m - 1)) * arguments_.height();
    if (L::kIsFlexible) tile.row_end = lesser(tile.row_end, tile.row + arguments_.height());
    tile.column += (multicast_rank() & (arguments_.blocks_n - 1)) * L::kTileN;
    index_ += arguments_.clusters;
    return true;
  }

  // With groups, finding out would delay the loads.
  FP8_DEVICE bool may_be_done() const {
    const TileScheduler& scheduler = arguments_.scheduler;
    return scheduler.groups ||
           index_ >= scheduler.matrix_tiles.value * uint32_t(scheduler.batch.count());
  }

 private:
  // Groups past the last have no rows, but for the first, which is the padding.
  FP8_DEVICE int group_end(int group) const {
    const TileScheduler& scheduler = arguments_.scheduler;
    if (group >= scheduler.groups) return scheduler.padding_end;
    return lesser(scheduler.offsets.end(group) - arguments_.rows_before, scheduler.m);
  }

  // Combines each lane's value with those of the lanes before it.
  template <class Combine>
  static FP8_DEVICE int scan(int value, int lane, Combine combine) {
#pragma unroll
    for (int lanes = 1; lanes < 32; lanes *= 2) {
      const int earlier = shuffle(value, lane - lanes);
      value = lane >= lanes ? combine(value, earlier) : value;
    }
    return value;
  }

  // Each lane counts the tiles of one group, as a few tokens leave most experts empty.
  FP8_DEVICE bool in_groups(Tile& tile) {
    const TileScheduler& scheduler = arguments_.scheduler;
    const int lane = threadIdx.x % 32;
    wait_for_previous_kernel();  // It may be writing the offsets.
#pragma unroll 1
    for (; first_group_ <= scheduler.groups; first_group_ += 32) {
      // A group ends no earlier than the one before, or there could be more tiles than blocks.
      const int row_end = scan(greater(group_end(first_group_ + lane), first_row_), lane,
                               [](int x, int y) { return greater(x, y); });
      const int before = shuffle(row_end, lane - 1), row = lane ? before : first_row_;
      const uint32_t own = scheduler.tiles_of({0, row, row_end});
      const uint32_t end = scan(own, lane, [](int x, int y) { return x + y; });
      if (const uint32_t later = ballot(index_ < end)) {
        const int owner = __ffs(later) - 1;
        const TileScheduler::Group group = {first_group_ + owner, int(shuffle(row, owner)),
                                            int(shuffle(row_end, owner)),
                                            shuffle(end - own, owner)};
        return scheduler.in_group(group, index_, tile);
      }
      index_ -= shuffle(end, 31), first_row_ = shuffle(row_end, 31);
    }
    return false;
  }

  const Arguments<L>& arguments_;
  uint32_t index_;  // With groups, it counts from the first tile of `first_group_`.
  int first_group_ = 0, first_row_ = 0;
};

}  // namespace fp8::hopper
