#include "dispatch/choice.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "dispatch/error.h"

namespace fp8 {
namespace {

std::optional<Config> modelled_best(const Request& request) {
  std::optional<Config> best;
  float best_us = 0;
  for (const Config& config : request.candidates()) {
    const float us = request.estimate_us(config);
    if (!best || us < best_us) best = config, best_us = us;
  }
  return best;
}

// Whether a configuration tuned for another M or card suits this one about as well. Comparing the
// model's opinion of it in both places cancels what the model gets wrong about it.
bool carries_over(const Request& request, const Entry& entry, const Config& config) {
  constexpr float kMostExtraLoss = 1.2f;
  const auto loss = [&](const Request& at) {
    return at.supports(config) ? at.estimate_us(config) / at.estimate_us(*modelled_best(at)) : 1;
  };
  Problem tuned = request.problem;
  tuned.m = entry.key.m;
  return loss(request) <=
         kMostExtraLoss * loss({request.device, entry.compute_units, tuned, entry.key});
}

Choice choose_afresh(const Request& request) {
  const auto source_of = [&](const Entry& entry) {
    if (entry.origin == Origin::estimated) return Source::estimated;
    const bool same = entry.key.m == request.key.m && entry.compute_units == request.compute_units;
    return same ? Source::measured : Source::nearest;
  };
  std::vector<Entry> entries = entries_near(request.device.target, request.key);
  std::ranges::sort(entries, {}, [&](const Entry& entry) {
    return std::tuple(source_of(entry), entry.compute_units != request.compute_units,
                      std::abs(std::log(double(entry.key.m) / request.key.m)), entry.origin,
                      entry.time_us);
  });

  for (const Entry& entry : entries) {
    const std::optional<Config> config = request.resolve(entry.kernel, entry.config);
    if (config && (source_of(entry) == Source::measured || carries_over(request, entry, *config))) {
      return {*config, source_of(entry), entry.vendor_wins && source_of(entry) == Source::measured};
    }
  }
  if (const std::optional<Config> best = modelled_best(request)) {
    if (!request.key.row_major_b || reads_row_major_b(request.device.kernels[best->kernel])) {
      return {*best, Source::built_in};
    }
    // Once b is packed, what was tuned for the usual layout applies.
    ProblemKey packed = request.key;
    packed.row_major_b = false;
    return choose_afresh({request.device, request.compute_units, request.problem, packed});
  }
  fail("no ", request.device.target, " kernel can run ", request.problem.batch.count(),
       " products of ", request.key.m, "x", request.key.n, "x", request.key.k, " in one launch.",
       request.key.gated ? " The gate's half of b may span at most 2 GiB." : "",
       " Split the call into smaller ones.");
}

}  // namespace

bool takes_in_list(const Kernel& kernel, const Problem& problem) {
  return kernel.capabilities.admit(problem.a.values.type, problem.b.values.type,
                                   features_of(problem) | Features{Feature::list}) &&
         kernel.supports(kernel, problem, {});
}

Features Request::features_asked() const {
  Features asked = features_of(problem);
  asked.add(Feature::row_major_b, key.row_major_b);
  asked.add(Feature::list, key.listed);
  // A list's batch counts its problems.
  return key.listed ? asked - Features{Feature::batch} : asked;
}

bool Request::admits(const Kernel& kernel) const {
  return kernel.capabilities.admit(key.a, key.b, features);
}

bool Request::supports(const Config& config) const {
  const Kernel& kernel = device.kernels[config.kernel];
  return admits(kernel) && config.split_k >= 1 && config.split_k <= kMaxSplit &&
         config.tile_order >= 1 && kernel.supports(kernel, problem, config) &&
         std::ranges::all_of(list, [&](const Problem& p) { return takes_in_list(kernel, p); });
}

float Request::estimate_us(const Config& config) const {
  // The launch counts the host's time too, as it comes with an allocation.
  constexpr float kPackLaunchUs = 8, kPackShareOfBandwidth = .5f;
  const Kernel& kernel = device.kernels[config.kernel];
  const float us = kernel.estimate_us(kernel, problem, config, device.rates, compute_units);
  if (!key.row_major_b || reads_row_major_b(kernel) || !device.pack) return us;
  const float bytes = float(key.n) * key.k * size_of(key.b) * std::max(key.groups, key.batch);
  return us + kPackLaunchUs +
         2 * bytes / (kPackShareOfBandwidth * device.rates.memory_bytes_per_us);
}

std::optional<Config> Request::resolve(std::string_view kernel, Config config) const {
  for (config.kernel = 0; config.kernel < device.kernel_count; ++config.kernel) {
    if (device.kernels[config.kernel].name == kernel && supports(config)) return config;
  }
  return std::nullopt;
}

std::vector<Config> Request::candidates() const {
  std::vector<Config> configs;
  for (int kernel = 0; kernel < device.kernel_count; ++kernel) {
    if (!admits(device.kernels[kernel])) continue;
    for (int split_k : {1, 2, 3, 4, 6, 8, 12, 16, 32, kMaxSplit}) {
      for (Multicast multicast : {Multicast::none, Multicast::b, Multicast::a}) {
        const Config config = {.kernel = kernel, .split_k = split_k, .multicast = multicast};
        if (supports(config)) configs.push_back(config);
      }
    }
  }
  return configs;
}

Choice choose(const Request& request) {
  constexpr size_t kMostRemembered = 1 << 16;
  thread_local std::map<std::tuple<ProblemKey, const Device*, int>, Choice> remembered;
  thread_local uint64_t generation = 0;
  if (const uint64_t current = tuning_generation();
      current != generation || remembered.size() > kMostRemembered) {
    remembered.clear();
    generation = current;
  }
  const std::tuple key(request.key, &request.device, request.compute_units);
  const auto found = remembered.find(key);
  if (found == remembered.end())
    return remembered.emplace(key, choose_afresh(request)).first->second;
  // Strides and most features are not part of the key, and a kernel may refuse them.
  return request.supports(found->second.config) ? found->second : choose_afresh(request);
}

}  // namespace fp8
