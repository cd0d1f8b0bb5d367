// Widens a 4-bit a to e4m3, which is exact, for the kernels that cannot multiply it as it is.
#pragma once

#include "hip/cast/grid.h"

namespace fp8 {

// The rows of the input are aligned, and hold whole kpacks. A thread widens one.
template <class Family>
struct UnpackKernel {
  using Arch = Family;
  static constexpr int kThreads = kSmallBlock, kResident = 4, kSharedBytes = 0;

  struct Arguments {
    Pack job;
    FastDivisor row_kpacks, rows;
    uint32_t kpacks;
  };

  static FP8_DEVICE Vec128 widen(Vec64 packed) {
    constexpr Vec64 kMagnitudes = {{0x3c383000, 0x4c484440}};
    Vec128 wide;
    unrolled<4>([&](auto i) {
      const uint32_t codes = packed.word[i / 2];
      const uint32_t in_bytes = permute_bytes<i % 2 ? 0x7362 : 0x5140>(codes, codes >> 4);
      wide.word[i] =
          look_up_bytes(kMagnitudes, codes >> i % 2 * 16, in_bytes) | (in_bytes << 4 & 0x80808080);
    });
    return wide;
  }

  static FP8_DEVICE void run(const Arguments& arguments) {
    const auto& [job, row_kpacks, rows, kpacks] = arguments;
    const uint32_t index = blockIdx.x * kThreads + threadIdx.x;
    wait_for_previous_kernel();
    launch_dependents();
    if (index >= kpacks) return;
    const uint32_t line = row_kpacks.divide(index), matrix = rows.divide(line);
    const uint32_t row = line - matrix * rows.value;
    const uint32_t column = (index - line * row_kpacks.value) * kKPack;
    const BatchIndex batch = job.batch.locate(matrix);
    store128(job.out.address(batch, row, column),
             widen(load64(job.in.address(batch, row, column))));
  }

  static const char* start(const Pack& job, const Context& context) {
    const int row_kpacks = job.columns / kKPack;
    const int64_t kpacks = job.batch.count() * job.rows * row_kpacks;
    const int64_t blocks = ceil_div(kpacks, kThreads);
    if (blocks > max_blocks(kThreads)) return kTooManyElements;
    return launch<UnpackKernel>(
        {job, FastDivisor(row_kpacks), FastDivisor(job.rows), uint32_t(kpacks)}, blocks, context);
  }
};

}  // namespace fp8
