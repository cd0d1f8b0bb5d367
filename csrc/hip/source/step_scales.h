// A wave's scales for one step of K at a time. They are loaded a step before they are used.
#pragma once

#include "hip/source/scales.h"

namespace fp8 {

// A step is made of spans of so many elements, each with its own scales. K is a BlockTile.
template <class K>
constexpr int kStepSpan = [] {
  constexpr int kSpan = lesser(K::kTileK, kScaleSpan<K::kScaling>);
  static_assert(kScaleBlock % kSpan == 0 && K::kTileK % kSpan == 0);
  static_assert(kSpan % kDepth<typename K::Mma> == 0, "One multiply must not straddle two scales.");
  return kSpan;
}();

// kRagged allows for a last step that runs past K.
template <class K, bool kRagged = true>
class StepScales
    : public LoopScales<typename K::Mma, K::kScaling, typename K::RowsA, typename K::RowsB> {
  using Mma = typename K::Mma;
  using Base = LoopScales<Mma, K::kScaling, typename K::RowsA, typename K::RowsB>;
  using Scales = typename K::Acc::Scales;
  using Base::a_, Base::b_;
  static constexpr bool kIsMx = K::kScaling == Scaling::mx;
  static constexpr bool kHasScales = K::kScaling != Scaling::row;
  static constexpr bool kClampsLanes = kIsMx && kRagged;  // Each has its own place along K.

 public:
  static constexpr int kSpan = kStepSpan<K>, kSpans = K::kTileK / kSpan;
  static_assert(!kIsMx || kSpan == kDepth<Mma>);

  FP8_DEVICE StepScales(const typename K::Arguments& arguments, BatchIndex batch,
                        const typename K::RowsA& rows_a, const typename K::RowsB& rows_b,
                        const typename K::Wave& wave)
      : Base(arguments, batch, rows_a, rows_b, wave.row, wave.column), lane_(wave.lane) {
    if constexpr (kHasScales) {
      const uint32_t ahead = kIsMx && !kRagged ? Mma::group(lane_) * kMxBlock : 0;
      offsets_.read(
          lane_, [&](int i) { return a_.offset(wave.row + i) + a_.along(ahead); },
          [&](int j) { return b_.offset(wave.column + j) + b_.along(ahead); });
    }
  }

  FP8_DEVICE void load(int step) {
    if constexpr (kHasScales) {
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

  // Makes the step that was loaded last the current one.
  FP8_DEVICE void begin() {
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      if constexpr (kHasScales) {
        current_[span].map(
            loaded_[span], [&](auto value) { return a_.or_one(value); },
            [&](auto value) { return b_.or_one(value); });
      }
    }
  }

  FP8_DEVICE Scales of_span(int span) const { return kHasScales ? current_[span] : Scales(); }

 private:
  int lane_;
  typename K::Acc::template ForScales<uint32_t> offsets_;
  Scales loaded_[kSpans], current_[kSpans];
};

// A lane needs a scale for each of its columns, which would take more loads than the operands do.
// So each lane loads the scale of one row or column of its wave, and the lanes exchange them.
template <class K>
  requires K::Acc::Scales::kPerColumn
class StepScales<K>
    : public LoopScales<typename K::Mma, K::kScaling, typename K::RowsA, typename K::RowsB> {
  using Base = LoopScales<typename K::Mma, K::kScaling, typename K::RowsA, typename K::RowsB>;
  using Base::a_, Base::b_;

 public:
  static constexpr int kSpan = kStepSpan<K>, kSpans = K::kTileK / kSpan;

  FP8_DEVICE StepScales(const typename K::Arguments& arguments, BatchIndex batch,
                        const typename K::RowsA& rows_a, const typename K::RowsB& rows_b,
                        const typename K::Wave& wave)
      : Base(arguments, batch, rows_a, rows_b, wave.row, wave.column),
        lane_(wave.lane),
        rows_(a_, wave.row, lane_),
        columns_(b_, wave.column, lane_) {}

  FP8_DEVICE void load(int step) {
    rows_.load(a_, step * K::kTileK, this->last_k_);
    columns_.load(b_, step * K::kTileK, this->last_k_);
  }

  FP8_DEVICE void begin() { rows_.begin(a_), columns_.begin(b_); }

  FP8_DEVICE auto of_span(int span) const {
    using Mma = typename K::Mma;
    typename K::Acc::Scales scales;
#pragma unroll
    for (int i = 0; i < K::Acc::kTilesM; ++i) {
#pragma unroll
      for (int r = 0; r < Mma::kLaneRowsOut; ++r)
        scales.a[i][r] = rows_.at(span, i * Mma::kM, Mma::out_row(lane_, r));
    }
#pragma unroll
    for (int j = 0; j < K::Acc::kTilesN; ++j) {
#pragma unroll
      for (int r = 0; r < Mma::kResults; ++r)
        scales.b[j][r] = columns_.at(span, j * Mma::kN, out_column<Mma>(lane_, r));
    }
    return scales;
  }

 private:
  template <int kRows>
  struct LaneScales {
    static constexpr int kWave = K::Arch::kWave, kCount = ceil_div(kRows, kWave);
    uint32_t offset[kCount], loaded[kSpans][kCount];
    float current[kSpans][kCount];

    FP8_DEVICE LaneScales(const auto& reader, int first, int lane) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        offset[i] = reader.offset(first + lesser(i * kWave + lane, kRows - 1));
    }

    // They stay as they are stored, since decoding them would wait for the loads.
    FP8_DEVICE void load(const auto& reader, int k, int last_k) {
      reader.with_storage([&]<class Stored>() {
#pragma unroll
        for (int span = 0; span < kSpans; ++span) {
          const char* column = reader.column(lesser(k + span * kSpan, last_k));
#pragma unroll
          for (int i = 0; i < kCount; ++i) {
            offset[i] = kept_narrow(offset[i]);
            loaded[span][i] = *reinterpret_cast<const Stored*>(column + offset[i]);
          }
        }
      });
    }

    FP8_DEVICE void begin(const auto& reader) {
#pragma unroll
      for (int i = 0; i < kSpans * kCount; ++i)
        current[i / kCount][i % kCount] = reader.decode(loaded[i / kCount][i % kCount]);
    }

    // `tile` is where an instruction's rows start, and so is the same for all lanes.
    FP8_DEVICE float at(int span, int tile, int row) const {
      return float_from(shuffle(bits_of(current[span][tile / kWave]), tile % kWave + row));
    }
  };

  int lane_;
  LaneScales<K::kWaveM> rows_;
  LaneScales<K::kWaveN> columns_;
};

}  // namespace fp8
