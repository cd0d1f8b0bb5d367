// Divides a batch of matrices into patches, each the work of one team of threads.
#pragma once

#include "hip/octet.h"
#include "hip/tile_order.h"

namespace fp8 {

// The octets that a thread loads at once and keeps in registers.
constexpr int kThreadOctets = 4;
constexpr int kMaxTeam = 1024;

// Where one of a thread's octets lies. `count` is how many of its elements exist.
struct Place {
  int64_t row, column;
  int count;
};

struct Patch {
  BatchIndex batch;
  int64_t row, column;
  int64_t row_end, column_end;
  int octet_shift;  // log2 of the octets in a row, or more for a patch of one row.

  FP8_DEVICE Place place(int64_t octet) const {
    const int64_t down = octet >> octet_shift, at_row = row + down;
    const int64_t at_column = column + (octet - (down << octet_shift)) * kOctet;
    const int64_t left = at_row < row_end ? column_end - at_column : 0;
    return {at_row, at_column, int(lesser<int64_t>(greater<int64_t>(left, 0), kOctet))};
  }
};

struct PatchGrid {
  int64_t patch_columns;
  int64_t octets;  // In one patch.
  int patch_rows;
  uint32_t across, down, count;
  int team_shift;  // A team has 2^team_shift threads.
  int threads;     // In a block.

  // A patch of several rows has kScaleBlock columns. Fails if there are too many patches.
  bool cover(const Cast& cast, int rows, int64_t columns) {
    patch_rows = rows, patch_columns = columns;
    octets = rows * ceil_div(columns, kOctet);
    team_shift = 0;
    // Short patches get more threads than they need, so that a wave's loads stay contiguous.
    while (team() < kMaxTeam && (team() * kThreadOctets < octets || team() < lesser<int64_t>(octets / 2, 8))) ++team_shift;
    threads = greater(team(), 256);
    across = ceil_div(cast.columns, columns), down = ceil_div(cast.rows, rows);
    const int64_t patches = ceil_div(cast.columns, columns) * ceil_div(cast.rows, rows) * cast.batch.count();
    count = patches;
    return (patches << team_shift) + threads <= UINT32_MAX;
  }

  // For work that any cut of the rows will do for.
  bool cover_rows(const Cast& cast) {
    return cover(cast, 1, lesser<int64_t>(round_up(cast.columns, kOctet), 256 * kThreadOctets * kOctet));
  }

  FP8_INLINE int team() const { return 1 << team_shift; }
  FP8_INLINE uint32_t blocks() const { return ceil_div(int64_t(count), threads >> team_shift); }
  FP8_DEVICE int member() const { return threadIdx.x & (team() - 1); }
  FP8_DEVICE uint32_t own_patch() const { return (blockIdx.x * threads + threadIdx.x) >> team_shift; }

  // A patch past the last is empty.
  FP8_DEVICE Patch locate(const Cast& cast, uint32_t index) const {
    const uint32_t line = across == 1 ? index : index / across;
    const uint32_t matrix = line < down ? 0 : line / down;
    const int64_t row = int64_t(line - matrix * down) * patch_rows;
    const int64_t column = (index - line * across) * patch_columns;
    return {.batch = cast.batch.locate(matrix),
            .row = row,
            .column = column,
            .row_end = index < count ? lesser(row + patch_rows, cast.rows) : 0,
            .column_end = lesser(column + patch_columns, cast.columns),
            .octet_shift = patch_rows == 1 ? 62 : kScaleBlockShift - 3};
  }
};

constexpr const char* kTooManyElements = "the tensor has too many elements for one launch";

}  // namespace fp8
