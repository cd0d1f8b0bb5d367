// Turns a wave's accumulators into a register tile of whole vectors.
//
// A matrix instruction deals a row's results to its lanes in short runs. But which column of the
// output a row of b's shared tile stands for is ours to choose, at no cost in the main loop. So
// b's rows are permuted as they are loaded, such that each lane ends up with consecutive columns.
#pragma once

#include "hip/arch/mma.h"
#include "hip/tile/vector_tile.h"

namespace fp8 {

// kTileRows rows of a wave. kWavesN waves lie side by side, and each has the same columns of every
// part.
template <class Mma, int kTileRows, int kWaveN, int kWavesN, int kParts,
          int kRowValues = kWaveN / Mma::kColumnLanes / kParts, int kWidth = lesser(kRowValues, 8)>
struct WaveLayout
    : VectorLayout<typename Mma::Arch, kParts, kTileRows / Mma::kM * Mma::kLaneRowsOut,
                   kRowValues / kWidth, kWidth, Mma::kColumnLanes> {
  static constexpr uint32_t kLanes = Mma::kColumnLanes, kRun = Mma::kColumnRun;
  static constexpr int kLaneStride = Mma::Arch::kWave / kLanes;
  static constexpr uint32_t kWaveColumns = kWaveN / kParts, kPartColumns = kWavesN * kWaveColumns;
  static constexpr uint32_t kMmaValues = Mma::kN / kLanes;  // A lane's, in a row of one MMA tile.

  static FP8_DEVICE int row_offset(uint32_t r) {
    return r / Mma::kLaneRowsOut * Mma::kM + Mma::out_row(0, r % Mma::kLaneRowsOut);
  }

  // The order of b's rows, for TileRows.
  static FP8_DEVICE uint32_t position(uint32_t row) {
    const uint32_t in_mma = row % Mma::kN, lane = in_mma / kRun % kLanes;
    const uint32_t index =
        row % kWaveN / Mma::kN * kMmaValues + in_mma / (kRun * kLanes) * kRun + in_mma % kRun;
    return index / kRowValues * kPartColumns + row / kWaveN * kWaveColumns + lane * kWidth +
           WaveLayout::column_offset(index % kRowValues);
  }

  static FP8_DEVICE uint32_t row_at(uint32_t position) {
    const uint32_t column = position % kWaveColumns;
    const uint32_t index = position / kPartColumns * kRowValues +
                           column / (kWidth * kLanes) * kWidth + column % kWidth;
    return position % kPartColumns / kWaveColumns * kWaveN + index / kMmaValues * Mma::kN +
           dealt_column<Mma>(column / kWidth % kLanes, index % kMmaValues);
  }

  template <class Accumulators>
  static FP8_DEVICE float value_of(const Accumulators& acc, int first_row, int i) {
    constexpr int kOutputs = WaveLayout::kOutputs, kLaneRows = Mma::kLaneRowsOut;
    const int row = i % kOutputs / kRowValues, index = i / kOutputs * kRowValues + i % kRowValues;
    return acc.at(first_row / Mma::kM + row / kLaneRows, index / kMmaValues,
                  index % kMmaValues * kLaneRows + row % kLaneRows);
  }
};

// A strip of a wave's rows.
template <class Mma, int kTileM, int kTileN, int kStripRows, int kWavesN, int kParts>
struct WaveTile : VectorTile<WaveLayout<Mma, kStripRows, kTileN / kWavesN, kWavesN, kParts>> {
  using Layout = WaveLayout<Mma, kStripRows, kTileN / kWavesN, kWavesN, kParts>;
  // Where the waves along N compare their maxima.
  using Maxima = uint32_t[kTileM][kWavesN];

  Maxima* maxima;

  // The strip starts at `first_row` and `first_column` of the shared tiles.
  FP8_DEVICE WaveTile(const Tile& tile, int n, int first_row, int first_column, int lane,
                      Maxima& shared_maxima)
      : maxima(&shared_maxima) {
    this->tile = tile;
    this->out_columns = uint32_t(n) / kParts;
    this->row = first_row + Mma::out_row(lane, 0);
    this->column = uint32_t(first_column) / kParts + column_lane<Mma>(lane) * Layout::kWidth;
  }

  template <class Accumulators>
  FP8_DEVICE void take(const Accumulators& acc, int strip) {
#pragma unroll
    for (int i = 0; i < WaveTile::kSize; ++i)
      this->value[i] = Layout::value_of(acc, strip * kStripRows, i);
  }

  FP8_DEVICE WaveTile& by_rows() { return *this; }

  template <int kBlock, int kCount>
  FP8_DEVICE void max_over_block(uint32_t (&amax)[kCount]) const {
    RegisterTile<Layout>::template max_over_block<kBlock>(amax);
    constexpr uint32_t kColumns = Layout::kWaveColumns, kBlockWaves = kBlock / kColumns;
    if constexpr (kBlockWaves > 1) {
      static_assert(kCount == Layout::kRows && kWavesN % kBlockWaves == 0);
      const uint32_t wave = this->column / kColumns;
#pragma unroll
      for (int r = 0; r < kCount; ++r) {
        if (this->column % kColumns == 0)
          (*maxima)[this->row + Layout::row_offset(r)][wave] = amax[r];
      }
      barrier();
#pragma unroll
      for (int r = 0; r < kCount; ++r) {
        const uint32_t* of_waves = (*maxima)[this->row + Layout::row_offset(r)];
#pragma unroll
        for (uint32_t i = 0; i < kBlockWaves; ++i)
          amax[r] = greater(amax[r], of_waves[wave / kBlockWaves * kBlockWaves + i]);
      }
    }
  }
};

}  // namespace fp8
