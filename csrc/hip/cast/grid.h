// Divides a batch of matrices into tiles with one scale each, and gives each to a thread group.
#pragma once

#include "core/fast_divisor.h"
#include "hip/cast/thread_groups.h"
#include "hip/cast/vectors.h"

namespace fp8 {

// A thread loads this many vectors at once, so that their latencies overlap.
constexpr int kVectorsPerThread = 4;
constexpr int kSmallBlock = 256;

constexpr const char* kTooManyElements = "the tensor has too many elements for one launch";

struct CastTile {
  BatchIndex batch;
  int64_t row, column;
  int rows;  // It is 0 for a tile past the last, whose threads must still reach the barriers.
  int64_t columns;
};

// One thread's vectors of a tile. They are evenly spaced along a row or down the columns, so that
// neighbouring threads read neighbouring memory.
struct ThreadSlice {
  int64_t row, column;  // The first vector is here.
  int left;             // Vector i exists if i * CastGrid::stride is less than this.
};

struct CastGrid {
  int64_t tile_columns;
  int tile_rows;
  FastDivisor across, down;
  uint32_t count;
  ThreadGroups groups;
  int stride;                 // A thread's vectors are this many columns or rows apart.
  int64_t in_step, out_step;  // They are this many elements apart in memory.

  // A tile of several rows must have kScaleBlock columns. Fails if there are too many tiles.
  bool cover(const Cast& cast, int rows, int64_t columns, int wave) {
    tile_rows = rows, tile_columns = columns;
    const int64_t vectors = rows * ceil_div(columns, kVectorWidth);
    // Two lanes fill a 32-byte sector of the input.
    const int64_t threads =
        greater(ceil_div(vectors, kVectorsPerThread), lesser<int64_t>(vectors, 2));
    groups = ThreadGroups::of(lesser<int64_t>(threads, kMaxGroupSize), kSmallBlock, wave);
    stride = rows == 1 ? groups.size * kVectorWidth : groups.size / (kScaleBlock / kVectorWidth);
    in_step = rows == 1 ? stride : stride * cast.in.row_stride;
    out_step = rows == 1 ? stride : stride * cast.out.row_stride;

    const int64_t tiles_across = ceil_div(cast.columns, columns),
                  tiles_down = ceil_div(cast.rows, rows);
    const int64_t tiles = tiles_across * tiles_down * cast.batch.count();
    if (tiles * groups.size + kMaxGroupSize > UINT32_MAX) return false;
    across = FastDivisor(tiles_across), down = FastDivisor(tiles_down), count = tiles;
    return true;
  }

  // The scale is the same for any split of the rows, so tiles are sized to fill a block.
  bool cover_rows(const Cast& cast, int wave) {
    return cover(cast, 1,
                 lesser<int64_t>(cast.columns, kSmallBlock * kVectorsPerThread * kVectorWidth),
                 wave);
  }

  FP8_INLINE uint32_t blocks() const { return groups.blocks_for(count); }

  FP8_DEVICE CastTile locate(const Cast& cast, uint32_t index) const {
    CastTile tile = {};
    uint32_t line = across.divide(index);
    tile.column = (index - line * across.value) * tile_columns;
    if (line >= down.value) {
      const uint32_t matrix = down.divide(line);
      line -= matrix * down.value;
      tile.batch = cast.batch.locate(matrix);
    }
    tile.row = int64_t(line) * tile_rows;
    tile.rows = index < count ? lesser<int64_t>(tile_rows, cast.rows - tile.row) : 0;
    tile.columns = lesser(tile_columns, cast.columns - tile.column);
    return tile;
  }

  FP8_DEVICE ThreadSlice slice(const CastTile& tile) const {
    if (tile_rows == 1) {
      const int first = groups.rank() * kVectorWidth;
      return {tile.row, tile.column + first, tile.rows ? int(tile.columns) - first : 0};
    }
    const int row = groups.rank() / (kScaleBlock / kVectorWidth),
              column = groups.rank() % (kScaleBlock / kVectorWidth) * kVectorWidth;
    return {tile.row + row, tile.column + column, column < tile.columns ? tile.rows - row : 0};
  }

  // Calls `body(row, column)` for this thread's share of a tile's elements, whatever its layout.
  template <class Body>
  FP8_DEVICE void for_each_element(const CastTile& tile, Body body) const {
    const int threads_across = tile_rows == 1 ? groups.size : kScaleBlock;
#pragma unroll 1
    for (int row = groups.rank() / threads_across; row < tile.rows;
         row += groups.size / threads_across) {
#pragma unroll 1
      for (int64_t column = groups.rank() % threads_across; column < tile.columns;
           column += threads_across) {
        body(tile.row + row, tile.column + column);
      }
    }
  }
};

// The matrix must have contiguous rows. Most calls have no batch, and skip its multiplications.
template <int kBytes>
FP8_DEVICE char* first_vector(const Matrix& matrix, const CastTile& tile,
                              const ThreadSlice& slice) {
  int64_t index = slice.row * matrix.row_stride + slice.column;
  if (tile.batch.outer | tile.batch.inner) index += matrix.index(tile.batch, 0, 0);
  return static_cast<char*>(matrix.data) + index * kBytes;
}

// Whether the input and the output consist of whole, aligned vectors, with one scale for each.
inline bool is_vectorizable(const Cast& cast, const CastGrid& grid) {
  return cast.columns % kVectorWidth == 0 && grid.tile_columns <= 1 << 30 &&
         has_aligned_vectors(cast.in) && has_aligned_vectors(cast.out) &&
         !cast.scale.varies_by_column();
}

}  // namespace fp8
