// Which row of an operand each row of a tile holds.
#pragma once

#include "core/basics.h"

namespace fp8 {

// The position in a tile that each row of its shared memory holds, and the inverse.
struct InOrder {
  static FP8_INLINE uint32_t position(uint32_t row) { return row; }
  static FP8_INLINE uint32_t row_at(uint32_t position) { return position; }
};

// A tile has kParts equal parts, each from its own part of the operand: a gated tile of b has some
// of the gate's rows, and then the same rows of the up projection. Rows past the edge repeat the
// last. Their results are never stored, so a main loop needs no test for them.
template <int kRows, int kParts = 1, class RowOrder = InOrder>
struct TileRows {
  static_assert(kRows % kParts == 0);
  static constexpr int kCount = kRows, kPartRows = kRows / kParts;
  using Order = RowOrder;

  int first;        // The operand's row at the tile's start.
  int last;         // The last row of a part that exists, counted in rows of the part from `first`.
  int part_stride;  // From a row of one part to the same row of the next.
  int step;         // From a row of a part to its next.

  // For the tile that starts at `row` of `rows`, both counted over all parts.
  FP8_INLINE TileRows(int row, int rows, bool interleaved = false)
      : first(interleaved ? row : uint32_t(row) / kParts),
        last(int(uint32_t(rows) / kParts) - int(uint32_t(row) / kParts) - 1),
        part_stride(interleaved ? 1 : uint32_t(rows) / kParts),
        step(interleaved ? kParts : 1) {}

  // These count from `first`.
  FP8_INLINE int offset(uint32_t row) const { return offset_at(Order::position(row)); }
  FP8_INLINE int offset_at(uint32_t position) const {
    if constexpr (kParts == 1) return lesser(int(position), last);
    return lesser(int(position % kPartRows), last) * step + position / kPartRows * part_stride;
  }

  static constexpr int64_t largest_offset(int rows) {
    return lesser(rows / kParts, kPartRows) - 1 + (kParts - 1) * (rows / kParts);
  }
};

// The same for one part, but if there is a `map` it names the operand's row for each of the
// product's. Offsets then count from the operand's first row.
template <int kRows>
struct GatheredRows : TileRows<kRows> {
  const int32_t* map;

  FP8_INLINE GatheredRows(int row, int rows, const int32_t* whole_map)
      : TileRows<kRows>(row, rows), map(whole_map ? whole_map + row : nullptr) {
    if (map) this->first = 0;
  }

  FP8_INLINE int offset(uint32_t row) const { return offset_at(row); }
  FP8_INLINE int offset_at(uint32_t position) const {
    const int own = TileRows<kRows>::offset_at(position);
    return map ? map[own] : own;
  }
};

}  // namespace fp8
