// The online softmax of a wave's rows, on the accumulators of its scores.
#pragma once

#include "hip/attention/sources.h"
#include "hip/tile/accumulators.h"
#include "hip/tile/packed.h"

namespace fp8 {

template <class Mma, int kRows, int kKeys>
class OnlineSoftmax {
 public:
  using Scores = Accumulators<Mma, kRows, kKeys, 1, Scaling::row>;
  static constexpr int kLaneRows = Scores::kTilesM * Mma::kLaneRowsOut;

  // A row's weights are exp(score - largest). Each of its lanes has a part of their total.
  struct Row {
    float scale, largest, total, decay;
    KeyRange visible;
  } rows[kLaneRows];

  // The wave's rows start at `first_row` of the tile. A sink is the first of a row's scores.
  FP8_DEVICE OnlineSoftmax(const Attention& job, const QueryTile& tile, int first_row, int lane,
                           bool takes_sinks)
      : first_row_(first_row), lane_(lane) {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const BatchIndex batch = job.batch_of(tile, tile_row(r));
      rows[r] = {.scale = job.softmax_scale *
                          job.q.scale.factor(batch, job.matrix_row(tile, tile_row(r)), 0, 1),
                 .largest = takes_sinks ? job.sink(batch.inner) : -__builtin_inff(),
                 .total = float(column_lane<Mma>(lane) == 0),
                 .visible = job.visible(tile, tile_row(r))};
    }
  }

  FP8_DEVICE int tile_row(int r) const {
    return first_row_ + r / Mma::kLaneRowsOut * Mma::kM +
           Mma::out_row(lane_, r % Mma::kLaneRowsOut);
  }

  // A lane's `index`-th value in row r of accumulators, and its column.
  template <class Acc>
  static FP8_DEVICE float value(const Acc& acc, int r, int index) {
    return acc.at(r / Mma::kLaneRowsOut, index / kTileValues,
                  index % kTileValues * Mma::kLaneRowsOut + r % Mma::kLaneRowsOut);
  }
  FP8_DEVICE int column(int index) const {
    return index / kTileValues * Mma::kN +
           dealt_column<Mma>(column_lane<Mma>(lane_), index % kTileValues);
  }

  // Writes a step's weights times the values' scales, for which bf16 has the range. They pass
  // through shared memory, as some instructions' results lie in other lanes than their operands.
  // What was summed before must then be multiplied by each row's `decay`.
  template <class Weights>
  FP8_DEVICE void update(const Attention& job, const Scores& scores, const KeyFactors<kKeys>& keys,
                         Weights& weights) {
    constexpr int kValues = kKeys / Mma::kColumnLanes, kWidth = lesser(kValues, 8);
    const int first = column_lane<Mma>(lane_) * kValues;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      Row& row = rows[r];
      float x[kValues], largest = row.largest;
#pragma unroll
      for (int i = 0; i < kValues; ++i)
        x[i] = apply_scales(value(scores, r, i), row.scale, keys.of_key[first + i]);
      if (job.soft_cap != 0) {
#pragma unroll
        for (float& score : x) score = job.capped<FastMath>(score);
      }
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        x[i] = row.visible.has(keys.position[first + i]) ? x[i] : -__builtin_inff();
        largest = fmaxf(largest, x[i]);
      }
      largest = over_row(largest, [](float a, float b) { return fmaxf(a, b); });
      const float shift = softmax_shift(largest);
      row.decay = exp(row.largest - shift), row.largest = largest, row.total *= row.decay;
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        const float weight = exp(x[i] - shift);
        row.total += weight;
        x[i] = weight == 0 ? 0 : weight * keys.of_value[first + i];
      }
#pragma unroll
      for (int i = 0; i < kValues; i += kWidth) {
        auto* vec = reinterpret_cast<uint16_t*>(weights.at(0, tile_row(r), (first + i) / 8));
        Packed<Type::bf16, kWidth>::template round<typename Mma::Arch>(x + i).store(vec +
                                                                                    first % 8);
      }
    }
  }

  FP8_DEVICE float total(int r) const {
    return over_row(rows[r].total, [](float a, float b) { return a + b; });
  }

  static FP8_DEVICE float exp(float x) { return FastMath::exp2(x * kLog2E); }

 private:
  static constexpr int kTileValues = Mma::kN / Mma::kColumnLanes;

  template <class Combine>
  static FP8_DEVICE float over_row(float x, Combine combine) {
#pragma unroll
    for (int mask = Mma::Arch::kWave / Mma::kColumnLanes; mask < Mma::Arch::kWave; mask *= 2)
      x = combine(x, float_from(shuffle_xor(bits_of(x), mask)));
    return x;
  }

  int first_row_, lane_;
};

}  // namespace fp8
