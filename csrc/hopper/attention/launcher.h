// The host side of Hopper's prefill attention.
#pragma once

#include "hip/attention/launch.h"
#include "hopper/attention/kernel.h"

namespace fp8::hopper {

template <class Arch, class L>
class PrefillLauncher {
  using Base = AttentionLauncher<AttentionKernel<Arch, L>>;
  static constexpr int kCounterBytes = sizeof(uint32_t);  // It follows the widened steps.

 public:
  static AttentionPlan plan(const Attention& job, int units) {
    AttentionPlan plan = Base::plan(job, units);
    if (const int heads = heads_to_widen(job, units))
      plan.workspace_bytes += heads * head_bytes(job) + kCounterBytes;
    return plan;
  }

  static const char* start(const Attention& job, const Context& context) {
    const int heads = heads_to_widen(job, context.compute_units);
    if (heads == 0) return Base::start(job, context, WidenedSteps<L>());
    char* workspace = static_cast<char*>(context.workspace);
    const WidenedSteps<L> steps = {reinterpret_cast<typename L::Step*>(workspace),
                                   reinterpret_cast<uint32_t*>(workspace + heads * head_bytes(job)),
                                   uint32_t(ceil_div(job.keys, L::kKeys))};
    for (int first = 0; first < job.kv_heads; first += heads) {
      Attention slab = heads_of(job, first, lesser(heads, job.kv_heads - first));
      slab.split = 1;
      if (auto error = launch<StepWideningKernel<L>>(
              {slab, steps}, slab.sequences * slab.kv_heads * steps.count, context))
        return error;
      if (auto error = Base::start(slab, context, steps)) return error;
    }
    return nullptr;
  }

 private:
  static int64_t head_bytes(const Attention& job) {
    return job.sequences * ceil_div<int64_t>(job.keys, L::kKeys) * sizeof(typename L::Step);
  }

  // How many heads of keys are widened at a time. It is 0 if too few tiles share a step, or if the
  // heads that fit in the workspace would leave SMs idle.
  static int heads_to_widen(const Attention& job, int units) {
    constexpr int64_t kMaxBytes = (64 << 20) - kCounterBytes, kLeastTiles = 8, kLeastWaves = 4;
    const int64_t tiles = job.tiles_for_each_head(L::kRows), fit = kMaxBytes / head_bytes(job);
    if (fit == 0 || tiles < kLeastTiles * job.sequences || Base::plan(job, units).split > 1)
      return 0;
    const int heads = ceil_div<int64_t>(job.kv_heads, ceil_div<int64_t>(job.kv_heads, fit));
    return heads == job.kv_heads || heads * tiles >= kLeastWaves * units ? heads : 0;
  }

  static Attention heads_of(Attention job, int first, int count) {
    const int first_of_q = first * job.group.value;
    advance({&job.k.values, &job.k.scale, &job.v.values, &job.v.scale}, {0, first});
    advance({&job.q.values, &job.q.scale, &job.out}, {0, first_of_q});
    advance({&job.sinks}, {}, 0, first_of_q);
    job.kv_heads = count;
    return job;
  }
};

}  // namespace fp8::hopper
