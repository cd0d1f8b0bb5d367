// Fills a shared tile with the patches of a convolution, which exist nowhere else.
#pragma once

#include "hip/source/strided.h"

namespace fp8 {

struct Im2colOperand : Matrix {
  Im2col im2col;
};

// A kpack lies within one tap, because a group's channels are a multiple of kKPack.
template <class Mma, class Convert, class Rows, int kTileK, int kThreads>
class Im2colSource : public TilePasses<Mma, Convert, Rows::kCount, kTileK, kThreads> {
  using Base = TilePasses<Mma, Convert, Rows::kCount, kTileK, kThreads>;

 public:
  using Base::kPasses;
  using typename Base::Shared;
  static constexpr Capabilities kCapabilities = {.supported = {Feature::ragged_k}};

  // A pixel's offset has 64 bits.
  static bool reaches(const Matrix&, int) { return true; }

  FP8_DEVICE Im2colSource(const Im2colOperand& operand, BatchIndex batch, const Rows& rows, int k)
      : convert_(Convert::of(operand)),
        im2col_(operand.im2col),
        origin_(row_address(operand, batch, 0, convert_.element_bytes())),
        pixel_bytes_(operand.row_stride * convert_.element_bytes()),
        k_(k) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      corners_[pass] = im2col_.window.corner(rows.first + rows.offset(Base::own_row(pass)));
  }

  // Padding loads the first pixel, and becomes zeros only as it is stored. So no load needs a
  // branch, or a wait.
  FP8_DEVICE void load_pass(int step, int pass) {
    const uint32_t column = step * kTileK + Base::kpack() * kKPack;
    const uint32_t tap = im2col_.channels.divide(column);
    const char* channel =
        origin_ + (column - tap * im2col_.channels.value) * convert_.element_bytes();
    const Place place = corners_[pass] + im2col_.window.offset(tap);
    exists_[pass] = im2col_.window.is_inside(place) & (column < k_);
    raw_[pass] = convert_.load(channel + uint64_t(exists_[pass] ? place.pixel : 0) * pixel_bytes_);
  }

  FP8_DEVICE void load(int step) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) load_pass(step, pass);
  }

  FP8_DEVICE void load_ragged(int step, int) { load(step); }

  FP8_DEVICE void store_pass(Shared& tile, int pass) const {
    typename Convert::Raw raw = raw_[pass];
#pragma unroll
    for (int i = 0; i < 4 * Convert::kLoads; ++i) {
      uint32_t& word = raw.vec[i / 4].word[i % 4];
      word = exists_[pass] ? word : 0;
    }
    Base::store_kpack(tile, pass, convert_.convert(raw));
  }

  FP8_DEVICE void store(Shared& tile) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) store_pass(tile, pass);
  }

 private:
  Convert convert_;
  Im2col im2col_;
  const char* origin_;
  uint32_t pixel_bytes_, k_;
  Place corners_[kPasses];
  bool exists_[kPasses];
  typename Convert::Raw raw_[kPasses];
};

// The same instruction and types, with an a that is read through a window.
template <class Plain>
struct Im2colMath : Plain {
  struct A : Plain::A {
    using Operand = Im2colOperand;
    static Operand operand_of(const fp8::Operand& operand, const Problem& problem) {
      return {operand.values, problem.im2col};
    }
  };
  static constexpr Capabilities kCapabilities =
      Plain::kCapabilities | Capabilities{.required = {Feature::im2col}};
};

template <class Plain, class Rows, int kTileK, int kThreads>
struct SourceOfA<Im2colMath<Plain>, Rows, kTileK, kThreads>
    : std::type_identity<
          Im2colSource<typename Plain::Mma, typename Plain::A, Rows, kTileK, kThreads>> {};

}  // namespace fp8
