// Sends one wave's sums to the epilogue by way of shared memory, so that stores are coalesced
// whatever the matrix instruction's layout.
#pragma once

#include "hip/split_k.h"

namespace fp8 {

template <class Mma, int kColumns>
struct WaveOutput {
  static constexpr int kWave = Mma::Arch::kWave;
  static constexpr int kRowLanes = kColumns / 4;
  static constexpr int kStride = kColumns + 4;  // The padding staggers the rows over the banks.
  static_assert(kWave % kRowLanes == 0);

  alignas(16) float rows[Mma::kM * kStride];

  template <class Sums>
  FP8_DEVICE void deliver(const GemmArguments& arguments, const Tile& tile, const Sums& sums,
                          int first_row, int first_column, int lane) {
    const Problem& problem = arguments.problem;
    const int offset = lane % kRowLanes * 4, column = first_column + offset;
    const Columns columns = Columns::load(problem, tile.batch, column);
#pragma unroll 1
    for (int i = 0; i < Sums::kTilesM; ++i, first_row += Mma::kM) {
      // One load for the tile's rows, passed on by shuffles, instead of one wait for each row.
      const float factor =
          problem.row_factor(tile.batch, lesser(first_row + lane % Mma::kM, tile.row_end - 1));
      sums.template write<kStride>(i, lane, rows);
      wave_barrier();
#pragma unroll 1
      for (int base = 0; base < Mma::kM; base += kWave / kRowLanes) {
        const int row = base + lane / kRowLanes;
        const float row_factor = float_from(shuffle_xor(bits_of(factor), lane ^ row));
        if (row < Mma::kM && arguments.contains(tile, first_row + row, column)) {
          const auto four = bit_cast<Float4>(load128(rows + row * kStride + offset));
          arguments.deliver(tile, first_row + row, column, four, row_factor, columns);
        }
      }
      wave_barrier();
    }
  }
};

}  // namespace fp8
