// Keys and values that many tiles of queries need are widened once, into the workspace. Each step
// lies there as it will in shared memory, so the attention kernel only has to copy it.
#pragma once

#include "hopper/attention/producer.h"

namespace fp8::hopper {

template <class L>
struct WidenedSteps {
  typename L::Step* data;  // Null if the attention kernel widens for itself.
  uint32_t* items_taken;   // By the persistent blocks, beyond their first two.
  uint32_t count;          // For one head of one sequence.

  int64_t most_blocks(const Context& context) const {
    return data ? context.compute_units : INT64_MAX;
  }

  FP8_DEVICE typename L::Step& at(const Attention& job, const QueryTile& tile, int key) const {
    return data[(tile.sequence * job.kv_heads + tile.kv_head) * count + uint32_t(key) / L::kKeys];
  }
};

// A block has one step. Those that no query sees are never read, and are left out.
template <class L>
struct StepWideningKernel {
  static constexpr int kThreads = 128, kResident = 4, kSharedBytes = 0;

  struct Arguments {
    Attention job;
    WidenedSteps<L> steps;
  };

  static FP8_DEVICE void run(const Arguments& arguments) {
    const auto& [job, steps] = arguments;
    const uint32_t thread = threadIdx.x, matrix = blockIdx.x / steps.count;
    const int first = blockIdx.x % steps.count * L::kKeys;
    wait_for_previous_kernel();
    launch_dependents();
    if (blockIdx.x == 0 && thread == 0) *steps.items_taken = 0;
    const QueryTile all = job.whole(matrix / job.kv_heads, matrix % job.kv_heads);
    if (all.rows == 0) return;
    const VisibleKeys visible = {job, all.sequence, all.kv_head, job.visible(all)};
    if (first >= visible.range.end || first + L::kKeys <= visible.range.first) return;

    const int key = first + WideningSource<L>::first_key(thread);
    const KeySlot slot = key < visible.range.end ? job.locate(all.sequence, key) : KeySlot();
    WideningSource<L> keys, values;
    FactorSource<L> factors(thread);
    keys.load(visible, job.k.values, key, slot, thread);
    values.load(visible, job.v.values, key, slot, thread);
    factors.load(visible, key, slot);
    typename L::Step& step = steps.at(job, all, first);
    keys.template store<L::kTypeQ>(step.keys, job.k.values.type, thread);
    values.template store<Type::bf16>(step.values, job.v.values.type, thread);
    factors.store(step.factors, job);
  }
};

// The thread of a persistent block that copies the steps of its items.
template <class L>
class StepCopier {
 public:
  static FP8_DEVICE void run(const Attention& job, const WidenedSteps<L>& steps) {
    auto& shared = L::shared();
    StepCopier copier;
#pragma unroll 1
    for (Ring<L::kStages> items;; items.advance()) {
      shared.of_items.full[items.stage].wait(items.parity);
      const AttentionWork work = shared.items[items.stage].work;
      shared.of_items.empty[items.stage].arrive();
      if (work.tile.rows == 0) return;
      if (work.range.first < work.range.end)
        copier.copy(&steps.at(job, work.tile, work.first_key), work);
    }
  }

 private:
  FP8_DEVICE void copy_keys(const typename L::Step& step) {
    auto& shared = L::shared();
    Mbarrier& full = shared.of_keys.full[keys_.stage];
    shared.of_keys.empty[keys_.stage].wait(keys_.parity ^ 1);
    full.arrive_expecting(sizeof(step.keys) + sizeof(step.factors));
    bulk_load(shared.keys[keys_.stage], step.keys, full);
    bulk_load(shared.factors[factors_.stage], step.factors, full);
    keys_.advance(), factors_.advance();
  }

  // A step's keys are needed together with the values of the step before.
  FP8_DEVICE void copy(const typename L::Step* step, const AttentionWork& work) {
    auto& shared = L::shared();
    copy_keys(*step);
#pragma unroll 1
    for (int key = work.first_key; key < work.range.end; ++step, values_.advance()) {
      if ((key += L::kKeys) < work.range.end) copy_keys(step[1]);
      Mbarrier& full = shared.of_values.full[values_.stage];
      shared.of_values.empty[values_.stage].wait(values_.parity ^ 1);
      full.arrive_expecting(sizeof(step->values));
      bulk_load(shared.values[values_.stage], step->values, full);
    }
  }

  Ring<L::kStages> keys_, values_;
  Ring<L::kStages + 1> factors_;
};

}  // namespace fp8::hopper
