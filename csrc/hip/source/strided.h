// Fills a shared tile from an operand that runs along K, by way of registers.
#pragma once

#include "hip/source/source.h"

namespace fp8 {

// With kHalves, the tile's rows are groups of twice that many. No pass then has rows from both the
// first halves of the groups and the second.
template <class Mma, class Convert, class Rows, int kTileK, int kThreads, int kHalves = kThreads>
class StridedSource {
  static constexpr int kRows = Rows::kCount;
  static constexpr int kRowKPacks = kTileK / kKPack;

 public:
  // In a pass, each thread takes one kpack.
  static constexpr int kPassRows = kThreads / kRowKPacks;
  static constexpr int kPasses = ceil_div(kRows, kPassRows);
  static constexpr int kRun = lesser(kHalves, kPassRows);  // Of consecutive rows in a pass.
  static_assert(kThreads % kRowKPacks == 0 && kRun % Mma::Arch::kSwizzlePeriod == 0);
  static_assert(kRun == kPassRows || (kPassRows % kRun == 0 && kRows % (2 * kPassRows) == 0));

  using Shared = SharedTile<Mma, kPasses * kPassRows, kTileK>;
  static constexpr int kLoads = kPasses * Convert::kLoads, kStores = kPasses * Convert::kVecs;

  static constexpr Capabilities kCapabilities = {.supported = {Feature::ragged_k}};

  // Offsets within a tile have 32 bits.
  static bool reaches(const Matrix& matrix, int rows) {
    return Rows::largest_offset(rows) * matrix.row_stride * size_of(matrix.type) < INT32_MAX;
  }

  FP8_DEVICE StridedSource(const typename Convert::Operand& matrix, BatchIndex batch,
                           const Rows& rows, int k)
      : convert_(Convert::of(matrix)),
        origin_(row_address(matrix, batch, rows.first, convert_.element_bytes())),
        group_scales_(matrix, batch, rows.first, column(k)) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = rows.offset(lesser(first_row(pass) + pass_row(), kRows - 1));
      offsets_[pass] = (row * uint32_t(matrix.row_stride) + (column(k) >> Convert::kColumnShift)) *
                       convert_.element_bytes();
      group_scales_.place(pass, row);
    }
  }

  FP8_DEVICE void load_pass(int step, int pass) {
    constexpr int kStep = kTileK >> Convert::kColumnShift;
    const char* origin = origin_ + int64_t(step) * (kStep * convert_.element_bytes());
    offsets_[pass] = kept_narrow(offsets_[pass]);
    raw_[pass] = convert_.load(origin + offsets_[pass]);
    group_scales_.load(raw_[pass], pass, step * kTileK);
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
      store128(tile.at(first_row(pass), pass_row(), kpack() * Convert::kVecs + c),
               converted.vec[c]);
    }
  }

  FP8_DEVICE void store(Shared& tile) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) store_pass(tile, pass);
  }

 private:
  static FP8_DEVICE int kpack() { return threadIdx.x % kRowKPacks; }
  static FP8_DEVICE int column(int k) { return kpack() * kKPack < k ? kpack() * kKPack : 0; }
  static FP8_DEVICE int first_row(int pass) { return pass / 2 * 2 * kPassRows + pass % 2 * kRun; }
  static FP8_DEVICE int pass_row() {
    const uint32_t index = threadIdx.x % kThreads / kRowKPacks;
    return index + index / kRun * kRun;
  }

  Convert convert_;
  const char* origin_;
  typename Convert::template GroupScales<kPasses> group_scales_;
  uint32_t offsets_[kPasses];
  typename Convert::Raw raw_[kPasses];
};

template <class Mma, class Convert, class Rows, int kTileK, int kThreads>
using PlainStridedSource = StridedSource<Mma, Convert, Rows, kTileK, kThreads>;

}  // namespace fp8
