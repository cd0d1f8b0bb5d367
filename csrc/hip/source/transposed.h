// Fills a shared tile from a b that runs along N, transposing it in registers.
#pragma once

#include "hip/source/source.h"

namespace fp8 {

// A thread takes one kpack of each of four consecutive rows.
template <class Mma, class Convert, class Rows, int kTileK, int kThreads>
class TransposedSource {
  static constexpr int kRows = Rows::kCount, kRowKPacks = kTileK / kKPack, kRowsX4 = kRows / 4;
  static_assert(Rows::kPartRows == kRows, "The second part of a gated b may not be aligned.");
  // Neighbouring lanes take different kpacks, which spreads their stores over the banks.
  static constexpr int kLanesAlongK = lesser(kRowKPacks, 4);
  static_assert(kRowsX4 * kRowKPacks <= kThreads);

 public:
  using Shared = SharedTile<Mma, kRows, kTileK>;
  static constexpr int kLoads = kKPack, kStores = 4 * Convert::kVecs;

  static constexpr Capabilities kCapabilities = {.supported = {Feature::ragged_k},
                                                 .required = {Feature::row_major_b}};

  static bool reaches(const Matrix&, int) { return true; }

  FP8_DEVICE TransposedSource(const Matrix& matrix, BatchIndex batch, const Rows& rows, int k)
      : convert_{matrix.type},
        origin_(matrix.address(batch, rows.first, 0)),
        stride_(matrix.column_stride * convert_.element_bytes()),
        offset_(lesser(row(), rows.last - 3) * convert_.element_bytes() +
                (kpack() * kKPack < k ? kpack() * kKPack : 0) * stride_) {}

  FP8_DEVICE void load(int step) {
    if (!has_work()) return;
    const char* origin = origin_ + int64_t(step) * kTileK * stride_;
    if (convert_.element_bytes() == 1) {
#pragma unroll
      for (int k = 0; k < kKPack; ++k, origin += stride_)
        raw_[k].word[0] = *reinterpret_cast<const uint32_t*>(origin + offset_);
    } else {
#pragma unroll
      for (int k = 0; k < kKPack; ++k, origin += stride_)
        raw_[k] = *reinterpret_cast<const Vec64*>(origin + offset_);
    }
  }

  FP8_DEVICE void load_ragged(int step, int k) {
#pragma unroll
    for (int i = 0; i < kKPack; ++i) raw_[i] = {};
    if (step * kTileK + kpack() * kKPack < k) load(step);
  }

  FP8_DEVICE void store(Shared& tile) const {
    if (!has_work()) return;
    store_row<0>(tile), store_row<1>(tile), store_row<2>(tile), store_row<3>(tile);
  }

 private:
  static FP8_DEVICE bool has_work() { return threadIdx.x < kRowsX4 * kRowKPacks; }
  static FP8_DEVICE int row() { return threadIdx.x / kLanesAlongK % kRowsX4 * 4; }
  static FP8_DEVICE int kpack() {
    return (threadIdx.x / (kLanesAlongK * kRowsX4) * kLanesAlongK + threadIdx.x % kLanesAlongK) %
           kRowKPacks;
  }

  template <int kRow>
  FP8_DEVICE void store_row(Shared& tile) const {
    typename Convert::Raw raw = {};
    if (convert_.element_bytes() == 1) {
      constexpr uint32_t kTwoRows = kRow < 2 ? 0x5140 : 0x7362;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        raw.vec[0].word[i] = halves<kRow % 2>(
            permute_bytes<kTwoRows>(raw_[4 * i].word[0], raw_[4 * i + 1].word[0]),
            permute_bytes<kTwoRows>(raw_[4 * i + 2].word[0], raw_[4 * i + 3].word[0]));
      }
    } else {
#pragma unroll
      for (int i = 0; i < 4 * Convert::kLoads; ++i) {
        raw.vec[i / 4].word[i % 4] =
            halves<kRow % 2>(raw_[2 * i].word[kRow / 2], raw_[2 * i + 1].word[kRow / 2]);
      }
    }
    const auto converted = convert_.convert(raw);
#pragma unroll
    for (int c = 0; c < Convert::kVecs; ++c)
      store128(tile.at(0, Rows::Order::row_at(row() + kRow), kpack() * Convert::kVecs + c),
               converted.vec[c]);
  }

  template <bool kHigh>
  static FP8_DEVICE uint32_t halves(uint32_t x, uint32_t y) {
    return permute_bytes<kHigh ? 0x7632 : 0x5410>(x, y);
  }

  Convert convert_;
  const char* origin_;
  uint32_t stride_, offset_;
  Vec64 raw_[kKPack];  // For each k. Four bytes fill only the first word.
};

}  // namespace fp8
