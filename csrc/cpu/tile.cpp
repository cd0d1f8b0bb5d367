#include "cpu/tile.h"

#include <algorithm>

#include "cpu/microkernel.h"

namespace fp8::cpu {
namespace {

constexpr int kStreamingRows = kTileRows * 2 / 3;

// For each block of K, the tile's rows of a are widened into L2, and b passes through L1.
class TileWorker {
 public:
  // The padding keeps rows out of each other's cache sets.
  static int stride_of(const Kernel& kernel) { return kernel.tile_k + 16; }

  TileWorker(const Kernel& kernel, const Tile& tile, float* scratch)
      : problem_(*tile.problem),
        tile_(tile),
        tile_k_(kernel.tile_k),
        stride_(stride_of(kernel)),
        sums_stride_(round_up(tile.columns, kTileColumns)),
        b_(scratch),
        a_(b_ + kTileColumns * stride_),
        sums_(a_ + tile.rows * stride_) {}

  void run() {
    std::fill_n(sums_, tile_.rows * sums_stride_, 0.f);
    for (int k = 0; k < problem_.k && !tile_.is_filler; k += tile_k_) {
      const int depth = lesser(tile_k_, problem_.k - k);
      for (int i = 0; i < tile_.rows; ++i) {
        read_scaled(problem_.a, problem_.scale_a, tile_.row + i, k, depth, a_ + i * stride_);
      }
      const bool streams = tile_.rows <= kStreamingRows && problem_.b.column_stride == 1;
      const int streamed = streams ? depth / kRun * kRun : 0;
      if (streamed > 0) stream(k, streamed);
      if (streamed < depth) multiply(k, streamed, depth - streamed);
    }
    finish();
  }

 private:
  // Columns past the edge repeat the last. Their sums are never stored.
  int b_row(int j) const { return tile_.column + lesser(j, tile_.columns - 1); }

  void read_scaled(const Matrix& matrix, const Matrix& scale, int row, int k, int depth,
                   float* values) const {
    read_row(matrix, tile_.batch, row, k, depth, values);
    if (!scale.column_stride) return;
    for_each_scale(scale, tile_.batch, row, k, depth, [=](int first, int end, float factor) {
      for (int i = first; i < end; ++i) values[i] *= factor;
    });
  }

  void multiply(int k, int skipped, int depth) {
    for (int j = 0; j < tile_.columns; j += kTileColumns) {
      for (int c = 0; c < kTileColumns; ++c) {
        read_scaled(problem_.b, problem_.scale_b, b_row(j + c), k + skipped, depth,
                    b_ + c * stride_);
        const char* next =
            problem_.b.address(tile_.batch, b_row(j + c + kTileColumns), k + skipped);
        const int bytes = problem_.b.column_stride == 1 ? depth * size_of(problem_.b.type) : 0;
        for (int line = 0; line < bytes; line += 64) __builtin_prefetch(next + line, 0, 2);
      }
      for (int i = 0; i < tile_.rows; i += kTileRows) {
        with_rows<kTileRows>(tile_.rows - i, [&]<int kRows>() {
          multiply_tile<kRows>(a_ + i * stride_ + skipped, b_, stride_, depth,
                               sums_ + i * sums_stride_ + j, sums_stride_);
        });
      }
    }
  }

  template <Type kType, int kRows, bool kScaled>
  void stream_as(int k, int depth) {
    const int span = kScaled ? 1 << problem_.scale_b.column_shift : depth;
    const int64_t ahead = kTileColumns * problem_.b.row_stride * size_of(kType);
    for (int j = 0; j < tile_.columns; j += kTileColumns) {
      const char* rows[kTileColumns];
      for (int c = 0; c < kTileColumns; ++c)
        rows[c] = problem_.b.address(tile_.batch, b_row(j + c), k);
      const auto scale = [&](int c, int first) {
        return problem_.scale_b.factor(tile_.batch, b_row(j + c), k + first, 1);
      };
      multiply_streaming<kType, kRows, kScaled>(a_, rows, stride_, depth, span, scale, ahead,
                                                sums_ + j, sums_stride_);
    }
  }

  void stream(int k, int depth) {
    with_type(problem_.b.type, [&]<Type kType>() {
      with_rows<kStreamingRows>(tile_.rows, [&]<int kRows>() {
        if (problem_.scale_b.column_stride) return stream_as<kType, kRows, true>(k, depth);
        stream_as<kType, kRows, false>(k, depth);
      });
    });
  }

  void finish() {
    float* factors = sums_ + tile_.rows * sums_stride_;
    float* biases = factors + sums_stride_;
    for (int j = 0; j < tile_.columns; ++j) {
      factors[j] = problem_.column_factor(tile_.batch, tile_.column + j);
      biases[j] = problem_.bias.factor(tile_.batch, 0, tile_.column + j, 0);
    }
    for (int i = 0; i < tile_.rows; ++i) {
      float* values = sums_ + i * sums_stride_;
      const int row = tile_.row + i, columns = tile_.is_filler ? 0 : tile_.columns;
      const float factor = problem_.row_factor(tile_.batch, row);
      for (int j = 0; j < columns; ++j) values[j] = values[j] * (factor * factors[j]) + biases[j];
      for (int j = 0; j < (problem_.has_extras() ? columns : 0); ++j) {
        values[j] = problem_.apply_extras(tile_.batch, row, tile_.column + j, values[j]);
      }
      write_row(problem_.out, tile_.batch, row, tile_.column, tile_.columns, values, true);
    }
  }

  const Problem& problem_;
  const Tile& tile_;
  const int tile_k_, stride_, sums_stride_;
  float *const b_, *const a_, *const sums_;
};

}  // namespace

int streaming_rows() { return kStreamingRows; }

size_t scratch_floats(const Kernel& kernel) {
  const size_t operands = size_t(kTileColumns + kernel.tile_m) * TileWorker::stride_of(kernel);
  return round_up(operands + (kernel.tile_m + 2) * kernel.tile_n, 16);
}

void compute_tile(const Kernel& kernel, const Tile& tile, float* scratch) {
  TileWorker(kernel, tile, scratch).run();
}

}  // namespace fp8::cpu
