// One wave's accumulators: a grid of matrix-instruction tiles.
#pragma once

#include "hip/arch/mma.h"

namespace fp8 {

// The columns are kParts equal parts, which lie apart in b.
template <concepts::Mma Mma, int kRows, int kColumns, int kParts, Scaling kScaling>
class Accumulators {
 public:
  static constexpr int kTilesM = kRows / Mma::kM, kTilesN = kColumns / Mma::kN;
  static_assert(kRows % Mma::kM == 0 && kColumns % (Mma::kN * kParts) == 0);
  // Products are accumulated apart and then promoted, unless the instruction applies the scales.
  static constexpr bool kPromotes = kScaling == Scaling::block || kScaling == Scaling::fine;
  static_assert(kScaling != Scaling::block || kScaleBlock % (kColumns / kParts) == 0,
                "Each part of a wave's columns must share one scale of b.");

  // The operands of one `multiply`.
  struct Slice {
    FragmentA<Mma> a[kTilesM];
    FragmentB<Mma> b[kTilesN];
  };

  // The scales that a lane needs. They are read by functions of a row or a column in the wave.
  struct Scales {
    static constexpr bool kPerColumn = kScaling == Scaling::fine;
    float a[kTilesM][Mma::kLaneRowsOut];
    float b[kScaling == Scaling::block ? kParts : kTilesN][kPerColumn ? Mma::kResults : 1];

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
#pragma unroll
        for (int part = 0; part < kParts; ++part) b[part][0] = of_column(part * kColumns / kParts);
      } else {
#pragma unroll
        for (int j = 0; j < kTilesN; ++j) {
#pragma unroll
          for (int r = 0; r < (kPerColumn ? Mma::kResults : 1); ++r) {
            b[j][r] = of_column(j * Mma::kN +
                                (kPerColumn ? out_column<Mma>(lane, r) : Mma::b_row(lane, 0)));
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
          Mma::multiply(slice.a[i], slice.b[j], acc_[i][j], encode_e8m0(scales.a[i][0]),
                        encode_e8m0(scales.b[j][0]));
        } else if constexpr (kPromotes) {
          Mma::multiply(slice.a[i], slice.b[j], unscaled_[i][j]);
        } else {
          Mma::multiply(slice.a[i], slice.b[j], acc_[i][j]);
        }
      }
    }
  }

  // Scales what has been multiplied since the last call, and adds it to the accumulators.
  FP8_DEVICE void promote(const Scales& scales) {
    if constexpr (kPromotes) {
#pragma unroll
      for (int i = 0; i < kTilesM; ++i) {
#pragma unroll
        for (int j = 0; j < kTilesN; ++j) {
#pragma unroll
          for (int r = 0; r < Mma::kResults; ++r) {
            const float of_b =
                Scales::kPerColumn ? scales.b[j][r] : scales.b[j * kParts / kTilesN][0];
            acc_[i][j][r] +=
                apply_scales(unscaled_[i][j][r], scales.a[i][r % Mma::kLaneRowsOut], of_b);
            unscaled_[i][j][r] = 0;
          }
        }
      }
    }
  }

  // Result r of the tile in row i and column j of the grid.
  FP8_DEVICE float at(int i, int j, int r) const { return acc_[i][j][r]; }

 private:
  using Accumulator = typename Mma::Accumulator;

  std::conditional_t<kPromotes, float, Accumulator> acc_[kTilesM][kTilesN][Mma::kResults] = {};
  Accumulator unscaled_[kTilesM][kTilesN][Mma::kResults] = {};
};

}  // namespace fp8
