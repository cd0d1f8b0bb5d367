// How a block's threads divide the filling of a shared tile. In a pass, each takes one kpack.
#pragma once

#include "hip/source/source.h"

namespace fp8 {

// With kHalfRows, the tile's rows are groups of twice that many. No pass then has rows from both
// the first halves of the groups and the second.
template <class Mma, class Convert, int kRows, int kTileK, int kThreads, int kHalfRows = kThreads>
class TilePasses {
  static constexpr int kRowKPacks = kTileK / kpack_of(Convert::kTarget);

 public:
  static constexpr int kPassRows = kThreads / kRowKPacks;
  static constexpr int kPasses = ceil_div(kRows, kPassRows);
  static constexpr int kRun = lesser(kHalfRows, kPassRows);  // Of consecutive rows in a pass.
  static_assert(kThreads % kRowKPacks == 0 && kRun % Mma::Arch::kSwizzlePeriod == 0);
  static_assert(kRun == kPassRows || (kPassRows % kRun == 0 && kRows % (2 * kPassRows) == 0));

  using Shared = SharedTile<Mma, kPasses * kPassRows, kTileK, Convert::kTarget>;
  static constexpr int kLoads = kPasses * Convert::kLoads, kStores = kPasses * Convert::kVecs;

 protected:
  static FP8_DEVICE int kpack() { return threadIdx.x % kRowKPacks; }
  static FP8_DEVICE int own_row(int pass) {
    return lesser(first_row(pass) + pass_row(), kRows - 1);
  }

  static FP8_DEVICE void store_kpack(Shared& tile, int pass,
                                     const typename Convert::Converted& converted) {
#pragma unroll
    for (int c = 0; c < Convert::kVecs; ++c) {
      store128(tile.at(first_row(pass), pass_row(), kpack() * Convert::kVecs + c),
               converted.vec[c]);
    }
  }

 private:
  static FP8_DEVICE int first_row(int pass) { return pass / 2 * 2 * kPassRows + pass % 2 * kRun; }
  static FP8_DEVICE int pass_row() {
    const uint32_t index = threadIdx.x % kThreads / kRowKPacks;
    return index + index / kRun * kRun;
  }
};

}  // namespace fp8
