// Chooses and starts the kernels of attention.
#pragma once

#include <algorithm>

#include "hip/attention/append.h"
#include "hip/attention/kernel.h"

namespace fp8 {

template <class Arch, template <Type> class Half>
struct AttentionLauncher {
  template <Type kTypeQ, int kSize>
  using K = AttentionKernel<Arch, Half, kTypeQ, kSize>;
  static constexpr int kRows = K<Type::bf16, kMaxHeadSize>::kRows;

  static int64_t rows(const Attention& job) {
    return int64_t(job.query_offsets.data ? 1 : job.sequences) * job.tokens * job.heads();
  }
  static int64_t part_floats(const Attention& job) {
    return rows(job) * (job.size + AttentionParts::kMore);
  }

  // Enough parts for two blocks on each compute unit, but none so short that joining costs more.
  static int parts(const Attention& job, int units) {
    constexpr int64_t kLeastKeys = 256, kMaxWorkspaceFloats = 16 << 20;
    // The tile after packed sequences is usually empty.
    const int64_t blocks =
        (job.tiles_for_each_head(kRows) - bool(job.query_offsets.data)) * job.kv_heads;
    const int64_t keys = job.window ? lesser(job.keys, job.window) : job.keys;
    const int64_t most = std::min({2 * units / blocks, keys / kLeastKeys,
                                   kMaxWorkspaceFloats / part_floats(job), int64_t(kMaxSplit)});
    return job.may_split_keys ? greater<int64_t>(most, 1) : 1;
  }

  static size_t workspace_bytes(const Attention& job, int units) {
    const int count = parts(job, units);
    return count > 1 ? count * part_floats(job) * sizeof(float) : 0;
  }

  template <Type kTypeQ>
  static const char* start_as(const AttentionArguments& arguments, uint32_t blocks,
                              const Context& context) {
    if (arguments.job.size <= 64) return launch<K<kTypeQ, 64>>(arguments, blocks, context);
    if (arguments.job.size <= 128) return launch<K<kTypeQ, 128>>(arguments, blocks, context);
    return launch<K<kTypeQ, kMaxHeadSize>>(arguments, blocks, context);
  }

  static const char* start(const Attention& job, const Context& context) {
    const int count = parts(job, context.compute_units);
    const int64_t tiles = job.tiles_for_each_head(kRows), blocks = tiles * job.kv_heads * count;
    if (blocks > max_blocks(K<Type::bf16, 64>::kThreads))
      return "there are too many queries for one launch";
    const int64_t width = job.size + AttentionParts::kMore, of_token = job.heads() * width;
    const Matrix first = {.data = count > 1 ? context.workspace : nullptr,
                          .row_stride = of_token,
                          .column_stride = 1,
                          .outer_stride = job.tokens * of_token,
                          .inner_stride = width};
    const AttentionArguments arguments = {job, {first, part_floats(job), count}, uint32_t(tiles)};
    const auto start_for_q =
        job.q.values.type == Type::fp16 ? start_as<Type::fp16> : start_as<Type::bf16>;
    if (auto error = start_for_q(arguments, blocks, context)) return error;
    return count > 1 ? launch<JoinPartsKernel<Arch>>(arguments, rows(job), context) : nullptr;
  }
};

template <class Arch, template <Type> class Half>
void add_attention(Device& device) {
  device.attention_workspace_bytes = AttentionLauncher<Arch, Half>::workspace_bytes;
  device.attend = AttentionLauncher<Arch, Half>::start;
  device.append = AppendKernel<Arch>::start;
}

}  // namespace fp8
