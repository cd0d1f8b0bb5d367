// One wave's sums: a grid of matrix-instruction tiles.
#pragma once

#include "hip/arch/fragment.h"

namespace fp8 {

template <class Mma, int kRows, int kColumns, Scaling kScaling>
class Accumulator {
 public:
  static_assert(kRows % Mma::kM == 0 && kColumns % Mma::kN == 0);
  static constexpr int kTilesM = kRows / Mma::kM, kTilesN = kColumns / Mma::kN;
  // Scaled products are summed apart and then promoted, unless the instruction applies the scales.
  static constexpr bool kPromotes = kScaling == Scaling::block || kScaling == Scaling::fine;
  static_assert(kScaling != Scaling::block || kScaleBlock % kColumns == 0,
                "A wave's columns must share one scale of b.");

  // The operands of one `multiply`.
  struct Slice {
    FragmentA<Mma> a[kTilesM];
    FragmentB<Mma> b[kTilesN];
  };

  // The scales that a lane needs. They are read by functions of a row or a column in the wave.
  struct Scales {
    static constexpr bool kPerColumn = kScaling == Scaling::fine;
    float a[kTilesM][Mma::kLaneRowsOut];
    float b[kScaling == Scaling::block ? 1 : kTilesN][kPerColumn ? Mma::kResults : 1];

    template <class OfRow, class OfColumn>
    FP8_DEVICE void read(int lane, OfRow of_row, OfColumn of_column) {
#pragma unroll
      for (int i = 0; i < kTilesM; ++i) {
#pragma unroll
        for (int r = 0; r < Mma::kLaneRowsOut; ++r) {
          a[i][r] = of_row(i * Mma::kM + Mma::out_row(lane, r));
        }
      }
      if constexpr (kScaling == Scaling::block) {
        b[0][0] = of_column(0);
      } else {
#pragma unroll
        for (int j = 0; j < kTilesN; ++j) {
#pragma unroll
          for (int r = 0; r < (kPerColumn ? Mma::kResults : 1); ++r) {
            b[j][r] = of_column(j * Mma::kN +
                                (kPerColumn ? Mma::out_column(lane, r) : Mma::b_row(lane, 0)));
          }
        }
      }
    }
  };

  FP8_DEVICE void multiply(const Slice& slice, const Scales& scales) {
#pragma unroll
    for (int i = 0; i < kTilesM; ++i) {
#pragma unroll
      for (int j = 0; j < kTilesN; ++j) {
        if constexpr (kScaling == Scaling::mx) {
          Mma::multiply(slice.a[i], slice.b[j], sums_[i][j], encode_e8m0(scales.a[i][0]),
                        encode_e8m0(scales.b[j][0]));
        } else {
          Mma::multiply(slice.a[i], slice.b[j], kPromotes ? unscaled_[i][j] : sums_[i][j]);
        }
      }
    }
  }

  // Scales what has been multiplied since the last call, and adds it to the sums.
  FP8_DEVICE void promote(const Scales& scales) {
    if constexpr (kPromotes) {
#pragma unroll
      for (int i = 0; i < kTilesM; ++i) {
#pragma unroll
        for (int j = 0; j < kTilesN; ++j) {
#pragma unroll
          for (int r = 0; r < Mma::kResults; ++r) {
            const float of_b = Scales::kPerColumn ? scales.b[j][r] : scales.b[0][0];
            sums_[i][j][r] += unscaled_[i][j][r] * (scales.a[i][r % Mma::kLaneRowsOut] * of_b);
            unscaled_[i][j][r] = 0;
          }
        }
      }
    }
  }

  // Writes row `i` of the tiles to `rows`, which has Mma::kM rows of kStride floats.
  template <int kStride>
  FP8_DEVICE void write(int i, int lane, float* rows) const {
    // Registers cannot be indexed at run time, so this picks among copies of the stores.
#pragma unroll
    for (int candidate = 0; candidate < kTilesM; ++candidate) {
      if (candidate != i) continue;
#pragma unroll
      for (int j = 0; j < kTilesN; ++j) {
#pragma unroll
        for (int r = 0; r < Mma::kResults; ++r) {
          float sum = sums_[candidate][j][r];
          if constexpr (requires { Mma::total(sum); }) {
            sum = Mma::total(sum);
            if (Mma::group(lane) != 0) continue;
          }
          rows[Mma::out_row(lane, r) * kStride + j * Mma::kN + Mma::out_column(lane, r)] = sum;
        }
      }
    }
  }

 private:
  float sums_[kTilesM][kTilesN][Mma::kResults] = {};
  float unscaled_[kTilesM][kTilesN][Mma::kResults] = {};
};

}  // namespace fp8
