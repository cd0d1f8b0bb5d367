// Numbers the tiles of a product, for every kernel on every device.
//
// Each matrix of a batch, or each group of rows, has a run of consecutive numbers. Within a run,
// tiles are in raster order.
#pragma once

#include "core/fast_divisor.h"
#include "core/features.h"

namespace fp8 {

struct Tile {
  BatchIndex batch;
  int row;
  int row_end;      // Of the matrix or the group. A tile with row >= row_end has nothing to do.
  int column;       // Of the product. A gated tile's outputs start at half of this.
  bool is_padding;  // The rows are in no group, and get zeros.
};

// In tiles.
struct TilePosition {
  uint32_t m, n;
};

// Walks down bands of a few tiles along M, so that blocks that run together share operands in L2.
template <class Divisor>
struct Raster {
  uint32_t tiles;
  Divisor band, band_tiles, last_band;

  static FP8_INLINE Raster cover(uint32_t tiles_m, uint32_t tiles_n, uint32_t band) {
    band = lesser(band, tiles_m);
    return {tiles_m * tiles_n, Divisor(band), Divisor(band * tiles_n),
            Divisor(greater(tiles_m % band, 1u))};
  }

  FP8_INLINE TilePosition position(uint32_t index) const {
    const uint32_t bands = band_tiles.divide(index), within = index - bands * band_tiles.value;
    const Divisor height = (bands + 1) * band_tiles.value > tiles ? last_band : band;
    const uint32_t n = height.divide(within);
    return {bands * band.value + within - n * height.value, n};
  }
};

// For a raster that only the device can lay out.
struct PlainDivisor {
  uint32_t value;

  FP8_INLINE explicit PlainDivisor(uint32_t divisor) : value(divisor) {}
  FP8_INLINE uint32_t divide(uint32_t x) const { return x / value; }
};

// The steps of K, first to end, that one split accumulates.
struct StepRange {
  int first, end;

  FP8_INLINE int count() const { return end - first; }
};

// Each split has `steps` steps, and the first `longer` of them one more.
struct KSplit {
  int splits, steps, longer;

  static FP8_INLINE KSplit of(int steps, int splits) {
    return {splits, steps / splits, steps % splits};
  }

  FP8_INLINE StepRange range(const Tile& tile, int split) const {
    if (tile.is_padding) return {0, 0};
    const int first = split * steps + lesser(split, longer);
    return {first, first + steps + (split < longer)};
  }
};

// The host works out every division that it can, since all that a block does before its first load
// delays the result.
struct TileScheduler {
  static constexpr Capabilities kCapabilities = {.supported = {Feature::batch, Feature::groups}};
  static constexpr int64_t kMaxTiles = INT32_MAX;

  int m, n;
  int groups;
  int tile_n;
  FastDivisor tile_m;
  FastDivisor matrix_tiles;
  Raster<FastDivisor> raster;
  Batch batch;
  uint32_t tiles_n;
  int padding_end;
  Offsets offsets;

  // The host cannot see the offsets, so it allows for a short last tile in every group.
  static int64_t tiles_down(const Problem& problem, int tile_m) {
    return problem.groups ? int64_t(problem.m) / tile_m + problem.groups + 1
                          : ceil_div(problem.m, tile_m);
  }

  // With groups, this is an upper bound. It must not exceed kMaxTiles.
  static int64_t count(const Problem& problem, int tile_m, int tile_n) {
    return tiles_down(problem, tile_m) * ceil_div(problem.n, tile_n) * problem.batch.count();
  }

  static TileScheduler cover(const Problem& problem, int tile_m, int tile_n, int band) {
    const uint32_t tiles_n = ceil_div(problem.n, tile_n);
    const int64_t tiles_m = tiles_down(problem, tile_m);
    // Each band reads all of b, so their number is rounded to the nearest and not up.
    if (!problem.groups && tiles_m > band) band = ceil_div(tiles_m, (tiles_m + band / 2) / band);
    const auto raster = Raster<FastDivisor>::cover(tiles_m, tiles_n, band);
    return {.m = problem.m,
            .n = problem.n,
            .groups = problem.groups,
            .tile_n = tile_n,
            .tile_m = FastDivisor(tile_m),
            .matrix_tiles = FastDivisor(raster.tiles),
            .raster = raster,
            .batch = problem.batch,
            .tiles_n = tiles_n,
            .padding_end = problem.zeroes_padding ? problem.m : 0,
            .offsets = problem.offsets};
  }

  // The rows of a group, and the number of its first tile. Rows past the last offset form one more
  // group, number `groups`, of padding.
  struct Group {
    int index = -1;
    int row = 0, row_end = 0;
    uint32_t first_tile = 0;
  };

  // For a persistent worker, whose `index` only grows and which keeps `group` between calls. Its
  // numbers have no gaps, so workers that take turns get equal shares. False once no tile is left.
  FP8_INLINE bool advance(Group& group, uint32_t index, Tile& tile) const {
    if (__builtin_expect(groups == 0, true)) return in_batch(index, tile);
    while (!in_group(group, index, tile)) {
      if (group.index == groups) return false;
      group = {group.index + 1, group.row_end, greater(group_end(group.index + 1), group.row_end),
               group.first_tile + tiles_of(group)};
    }
    return true;
  }

  // For a block with one tile, which has no time to walk the groups. Each group's numbers start at
  // a bound that needs no prefix sum, so a binary search finds it. False in the gaps that leaves.
  FP8_INLINE bool find(uint32_t index, Tile& tile) const {
    if (groups == 0) return in_batch(index, tile);
    Group group = {.index = 0};
    for (int last = groups; group.index < last;) {
      const int middle = (group.index + last + 1) / 2, row = group_end(middle - 1);
      const uint32_t first_tile = (tile_m.divide(row) + middle) * tiles_n;
      if (first_tile <= index) {
        group = {middle, row, 0, first_tile};
      } else {
        last = middle - 1;
      }
    }
    group.row_end = greater(group_end(group.index), group.row);
    return in_group(group, index, tile);
  }

  FP8_INLINE uint32_t tiles_of(const Group& group) const { return tiles_m_of(group) * tiles_n; }

  FP8_INLINE bool in_batch(uint32_t index, Tile& tile) const {
    BatchIndex at;
    if (__builtin_expect(index >= matrix_tiles.value, false)) {
      const uint32_t matrix = matrix_tiles.divide(index);
      if (matrix >= batch.count()) return false;
      at = batch.locate(matrix);
      index -= matrix * matrix_tiles.value;
    }
    const TilePosition position = raster.position(index);
    tile = {at, int(position.m * tile_m.value), m, int(position.n * tile_n), false};
    return true;
  }

  FP8_INLINE bool in_group(const Group& group, uint32_t index, Tile& tile) const {
    const uint32_t tiles_m = tiles_m_of(group), within = index - group.first_tile;
    if (within >= tiles_m * tiles_n) return false;
    const TilePosition position =
        Raster<PlainDivisor>::cover(tiles_m, tiles_n, raster.band.value).position(within);
    tile = {{0, lesser(group.index, groups - 1)},
            group.row + int(position.m * tile_m.value),
            group.row_end,
            int(position.n * tile_n),
            group.index == groups};
    return true;
  }

 private:
  FP8_INLINE int group_end(int group) const {
    return group == groups ? padding_end : offsets.end(group);
  }

  FP8_INLINE uint32_t tiles_m_of(const Group& group) const {
    return tile_m.divide(group.row_end - group.row + tile_m.value - 1);
  }
};

}  // namespace fp8
