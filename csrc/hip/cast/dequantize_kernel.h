// Dequantises 4-bit weights. A thread writes one vector.
#pragma once

#include "hip/cast/grid.h"

namespace fp8 {

template <class Family>
struct DequantizeKernel {
  using Arch = Family;
  static constexpr int kThreads = kSmallBlock, kResident = 4, kSharedBytes = 0;

  struct Arguments {
    Dequantize job;
    FastDivisor row_vectors, rows;
    uint32_t vectors;
    bool has_aligned_words;
  };

  static FP8_DEVICE uint32_t gather_word(const uint8_t* pairs, int64_t stride) {
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) word |= uint32_t(pairs[i * stride]) << 8 * i;
    return word;
  }

  static FP8_DEVICE void run(const Arguments& arguments) {
    const auto& [job, row_vectors, rows, vectors, has_aligned_words] = arguments;
    const uint32_t index = blockIdx.x * kThreads + threadIdx.x;
    wait_for_previous_kernel();
    launch_dependents();
    if (index >= vectors) return;
    const uint32_t line = row_vectors.divide(index), matrix = rows.divide(line);
    const int row = line - matrix * rows.value;
    const int column = (index - line * row_vectors.value) * kVectorWidth;
    const BatchIndex batch = job.batch.locate(matrix);
    const uint8_t* pairs = job.pair_at(batch, row, column);
    const uint32_t codes = has_aligned_words ? *reinterpret_cast<const uint32_t*>(pairs)
                                             : gather_word(pairs, job.codes.column_stride);
    const Dequantize::Group group = job.group_at(batch, row, column);
    FloatX8 x;
    x.for_each([&](float& value, int i) { value = group.value(codes >> 4 * i & 15); });
    store_wide(job.out.address(batch, row, column), x, job.out.type);
  }

  static const char* start(const Dequantize& job, const Context& context) {
    const int row_vectors = job.columns / kVectorWidth;
    const int64_t vectors = job.batch.count() * job.rows * row_vectors;
    const int64_t blocks = ceil_div(vectors, kThreads);
    if (blocks > max_blocks(kThreads)) return kTooManyElements;
    return launch<DequantizeKernel>({job, FastDivisor(row_vectors), FastDivisor(job.rows),
                                     uint32_t(vectors), job.codes.rows_aligned(sizeof(uint32_t))},
                                    blocks, context);
  }
};

}  // namespace fp8
