// Tiles in shared memory, and the registers through which they are filled.
#pragma once

#include "hip/operand.h"

namespace fp8 {

// Rows of vecs, swizzled so that neither filling them nor reading fragments has bank conflicts.
template <class Mma, int kRows, int kTileK>
struct SharedTile {
  static constexpr int kRowVecs = kTileK * size_of(Mma::kTypeA) / sizeof(Vec128);
  static_assert(kTileK % kDepth<Mma> == 0);

  Vec128 vecs[kRows * kRowVecs];

  static FP8_DEVICE int swizzled(int row, int vec) {
    return vec ^ Mma::Arch::template swizzle<kRowVecs>(row, vec);
  }

  // `aligned_row` is a multiple of the swizzle's period, so it becomes an instruction's offset.
  FP8_DEVICE Vec128* at(int aligned_row, int row, int vec) {
    return vecs + (row * kRowVecs + swizzled(row, vec)) + aligned_row * kRowVecs;
  }

  // Reads the fragments of the `slice`-th multiply of a step, from `first_row` on.
  template <bool kIsA, int kTiles, int kLaneRows>
  FP8_DEVICE void read(Fragment<kLaneRows, Mma::kLaneVecs> (&fragments)[kTiles], int first_row,
                       int slice, int lane) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) {
        const int row = kIsA ? Mma::a_row(lane, i) : Mma::b_row(lane, i);
#pragma unroll
        for (int c = 0; c < Mma::kLaneVecs; ++c) {
          const int vec = (slice * Mma::kLaneVecs + c) * Mma::kGroups + Mma::group(lane);
          fragments[tile].vec[i][c] =
              load128(at(first_row + tile * (kIsA ? Mma::kM : Mma::kN), row, vec));
        }
      }
    }
  }
};

// One thread's share of an operand's next tile. Rows past the edge repeat the last row: their
// results are never stored, so the loop needs no test for them.
template <class Mma, class Source, int kRows, int kTileK, int kThreads>
class StagedTile {
  static constexpr int kRowKPacks = kTileK / kKPack;
  static constexpr int kPassRows = kThreads / kRowKPacks;
  static constexpr int kPasses = ceil_div(kRows, kPassRows);
  static_assert(kThreads % kRowKPacks == 0 && kPassRows % Mma::Arch::kSwizzlePeriod == 0);

 public:
  using Shared = SharedTile<Mma, kPasses * kPassRows, kTileK>;
  static constexpr int kLoads = kPasses * Source::kLoads, kStores = kPasses * Source::kVecs;

  // Offsets within a tile have 32 bits.
  static bool reaches(const Matrix& matrix, int rows) {
    return (lesser(rows, kRows) - 1) * matrix.row_stride * size_of(matrix.type) < INT32_MAX;
  }

  FP8_DEVICE StagedTile(const Matrix& matrix, BatchIndex batch, int first_row, int row_end, int k)
      : source_{matrix.type}, origin_(matrix.address(batch, first_row, 0)) {
    const int column = kpack() * kKPack < k ? kpack() * kKPack : 0;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = lesser(pass * kPassRows + pass_row(), lesser(row_end - first_row, kRows) - 1);
      offsets_[pass] = (row * uint32_t(matrix.row_stride) + column) * source_.element_bytes();
    }
  }

  FP8_DEVICE void load(int step) {
    const char* origin = origin_ + int64_t(step) * (kTileK * source_.element_bytes());
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      // Widened here and not before the loop, an offset needs no addition to the scalar origin.
      offsets_[pass] = opaque(offsets_[pass]);
      raw_[pass] = source_.load(origin + offsets_[pass]);
    }
  }

  // For the step that may run past K.
  FP8_DEVICE void load_ragged(int step, int k) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) raw_[pass] = {};
    if (step * kTileK + kpack() * kKPack < k) load(step);
  }

  FP8_DEVICE void store(Shared& tile) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const auto converted = source_.convert(raw_[pass]);
#pragma unroll
      for (int c = 0; c < Source::kVecs; ++c) {
        store128(tile.at(pass * kPassRows, pass_row(), kpack() * Source::kVecs + c),
                 converted.vec[c]);
      }
    }
  }

 private:
  static FP8_DEVICE int kpack() { return threadIdx.x % kRowKPacks; }
  static FP8_DEVICE int pass_row() { return threadIdx.x / kRowKPacks; }

  Source source_;
  const char* origin_;
  uint32_t offsets_[kPasses];
  typename Source::Raw raw_[kPasses];
};

}  // namespace fp8
