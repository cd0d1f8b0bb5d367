// When there are few queries, their keys are split among blocks. A second kernel joins the parts in
// their order.
#pragma once

#include "hip/arch/platform.h"

namespace fp8 {

// The workspace of a split. Each part has every row's sums, and after them its largest score and
// the total of its weights.
struct AttentionParts {
  static constexpr int kMore = 2;

  Matrix first;  // Like the output. Its data is null without a split.
  int64_t stride;
  int count;

  FP8_DEVICE float* row(BatchIndex batch, int token, int part) const {
    return reinterpret_cast<float*>(first.address(batch, token, 0)) + part * stride;
  }
};

// A block's queries, and its share of their keys.
struct AttentionWork {
  QueryTile tile;
  int part;
  int first_key;   // Of its first step.
  KeyRange range;  // That some query sees.
};

struct AttentionArguments {
  Attention job;
  AttentionParts parts;
  uint32_t tiles;

  // False if the block has no queries. Steps start on multiples of kKeys, so a row's sum does not
  // depend on the tile's other rows.
  template <int kRows, int kKeys>
  FP8_DEVICE bool find(AttentionWork& work) const {
    // The last queries see the most keys, so they start first.
    const uint32_t index = blockIdx.x / parts.count;
    work.part = blockIdx.x % parts.count;
    work.tile = job.tile(tiles - 1 - index / job.kv_heads, index % job.kv_heads, kRows);
    if (work.tile.rows == 0) return false;
    const KeyRange all = job.visible(work.tile);
    const int first_step = all.first / kKeys, steps = ceil_div(all.end, kKeys) - first_step;
    const int share = ceil_div(steps, parts.count) * kKeys;
    work.first_key = first_step * kKeys + work.part * share;
    work.range = {greater(work.first_key, all.first), lesser(work.first_key + share, all.end)};
    return true;
  }
};

// A block has one row of the output, and a thread one column.
template <class Family>
struct JoinPartsKernel {
  using Arch = Family;
  using Arguments = AttentionArguments;
  static constexpr int kThreads = kMaxHeadSize, kResident = 2, kMaxParts = 128, kAtOnce = 16;

  struct Shared {
    float largest[kMaxParts], total[kMaxParts];
  };
  static constexpr int kSharedBytes = sizeof(Shared);

  static FP8_DEVICE void run(const Arguments& arguments) {
    const auto& [job, parts, tiles] = arguments;
    const uint32_t heads = job.heads(), token = blockIdx.x / heads % job.tokens,
                   column = threadIdx.x;
    const BatchIndex batch = {int(blockIdx.x / heads / job.tokens), int(blockIdx.x % heads)};
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
    wait_for_previous_kernel();
    launch_dependents();
    if (const int part = threadIdx.x; part < parts.count) {
      const float* more = parts.row(batch, token, part) + job.size;
      shared.largest[part] = more[0], shared.total[part] = more[1];
    }
    barrier();
    if (column >= job.size) return;
    float largest = -__builtin_inff(), total = 0, sum = 0;
    for (int part = 0; part < parts.count; ++part) largest = fmaxf(largest, shared.largest[part]);
#pragma unroll 1
    for (int first = 0; first < parts.count; first += kAtOnce) {
      float sums[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        sums[i] = parts.row(batch, token, lesser(first + i, parts.count - 1))[column];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i >= parts.count) continue;
        const float weight =
            FastMath::exp2((shared.largest[first + i] - softmax_shift(largest)) * kLog2E);
        total += weight * shared.total[first + i], sum += weight * sums[i];
      }
    }
    store_value(job.out.data, job.out.index(batch, token, column), job.out.type,
                total == 0 ? 0 : sum / total, false);
  }
};

}  // namespace fp8
