// Casts and quantises an input that runs down its columns, as training's backward products need.
// A thread turns a square of 8x8 in registers, so that loads and stores both run along memory.
#pragma once

#include "hip/cast/cast_base.h"

namespace fp8 {

constexpr int kTurnTile = 128;

struct TransposingArguments : CastArguments {
  uint32_t across, down;  // Blocks. There are as many across as tiles, unless `gathers`.
  bool gathers;           // This is the first of two passes for row scales, and writes `maxima`.
};

inline bool turns_squares(const Cast& job) {
  return is_wide(job.in.type) && !job.seed && job.rows % kOctet == 0 && job.columns % kOctet == 0 &&
         job.in.transposed().rows_aligned(sizeof(Vec128)) && job.out.rows_aligned(kOctet) &&
         !job.scale.varies_by_column();
}

template <class Arch, Type kFrom, Type kTo>
struct TransposingKernel : CastKernel<Arch> {
  using Arguments = TransposingArguments;
  static constexpr int kLanes = kTurnTile / kOctet, kThreads = kLanes * kLanes, kResident = 2;
  static_assert(kLanes == Quantize::kRowMaxima, "Each lane of a row reads one of its maxima.");

  struct Square {
    Octet<kFrom> columns[kOctet];

    FP8_DEVICE void load(const Cast& job, BatchIndex batch, int64_t row, int64_t column) {
      const char* first = job.in.address(batch, row, column);
#pragma unroll
      for (int j = 0; j < kOctet; ++j) columns[j] = {};
      if (row >= job.rows || column >= job.columns) return;
#pragma unroll
      for (int j = 0; j < kOctet; ++j)
        columns[j] = Octet<kFrom>::load(first + j * job.in.column_stride * size_of(kFrom));
    }

    FP8_DEVICE Values row(int i) const {
      Values x;
#pragma unroll
      for (int j = 0; j < kOctet; ++j) x.value[j] = columns[j].values().value[i];
      return x;
    }

    // Raises each row's largest magnitude.
    FP8_DEVICE void raise(uint32_t (&amax)[kOctet]) const {
      Octet<kFrom> largest = {};
#pragma unroll
      for (int j = 0; j < kOctet; ++j) largest.raise_each(columns[j]);
#pragma unroll
      for (int i = 0; i < kOctet; ++i)
        amax[i] = greater(amax[i], bits_of(largest.values().value[i]) & kMagnitudeMask);
    }
  };

  // Gives each row the largest value of the `lanes` that hold it.
  static FP8_DEVICE void share(uint32_t (&amax)[kOctet], int lanes) {
#pragma unroll 1
    for (int mask = 1; mask < lanes; mask *= 2) {
#pragma unroll
      for (int i = 0; i < kOctet; ++i) amax[i] = greater(amax[i], shuffle_xor(amax[i], mask));
    }
  }

  // Turns the square's maxima into those of all that its rows' scales cover.
  static FP8_DEVICE void widen_maxima(const Arguments& arguments, const uint32_t* gathered,
                                      uint32_t (&amax)[kOctet]) {
    const Scaling scaling = arguments.job.scaling;
    if (scaling == Scaling::tensor || scaling == Scaling::block) {
      uint32_t largest = 0;
#pragma unroll
      for (int i = 0; i < kOctet; ++i) largest = greater(largest, amax[i]);
#pragma unroll 1
      for (int i = threadIdx.x; i < arguments.maxima_count; i += kThreads)
        largest = greater(largest, arguments.maxima[i]);
      largest = TransposingKernel::team_max(largest, kThreads);
#pragma unroll
      for (int i = 0; i < kOctet; ++i) amax[i] = largest;
      return;
    }
#pragma unroll
    for (int i = 0; i < kOctet; ++i) amax[i] = gathered ? gathered[i] : amax[i];
    share(amax, scaling == Scaling::mx ? kMxBlock / kOctet : kLanes);
  }

  static FP8_DEVICE void run(const Arguments& arguments) {
    const Quantize& job = arguments.job;
    // Neighbouring blocks read neighbouring memory.
    const uint32_t line = blockIdx.x / arguments.down, matrix = line / arguments.across;
    const uint32_t across = line % arguments.across, lane = threadIdx.x % kLanes;
    const BatchIndex batch = job.batch.locate(matrix);
    const int64_t row =
        int64_t(blockIdx.x % arguments.down) * kTurnTile + threadIdx.x / kLanes * kOctet;
    const int64_t column = int64_t(across) * kTurnTile + lane * kOctet;
    // The maxima of a row's parts are laid out as [matrix][row / 8][part][row % 8].
    const auto maxima_of = [&](int part) {
      return arguments.maxima + (matrix * job.rows + row) * kLanes + part * kOctet;
    };
    wait_for_previous_kernel();
    launch_dependents();

    Square square;
    uint32_t amax[kOctet] = {};
    int64_t next = column;
    do {
      square.load(job, batch, row, next);
      square.raise(amax);
    } while (arguments.gathers && (next += kLanes * kTurnTile) < job.columns);

    if (arguments.gathers) {
      share(amax, kLanes);
#pragma unroll
      for (int i = 0; i < kOctet; ++i) {
        if (lane == 0 && row < job.rows) maxima_of(across)[i] = amax[i];
      }
      return;
    }
    const bool given = arguments.source == ScaleSource::given;
    const bool gathered = arguments.source == ScaleSource::maxima && row < job.rows;
    if (!given) widen_maxima(arguments, gathered ? maxima_of(lane) : nullptr, amax);
    if (row >= job.rows || column >= job.columns) return;

    // A scale is written by the thread that has the first element that it covers.
    const bool first_column =
        !given && (job.scale.column_shift ? column & (job.block_columns() - 1) : column) == 0;
    const bool per_tensor = job.scaling == Scaling::tensor;
    char* out = job.out.address(batch, row, column);
    uint32_t declined = 0;
    float scales[kOctet];
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      scales[i] = given ? job.scale.factor(batch, row + i, column, 1) : job.scale_for(amax[i]);
      if (first_column && (per_tensor ? matrix + row + i : (row + i) & (job.block_rows() - 1)) == 0)
        job.store_scale(job.scale.address(batch, row + i, column), scales[i]);
      const Divisor divisor(amax[i] || given ? scales[i] : 1);
      declined |= !divisor.is_exact_up_to(amax[i]) << i;
      store_narrowed<Arch, kTo, false>(job, square.row(i), divisor, out + i * job.out.row_stride);
    }
    // Rows that the vector path could not do exactly are converted again, by the definition.
#pragma unroll 1
    for (int i = 0; declined >> i; ++i) {
#pragma unroll 1
      for (int j = 0; j < kOctet * (declined >> i & 1); ++j)
        job.convert(batch, row + i, column + j, scales[0]);
#pragma unroll
      for (int later = 1; later < kOctet; ++later) scales[later - 1] = scales[later];
    }
  }
};

}  // namespace fp8
