// Fills a shared tile from an operand that runs along K, by way of registers.
#pragma once

#include "hip/source/source.h"

namespace fp8 {

template <class Mma, class Convert, class Rows, int kTileK, int kThreads>
class StridedSource {
  static constexpr int kRows = Rows::kCount;
  static constexpr int kRowKPacks = kTileK / kKPack;

 public:
  // In a pass, each thread takes one kpack.
  static constexpr int kPassRows = kThreads / kRowKPacks;
  static constexpr int kPasses = ceil_div(kRows, kPassRows);
  static_assert(kThreads % kRowKPacks == 0 && kPassRows % Mma::Arch::kSwizzlePeriod == 0);

  using Shared = SharedTile<Mma, kPasses * kPassRows, kTileK>;
  static constexpr int kLoads = kPasses * Convert::kLoads, kStores = kPasses * Convert::kVecs;

  static constexpr Capabilities kCapabilities = {.supported = {Feature::ragged_k}};

  // Offsets within a tile have 32 bits.
  static bool reaches(const Matrix& matrix, int rows) {
    return Rows::largest_offset(rows) * matrix.row_stride * size_of(matrix.type) < INT32_MAX;
  }

  FP8_DEVICE StridedSource(const Matrix& matrix, BatchIndex batch, const Rows& rows, int k)
      : convert_{matrix.type}, origin_(matrix.address(batch, rows.first, 0)) {
    const int column = kpack() * kKPack < k ? kpack() * kKPack : 0;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = rows.offset(lesser(pass * kPassRows + pass_row(), kRows - 1));
      offsets_[pass] = (row * uint32_t(matrix.row_stride) + column) * convert_.element_bytes();
    }
  }

  FP8_DEVICE void load_pass(int step, int pass) {
    const char* origin = origin_ + int64_t(step) * (kTileK * convert_.element_bytes());
    offsets_[pass] = kept_narrow(offsets_[pass]);
    raw_[pass] = convert_.load(origin + offsets_[pass]);
  }

  FP8_DEVICE void load(int step) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) load_pass(step, pass);
  }

  FP8_DEVICE void load_ragged(int step, int k) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) raw_[pass] = {};
    if (step * kTileK + kpack() * kKPack < k) load(step);
  }

  FP8_DEVICE void store_pass(Shared& tile, int pass) const {
    const auto converted = convert_.convert(raw_[pass]);
#pragma unroll
    for (int c = 0; c < Convert::kVecs; ++c) {
      store128(tile.at(pass * kPassRows, pass_row(), kpack() * Convert::kVecs + c),
               converted.vec[c]);
    }
  }

  FP8_DEVICE void store(Shared& tile) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) store_pass(tile, pass);
  }

 private:
  static FP8_DEVICE int kpack() { return threadIdx.x % kRowKPacks; }
  static FP8_DEVICE int pass_row() { return threadIdx.x % kThreads / kRowKPacks; }

  Convert convert_;
  const char* origin_;
  uint32_t offsets_[kPasses];
  typename Convert::Raw raw_[kPasses];
};

}  // namespace fp8
