// The arguments of the Hopper kernel, and the tiles that each of its persistent blocks computes.
#pragma once

#include "hip/tile_order.h"
#include "hopper/async.h"

namespace fp8::hopper {

constexpr int kStepK = 128;

struct Arguments {
  TensorMap a, b, out;
  Problem problem;
  uint32_t first_block, clusters;  // That work on this problem.
  int splits;
  int band;
  int step_bytes;        // Less than a stage holds if a has fewer rows than a tile.
  int pair_m, pair_n;    // 2 along the dimension in which neighbours share a multicast operand.
  bool has_scale_quads;  // Four steps of scale_a can be copied at once.
  bool plain_output;     // Aligned, 16 bits, and with nothing after the scales and the bias.

  FP8_INLINE int pair() const { return pair_m * pair_n; }
  FP8_INLINE int cluster() const { return pair() * splits; }
};

// A tensor map has size 1 along a batch level that broadcasts.
FP8_DEVICE Corner corner_of(const Matrix& matrix, BatchIndex batch, int row, int column) {
  return {column, row, matrix.inner_stride ? batch.inner : 0,
          matrix.outer_stride ? batch.outer : 0};
}

// Clusters take turns through the work. In a cluster, rank = split * pair + place in the pair.
// Every warp role walks its own copy, so they need not pass tiles to each other.
template <int kTileM, int kTileN>
class Schedule {
 public:
  FP8_DEVICE explicit Schedule(const Arguments& arguments)
      : arguments_(arguments), index_((blockIdx.x - arguments.first_block) / arguments.cluster()) {}

  FP8_DEVICE int rank() const { return blockIdx.x % arguments_.cluster(); }
  FP8_DEVICE int place() const { return rank() & (arguments_.pair() - 1); }
  FP8_DEVICE int split() const { return rank() >> (arguments_.pair() - 1); }

  FP8_DEVICE StepRange steps(const Tile& tile) const {
    if (tile.is_filler) return {0, 0};
    return steps_of_split(ceil_div(arguments_.problem.k, kStepK), split(), arguments_.splits);
  }

  // One of a pair may get a tile past the edge: it still loads its half for the other.
  FP8_DEVICE bool next(Tile& tile) {
    const Problem& problem = arguments_.problem;
    const uint32_t tiles_n = ceil_div(ceil_div(problem.n, kTileN), arguments_.pair_n);
    const auto tiles_m = [&] {
      return uint32_t(ceil_div(ceil_div(end_ - start_, kTileM), arguments_.pair_m));
    };
    tile = {};
    uint32_t within = index_;
    if (problem.groups) {
      await_previous_kernel();
      while (index_ >= tiles_m() * tiles_n) {
        if (group_ == problem.groups) return false;
        index_ -= tiles_m() * tiles_n;
        start_ = end_;
        end_ = greater(problem.group_end(++group_), start_);
      }
      within = index_;
      tile.is_filler = group_ == problem.groups;
      tile.batch.inner = lesser(group_, problem.groups - 1);
    } else {
      end_ = problem.m;
      if (const uint32_t tiles = tiles_m() * tiles_n; index_ >= tiles) {
        if (index_ >= tiles * problem.batch.count()) return false;
        tile.batch = problem.batch.locate(index_ / tiles);
        within = index_ % tiles;
      }
    }
    const TilePosition position = position_in_bands(within, tiles_m(), tiles_n, arguments_.band);
    tile.row =
        start_ + (position.m * arguments_.pair_m + (place() & (arguments_.pair_m - 1))) * kTileM;
    tile.row_end = end_;
    tile.column = (position.n * arguments_.pair_n + (place() & (arguments_.pair_n - 1))) * kTileN;
    index_ += arguments_.clusters;
    return true;
  }

 private:
  const Arguments& arguments_;
  uint32_t index_;  // Of the next work, counted from the start of the current group.
  int group_ = -1;
  int start_ = 0, end_ = 0;
};

}  // namespace fp8::hopper
