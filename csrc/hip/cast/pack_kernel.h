// Packs an operand that is not K-contiguous and aligned. The copy goes through shared memory, so
// that loads and stores are both coalesced whatever the layout of the input.
#pragma once

#include "hip/cast/grid.h"

namespace fp8 {

template <class Family>
struct PackKernel {
  using Arch = Family;
  static constexpr int kTile = 64, kThreads = 256, kResident = 2;
  static constexpr int kPassLines = kThreads / kTile;
  using Shared = uint32_t[kTile][kTile + 1];
  static constexpr int kSharedBytes = sizeof(Shared);

  struct Arguments {
    Pack job;
    uint32_t across, down;
  };

  template <class Word>
  static FP8_DEVICE void copy(const Arguments& arguments) {
    const Pack& job = arguments.job;
    const uint32_t line = blockIdx.x / arguments.across;
    const BatchIndex batch = job.batch.locate(line / arguments.down);
    const int first_row = line % arguments.down * kTile;
    const int first_column = blockIdx.x % arguments.across * kTile;
    Shared& tile = *reinterpret_cast<Shared*>(shared_memory);
    const int fast = threadIdx.x % kTile, slow = threadIdx.x / kTile;

    const bool by_column = job.in.row_stride == 1;
#pragma unroll 8
    for (int i = slow; i < kTile; i += kPassLines) {
      const int row = by_column ? fast : i, column = by_column ? i : fast;
      const int64_t index = job.in.index(batch, lesser(first_row + row, job.rows - 1),
                                         lesser(first_column + column, job.columns - 1));
      const uint32_t word = sizeof(Word) == 4
                                ? bits_of(load_factor(job.in.data, index, job.in.type))
                                : static_cast<const Word*>(job.in.data)[index];
      tile[row][column] = first_column + column < job.columns ? word : 0;
    }
    barrier();
    if (first_column + fast >= job.out.row_stride) return;
    Word* out = reinterpret_cast<Word*>(job.out.address(batch, first_row, first_column + fast));
    for (int row = slow; row < lesser(kTile, job.rows - first_row); row += kPassLines) {
      out[row * job.out.row_stride] = tile[row][fast];
    }
  }

  static FP8_DEVICE void run(const Arguments& arguments) {
    wait_for_previous_kernel();
    launch_dependents();
    const int bytes = size_of(arguments.job.out.type);
    if (bytes == 1) return copy<uint8_t>(arguments);
    if (bytes == 2) return copy<uint16_t>(arguments);
    copy<uint32_t>(arguments);
  }

  static const char* start(const Pack& job, const Context& context) {
    const Arguments arguments = {job, uint32_t(ceil_div(job.out.row_stride, kTile)),
                                 uint32_t(ceil_div(job.rows, kTile))};
    const int64_t blocks = job.batch.count() * arguments.across * arguments.down;
    if (blocks > max_blocks(kThreads)) return kTooManyElements;
    return launch<PackKernel>(arguments, blocks, context);
  }
};

}  // namespace fp8
