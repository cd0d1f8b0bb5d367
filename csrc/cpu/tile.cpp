#include "cpu/tile.h"

#include <algorithm>
#include <cmath>

#include "cpu/epilogue.h"
#include "cpu/four_bit.h"
#include "cpu/microkernel.h"
#include "cpu/panel.h"
#include "cpu/patches.h"

namespace fp8::cpu {
namespace {

static_assert(kRun <= kMxBlock, "product_in_double reads whole runs into one block.");

// Scales up to this cannot take a sum of FP8 products beyond fp32, nor bring back much of one that
// a small scale has flushed. A tile that meets a larger one is computed again in double.
constexpr float kLargestPlainScale = 0x1p32f;

// For each block of K, the tile's rows of a are widened into L2, and b passes through L1.
class TileWorker {
 public:
  // The padding keeps rows out of each other's cache sets.
  static int stride_of(const Kernel& kernel) { return kernel.tile_k + 16; }

  TileWorker(const Kernel& kernel, const Problem& problem, const TileScheduler& scheduler,
             const Tile& tile, float* scratch)
      : problem_(problem),
        tile_(tile),
        rows_(lesser<int>(scheduler.tile_m.value, tile.row_end - tile.row)),
        first_output_(tile.column / problem.epilogue.parts()),
        outputs_(lesser(scheduler.tile_n, problem.n - tile.column) / problem.epilogue.parts()),
        part_columns_(round_up(outputs_, kTileColumns)),
        columns_(part_columns_ * problem.epilogue.parts()),
        first_k_(problem.k_offsets.data ? problem.k_offsets.start(tile.batch.inner) : 0),
        end_k_(problem.k_offsets.data ? problem.k_offsets.end(tile.batch.inner) : problem.k),
        tile_k_(kernel.tile_k),
        stride_(stride_of(kernel)),
        factors_(scratch),
        b_(factors_ + stride_),
        a_(b_ + kTileColumns * stride_),
        acc_(a_ + rows_ * stride_) {}

  void run() {
    std::fill_n(acc_, rows_ * columns_, 0.f);
    for (int k = first_k_; k < end_k_ && !tile_.is_padding; k += tile_k_) {
      const int depth = lesser(tile_k_, end_k_ - k);
      if (sums_integers_) {
        sum_integers(k, depth);
        continue;
      }
      for (int i = 0; i < rows_; ++i) {
        read_a(a_row(i), k, depth, a_ + i * stride_);
        apply(problem_.a.scale, a_row(i), k, depth, a_ + i * stride_);
      }
      // Both ways add in the same order, so a row's bits do not depend on the tile's height.
      can_stream(k, depth) ? stream(k, depth) : multiply(k, depth);
    }
    if (problem_.epilogue.out.type == Type::int32) return store_integers();
    for (int i = 0; i < (sums_integers_ ? rows_ * columns_ : 0); ++i)
      acc_[i] = load<int32_t>(acc_ + i);
    finish();
  }

 private:
  int a_row(int i) const {
    return problem_.gather.rows ? problem_.gather.rows[tile_.row + i] : tile_.row + i;
  }

  // Columns past the edge repeat the last. Their results are never stored.
  int b_row(int j) const {
    const bool is_up = problem_.epilogue.gated && j >= part_columns_;
    const int output = first_output_ + lesser(j - is_up * part_columns_, outputs_ - 1);
    return problem_.epilogue.interleaved ? 2 * output + is_up
                                         : is_up * problem_.out_columns() + output;
  }

  float noted(float scale) {
    has_large_scale_ |= std::abs(scale) > kLargestPlainScale;
    return scale;
  }

  void read_a(int row, int k, int depth, float* values) const {
    const Matrix& a = problem_.a.values;
    if (problem_.im2col) return read_patch(problem_, tile_.batch, row, k, depth, values);
    is_four_bit(a.type) ? read_e2m1_row(a, tile_.batch, row, k, depth, values)
                        : read_row(a, tile_.batch, row, k, depth, values);
  }

  void read_b(int row, int k, int depth, float* values) const {
    const Matrix& b = problem_.b.values;
    is_four_bit(b.type) ? read_four_bit_row(problem_, tile_.batch, row, k, depth, values)
                        : read_row(b, tile_.batch, row, k, depth, values);
  }

  void read_factors(const Matrix& scale, int row, int k, int depth, float* factors) {
    has_large_scale_ |= read_scales(scale, tile_.batch, row, k, depth, kLargestPlainScale, factors);
  }

  void apply(const Matrix& scale, int row, int k, int depth, float* values) {
    if (!scale.column_stride) return;
    read_factors(scale, row, k, depth, factors_);
    const int block = 1 << scale.column_shift;
    const float* next = factors_;
    for (int i = 0, boundary = block - (k & (block - 1)); i < depth; boundary += block) {
      const float factor = *next++;
      const int end = lesser(boundary, depth);
      for (; i + kRun <= end; i += kRun) {
        store(values + i, load<Floats>(values + i) * factor);
        store(values + i + kLanes, load<Floats>(values + i + kLanes) * factor);
      }
      for (; i < end; ++i) values[i] *= factor;
    }
  }

  // The codes of column j from k on, as a row. The columns must be asked for in order.
  Matrix codes_of_b(int j, int k, int depth) const {
    const Matrix& b = problem_.b.values;
    if (!turns_b_) {
      return {.data = b.address(tile_.batch, b_row(j), k),
              .column_stride = b.column_stride,
              .type = b.type};
    }
    thread_local Panel panel;
    if (j % Panel::kRows == 0) {
      const auto row_of = [&](int i) { return b_row(j + i); };
      panel.fill(b, tile_.batch, lesser(Panel::kRows, columns_ - j), row_of, k, depth);
    }
    return panel.row(j % Panel::kRows);
  }

  void prefetch_b(int j, int k, int depth) const {
    const Matrix& b = problem_.b.values;
    const char* next = b.address(tile_.batch, b_row(j), k);
    const int bytes = b.column_stride == 1 ? (depth >> b.column_shift) * size_of(b.type) : 0;
    for (int line = 0; line < bytes; line += 64) __builtin_prefetch(next + line, 0, 2);
  }

  void sum_integers(int k, int depth) {
    int16_t *a = reinterpret_cast<int16_t*>(a_), *b = reinterpret_cast<int16_t*>(b_);
    for (int i = 0; i < rows_; ++i)
      read_row(problem_.a.values, tile_.batch, a_row(i), k, depth, a + i * stride_);
    for (int j = 0; j < columns_; j += kTileColumns) {
      for (int c = 0; c < kTileColumns; ++c) {
        read_row(codes_of_b(j + c, k, depth), {}, 0, 0, depth, b + c * stride_);
        prefetch_b(j + c + kTileColumns, k, depth);
      }
      for (int i = 0; i < rows_; i += kTileRows) {
        with_rows<kTileRows>(rows_ - i, [&]<int kRows>() {
          multiply_integers<kRows>(a + i * stride_, b, stride_, depth, acc_ + i * columns_ + j,
                                   columns_);
        });
      }
    }
  }

  void store_integers() const {
    for (int i = 0; i < rows_; ++i) {
      for (int j = 0; j < outputs_; ++j) {
        store(problem_.epilogue.out.address(tile_.batch, tile_.row + i, first_output_ + j),
              load<int32_t>(acc_ + i * columns_ + j));
      }
    }
  }

  void multiply(int k, int depth) {
    for (int j = 0; j < columns_; j += kTileColumns) {
      for (int c = 0; c < kTileColumns; ++c) {
        float* values = b_ + c * stride_;
        turns_b_ ? read_row(codes_of_b(j + c, k, depth), {}, 0, 0, depth, values)
                 : read_b(b_row(j + c), k, depth, values);
        apply(problem_.b.scale, b_row(j + c), k, depth, values);
        prefetch_b(j + c + kTileColumns, k, depth);
      }
      for (int i = 0; i < rows_; i += kTileRows) {
        with_rows<kTileRows>(rows_ - i, [&]<int kRows>() {
          multiply_tile<kRows>(a_ + i * stride_, b_, stride_, depth, acc_ + i * columns_ + j,
                               columns_);
        });
      }
    }
  }

  template <Type kType, int kRows, bool kScaled>
  void stream_as(int k, int depth) {
    const int span = kScaled ? 1 << problem_.b.scale.column_shift : depth;
    const int64_t ahead = kTileColumns * problem_.b.values.row_stride * size_of(kType);
    for (int j = 0; j < columns_; j += kTileColumns) {
      const char* rows[kTileColumns];
      for (int c = 0; c < kTileColumns; ++c) {
        rows[c] = static_cast<const char*>(codes_of_b(j + c, k, depth).data);
        // No values of b are stored, so their rows are free for the scales.
        if (kScaled) read_factors(problem_.b.scale, b_row(j + c), k, depth, b_ + c * stride_);
      }
      multiply_streaming<kType, kRows, kScaled>(a_, rows, stride_, depth, span, b_, ahead, acc_ + j,
                                                columns_);
    }
  }

  void stream_four_bit(int k, int depth) {
    for (int j = 0; j < columns_; j += kTileColumns) {
      FourBitColumns b = {tile_.batch, k};
      for (int c = 0; c < kTileColumns; ++c) b.rows[c] = b_row(j + c);
      multiply_streaming_four_bit(problem_, b, a_, rows_, stride_, depth, acc_ + j, columns_);
    }
  }

  bool can_stream(int k, int depth) const {
    const auto& [values, scale] = problem_.b;
    if (rows_ > kStreamingRows || (values.column_stride != 1 && !turns_b_)) return false;
    if (is_four_bit(values.type)) return !scale.column_stride;
    if (depth % kRun || k % kScaleBlock) return false;
    bool defers_gain = false;
    with_type(values.type, [&]<Type kType>() { defers_gain = kGain<kType> != 1; });
    return !defers_gain || scale.column_stride || has_moderate_a(depth);
  }

  // Whether no sum of a's products with FP8 values can underflow or overflow. Only then does it
  // make no difference that streaming applies kGain to the sums rather than to b.
  bool has_moderate_a(int depth) const {
    int extremes = 0;
    for (int i = 0; i < rows_; ++i) {
      for (int k = 0; k < depth; ++k) {
        const float magnitude = std::abs(a_[i * stride_ + k]);
        extremes |= (magnitude != 0) & ((magnitude < 0x1p-86f) | (magnitude > 0x1p100f));
      }
    }
    return !extremes;
  }

  void stream(int k, int depth) {
    if (is_four_bit(problem_.b.values.type)) return stream_four_bit(k, depth);
    with_type(problem_.b.values.type, [&]<Type kType>() {
      with_rows<kStreamingRows>(rows_, [&]<int kRows>() {
        if (problem_.b.scale.column_stride) return stream_as<kType, kRows, true>(k, depth);
        stream_as<kType, kRows, false>(k, depth);
      });
    });
  }

  // One element of the product, with all its scales.
  double product_in_double(int row, int column) const {
    const Matrix &scale_a = problem_.a.scale, &scale_b = problem_.b.scale;
    double total = 0;
    for (int k = first_k_, depth; k < end_k_; k += depth) {
      depth = lesser(kMxBlock - k % kMxBlock, end_k_ - k);
      alignas(Floats) float of_a[kMxBlock], of_b[kMxBlock];
      read_a(row, k, depth, of_a);
      read_b(column, k, depth, of_b);
      double sum = 0;
      for (int i = 0; i < depth; ++i) sum += double(of_a[i]) * of_b[i];
      total +=
          sum * scale_a.factor(tile_.batch, row, k, 1) * scale_b.factor(tile_.batch, column, k, 1);
    }
    return total * problem_.epilogue.alpha;
  }

  void finish() {
    const Epilogue& epilogue = problem_.epilogue;
    float* scales = acc_ + rows_ * columns_;
    float* biases = scales + columns_;
    for (int j = 0; j < columns_; ++j) {
      scales[j] =
          noted(epilogue.alpha) * noted(epilogue_scale(problem_.b.scale, tile_.batch, b_row(j)));
      biases[j] = epilogue.bias.factor(tile_.batch, 0, b_row(j), 0);
    }
    for (int i = 0; i < rows_; ++i) {
      float* values = acc_ + i * columns_;
      const float scale_a = noted(epilogue_scale(problem_.a.scale, tile_.batch, a_row(i)));
      const int count = tile_.is_padding ? 0 : columns_;
      if (has_large_scale_) {
        for (int j = 0; j < count; ++j)
          values[j] = product_in_double(a_row(i), b_row(j)) + biases[j];
      } else {
        for (int j = 0; j < count; ++j)
          values[j] = apply_scales(values[j], scale_a, scales[j]) + biases[j];
      }
      finish_row(epilogue, {tile_.batch, tile_.row + i, first_output_, outputs_, values},
                 values + part_columns_);
    }
  }

  const Problem& problem_;
  const Tile& tile_;
  const int rows_, first_output_, outputs_;
  const int part_columns_, columns_;  // Of the accumulators, padded to whole microkernels.
  const int first_k_, end_k_, tile_k_, stride_;
  float* const factors_;  // One row's scales along a block of K.
  float *const b_, *const a_, *const acc_;
  const bool sums_integers_ = problem_.sums_integers();
  const bool turns_b_ = Panel::suits(problem_.b.values);
  bool has_large_scale_ = false;
};

}  // namespace

int streaming_rows() { return kStreamingRows; }

size_t scratch_floats(const Kernel& kernel) {
  const size_t operands = size_t(1 + kTileColumns + kernel.tile_m) * TileWorker::stride_of(kernel);
  const int columns = round_up(kernel.tile_n, 2 * kScaleBlock);  // Of a gated, quantising tile.
  return round_up(operands + (kernel.tile_m + 2) * columns, 16);
}

void compute_tile(const Kernel& kernel, const Problem& problem, const TileScheduler& scheduler,
                  const Tile& tile, float* scratch) {
  TileWorker(kernel, problem, scheduler, tile, scratch).run();
}

}  // namespace fp8::cpu
