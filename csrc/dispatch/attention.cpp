#include "dispatch/attention.h"

#include <algorithm>
#include <cmath>

#include "dispatch/dispatch.h"
#include "dispatch/error.h"
#include "dispatch/recording.h"

namespace fp8 {
namespace {

// A split that was measured for fewer sequences could start a second, nearly empty wave of blocks,
// and one for many more would leave compute units idle.
bool carries_over(const Entry& entry, const ProblemKey& key, int compute_units) {
  constexpr double kMostExtraSequences = 1.5;
  return entry.origin != Origin::estimated && entry.compute_units == compute_units &&
         entry.key.m >= key.m && entry.key.m <= kMostExtraSequences * key.m;
}

Choice choose_or_obey(const ProblemKey& key, const AttentionPlan& plan, const Executor& executor) {
  if (const Steering& steer = steering(); steer.forced_kernel == kAttentionKernel) {
    if (const int split = steer.forced_config.split_k; split < 1 || split > plan.max_split) {
      fail("the forced split is ", split, ", but this call's keys allow from 1 to ", plan.max_split,
           " parts.");
    }
    return {steer.forced_config, Source::forced};
  }
  std::vector<Entry> entries = entries_near(executor.device.target, key);
  std::erase_if(entries, [&](const Entry& entry) {
    return !carries_over(entry, key, executor.context.compute_units);
  });
  const auto best = std::ranges::min_element(entries, {}, [](const Entry& entry) {
    return std::tuple(entry.key.m, entry.origin, entry.time_us);
  });
  if (best == entries.end()) return {{.split_k = plan.split}, Source::built_in};
  return {{.split_k = std::clamp(best->config.split_k, 1, plan.max_split)},
          best->key.m == key.m ? Source::measured : Source::nearest};
}

// The library's own choice comes first, and then those that are most like it.
std::vector<int> candidate_splits(const AttentionPlan& plan) {
  std::vector<int> splits;
  for (int split : {plan.split, 2 * plan.split, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, kMaxSplit}) {
    if (split <= plan.max_split && !std::ranges::count(splits, split)) splits.push_back(split);
  }
  std::ranges::stable_sort(
      splits, {}, [&](int split) { return std::abs(std::log(double(split) / plan.split)); });
  return splits;
}

}  // namespace

void run(Attention job, Executor& executor) {
  const Device& device = executor.device;
  Context context = executor.context;
  const ProblemKey key = ProblemKey::of(job);
  const AttentionPlan usual = device.plan_attention(job, context.compute_units);
  const Choice choice = choose_or_obey(key, usual, executor);
  if (const auto& observer = steering().observers.attention)
    return observer(key, choice, candidate_splits(usual));

  if (choice.source != Source::forced) count_call(key);
  job.split = choice.config.split_k;
  context.workspace =
      executor.allocate(device.plan_attention(job, context.compute_units).workspace_bytes);
  check(device.attend(job, context));
}

}  // namespace fp8
