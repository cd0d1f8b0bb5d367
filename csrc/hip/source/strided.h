// Fills a shared tile from an operand that runs along K, by way of registers.
#pragma once

#include "hip/source/passes.h"

namespace fp8 {

template <class Mma, class Convert, class Rows, int kTileK, int kThreads, int kHalfRows = kThreads>
class StridedSource : public TilePasses<Mma, Convert, Rows::kCount, kTileK, kThreads, kHalfRows> {
  using Base = TilePasses<Mma, Convert, Rows::kCount, kTileK, kThreads, kHalfRows>;
  using Base::kpack;
  static constexpr int kElements = kpack_of(Convert::kTarget);

 public:
  using Base::kPasses;
  using typename Base::Shared;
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
      const int row = rows.offset(Base::own_row(pass));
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
    if (step * kTileK + kpack() * kElements < k) load(step);
  }

  FP8_DEVICE void store_pass(Shared& tile, int pass) const {
    Base::store_kpack(tile, pass, convert_.convert(raw_[pass]));
  }

  FP8_DEVICE void store(Shared& tile) const {
    if constexpr (requires { requires Convert::kIsAny; }) {
      convert_.with_type([&](auto convert) {
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass)
          Base::store_kpack(tile, pass, convert(raw_[pass]));
      });
    } else {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) store_pass(tile, pass);
    }
  }

 private:
  static FP8_DEVICE int column(int k) { return kpack() * kElements < k ? kpack() * kElements : 0; }

  Convert convert_;
  const char* origin_;
  typename Convert::template GroupScales<kPasses> group_scales_;
  uint32_t offsets_[kPasses];
  typename Convert::Raw raw_[kPasses];
};

template <class Mma, class Convert, class Rows, int kTileK, int kThreads>
using PlainStridedSource = StridedSource<Mma, Convert, Rows, kTileK, kThreads>;

// The source of a in the tiled loops. A Math that has another specialises this.
template <class Math, class Rows, int kTileK, int kThreads>
struct SourceOfA
    : std::type_identity<
          StridedSource<typename Math::Mma, typename Math::A, Rows, kTileK, kThreads>> {};

}  // namespace fp8
