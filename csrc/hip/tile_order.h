// Maps a block's number to the tile of the output that it computes.
#pragma once

#include "hip/arch/platform.h"

namespace fp8 {

struct Tile {
  BatchIndex batch;
  int matrix;  // The batch index as one number.
  int row;
  int row_end;  // Of the matrix or the group. A tile with row >= row_end has nothing to do.
  int column;
  int split;
  bool is_filler;  // The rows are in no group, and get zeros.
};

struct TilePosition {
  uint32_t m, n;
};

// Walks down bands of `band` tiles, so that blocks that run together share operands in L2.
FP8_DEVICE TilePosition position_in_bands(uint32_t index, uint32_t tiles_m, uint32_t tiles_n,
                                          uint32_t band) {
  if (tiles_m == 1) return {0, index};
  band = lesser(band, tiles_m);
  const uint32_t first = index / (band * tiles_n) * band;
  const uint32_t height = lesser(band, tiles_m - first);
  const uint32_t within = index - first * tiles_n;
  return {first + within % height, within / height};
}

// The hardware deals blocks to chiplets in turn. This gives each chiplet, and so each L2, one
// contiguous run of tiles.
template <int kChiplets>
FP8_DEVICE uint32_t gather_by_chiplet(uint32_t block, uint32_t blocks) {
  const uint32_t chiplet = block % kChiplets;
  return chiplet * (blocks / kChiplets) + lesser(chiplet, blocks % kChiplets) + block / kChiplets;
}

// The steps of K, first to end, that one split sums.
struct StepRange {
  int first, end;

  FP8_DEVICE int count() const { return end - first; }

  // Each split has `each` steps, and the first `longer` of them one more.
  static FP8_DEVICE StepRange of_split(int split, int each, int longer) {
    const int first = split * each + lesser(split, longer);
    return {first, first + each + (split < longer)};
  }
};

FP8_DEVICE StepRange steps_of_split(int steps, int split, int splits) {
  if (splits == 1) return {0, steps};
  return StepRange::of_split(split, steps / splits, steps % splits);
}

struct TileGrid {
  int tiles_m, tiles_n;
  int splits;
  int band;

  FP8_INLINE static TileGrid cover(const Problem& problem, int tile_m, int tile_n, int splits,
                                   int band) {
    // The host cannot see the offsets, so it allows for a short last tile in every group.
    const int tiles_m =
        problem.groups ? problem.m / tile_m + problem.groups + 1 : ceil_div(problem.m, tile_m);
    return {tiles_m, ceil_div(problem.n, tile_n), splits, band};
  }

  FP8_INLINE int64_t blocks(const Problem& problem) const {
    return int64_t(tiles_m) * tiles_n * splits * problem.batch.count();
  }

  // Reads memory only for a grouped problem.
  template <int kTileM, int kTileN>
  FP8_DEVICE Tile locate(const Problem& problem, uint32_t block) const {
    Tile tile = {.row_end = problem.m};
    const uint32_t tiles = tiles_m * tiles_n;
    if (block >= tiles) {
      const uint32_t layer = block / tiles;
      block -= layer * tiles;
      tile.split = layer % splits;
      tile.matrix = layer / splits;
      tile.batch = problem.batch.locate(tile.matrix);
    }
    const TilePosition position = position_in_bands(block, tiles_m, tiles_n, band);
    tile.column = position.n * kTileN;
    if (problem.groups) {
      locate_group<kTileM>(problem, position.m, tile);
    } else {
      tile.row = position.m * kTileM;
    }
    return tile;
  }

 private:
  // Group g owns the tile slots from start(g) / kTileM + g on. That leaves it enough and needs no
  // prefix sum, so a binary search finds a slot's group.
  template <int kTileM>
  static FP8_DEVICE void locate_group(const Problem& problem, int slot, Tile& tile) {
    int group = 0, start = 0;
    for (int last = problem.groups; group < last;) {
      const int middle = (group + last + 1) / 2;
      const int middle_start = problem.group_end(middle - 1);
      if (middle_start / kTileM + middle <= slot) {
        group = middle;
        start = middle_start;
      } else {
        last = middle - 1;
      }
    }
    const int64_t row = start + int64_t(slot - start / kTileM - group) * kTileM;
    tile.row = uniform(int(lesser<int64_t>(row, problem.m)));
    tile.row_end = uniform(problem.group_end(group));
    tile.is_filler = uniform(group == problem.groups);
    tile.batch.inner = uniform(lesser(group, problem.groups - 1));
  }
};

}  // namespace fp8
