// Chooses and starts the kernels of attention.
#pragma once

#include <algorithm>

#include "hip/attention/append.h"
#include "hip/attention/decode.h"
#include "hip/attention/kernel.h"

namespace fp8 {

template <class K>
struct AttentionLauncher {
  using Join = JoinPartsKernel<typename K::Arch>;

  static int64_t rows(const Attention& job) {
    return int64_t(job.query_offsets.data ? 1 : job.sequences) * job.tokens * job.heads();
  }
  static int64_t part_floats(const Attention& job) {
    return rows(job) * (job.size + AttentionParts::kMore);
  }

  // Enough parts to fill each compute unit, but none so short that joining costs more.
  static int parts(const Attention& job, int units) {
    constexpr int64_t kLeastKeys = 256, kMaxWorkspaceFloats = 16 << 20;
    // The tile after packed sequences is usually empty.
    const int64_t blocks =
        (job.tiles_for_each_head(K::kRows) - bool(job.query_offsets.data)) * job.kv_heads;
    const int64_t keys = job.window ? lesser(job.keys, job.window) : job.keys;
    const int64_t most =
        std::min({greater(K::kResident, 2) * units / blocks, keys / kLeastKeys,
                  kMaxWorkspaceFloats / part_floats(job), int64_t(Join::kMaxParts)});
    return job.may_split_keys ? greater<int64_t>(most, 1) : 1;
  }

  static size_t workspace_bytes(const Attention& job, int units) {
    const int count = parts(job, units);
    return count > 1 ? count * part_floats(job) * sizeof(float) : 0;
  }

  static const char* start(const Attention& job, const Context& context) {
    const int count = parts(job, context.compute_units);
    const int64_t tiles = job.tiles_for_each_head(K::kRows), blocks = tiles * job.kv_heads * count;
    if (blocks > max_blocks(K::kThreads)) return "there are too many queries for one launch";
    const int64_t width = job.size + AttentionParts::kMore, of_token = job.heads() * width;
    const Matrix first = {.data = count > 1 ? context.workspace : nullptr,
                          .row_stride = of_token,
                          .column_stride = 1,
                          .outer_stride = job.tokens * of_token,
                          .inner_stride = width};
    const AttentionArguments arguments = {job, {first, part_floats(job), count}, uint32_t(tiles)};
    if (auto error = launch<K>(arguments, blocks, context)) return error;
    return count > 1 ? launch<Join>(arguments, rows(job), context) : nullptr;
  }
};

// Calls `body(launcher)` for the kernel that suits a job.
template <class Arch, template <Type> class Half, Type kTypeQ, int kSize, class Body>
auto with_kernel_for_size(const Attention& job, Body body) {
  if constexpr (Half<kTypeQ>::kInstructions != 0) {
    // A sequence's queries for one head of keys, on average. The waves' sums are a split too.
    constexpr int kMostDecodedRows = 16;
    using Decode = DecodeKernel<Arch, Half, kTypeQ, kSize>;
    if constexpr (Decode::kFits) {
      const int64_t sequences = job.query_offsets.data ? job.sequences : 1;
      if (job.may_split_keys &&
          int64_t(job.tokens) * job.group.value <= sequences * kMostDecodedRows)
        return body(AttentionLauncher<Decode>());
    }
  }
  return body(AttentionLauncher<AttentionKernel<Arch, Half, kTypeQ, kSize>>());
}

template <class Arch, template <Type> class Half, class Body>
auto with_kernel(const Attention& job, Body body) {
  const auto for_type = [&]<Type kTypeQ>() {
    if (job.size <= 64) return with_kernel_for_size<Arch, Half, kTypeQ, 64>(job, body);
    if (job.size <= 128) return with_kernel_for_size<Arch, Half, kTypeQ, 128>(job, body);
    return with_kernel_for_size<Arch, Half, kTypeQ, kMaxHeadSize>(job, body);
  };
  return job.q.values.type == Type::fp16 ? for_type.template operator()<Type::fp16>()
                                         : for_type.template operator()<Type::bf16>();
}

template <class Arch, template <Type> class Half>
void add_attention(Device& device) {
  device.attention_workspace_bytes = [](const Attention& job, int units) {
    return with_kernel<Arch, Half>(job,
                                   [&](auto each) { return each.workspace_bytes(job, units); });
  };
  device.attend = [](const Attention& job, const Context& context) {
    return with_kernel<Arch, Half>(job, [&](auto each) { return each.start(job, context); });
  };
  device.append = AppendKernel<Arch>::start;
}

}  // namespace fp8
