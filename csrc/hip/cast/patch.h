// Divides a batch of matrices into patches that have one scale each. A team of threads takes a
// patch.
#pragma once

#include <bit>

#include "core/fast_divisor.h"
#include "hip/cast/octet.h"

namespace fp8 {

// The octets that a thread loads at once and keeps in registers.
constexpr int kThreadOctets = 4;
constexpr int kMaxTeam = 512, kSmallBlock = 256;

constexpr const char* kTooManyElements = "the tensor has too many elements for one launch";

struct Patch {
  BatchIndex batch;
  int64_t row, column;
  int rows;  // 0 for a patch past the last.
  int64_t columns;
};

// One thread's octets of a patch. They are evenly spaced, along a row or down the columns.
struct Walk {
  int64_t row, column;  // Of the first.
  int left;             // Octet i exists if i * PatchGrid::stride is less.
};

struct PatchGrid {
  int64_t patch_columns;
  int patch_rows;
  FastDivisor across, down;
  uint32_t count;
  int team, teams;  // Threads in a team, and teams in a block.
  int team_shift;
  int stride;                 // From a thread's octet to its next, in columns or rows.
  int64_t in_step, out_step;  // The same in elements.

  // A patch of several rows has kScaleBlock columns. Fails if there are too many patches.
  bool cover(const Cast& cast, int rows, int64_t columns, int wave) {
    patch_rows = rows, patch_columns = columns;
    const int64_t octets = rows * ceil_div(columns, kOctet);
    // Two lanes fill a 32-byte sector of the input.
    team = lesser<int64_t>(greater(ceil_div(octets, kThreadOctets), lesser<int64_t>(octets, 2)),
                           kMaxTeam);
    team = team > kSmallBlock / 2 ? round_up(team, wave) : std::bit_ceil(unsigned(team));
    teams = greater(kSmallBlock / team, 1);
    team_shift = std::bit_width(unsigned(team - 1));
    stride = rows == 1 ? team * kOctet : team / (kScaleBlock / kOctet);
    in_step = rows == 1 ? stride : stride * cast.in.row_stride;
    out_step = rows == 1 ? stride : stride * cast.out.row_stride;

    const int64_t patches_across = ceil_div(cast.columns, columns),
                  patches_down = ceil_div(cast.rows, rows);
    const int64_t patches = patches_across * patches_down * cast.batch.count();
    if (patches * team + kMaxTeam > UINT32_MAX) return false;
    across = FastDivisor(patches_across), down = FastDivisor(patches_down), count = patches;
    return true;
  }

  // For a scale that any cut of the rows will do for.
  bool cover_rows(const Cast& cast, int wave) {
    return cover(cast, 1, lesser<int64_t>(cast.columns, kSmallBlock * kThreadOctets * kOctet),
                 wave);
  }

  FP8_INLINE int threads() const { return team * teams; }
  FP8_INLINE uint32_t blocks() const { return ceil_div(int64_t(count), teams); }
  FP8_DEVICE int member() const { return threadIdx.x & ((1 << team_shift) - 1); }
  FP8_DEVICE uint32_t own_patch() const { return blockIdx.x * teams + (threadIdx.x >> team_shift); }

  FP8_DEVICE Patch locate(const Cast& cast, uint32_t index) const {
    Patch patch = {};
    uint32_t line = across.divide(index);
    patch.column = (index - line * across.value) * patch_columns;
    if (line >= down.value) {
      const uint32_t matrix = down.divide(line);
      line -= matrix * down.value;
      patch.batch = cast.batch.locate(matrix);
    }
    patch.row = int64_t(line) * patch_rows;
    patch.rows = index < count ? lesser<int64_t>(patch_rows, cast.rows - patch.row) : 0;
    patch.columns = lesser(patch_columns, cast.columns - patch.column);
    return patch;
  }

  FP8_DEVICE Walk walk(const Patch& patch) const {
    if (patch_rows == 1) {
      const int first = member() * kOctet;
      return {patch.row, patch.column + first, patch.rows ? int(patch.columns) - first : 0};
    }
    const int row = member() / (kScaleBlock / kOctet),
              column = member() % (kScaleBlock / kOctet) * kOctet;
    return {patch.row + row, patch.column + column, column < patch.columns ? patch.rows - row : 0};
  }

  // Calls `body(row, column)` for this thread's share of a patch's elements, whatever its layout.
  template <class Body>
  FP8_DEVICE void for_each_element(const Patch& patch, Body body) const {
    const int across_team = patch_rows == 1 ? team : kScaleBlock;
#pragma unroll 1
    for (int row = member() / across_team; row < patch.rows; row += team / across_team) {
#pragma unroll 1
      for (int64_t column = member() % across_team; column < patch.columns; column += across_team) {
        body(patch.row + row, patch.column + column);
      }
    }
  }
};

// The address of a thread's first octet, in a matrix with contiguous rows.
template <int kBytes>
FP8_DEVICE char* first_octet(const Matrix& matrix, const Patch& patch, const Walk& walk) {
  int64_t index = walk.row * matrix.row_stride + walk.column;
  if (patch.batch.outer | patch.batch.inner) index += matrix.index(patch.batch, 0, 0);
  return static_cast<char*>(matrix.data) + index * kBytes;
}

// Whether the input and the output are made of whole, aligned octets.
inline bool moves_octets(const Cast& cast, const PatchGrid& grid) {
  const auto aligned = [](const Matrix& matrix) {
    return matrix.rows_aligned(lesser<int>(kOctet * size_of(matrix.type), sizeof(Vec128)));
  };
  return cast.columns % kOctet == 0 && grid.patch_columns <= 1 << 30 && aligned(cast.in) &&
         aligned(cast.out) && !cast.scale.varies_by_column();
}

}  // namespace fp8
