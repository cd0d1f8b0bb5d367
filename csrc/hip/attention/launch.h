// Chooses and starts the kernels of attention.
#pragma once

#include <algorithm>

#include "hip/attention/append.h"
#include "hip/attention/decode.h"
#include "hip/attention/kernel.h"

namespace fp8 {

template <class K>
struct AttentionLauncher {
  using Join = JoinPartsKernel<typename K::Arch, 8>;
  using JoinFew = JoinPartsKernel<typename K::Arch, 1>;

  static int64_t rows(const Attention& job) {
    return int64_t(job.query_offsets.data ? 1 : job.sequences) * job.tokens * job.heads();
  }
  static int64_t part_floats(const Attention& job) {
    return rows(job) * (job.size + AttentionParts::kMore);
  }

  // Unless the job says otherwise, there are enough parts to fill each compute unit, but none so
  // short that joining costs more.
  static AttentionPlan plan(const Attention& job, int units) {
    constexpr int64_t kLeastKeys = 64, kUsualLeastKeys = 256, kMaxWorkspaceFloats = 16 << 20;
    if (!job.may_split_keys) return {};
    // The tile after packed sequences is usually empty.
    const int64_t blocks =
        (job.tiles_for_each_head(K::kRows) - bool(job.query_offsets.data)) * job.kv_heads;
    const int64_t keys = job.window ? lesser(job.keys, job.window) : job.keys;
    const int64_t usual = std::min(K::kResident * units / blocks, keys / kUsualLeastKeys);
    const int most = std::clamp<int64_t>(
        std::min(keys / kLeastKeys, kMaxWorkspaceFloats / part_floats(job)), 1, Join::kMaxParts);
    const int split = std::clamp<int64_t>(job.split ? job.split : usual, 1, most);
    return {split, most, split > 1 ? split * part_floats(job) * sizeof(float) : 0};
  }

  // `more` completes the arguments of a kernel that has its own, whose blocks may be persistent.
  template <class... More>
  static const char* start(const Attention& job, const Context& context, More... more) {
    const int count = plan(job, context.compute_units).split;
    const int64_t tiles = job.tiles_for_each_head(K::kRows), blocks = tiles * job.kv_heads * count;
    if (blocks > max_blocks(K::kThreads)) return "there are too many queries for one launch";
    const int64_t width = job.size + AttentionParts::kMore, of_token = job.heads() * width;
    const Matrix first = {.data = count > 1 ? context.workspace : nullptr,
                          .row_stride = of_token,
                          .column_stride = 1,
                          .outer_stride = job.tokens * of_token,
                          .inner_stride = width};
    const AttentionArguments arguments = {job, {first, part_floats(job), count}, uint32_t(tiles)};
    const int64_t grid = std::min({blocks, more.most_blocks(context)...});
    if (auto error = launch<K>({arguments, more...}, grid, context)) return error;
    if (count == 1) return nullptr;
    return count <= JoinFew::kMaxParts
               ? launch<JoinFew>(arguments, JoinFew::blocks(job, rows(job)), context)
               : launch<Join>(arguments, Join::blocks(job, rows(job)), context);
  }
};

template <class Arch, template <Type> class Half, Type kTypeQ, int kSize>
using SharedPrefill = AttentionLauncher<AttentionKernel<Arch, Half, kTypeQ, kSize>>;

template <class Arch, template <Type> class Half,
          template <class, template <Type> class, Type, int> class Prefill = SharedPrefill>
class AttentionKernels {
 public:
  static void add_to(Device& device) {
    device.plan_attention = [](const Attention& job, int units) {
      return with_launcher(job, [&](auto each) { return each.plan(job, units); });
    };
    device.attend = [](const Attention& job, const Context& context) {
      return with_launcher(job, [&](auto each) { return each.start(job, context); });
    };
    device.append = AppendKernel<Arch>::start;
  }

 private:
  // Calls `body(launcher)` for the kernel that suits a job.
  template <class Body>
  static auto with_launcher(const Attention& job, Body body) {
    const auto for_type = [&]<Type kTypeQ>() {
      if (job.size <= 64) return with_launcher<kTypeQ, 64>(job, body);
      if (job.size <= 128) return with_launcher<kTypeQ, 128>(job, body);
      return with_launcher<kTypeQ, kMaxHeadSize>(job, body);
    };
    return job.q.values.type == Type::fp16 ? for_type.template operator()<Type::fp16>()
                                           : for_type.template operator()<Type::bf16>();
  }

  template <Type kTypeQ, int kSize, class Body>
  static auto with_launcher(const Attention& job, Body body) {
    if constexpr (Half<kTypeQ>::kInstructions != 0) {
      using Decode = DecodeKernel<Arch, Half, kTypeQ, kSize>;
      if constexpr (Decode::kFits) {
        if (is_decoding(job)) return body(AttentionLauncher<Decode>());
      }
    }
    return body(Prefill<Arch, Half, kTypeQ, kSize>());
  }

  // The waves of that kernel split the keys too.
  static bool is_decoding(const Attention& job) {
    constexpr int kMostRows = 16;  // Of a sequence for one head of keys, on average.
    const int64_t sequences = job.query_offsets.data ? job.sequences : 1;
    return job.may_split_keys && int64_t(job.tokens) * job.group.value <= sequences * kMostRows;
  }
};

}  // namespace fp8
