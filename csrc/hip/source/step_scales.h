// Loads a wave's block or MX scales a step before they are used, for the loops in which one scale
// lasts a whole step.
#pragma once

#include "hip/source/scales.h"

namespace fp8 {

// K is the kernel's BlockTile.
template <class K>
class StepScales {
  using Mma = typename K::Mma;
  using Scales = typename K::Acc::Scales;
  using ReaderA = ScaleReader<K::kScaling, typename K::RowsA>;
  using ReaderB = ScaleReader<K::kScaling, typename K::RowsB>;
  static constexpr bool kIsMx = K::kScaling == Scaling::mx, kReads = K::kScaling != Scaling::row;
  static_assert(K::kScaling != Scaling::fine && kScaleBlock % K::kTileK == 0);
  static_assert(!kIsMx || K::kTileK == kDepth<Mma>);

 public:
  static constexpr Capabilities kCapabilities = loop_capabilities(K::kScaling);

  static bool reaches(const Problem& problem) {
    return ReaderA::reaches(problem.a.scale, problem.m) &&
           ReaderB::reaches(problem.b.scale, problem.n);
  }

  FP8_DEVICE StepScales(const typename K::Arguments& arguments, BatchIndex batch,
                        const typename K::RowsA& rows_a, const typename K::RowsB& rows_b,
                        const typename K::Wave& wave)
      : a_(arguments.scale_a, arguments.a, batch, rows_a),
        b_(arguments.scale_b, arguments.b, batch, rows_b) {
    if constexpr (kReads) {
      // An MX instruction takes the scale of its g-th 32 elements from the lanes of group g.
      const int ahead = kIsMx ? Mma::group(wave.lane) : 0;
      offsets_.read(
          wave.lane, [&](int i) { return a_.offset(wave.row + i, ahead); },
          [&](int j) { return b_.offset(wave.column + j, ahead); });
    }
  }

  FP8_DEVICE void load(int step) {
    if constexpr (kReads) {
      const char *of_a = a_.column(step * K::kTileK), *of_b = b_.column(step * K::kTileK);
      const auto load_from = [](const char* column, uint32_t& offset) {
        offset = kept_narrow(offset);
        return *reinterpret_cast<const std::conditional_t<kIsMx, uint8_t, float>*>(column + offset);
      };
      loaded_.map(
          offsets_, [&](uint32_t& offset) { return load_from(of_a, offset); },
          [&](uint32_t& offset) { return load_from(of_b, offset); });
    }
  }

  FP8_DEVICE Scales loaded() const {
    if constexpr (K::kScaling != Scaling::block) return loaded_;
    Scales scales;
    scales.map(
        loaded_, [&](auto value) { return a_.or_one(value); },
        [&](auto value) { return b_.or_one(value); });
    return scales;
  }

 private:
  ReaderA a_;
  ReaderB b_;
  typename K::Acc::template ForScales<uint32_t> offsets_;
  Scales loaded_ = {};
};

}  // namespace fp8
