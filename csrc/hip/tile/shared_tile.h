// An operand's tile in shared memory.
#pragma once

#include "hip/arch/mma.h"

namespace fp8 {

// Rows of 16-byte vectors, swizzled so that neither filling them nor reading fragments has bank
// conflicts.
template <class Mma, int kRows, int kTileK, Type kType = Mma::kTypeA>
struct SharedTile {
  static constexpr int kRowVecs = kTileK * width_of(kType) / 8 / sizeof(Vec128);
  static constexpr int kLaneVecs = kLaneVecsOf<Mma, kType>;
  static_assert(kTileK % kDepth<Mma> == 0);

  Vec128 vecs[kRows * kRowVecs];

  static FP8_DEVICE int swizzled(int row, int vec) {
    if constexpr (is_four_bit(kType) && kRowVecs == 4) {
      return vec ^ Mma::Arch::four_bit_swizzle(row);
    } else {
      return vec ^ Mma::Arch::template swizzle<kRowVecs>(row, vec);
    }
  }

  // `aligned_row` is a multiple of the swizzle's period, so it becomes an instruction's offset.
  FP8_DEVICE Vec128* at(int aligned_row, int row, int vec) {
    return vecs + (row * kRowVecs + swizzled(row, vec)) + aligned_row * kRowVecs;
  }

  // Reads the fragment of the `slice`-th multiply of a step that starts at `first_row`.
  template <bool kIsA, int kLaneRows>
  FP8_DEVICE void read(Fragment<kLaneRows, kLaneVecs>& fragment, int first_row, int slice,
                       int lane) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const int row = kIsA ? Mma::a_row(lane, i) : Mma::b_row(lane, i);
#pragma unroll
      for (int c = 0; c < kLaneVecs; ++c) {
        const int vec = (slice * kLaneVecs + c) * Mma::kGroups + Mma::group(lane);
        const Vec128* address = at(first_row, row, vec);
        fragment.vec[i][c] =
            Mma::Arch::kPinsSharedReads ? load128_shared(address) : load128(address);
      }
    }
  }

  template <bool kIsA, class Each, int kTiles>
  FP8_DEVICE void read(Each (&fragments)[kTiles], int first_row, int slice, int lane) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile)
      read<kIsA>(fragments[tile], first_row + tile * (kIsA ? Mma::kM : Mma::kN), slice, lane);
  }
};

}  // namespace fp8
