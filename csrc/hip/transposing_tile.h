// Fills a shared tile from a b that runs along N, turning it in registers.
#pragma once

#include "hip/shared_tile.h"

namespace fp8 {

// Has the members of StagedTile. A thread takes one kpack of each of four consecutive rows.
template <class Mma, class Source, int kRows, int kTileK, int kThreads>
class TransposingTile {
  static constexpr int kRowKPacks = kTileK / kKPack, kFours = kRows / 4;
  // Neighbouring lanes take different kpacks, which spreads their stores over the banks.
  static constexpr int kAbreast = lesser(kRowKPacks, 4);
  static_assert(kFours * kRowKPacks <= kThreads);

 public:
  using Shared = SharedTile<Mma, kRows, kTileK>;
  static constexpr int kLoads = kKPack, kStores = 4 * Source::kVecs;

  static bool reaches(const Matrix&, int) { return true; }

  FP8_DEVICE TransposingTile(const Matrix& matrix, BatchIndex batch, int first_row, int row_end,
                             int k)
      : source_{matrix.type},
        origin_(matrix.address(batch, first_row, 0)),
        stride_(matrix.column_stride * source_.element_bytes()),
        offset_(lesser(row(), row_end - first_row - 4) * source_.element_bytes() +
                (kpack() * kKPack < k ? kpack() * kKPack : 0) * stride_) {}

  FP8_DEVICE void load(int step) {
    if (!has_work()) return;
    const char* origin = origin_ + int64_t(step) * kTileK * stride_;
    if (source_.element_bytes() == 1) {
#pragma unroll
      for (int k = 0; k < kKPack; ++k, origin += stride_)
        fours_[k].word[0] = *reinterpret_cast<const uint32_t*>(origin + offset_);
    } else {
#pragma unroll
      for (int k = 0; k < kKPack; ++k, origin += stride_)
        fours_[k] = *reinterpret_cast<const Vec64*>(origin + offset_);
    }
  }

  FP8_DEVICE void load_ragged(int step, int k) {
#pragma unroll
    for (int i = 0; i < kKPack; ++i) fours_[i] = {};
    if (step * kTileK + kpack() * kKPack < k) load(step);
  }

  FP8_DEVICE void store(Shared& tile) const {
    if (!has_work()) return;
    store_row<0>(tile), store_row<1>(tile), store_row<2>(tile), store_row<3>(tile);
  }

 private:
  static FP8_DEVICE bool has_work() { return threadIdx.x < kFours * kRowKPacks; }
  static FP8_DEVICE int row() { return threadIdx.x / kAbreast % kFours * 4; }
  static FP8_DEVICE int kpack() {
    return (threadIdx.x / (kAbreast * kFours) * kAbreast + threadIdx.x % kAbreast) % kRowKPacks;
  }

  template <int kRow>
  FP8_DEVICE void store_row(Shared& tile) const {
    typename Source::Raw raw = {};
    if (source_.element_bytes() == 1) {
      constexpr uint32_t kTwoRows = kRow < 2 ? 0x5140 : 0x7362;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        raw.vec[0].word[i] = halves<kRow % 2>(
            permute_bytes<kTwoRows>(fours_[4 * i].word[0], fours_[4 * i + 1].word[0]),
            permute_bytes<kTwoRows>(fours_[4 * i + 2].word[0], fours_[4 * i + 3].word[0]));
      }
    } else {
#pragma unroll
      for (int i = 0; i < 4 * Source::kLoads; ++i) {
        raw.vec[i / 4].word[i % 4] =
            halves<kRow % 2>(fours_[2 * i].word[kRow / 2], fours_[2 * i + 1].word[kRow / 2]);
      }
    }
    const auto converted = source_.convert(raw);
#pragma unroll
    for (int c = 0; c < Source::kVecs; ++c)
      store128(tile.at(0, row() + kRow, kpack() * Source::kVecs + c), converted.vec[c]);
  }

  template <bool kHigh>
  static FP8_DEVICE uint32_t halves(uint32_t x, uint32_t y) {
    return permute_bytes<kHigh ? 0x7632 : 0x5410>(x, y);
  }

  Source source_;
  const char* origin_;
  uint32_t stride_, offset_;
  Vec64 fours_[kKPack];  // For each k. Four bytes fill only the first word.
};

}  // namespace fp8
