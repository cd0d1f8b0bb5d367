// The arguments of the Hopper kernel, and the tiles that each of its persistent blocks computes.
#pragma once

#include "core/fast_divisor.h"
#include "hip/tile_order.h"
#include "hopper/async.h"

namespace fp8::hopper {

constexpr int kStepK = 128;

struct Maps {
  TensorMap a, b, out;
};

// A block that fills its SM starts only when the last one has left, so all that it does before its
// first load delays the result. The host therefore works out every division that it can.
struct Arguments {
  Problem problem;
  uint32_t first_block, clusters;  // That work on this problem.
  int splits, split_steps, longer_splits;
  int step_bytes;      // Less than a stage holds if a has fewer rows than a tile.
  int pair_m, pair_n;  // 2 along the dimension in which neighbours share a multicast operand.
  // In pairs of tiles: a matrix, a band, and the heights of a band and of a short last one.
  FastDivisor matrix_tiles, band_tiles, band, last_band;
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
      : arguments_(arguments), index_(__clusterIdx().x - arguments.first_block) {}

  FP8_DEVICE int rank() const { return __clusterRelativeBlockRank(); }
  FP8_DEVICE int place() const { return rank() & (arguments_.pair() - 1); }
  FP8_DEVICE int split() const { return rank() >> (arguments_.pair() - 1); }

  FP8_DEVICE StepRange steps(const Tile& tile) const {
    if (tile.is_filler) return {0, 0};
    return StepRange::of_split(split(), arguments_.split_steps, arguments_.longer_splits);
  }

  // One of a pair may get a tile past the edge: it still loads its half for the other.
  FP8_DEVICE bool next(Tile& tile) {
    tile = {};
    TilePosition position;
    const bool grouped = __builtin_expect(arguments_.problem.groups != 0, false);
    if (!(grouped ? locate_in_groups(tile, position) : locate(tile, position))) return false;
    const int pair_m = arguments_.pair_m, pair_n = arguments_.pair_n;
    tile.row = start_ + (position.m * pair_m + (place() & (pair_m - 1))) * kTileM;
    tile.row_end = end_;
    tile.column = (position.n * pair_n + (place() & (pair_n - 1))) * kTileN;
    index_ += arguments_.clusters;
    return true;
  }

 private:
  // In the order of position_in_bands.
  FP8_DEVICE bool locate(Tile& tile, TilePosition& position) {
    const Problem& problem = arguments_.problem;
    const uint32_t tiles = arguments_.matrix_tiles.value, band_tiles = arguments_.band_tiles.value;
    uint32_t within = index_;
    if (__builtin_expect(within >= tiles, false)) {
      const uint32_t matrix = arguments_.matrix_tiles.divide(within);
      if (matrix >= problem.batch.count()) return false;
      tile.batch = problem.batch.locate(matrix);
      within -= matrix * tiles;
    }
    const uint32_t band = arguments_.band_tiles.divide(within);
    within -= band * band_tiles;
    const FastDivisor height =
        (band + 1) * band_tiles > tiles ? arguments_.last_band : arguments_.band;
    position.n = height.divide(within);
    position.m = band * arguments_.band.value + within - position.n * height.value;
    end_ = problem.m;
    return true;
  }

  FP8_DEVICE bool locate_in_groups(Tile& tile, TilePosition& position) {
    const Problem& problem = arguments_.problem;
    const auto pairs = [](uint32_t tiles, int pair) { return (tiles + pair - 1) >> (pair - 1); };
    const auto tiles_m = [&] { return pairs(ceil_div(end_ - start_, kTileM), arguments_.pair_m); };
    const uint32_t tiles_n = pairs(ceil_div(problem.n, kTileN), arguments_.pair_n);
    wait_for_previous_kernel();
    while (index_ >= tiles_m() * tiles_n) {
      if (group_ == problem.groups) return false;
      index_ -= tiles_m() * tiles_n;
      start_ = end_;
      end_ = greater(problem.group_end(++group_), start_);
    }
    tile.is_filler = group_ == problem.groups;
    tile.batch.inner = lesser(group_, problem.groups - 1);
    position = position_in_bands(index_, tiles_m(), tiles_n, arguments_.band.value);
    return true;
  }

  const Arguments& arguments_;
  uint32_t index_;  // Of the next work, counted from the start of the current group.
  int group_ = -1;
  int start_ = 0, end_ = 0;
};

}  // namespace fp8::hopper
