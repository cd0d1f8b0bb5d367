// Casts and quantises an input that runs down its columns, as training's backward products need.
// A thread transposes 8x8 elements in registers, so that loads and stores are both coalesced.
#pragma once

#include "hip/cast/kernel_base.h"

namespace fp8 {

constexpr int kTransposeTile = 128;

struct TransposingArguments : CastArguments {
  uint32_t across, down;  // These count blocks. Unless `gathers`, a block has one tile.
  bool gathers;           // This is the first of two passes for row scales, and writes `maxima`.
};

inline bool needs_transpose(const Cast& job) {
  return is_wide(job.in.type) && !job.seed && job.rows % kVectorWidth == 0 &&
         job.columns % kVectorWidth == 0 && job.in.transposed().rows_aligned(sizeof(Vec128)) &&
         job.out.rows_aligned(kVectorWidth) && !job.scale.varies_by_column();
}

template <class Arch, Type kFrom, Type kTo>
struct TransposingKernel : CastKernel<Arch> {
  using Arguments = TransposingArguments;
  static constexpr int kLanes = kTransposeTile / kVectorWidth, kThreads = kLanes * kLanes,
                       kResident = 2;
  static_assert(kLanes == Quantize::kRowMaxima, "Each lane of a row reads one of its maxima.");

  struct Tile8x8 {
    WideX8<kFrom> columns[kVectorWidth];

    FP8_DEVICE void load(const Cast& job, BatchIndex batch, int64_t row, int64_t column) {
      const char* first = job.in.address(batch, row, column);
#pragma unroll
      for (int j = 0; j < kVectorWidth; ++j) columns[j] = {};
      if (row >= job.rows || column >= job.columns) return;
#pragma unroll
      for (int j = 0; j < kVectorWidth; ++j)
        columns[j] = WideX8<kFrom>::load(first + j * job.in.column_stride * size_of(kFrom));
    }

    FP8_DEVICE FloatX8 row(int i) const {
      FloatX8 x;
#pragma unroll
      for (int j = 0; j < kVectorWidth; ++j) x.value[j] = columns[j].values().value[i];
      return x;
    }

    FP8_DEVICE void update_row_maxima(uint32_t (&amax)[kVectorWidth]) const {
      WideX8<kFrom> largest = {};
#pragma unroll
      for (int j = 0; j < kVectorWidth; ++j) largest.update_each_max(columns[j]);
#pragma unroll
      for (int i = 0; i < kVectorWidth; ++i)
        amax[i] = greater(amax[i], bits_of(largest.values().value[i]) & kMagnitudeMask);
    }
  };

  // A row is spread over `lanes` lanes. The eight rows are reduced together, so shuffles overlap.
  static FP8_DEVICE void reduce_rows(uint32_t (&amax)[kVectorWidth], int lanes) {
#pragma unroll 1
    for (int mask = 1; mask < lanes; mask *= 2) {
#pragma unroll
      for (int i = 0; i < kVectorWidth; ++i) amax[i] = greater(amax[i], shuffle_xor(amax[i], mask));
    }
  }

  // Extends each row's maximum from the thread's own elements to all that the row's scale covers.
  static FP8_DEVICE void reduce_to_scale_blocks(const Arguments& arguments,
                                                const uint32_t* gathered,
                                                uint32_t (&amax)[kVectorWidth]) {
    const Scaling scaling = arguments.job.scaling;
    if (scaling == Scaling::tensor || scaling == Scaling::block) {
      uint32_t largest = 0;
#pragma unroll
      for (int i = 0; i < kVectorWidth; ++i) largest = greater(largest, amax[i]);
#pragma unroll 1
      for (int i = threadIdx.x; i < arguments.maxima_count; i += kThreads)
        largest = greater(largest, arguments.maxima[i]);
      largest = group_max<Arch>(largest, kThreads);
#pragma unroll
      for (int i = 0; i < kVectorWidth; ++i) amax[i] = largest;
      return;
    }
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i) amax[i] = gathered ? gathered[i] : amax[i];
    reduce_rows(amax, scaling == Scaling::mx ? kMxBlock / kVectorWidth : kLanes);
  }

  static FP8_DEVICE void run(const Arguments& arguments) {
    const Quantize& job = arguments.job;
    // Neighbouring blocks read neighbouring memory.
    const uint32_t line = blockIdx.x / arguments.down, matrix = line / arguments.across;
    const uint32_t across = line % arguments.across, lane = threadIdx.x % kLanes;
    const BatchIndex batch = job.batch.locate(matrix);
    const int64_t row =
        int64_t(blockIdx.x % arguments.down) * kTransposeTile + threadIdx.x / kLanes * kVectorWidth;
    const int64_t column = int64_t(across) * kTransposeTile + lane * kVectorWidth;
    // The maxima of a row's parts are laid out as [matrix][row / 8][part][row % 8].
    const auto maxima_of = [&](int part) {
      return arguments.maxima + (matrix * job.rows + row) * kLanes + part * kVectorWidth;
    };
    wait_for_previous_kernel();
    launch_dependents();

    Tile8x8 tile;
    uint32_t amax[kVectorWidth] = {};
    int64_t next = column;
    do {
      tile.load(job, batch, row, next);
      tile.update_row_maxima(amax);
    } while (arguments.gathers && (next += kLanes * kTransposeTile) < job.columns);

    if (arguments.gathers) {
      reduce_rows(amax, kLanes);
#pragma unroll
      for (int i = 0; i < kVectorWidth; ++i) {
        if (lane == 0 && row < job.rows) maxima_of(across)[i] = amax[i];
      }
      return;
    }
    const bool given = arguments.source == ScaleSource::given;
    const bool gathered = arguments.source == ScaleSource::maxima && row < job.rows;
    if (!given) reduce_to_scale_blocks(arguments, gathered ? maxima_of(lane) : nullptr, amax);
    if (row >= job.rows || column >= job.columns) return;

    // A scale is written by the thread that has the first element that it covers.
    const bool first_column =
        !given && (job.scale.column_shift ? column & (job.block_columns() - 1) : column) == 0;
    const bool per_tensor = job.scaling == Scaling::tensor;
    char* out = job.out.address(batch, row, column);
    uint32_t inexact_rows = 0;
    float scales[kVectorWidth];
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i) {
      scales[i] = given ? job.scale.factor(batch, row + i, column, 1) : job.scale_for(amax[i]);
      if (first_column && (per_tensor ? matrix + row + i : (row + i) & (job.block_rows() - 1)) == 0)
        job.store_scale(job.scale.address(batch, row + i, column), scales[i]);
      const Divisor divisor(amax[i] || given ? scales[i] : 1);
      inexact_rows |= !divisor.is_exact_up_to(amax[i]) << i;
      store_narrowed<Arch, kTo, false>(job, tile.row(i), divisor, out + i * job.out.row_stride);
    }
    // Rows that the vector path could not do exactly are converted again, by the definition.
#pragma unroll 1
    for (int i = 0; inexact_rows >> i; ++i) {
#pragma unroll 1
      for (int j = 0; j < kVectorWidth * (inexact_rows >> i & 1); ++j)
        job.convert(batch, row + i, column + j, scales[0]);
      shift_down(scales);
    }
  }
};

}  // namespace fp8
