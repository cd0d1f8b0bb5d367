// Loads a tile's factors with a few threads. TileFactors::Loader, which is for many, works out each
// entry's address and type apart, which takes about 55 instructions for each.
#pragma once

#include "hip/tile/register_tile.h"
#include "hopper/layout.h"

namespace fp8::hopper {

// One thread's share of a factor for each of kLength rows or columns.
template <int kLength, int kThreads>
class FactorLine {
 public:
  // `index_at(position)` must be within the matrix for any position below kLength.
  template <class IndexAt>
  FP8_DEVICE void load(const Matrix& matrix, bool is_used, float otherwise, uint32_t thread,
                       IndexAt index_at) {
    for (float& value : values_) value = otherwise;
    if (!is_used || !matrix.data || (kLength < kThreads && thread >= kLength)) return;
    int64_t index[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      index[i] = index_at(lesser<uint32_t>(i * kThreads + thread, kLength - 1));
    if (__builtin_expect(matrix.type != Type::e8m0, true))
      return load_floats(matrix, index, values_);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values_[i] = load_factor(matrix.data, index[i], Type::e8m0);
  }

  FP8_DEVICE void store(float (&line)[kLength], uint32_t thread, float factor = 1) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if ((i + 1) * kThreads <= kLength || i * kThreads + thread < kLength)
        line[i * kThreads + thread] = factor * values_[i];
    }
  }

 private:
  static constexpr int kCount = ceil_div(kLength, kThreads);
  float values_[kCount] = {};
};

template <class L, int kThreads>
class FactorLoader {
 public:
  FP8_DEVICE FactorLoader(const typename L::Params& params, uint32_t thread)
      : params_(params), thread_(thread) {}

  // A padding tile gets zeros, and the main loop applies a scale that changes along K.
  FP8_DEVICE void load(const Tile& tile) {
    const auto of_b = params_.template rows_b<typename L::RowsB>(tile);
    const auto column_at = [&](uint32_t position) { return of_b.first + of_b.offset_at(position); };
    const auto load_scales = [&](auto& line, const Matrix& scale, auto row_at) {
      line.load(scale, !tile.is_padding && !scale.column_stride, tile.is_padding ? 0.f : 1.f,
                thread_,
                [&](uint32_t position) { return scale.index(tile.batch, row_at(position), 0); });
    };
    load_scales(columns_, params_.scale_b, column_at);
    load_scales(rows_, params_.scale_a, [&](uint32_t position) {
      return params_.addressing.row_of_a(lesser<int>(tile.row + position, params_.scheduler.m - 1));
    });
    if constexpr (L::Factors::kHasBias) {
      const Matrix& bias = params_.epilogue.bias;
      biases_.load(bias, !tile.is_padding, 0, thread_, [&](uint32_t position) {
        return bias.index(tile.batch, 0, column_at(position));
      });
    }
    constant_ = params_.epilogue.load_constant();
  }

  FP8_DEVICE void store(typename L::Factors& factors) const {
    columns_.store(factors.column, thread_, params_.epilogue.alpha);
    rows_.store(factors.row, thread_);
    if constexpr (L::Factors::kHasBias) biases_.store(factors.bias, thread_);
    if (thread_ == 0) factors.constant = constant_;
  }

 private:
  const typename L::Params& params_;
  uint32_t thread_;
  FactorLine<L::kTileN, kThreads> columns_, biases_;
  FactorLine<L::kTileM, kThreads> rows_;
  float constant_ = 0;
};

}  // namespace fp8::hopper
