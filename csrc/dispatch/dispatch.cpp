#include "dispatch/dispatch.h"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <memory>
#include <utility>

#include "dispatch/attention.h"
#include "dispatch/error.h"
#include "dispatch/recording.h"

namespace fp8 {
namespace {

bool is_vendor_forced() { return steering().forced_kernel == "vendor"; }
bool is_product_forced() {
  return !steering().forced_kernel.empty() && steering().forced_kernel != kAttentionKernel;
}

Choice choose_or_obey(const Request& request) {
  const Steering& steer = steering();
  if (!is_product_forced() || is_vendor_forced()) {
    Choice choice = choose(request);
    const VendorUse use = is_batch_invariant() ? VendorUse::never : vendor_use();
    choice.vendor = use == VendorUse::always || is_vendor_forced() ||
                    (use == VendorUse::if_faster && choice.vendor);
    return choice;
  }
  const std::optional<Config> config = request.resolve(steer.forced_kernel, steer.forced_config);
  if (!config)
    fail("the forced configuration of ", steer.forced_kernel, " cannot run this problem.");
  return {*config, Source::forced};
}

// For a call that was meant for the vendor's library and runs our kernel.
void report_refusal(const ProblemKey& key) {
  static std::atomic_flag reported;
  if (is_vendor_forced()) fail("the vendor's library does not take this problem.");
  if (vendor_use() != VendorUse::always || reported.test_and_set()) return;
  fprintf(stderr,
          "torch_fp8: TORCH_FP8_BACKEND is vendor, but that library does not take a call of "
          "%dx%dx%d. It and others like it run on the native kernels.\n",
          key.m, key.n, key.k);
}

Context context_for(const Kernel& kernel, const Problem& problem, const Config& config,
                    Executor& executor) {
  Context context = executor.context;
  context.workspace =
      executor.allocate(kernel.workspace_bytes(kernel, problem, config, context.compute_units));
  return context;
}

// A problem of a list, before and after packing. It stays where it is, as `packing` points into it.
struct Listed {
  const Problem& original;
  Problem packed = original;
  Packing packing;

  Listed(const Problem& problem, const Device& device)
      : original(problem), packing(packed, device) {}
};

// Moves to the front those that can share a launch with the first, and counts them. A launch has
// one kernel, one output type, and outputs with contiguous rows.
// Only the next few are looked at, so that the time grows in step with the list.
size_t gather_launch(std::span<std::unique_ptr<Listed>> left, const Device& device) {
  left = left.first(std::min<size_t>(left.size(), 4 * kMaxListLength));
  const Type out_type = left[0]->packed.epilogue.out.type;
  const auto taken_by = [&](const Kernel& kernel) {
    return [&kernel, out_type](const std::unique_ptr<Listed>& item) {
      const Problem& p = item->packed;
      const Matrix& out = p.epilogue.out;
      return out.type == out_type && (p.n == 1 || out.column_stride == 1) &&
             takes_in_list(kernel, p);
    };
  };
  const Kernel* widest = nullptr;
  size_t most = 0;
  for (const Kernel& kernel : std::span(device.kernels, device.kernel_count)) {
    const auto is_taken = taken_by(kernel);
    const size_t taken = is_taken(left[0]) ? std::ranges::count_if(left, is_taken) : 0;
    if (taken > most) widest = &kernel, most = taken;
  }
  if (widest) std::ranges::stable_partition(left, taken_by(*widest));
  return std::min<size_t>(most, kMaxListLength);
}

// Few types have a fast kernel for lists, so large problems of the others are better launched
// apart.
bool is_faster_apart(const Request& list, const Choice& choice, const Listed& largest) {
  constexpr float kHostUs = 5, kMargin = 1.5f;
  if (choice.source == Source::forced || choice.source == Source::measured) return false;
  const Request one = {list.device, list.compute_units, largest.packed,
                       ProblemKey::of(largest.original)};
  const float each_us = kHostUs + one.estimate_us(choose(one).config);
  return kMargin * each_us * list.list.size() < list.estimate_us(choice.config);
}

// Such a list is explained by its items' kernels, so one of those may be what is forced.
bool is_forced_apart(const Device& device) {
  return is_product_forced() &&
         std::ranges::any_of(
             std::span(device.kernels, device.kernel_count), [](const Kernel& kernel) {
               return kernel.name == steering().forced_kernel && !kernel.launch_list;
             });
}

// The launch is tuned as if all its problems were the largest.
void launch_list(std::span<std::unique_ptr<Listed>> items, Executor& executor) {
  std::vector<Problem> problems;
  for (const auto& item : items) problems.push_back(item->packed);
  const Listed& largest = **std::ranges::max_element(items, {}, [](const auto& item) {
    return double(item->packed.m) * item->packed.n * item->packed.k;
  });
  Problem typical = largest.packed;
  ProblemKey key = ProblemKey::of(largest.original);
  key.batch = typical.batch.inner = items.size();
  key.listed = true, key.row_major_b = false;
  const Request request = {executor.device, executor.context.compute_units, typical, key, problems};
  Choice choice = choose_or_obey(request);
  if (is_faster_apart(request, choice, largest)) {
    for (const auto& item : items) run(item->original, executor);
    return;
  }
  if (std::exchange(choice.vendor, false)) report_refusal(key);
  const Kernel& kernel = executor.device.kernels[choice.config.kernel];
  if (const auto& observer = steering().observers.product)
    return observer(request, choice, largest.packing.report(kernel));

  if (!is_product_forced()) count_call(key);
  for (size_t i = 0; i < items.size(); ++i) {
    items[i]->packing.run(kernel, executor);
    problems[i] = items[i]->packed;
  }
  check(kernel.launch_list(kernel, problems.data(), problems.size(),
                           context_for(kernel, problems[0], {}, executor)));
}

}  // namespace

Steering& steering() {
  thread_local Steering state;
  return state;
}

void run(const Problem& original, Executor& executor, const VendorCall* vendor) {
  const ProblemKey key = ProblemKey::of(original);
  Problem problem = original;
  Packing packing(problem, executor.device);
  const Request request = {executor.device,     executor.context.compute_units, problem, key, {},
                           layouts_of(original)};
  Choice choice = choose_or_obey(request);
  if (choice.vendor && !(vendor && vendor_takes(original, key, executor))) {
    choice.vendor = false;
    report_refusal(key);
  }
  const Kernel& kernel = executor.device.kernels[choice.config.kernel];
  if (const auto& observer = steering().observers.product)
    return observer(request, choice, packing.report(kernel));

  if (!is_product_forced()) count_call(key);
  if (choice.vendor && vendor_is_ready(key, executor)) {
    if (run_vendor(*vendor, original, key, executor)) return;
    report_refusal(key);
  }
  packing.run(kernel, executor);
  check(kernel.launch(kernel, problem, choice.config,
                      context_for(kernel, problem, choice.config, executor)));
}

void run_list(const std::vector<Problem>& problems, Executor& executor) {
  std::vector<std::unique_ptr<Listed>> items;
  for (const Problem& problem : problems)
    items.push_back(std::make_unique<Listed>(problem, executor.device));
  // The kernel of a launch depends on all its problems.
  const bool is_apart = is_batch_invariant() || is_forced_apart(executor.device);
  for (std::span left = items; !left.empty();) {
    const size_t count = is_apart ? 0 : gather_launch(left, executor.device);
    count ? launch_list(left.first(count), executor) : run(left[0]->original, executor);
    left = left.subspan(std::max<size_t>(count, 1));
  }
}

}  // namespace fp8
