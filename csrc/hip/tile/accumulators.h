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
  static constexpr bool kPromotes = kScaling != Scaling::row && kScaling != Scaling::mx;
  static_assert(kScaling != Scaling::block || kScaleBlock % (kColumns / kParts) == 0,
                "Each part of a wave's columns must share one scale of b.");

  // The operands of one `multiply`.
  struct Slice {
    FragmentA<Mma> a[kTilesM];
    FragmentB<Mma> b[kTilesN];
  };

  // A T for each scale that a lane needs.
  template <class T>
  struct ForScales {
    static constexpr bool kPerColumn = kScaling == Scaling::fine || kScaling == Scaling::fine128;
    static constexpr int kOfB = kScaling == Scaling::block ? kParts : kTilesN;
    T a[kTilesM][Mma::kLaneRowsOut];
    T b[kOfB][kPerColumn ? Mma::kResults : 1];

    template <class From, class OfA, class OfB>
    FP8_DEVICE void map(From& from, OfA of_a, OfB of_b) {
      static_assert(!kPerColumn);
#pragma unroll
      for (int i = 0; i < kTilesM; ++i) {
#pragma unroll
        for (int r = 0; r < Mma::kLaneRowsOut; ++r) a[i][r] = of_a(from.a[i][r]);
      }
#pragma unroll
      for (int j = 0; j < kOfB; ++j) b[j][0] = of_b(from.b[j][0]);
    }

    // The functions take a row or a column of the wave's.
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

  // The instruction takes MX scales as they are stored.
  using Scales = ForScales<std::conditional_t<kScaling == Scaling::mx, uint32_t, float>>;

  // For the tile in row i and column j of the grid.
  FP8_DEVICE void multiply(int i, int j, const FragmentA<Mma>& a, const FragmentB<Mma>& b,
                           const Scales& scales) {
    if constexpr (kScaling == Scaling::mx) {
      Mma::multiply_scaled(a, b, acc_[i][j], scales.a[i][0], scales.b[j][0]);
    } else if constexpr (kPromotes) {
      Mma::multiply(a, b, unscaled_[i][j]);
    } else {
      Mma::multiply(a, b, acc_[i][j]);
    }
  }

  // Scales what has been multiplied since the last call, and adds it to the accumulators.
  FP8_DEVICE void promote(int i, int j, const Scales& scales) {
    if constexpr (kPromotes) {
#pragma unroll
      for (int r = 0; r < Mma::kResults; ++r) {
        const float of_b = Scales::kPerColumn ? scales.b[j][r] : scales.b[j * kParts / kTilesN][0];
        acc_[i][j][r] = Mma::Arch::beside_matrix_unit(
            acc_[i][j][r] +
            apply_scales(unscaled_[i][j][r], scales.a[i][r % Mma::kLaneRowsOut], of_b));
        unscaled_[i][j][r] = 0;
      }
    }
  }

  FP8_DEVICE void multiply(const Slice& slice, const Scales& scales) {
#pragma unroll
    for (int i = 0; i < kTilesM; ++i) {
#pragma unroll
      for (int j = 0; j < kTilesN; ++j) multiply(i, j, slice.a[i], slice.b[j], scales);
    }
  }

  FP8_DEVICE void promote(const Scales& scales) {
#pragma unroll
    for (int i = 0; i < kTilesM; ++i) {
#pragma unroll
      for (int j = 0; j < kTilesN; ++j) promote(i, j, scales);
    }
  }

  // For a slice that is a whole span of its scales. Promotion lags by two tiles, so that it never
  // waits for the matrix unit and holds few registers.
  FP8_DEVICE void multiply_span(const Slice& slice, const Scales& scales) {
    constexpr int kTiles = kTilesM * kTilesN, kLag = 2;
    unrolled<kTiles + kLag>([&](auto t) {
      constexpr int i = t / kTilesN, j = t % kTilesN;
      if constexpr (t < kTiles) multiply(i, j, slice.a[i], slice.b[j], scales);
      if (kPromotes) scheduling_barrier();
      if constexpr (t >= kLag) promote((t - kLag) / kTilesN, (t - kLag) % kTilesN, scales);
      if (kPromotes) scheduling_barrier();
    });
  }

  // `factor(r)` is for the lane's r-th row.
  template <class Factor>
  FP8_DEVICE void scale_rows(Factor factor) {
#pragma unroll
    for (int i = 0; i < kTilesM * kTilesN; ++i) {
#pragma unroll
      for (int r = 0; r < Mma::kResults; ++r)
        acc_[i / kTilesN][i % kTilesN][r] *=
            factor(i / kTilesN * Mma::kLaneRowsOut + r % Mma::kLaneRowsOut);
    }
  }

  // Result r of the tile in row i and column j of the grid. An integer comes as its bits.
  FP8_DEVICE float at(int i, int j, int r) const { return bit_cast<float>(acc_[i][j][r]); }

 private:
  using Accumulator = typename Mma::Accumulator;

  std::conditional_t<kPromotes, float, Accumulator> acc_[kTilesM][kTilesN][Mma::kResults] = {};
  Accumulator unscaled_[kTilesM][kTilesN][Mma::kResults] = {};
};

}  // namespace fp8
