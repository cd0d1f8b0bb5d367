// Copies an operand from global memory into a shared tile without passing through registers.
#pragma once

#include "hip/source/source.h"

namespace fp8 {

// The share of kWaves waves in kRows rows of each tile. LDS is written in lane order, so the
// swizzle is applied to the addresses that are read.
template <class Mma, class Rows, int kTileK, int kRows, int kWaves>
class DirectToLdsSource {
  using Arch = typename Mma::Arch;

 public:
  using Shared = SharedTile<Mma, Rows::kCount, kTileK>;

  // Offsets from the tile's first row have 32 bits.
  static bool reaches(const Matrix& matrix, int rows) {
    return (Rows::largest_offset(rows) + 1) * matrix.row_stride < INT32_MAX;
  }

  FP8_DEVICE DirectToLdsSource(const Matrix& matrix, BatchIndex batch, const Rows& rows,
                               int first_row, int wave, int lane)
      : origin_(row_address(matrix, batch, rows.first, 1)),
        first_row_(first_row + wave * kWaveRows) {
    const int row = first_row_ + lane / Shared::kRowVecs;
    const uint32_t column = Shared::swizzled(row, lane % Shared::kRowVecs) * sizeof(Vec128);
#pragma unroll
    for (int pass = 0; pass < kRows / kPassRows; ++pass)
      offsets_[pass] = rows.offset(row + pass * kPassRows) * uint32_t(matrix.row_stride) + column;
  }

  FP8_DEVICE void start(Shared& tile, int step) const {
#pragma unroll
    for (int pass = 0; pass < kRows / kPassRows; ++pass) {
      Arch::copy_to_shared(tile.vecs + (first_row_ + pass * kPassRows) * Shared::kRowVecs, origin_,
                           offsets_[pass], step * kTileK);
    }
  }

 private:
  static constexpr int kWaveRows = Arch::kWave / Shared::kRowVecs, kPassRows = kWaves * kWaveRows;

  const char* origin_;
  int first_row_;
  uint32_t offsets_[kRows / kPassRows];
};

}  // namespace fp8
