// A wave's scales for one step of K at a time. Block and MX scales are loaded a step before they
// are used. Fine ones are too many to hold, and are read as they are needed.
#pragma once

#include "hip/source/scales.h"

namespace fp8 {

// K is the kernel's BlockTile. kRagged allows for a last step that runs past K.
template <class K, bool kRagged = true>
class StepScales
    : public LoopScales<typename K::Mma, K::kScaling, typename K::RowsA, typename K::RowsB> {
  using Mma = typename K::Mma;
  using Base = LoopScales<Mma, K::kScaling, typename K::RowsA, typename K::RowsB>;
  using Scales = typename K::Acc::Scales;
  using Base::a_, Base::b_;
  static constexpr bool kIsMx = K::kScaling == Scaling::mx;
  static constexpr bool kLoadsAhead = kIsMx || K::kScaling == Scaling::block;
  static constexpr bool kClampsLanes = kIsMx && kRagged;  // Each has its own place along K.

 public:
  // A step has kSpans spans of kSpan elements, each with its own scales.
  static constexpr int kSpan = lesser(K::kTileK, kScaleSpan<K::kScaling>),
                       kSpans = K::kTileK / kSpan;
  static_assert(kSpan % kDepth<Mma> == 0, "One multiply must not straddle two scales.");
  static_assert(!kIsMx || kSpan == kDepth<Mma>);

  FP8_DEVICE StepScales(const typename K::Arguments& arguments, BatchIndex batch,
                        const typename K::RowsA& rows_a, const typename K::RowsB& rows_b,
                        const typename K::Wave& wave)
      : Base(arguments, batch, rows_a, rows_b, wave.row, wave.column), lane_(wave.lane) {
    if constexpr (kLoadsAhead) {
      const uint32_t ahead = kIsMx && !kRagged ? Mma::group(lane_) * kMxBlock : 0;
      offsets_.read(
          lane_, [&](int i) { return a_.offset(wave.row + i) + a_.along(ahead); },
          [&](int j) { return b_.offset(wave.column + j) + b_.along(ahead); });
    }
  }

  FP8_DEVICE void load(int step) {
    if constexpr (kLoadsAhead) {
#pragma unroll
      for (int span = 0; span < kSpans; ++span) {
        const int k = lesser(step * K::kTileK + span * kSpan, this->last_k_);
        const uint32_t ahead = kClampsLanes ? this->own_k(k, lane_) - k : 0;
        const auto from = [&](const auto& reader) {
          return [column = reader.column(k), along = reader.along(ahead)](uint32_t& offset) {
            if (!kClampsLanes) offset = kept_narrow(offset);
            return *reinterpret_cast<const std::conditional_t<kIsMx, uint8_t, float>*>(
                column + (offset + along));
          };
        };
        loaded_[span].map(offsets_, from(a_), from(b_));
      }
    }
  }

  // Makes `step`, which was loaded last, the current one.
  FP8_DEVICE void begin(int step) {
    step_ = step;
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      if constexpr (kLoadsAhead) {
        current_[span].map(
            loaded_[span], [&](auto value) { return a_.or_one(value); },
            [&](auto value) { return b_.or_one(value); });
      }
    }
  }

  FP8_DEVICE Scales of_span(int span) const {
    Scales scales = {};
    if constexpr (kLoadsAhead) return current_[span];
    this->read(scales, step_ * K::kTileK + span * kSpan, lane_);
    return scales;
  }

 private:
  int lane_, step_;
  typename K::Acc::template ForScales<uint32_t> offsets_;
  Scales loaded_[kSpans], current_[kSpans];
};

// A lane needs a scale for each of its columns, which would take more loads than the operands do.
// So each lane loads the scale of one row or column of its wave, and the lanes exchange them.
template <class K>
  requires(K::kScaling == Scaling::fine128)
class StepScales<K>
    : public LoopScales<typename K::Mma, K::kScaling, typename K::RowsA, typename K::RowsB> {
  using Base = LoopScales<typename K::Mma, K::kScaling, typename K::RowsA, typename K::RowsB>;
  using Base::a_, Base::b_;
  static constexpr int kWave = K::Arch::kWave;

  template <int kRows>
  struct LaneScales {
    static constexpr int kCount = ceil_div(kRows, kWave);
    uint32_t offset[kCount];
    float loaded[kCount], current[kCount];

    FP8_DEVICE LaneScales(const auto& reader, int first, int lane) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        offset[i] = reader.offset(first + lesser(i * kWave + lane, kRows - 1));
    }

    FP8_DEVICE void load(const char* column) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        offset[i] = kept_narrow(offset[i]);
        loaded[i] = *reinterpret_cast<const float*>(column + offset[i]);
      }
    }

    FP8_DEVICE void begin(const auto& reader) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) current[i] = reader.or_one(loaded[i]);
    }

    // `tile` is where an instruction's rows start, and so is the same for all lanes.
    FP8_DEVICE float at(int tile, int row) const {
      return float_from(shuffle(bits_of(current[tile / kWave]), tile % kWave + row));
    }
  };

 public:
  static constexpr int kSpans = 1;
  static_assert(kScaleBlock % K::kTileK == 0);

  FP8_DEVICE StepScales(const typename K::Arguments& arguments, BatchIndex batch,
                        const typename K::RowsA& rows_a, const typename K::RowsB& rows_b,
                        const typename K::Wave& wave)
      : Base(arguments, batch, rows_a, rows_b, wave.row, wave.column),
        lane_(wave.lane),
        rows_(a_, wave.row, lane_),
        columns_(b_, wave.column, lane_) {}

  FP8_DEVICE void load(int step) {
    const int k = lesser(step * K::kTileK, this->last_k_);
    rows_.load(a_.column(k)), columns_.load(b_.column(k));
  }

  FP8_DEVICE void begin(int) { rows_.begin(a_), columns_.begin(b_); }

  FP8_DEVICE auto of_span(int) const {
    using Mma = typename K::Mma;
    typename K::Acc::Scales scales;
#pragma unroll
    for (int i = 0; i < K::Acc::kTilesM; ++i) {
#pragma unroll
      for (int r = 0; r < Mma::kLaneRowsOut; ++r)
        scales.a[i][r] = rows_.at(i * Mma::kM, Mma::out_row(lane_, r));
    }
#pragma unroll
    for (int j = 0; j < K::Acc::kTilesN; ++j) {
#pragma unroll
      for (int r = 0; r < Mma::kResults; ++r)
        scales.b[j][r] = columns_.at(j * Mma::kN, out_column<Mma>(lane_, r));
    }
    return scales;
  }

 private:
  int lane_;
  LaneScales<K::kWaveM> rows_;
  LaneScales<K::kWaveN> columns_;
};

}  // namespace fp8
