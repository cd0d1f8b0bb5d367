// Which rows of a and of b a tile holds. Only gated kernels, the first products of experts, pay for
// a gathered a and an interleaved b.
#pragma once

#include <tuple>

#include "core/tile_rows.h"
#include "core/tile_scheduler.h"

namespace fp8 {

template <int kParts>
struct Addressing {
  static constexpr Capabilities kCapabilities = {
      .supported = {Feature::gathered_a, Feature::interleaved}};
  template <int kRows>
  using RowsA = GatheredRows<kRows>;

  const int32_t* row_map;
  int interleaved;

  static Addressing of(const Problem& problem) {
    return {problem.gather.rows, problem.epilogue.interleaved};
  }

  template <class Rows>
  FP8_INLINE Rows rows_a(const Tile& tile) const {
    return Rows(tile.row, tile.row_end, row_map);
  }
  template <class Rows>
  FP8_INLINE Rows rows_b(const Tile& tile, int n) const {
    return Rows(tile.column, n, interleaved);
  }
  FP8_INLINE int row_of_a(int row) const { return row_map ? row_map[row] : row; }
  FP8_INLINE auto fields() const { return std::tuple(row_map, interleaved); }
};

template <>
struct Addressing<1> {
  static constexpr Capabilities kCapabilities = {};
  template <int kRows>
  using RowsA = TileRows<kRows>;

  static Addressing of(const Problem&) { return {}; }

  template <class Rows>
  FP8_INLINE Rows rows_a(const Tile& tile) const {
    return Rows(tile.row, tile.row_end);
  }
  template <class Rows>
  FP8_INLINE Rows rows_b(const Tile& tile, int n) const {
    return Rows(tile.column, n);
  }
  FP8_INLINE int row_of_a(int row) const { return row; }
  FP8_INLINE auto fields() const { return std::tuple(); }
};

}  // namespace fp8
