// Loads an operand's fragments straight from global memory, for a loop that uses each once.
#pragma once

#include "core/tile_rows.h"
#include "hip/source/conversion.h"

namespace fp8 {

// One lane's part of one operand: the kpacks of its rows, for one step of K at a time.
template <class Mma, class Convert, class Rows, bool kIsA, int kStepK>
class DirectSource {
  static constexpr int kTileRows = kIsA ? Mma::kM : Mma::kN, kTiles = Rows::kCount / kTileRows;
  static constexpr int kLaneRows = kIsA ? Mma::kLaneRowsA : Mma::kLaneRowsB;
  static constexpr int kLaneVecs = kLaneVecsOf<Mma, Convert::kTarget>;
  static constexpr int kElements = kpack_of(Convert::kTarget);
  static constexpr int kKPackStride = Mma::kGroups * kElements, kKPacks = kStepK / kKPackStride;
  static constexpr int kShift = Convert::kColumnShift;
  // b bypasses the cache if a load takes at least 64 bytes of each row.
  static constexpr bool kNontemporal = !kIsA && Mma::kGroups >= 4;

 public:
  // A round converts whole kpacks into the fragments of whole multiplies.
  static constexpr int kRoundKPacks = ceil_div(kLaneVecs, Convert::kVecs);
  static constexpr int kRounds = kKPacks / kRoundKPacks;
  static constexpr int kRoundSlices = kRoundKPacks * Convert::kVecs / kLaneVecs;
  using Fragments = Fragment<kLaneRows, kLaneVecs>[kTiles];

  struct Step {
    typename Convert::Raw raw[kTiles][kLaneRows][kKPacks];
  };

  FP8_DEVICE DirectSource(const typename Convert::Operand& matrix, BatchIndex batch,
                          const Rows& rows, int lane)
      : convert_(Convert::of(matrix)),
        column_(Mma::group(lane) * kElements),
        group_scales_(matrix, batch, rows.first, column_) {
    const char* origin = row_address(matrix, batch, rows.first, convert_.element_bytes());
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) {
        const int row = tile * kTileRows + (kIsA ? Mma::a_row(lane, i) : Mma::b_row(lane, i));
        const int64_t offset = rows.offset(row) * matrix.row_stride + (column_ >> kShift);
        rows_[tile][i] = origin + offset * convert_.element_bytes();
        group_scales_.place(tile * kLaneRows + i, rows.offset(row));
      }
    }
  }

  // Loads the step that starts `ahead` elements after `first_k`. That is a constant, so the steps
  // of a burst share their address arithmetic. With kWhole, all of it lies before `end_k`.
  template <bool kWhole>
  FP8_DEVICE void load(Step& step, int first_k, int ahead, int end_k) const {
    step = {};
#pragma unroll
    for (int kpack = 0; kpack < kKPacks; ++kpack) {
      const int k = ahead + kpack * kKPackStride;
      if (!kWhole && k >= end_k - first_k - column_) continue;
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
        for (int i = 0; i < kLaneRows; ++i) {
          const char* first =
              rows_[tile][i] + int64_t(first_k >> kShift) * convert_.element_bytes();
          step.raw[tile][i][kpack] = convert_.template load<kNontemporal>(
              first + (k >> kShift) * convert_.element_bytes());
          group_scales_.load(step.raw[tile][i][kpack], tile * kLaneRows + i, first_k + k);
        }
      }
    }
  }

  // `of_slice(s)` gives the fragments to fill for the round's s-th multiply.
  template <class OfSlice>
  FP8_DEVICE void convert(const Step& step, int round, OfSlice of_slice) const {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) {
#pragma unroll
        for (int kpack = 0; kpack < kRoundKPacks; ++kpack) {
          const auto converted = convert_.convert(step.raw[tile][i][round * kRoundKPacks + kpack]);
#pragma unroll
          for (int c = 0; c < Convert::kVecs; ++c) {
            const int vec = kpack * Convert::kVecs + c;
            of_slice(vec / kLaneVecs)[tile].vec[i][vec % kLaneVecs] = converted.vec[c];
          }
        }
      }
    }
  }

 private:
  Convert convert_;
  int column_;
  typename Convert::template GroupScales<kTiles * kLaneRows> group_scales_;
  const char* rows_[kTiles][kLaneRows];
};

}  // namespace fp8
