// Reads block scales inside a main loop, straight into each lane's registers. Passing them through
// shared memory would leave room for one block on a compute unit where two fit now.
#pragma once

#include "hip/tile_order.h"

namespace fp8 {

// The elements of K that share a scale.
template <Scaling kScaling>
constexpr int kScaleSpan = kScaling == Scaling::fine ? kMxBlock : kScaleBlock;

template <class Mma, Scaling kScaling>
class LoopScales {
  // A scale that does not change along K reads as 1, since the epilogue applies it.
  class Reader {
   public:
    FP8_DEVICE Reader(const Matrix& scale, const Matrix& operand, BatchIndex batch, int first_row,
                      int row_end)
        : scale_(scale),
          first_row_(lesser(first_row, row_end - 1)),
          last_row_(row_end - 1),
          // Any readable address keeps a branch out of the loop.
          origin_(scale.column_stride ? scale.address(batch, first_row_, 0)
                                      : static_cast<char*>(operand.data)),
          row_stride_(scale.column_stride ? scale.row_stride : 0) {}

    FP8_DEVICE float read(int row, int k) const {
      const Type type = kScaling == Scaling::block ? Type::fp32
                        : kScaling == Scaling::mx  ? Type::e8m0
                                                   : scale_.type;
      if (kScaling == Scaling::fine) row = opaque(row);  // There are too many offsets to keep.
      const uint32_t down = (lesser(first_row_ + row, last_row_) >> scale_.row_shift) -
                            (first_row_ >> scale_.row_shift);
      const int along = k >> (kScaling == Scaling::block ? kScaleBlockShift : scale_.column_shift);
      const char* column = origin_ + along * scale_.column_stride * size_of(type);
      const float value =
          load_factor(column + down * row_stride_ * uint32_t(size_of(type)), 0, type);
      return scale_.column_stride ? value : 1;
    }

   private:
    const Matrix& scale_;
    int first_row_, last_row_;
    const char* origin_;
    uint32_t row_stride_;
  };

 public:
  // Offsets between a tile's rows have 32 bits.
  static bool reaches(const Problem& problem, int tile_m, int tile_n) {
    const auto fits = [](const Matrix& scale, int rows) {
      return !scale.column_stride || rows * scale.row_stride < INT32_MAX / 4;
    };
    return fits(problem.scale_a, lesser(problem.m, tile_m) - 1) &&
           fits(problem.scale_b, lesser(problem.n, tile_n) - 1);
  }

  // For the wave whose sums start at `row` and `column` of the tile.
  FP8_DEVICE LoopScales(const Problem& problem, const Tile& tile, int row, int column)
      : a_(problem.scale_a, problem.a, tile.batch, tile.row + row, tile.row_end),
        b_(problem.scale_b, problem.b, tile.batch, tile.column + column, problem.n),
        last_k_(problem.k - 1) {}

  // Fills an accumulator's `scales` for the span that starts at `k`.
  template <class Scales>
  FP8_DEVICE void read(Scales& scales, int k, int lane) const {
    if constexpr (kScaling != Scaling::row) {
      // An MX instruction takes the scale of its g-th 32 elements from the lanes of group g.
      k = lesser(k + (kScaling == Scaling::mx ? Mma::group(lane) * kMxBlock : 0), last_k_);
      scales.read(lane, [&](int i) { return a_.read(i, k); }, [&](int j) { return b_.read(j, k); });
    }
  }

 private:
  Reader a_, b_;
  int last_k_;
};

}  // namespace fp8
