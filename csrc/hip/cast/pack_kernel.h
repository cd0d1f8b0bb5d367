// Packs an operand that a kernel cannot read as it lies.
#pragma once

#include "hip/cast/grid.h"
#include "hip/cast/unpack_kernel.h"
#include "hip/cast/vector_pack_kernels.h"

namespace fp8 {

// The copy goes through shared memory, so that loads and stores are both coalesced whatever the
// layout of the input.
template <class Family>
struct PackKernel {
  using Arch = Family;
  static constexpr int kTile = 64, kThreads = 256, kResident = 2;
  static constexpr int kPassLines = kThreads / kTile;
  struct Shared {
    uint32_t tile[kTile][kTile + 1];
    int source_rows[kTile], source_columns[kTile];
  };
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
    auto& [tile, source_rows, source_columns] = *reinterpret_cast<Shared*>(shared_memory);
    const int fast = threadIdx.x % kTile, slow = threadIdx.x / kTile;
    if (slow == 0) source_rows[fast] = job.source_row(lesser(first_row + fast, job.rows - 1));
    if (slow == 1) {
      const int column = lesser<int>(first_column + fast, job.out.row_stride - 1);
      const ColumnSpan span = job.span_at(column);
      source_columns[fast] = span.has(column - span.shift) ? column - span.shift : -1;
    }
    barrier();

    const bool by_column = job.in.row_stride == 1;
#pragma unroll 8
    for (int i = slow; i < kTile; i += kPassLines) {
      const int row = by_column ? fast : i, column = by_column ? i : fast;
      const int64_t index =
          job.in.index(batch, source_rows[row], greater(source_columns[column], 0));
      const uint32_t word = sizeof(Word) == 4
                                ? bits_of(load_factor(job.in.data, index, job.in.type))
                                : static_cast<const Word*>(job.in.data)[index];
      tile[row][column] = source_columns[column] < 0 ? 0 : word;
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
    if (job.widens()) return UnpackKernel<Arch>::start(job, context);
    const int bytes = size_of(job.out.type);
    return bytes == 1   ? start_as<uint8_t>(job, context)
           : bytes == 2 ? start_as<uint16_t>(job, context)
                        : start_as<uint32_t>(job, context);
  }

 private:
  template <class Element>
  static const char* start_as(const Pack& job, const Context& context) {
    using Rows = RowPackKernel<Arch, Element>;
    if (Rows::takes(job)) return Rows::start(job, context);
    if constexpr (sizeof(Element) < 4) {
      using Columns = ColumnPackKernel<Arch, Element>;
      if (Columns::takes(job)) return Columns::start(job, context);
    }
    const Arguments arguments = {job, uint32_t(ceil_div(job.out.row_stride, kTile)),
                                 uint32_t(ceil_div(job.rows, kTile))};
    const int64_t blocks = job.batch.count() * arguments.across * arguments.down;
    if (blocks > max_blocks(kThreads)) return kTooManyElements;
    return launch<PackKernel>(arguments, blocks, context);
  }
};

}  // namespace fp8
