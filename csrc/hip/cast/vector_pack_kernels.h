// Packs the usual layouts at the speed of memory. A thread writes whole vectors, and converts
// nothing.
#pragma once

#include "hip/cast/grid.h"

namespace fp8 {

// A vector then lies in one group's columns, or in one gap.
inline bool packs_by_vectors(const Pack& job) {
  return job.in.type == job.out.type && job.out.rows_aligned(sizeof(Vec128)) && !job.column_shift;
}

// For contiguous rows that are gathered, misaligned, ragged or in groups. A thread has one vector.
template <class Family, class Element>
struct RowPackKernel {
  using Arch = Family;
  static constexpr int kThreads = kSmallBlock, kResident = 4, kSharedBytes = 0;
  static constexpr int kWidth = sizeof(Vec128) / sizeof(Element);

  struct Arguments {
    Pack job;
    FastDivisor row_vectors, rows;
    uint32_t vectors;
  };

  static bool takes(const Pack& job) {
    return packs_by_vectors(job) && job.in.column_stride == 1 &&
           job.batch.count() * job.rows * (job.out.row_stride / kWidth) <= INT32_MAX;
  }

  static FP8_DEVICE void run(const Arguments& arguments) {
    const auto& [job, row_vectors, rows, vectors] = arguments;
    const uint32_t index = blockIdx.x * kThreads + threadIdx.x;
    const uint32_t line = row_vectors.divide(index), matrix = rows.divide(line);
    const int row = line - matrix * rows.value,
              column = (index - line * row_vectors.value) * kWidth;
    wait_for_previous_kernel();
    launch_dependents();
    if (index >= vectors) return;
    const BatchIndex batch = job.batch.locate(matrix);
    const ColumnSpan span = job.span_at(column);
    const int first = column - span.shift;
    const auto* in =
        reinterpret_cast<const Element*>(job.in.address(batch, job.source_row(row), 0));
    Vec128 vec = {};
    if (span.has(first) && span.has(first + kWidth - 1) &&
        reinterpret_cast<uintptr_t>(in + first) % sizeof(Vec128) == 0) {
      vec = load128(in + first);
    } else {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const uint32_t element = in[job.clamped(first + i)];
        vec.word[i * 4 / kWidth] |= (span.has(first + i) ? element : 0) << i * 128 / kWidth % 32;
      }
    }
    store128(job.out.address(batch, row, column), vec);
  }

  static const char* start(const Pack& job, const Context& context) {
    const int64_t row_vectors = job.out.row_stride / kWidth;
    const int64_t vectors = job.batch.count() * job.rows * row_vectors;
    return launch<RowPackKernel>(
        {job, FastDivisor(row_vectors), FastDivisor(job.rows), uint32_t(vectors)},
        ceil_div(vectors, kThreads), context);
  }
};

// For contiguous columns. A thread transposes one vector of each of eight rows in its registers.
template <class Family, class Element>
struct ColumnPackKernel {
  using Arch = Family;
  static constexpr int kThreads = kSmallBlock, kResident = 2, kSharedBytes = 0;
  static constexpr int kWidth = sizeof(Vec128) / sizeof(Element), kThreadRows = 8;
  // 32 lanes are 8 by 4, so that both their loads and their stores take 64 bytes at a time or more.
  static constexpr int kTileRows = 16 * kThreadRows, kTileColumns = 16 * kWidth;
  using Column = std::conditional_t<sizeof(Element) == 1, Vec64, Vec128>;

  struct Arguments {
    Pack job;
    FastDivisor across, down;
  };

  static bool takes(const Pack& job) {
    return packs_by_vectors(job) && !job.row_map && job.rows % kThreadRows == 0 &&
           job.in.transposed().rows_aligned(sizeof(Column));
  }

  template <int kRow>
  static FP8_DEVICE Vec128 row_of(const Column (&columns)[kWidth]) {
    const auto word = [&](int column) { return columns[column].word[kRow * 4 / kWidth]; };
    Vec128 vec;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      constexpr uint32_t kSelector = kRow % 2 ? 0x7632 : 0x5410;
      constexpr uint32_t kTwoRows = kRow / 2 % 2 ? 0x7362 : 0x5140;
      if constexpr (sizeof(Element) == 1) {
        vec.word[i] =
            permute_bytes<kSelector>(permute_bytes<kTwoRows>(word(4 * i), word(4 * i + 1)),
                                     permute_bytes<kTwoRows>(word(4 * i + 2), word(4 * i + 3)));
      } else {
        vec.word[i] = permute_bytes<kSelector>(word(2 * i), word(2 * i + 1));
      }
    }
    return vec;
  }

  static FP8_DEVICE void run(const Arguments& arguments) {
    static_assert(kSmallBlock == 256, "The threads lie in a square of 16.");
    const auto& [job, across, down] = arguments;
    const uint32_t line = across.divide(blockIdx.x), matrix = down.divide(line),
                   thread = threadIdx.x;
    const int row =
        (line - matrix * down.value) * kTileRows + (thread % 8 + thread / 128 * 8) * kThreadRows;
    const int column = (blockIdx.x - line * across.value) * kTileColumns + thread / 8 % 16 * kWidth;
    wait_for_previous_kernel();
    launch_dependents();
    if (row >= job.rows || column >= job.out.row_stride) return;
    const BatchIndex batch = job.batch.locate(matrix);
    const ColumnSpan span = job.span_at(column);
    const int first = column - span.shift;
    const auto* in = reinterpret_cast<const Element*>(job.in.address(batch, row, 0));
    Column columns[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const Element* address = in + job.clamped(first + i) * job.in.column_stride;
      if constexpr (sizeof(Element) == 1) {
        columns[i] = load64(address);
      } else {
        columns[i] = load128(address);
      }
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      for (uint32_t& word : columns[i].word) word = span.has(first + i) ? word : 0;
    }
    auto* out = reinterpret_cast<Element*>(job.out.address(batch, row, column));
    unrolled<kThreadRows>(
        [&](auto i) { store128(out + i * job.out.row_stride, row_of<i>(columns)); });
  }

  static const char* start(const Pack& job, const Context& context) {
    const int64_t across = ceil_div(job.out.row_stride, kTileColumns);
    const int64_t down = ceil_div(job.rows, kTileRows), blocks = job.batch.count() * across * down;
    if (blocks > max_blocks(kThreads)) return kTooManyElements;
    return launch<ColumnPackKernel>({job, FastDivisor(across), FastDivisor(down)}, blocks, context);
  }
};

}  // namespace fp8
