#include "dispatch/choice.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <map>
#include <numeric>

#include "dispatch/error.h"

namespace fp8 {
namespace {

std::atomic<bool> batch_invariant;

// The rows of a widened a lie further apart, perhaps beyond the kernel's reach.
bool supports_once_packed(const Kernel& kernel, const Problem& problem, const Config& config) {
  const Type type = type_of_a_for(kernel, problem.a.values.type);
  if (type == problem.a.values.type) return kernel.supports(kernel, problem, config);
  Problem widened = problem;
  widened.a.values = {.row_stride = problem.k, .column_stride = 1, .type = type};
  return kernel.supports(kernel, widened, config);
}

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

// Entries are tuned on an a that runs along K, so their times leave out a pass that packs it. Only
// the model can weigh that pass against a kernel that needs none.
bool is_best_in_place(const Request& request) {
  if (!request.features.has(Feature::transposed_a)) return false;
  const std::optional<Config> best = modelled_best(request);
  return best && reads_column_major_a(request.device.kernels[best->kernel]);
}

Choice choose_afresh(const Request& request) {
  const auto source_of = [&](const Entry& entry) {
    if (entry.origin == Origin::estimated) return Source::estimated;
    const bool same = entry.key.m == request.key.m && entry.compute_units == request.compute_units;
    return same ? Source::measured : Source::nearest;
  };
  std::vector<Entry> entries;
  if (!is_best_in_place(request)) entries = entries_near(request.device.target, request.key);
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
    Request packed = request;
    packed.key.row_major_b = false, packed.layouts = {};
    packed.features = packed.features_asked();
    return choose_afresh(packed);
  }
  fail("no ", request.device.target, " kernel can run ", request.problem.batch.count(),
       " products of ", request.key.m, "x", request.key.n, "x", request.key.k, " in one launch.",
       request.key.gated ? " The gate's half of b may span at most 2 GiB." : "",
       " Split the call into smaller ones.");
}

bool has_summation(const Kernel& kernel, const Config& config, int k, const Summation& summation) {
  return kernel.summation == summation.order && config.split_k == summation.split_k &&
         (config.split_k == 1 ||
          (kernel.splits_in_cluster && k % (kernel.tile_k * config.split_k) == 0));
}

// The summation whose kernels serve few rows and many best, on the whole. Nothing that varies with
// the batch has a say.
Summation invariant_summation(const Request& request) {
  constexpr int kTypicalRows[] = {1, 16, 64, 4096};
  using Times = std::array<float, std::size(kTypicalRows)>;
  // A kernel may refuse a size, such as a K of 0.
  Problem one_row = request.problem;
  one_row.m = 1, one_row.batch = {};
  const std::vector<Config> configs =
      Request{request.device, request.compute_units, one_row, request.key, {}, {}, request.features}
          .candidates();
  std::map<Summation, Times> fastest;
  Times of_any = {};
  for (size_t i = 0; i < std::size(kTypicalRows); ++i) {
    ProblemKey key = request.key;
    key.m = lesser<int64_t>(int64_t(kTypicalRows[i]) * greater(key.groups, 1), INT32_MAX / 2),
    key.batch = 1;
    const Problem problem = key.example();
    const Request typical = {request.device, request.compute_units, problem, key};
    for (const Config& config : configs) {
      const Kernel& kernel = request.device.kernels[config.kernel];
      const Summation summation = {kernel.summation, config.split_k};
      if (config.multicast != Multicast::none ||
          !has_summation(kernel, config, one_row.k, summation))
        continue;
      for (float* us : {&fastest[summation][i], &of_any[i]})
        *us = std::min(*us ? *us : INFINITY, typical.estimate_us(config));
    }
  }
  // Squares make a large slowdown at one size count for more than small ones at all.
  const auto best = std::ranges::min_element(fastest, {}, [&](const auto& each) {
    return std::transform_reduce(each.second.begin(), each.second.end(), of_any.begin(), 0.f,
                                 std::plus(), [](float x, float y) { return x * x / (y * y); });
  });
  return best == fastest.end() ? Summation{"none", 1} : best->first;
}

}  // namespace

void set_batch_invariant(bool on) { batch_invariant = on; }
bool is_batch_invariant() { return batch_invariant.load(std::memory_order_relaxed); }

bool takes_in_list(const Kernel& kernel, const Problem& problem) {
  return kernel.capabilities.admit(problem.a.values.type, problem.b.values.type,
                                   features_of(problem) | Features{Feature::list}) &&
         kernel.supports(kernel, problem, {});
}

Features Request::features_asked() const {
  Features asked = features_of(problem) | layouts;
  asked.add(Feature::row_major_b, key.row_major_b);
  asked.add(Feature::list, key.listed);
  // A list's batch counts its problems.
  return key.listed ? asked - Features{Feature::batch} : asked;
}

bool Request::admits(const Kernel& kernel) const {
  return kernel.capabilities.admit(type_of_a_for(kernel, key.a), key.b, features);
}

bool Request::supports(const Config& config) const {
  const Kernel& kernel = device.kernels[config.kernel];
  if (summation && !has_summation(kernel, config, problem.k, *summation)) return false;
  return admits(kernel) && config.split_k >= 1 && config.split_k <= kMaxSplit &&
         config.tile_order >= 1 && supports_once_packed(kernel, problem, config) &&
         std::ranges::all_of(list, [&](const Problem& p) { return takes_in_list(kernel, p); });
}

float Request::estimate_us(const Config& config) const {
  // The launch counts the host's time too, as it comes with an allocation.
  constexpr float kPackLaunchUs = 8, kPackShareOfBandwidth = .9f;
  const Kernel& kernel = device.kernels[config.kernel];
  const float us = kernel.estimate_us(kernel, problem, config, device.rates, compute_units);
  const auto pack_us = [&](float bytes) {
    return kPackLaunchUs + 2 * bytes / (kPackShareOfBandwidth * device.rates.memory_bytes_per_us);
  };
  if (type_of_a_for(kernel, key.a) != key.a) return us + pack_us(float(key.m) * key.k * key.batch);
  if (!device.pack) return us;
  const bool packs_a = layouts.has(Feature::transposed_a) && !reads_column_major_a(kernel);
  const bool packs_b =
      (key.row_major_b || layouts.has(Feature::transposed_b)) && !reads_row_major_b(kernel);
  return us + packs_a * pack_us(float(key.m) * key.k * size_of(key.a) * key.batch) +
         packs_b * pack_us(float(key.n) * key.k * size_of(key.b) * std::max(key.groups, key.batch));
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
  using Key = std::tuple<ProblemKey, Features, const Device*, int, bool, int, bool, Type>;
  thread_local std::map<Key, Choice> remembered;
  thread_local uint64_t generation = 0;
  if (const uint64_t current = tuning_generation();
      current != generation || remembered.size() > kMostRemembered) {
    remembered.clear();
    generation = current;
  }
  const bool invariant = is_batch_invariant();
  const auto afresh = [&] {
    Request restricted = request;
    if (invariant) {
      // The alignment of a column-major a changes with its rows.
      restricted.features = request.features - Features{Feature::transposed_a};
      restricted.summation = invariant_summation(restricted);
    }
    return choose_afresh(restricted);
  };
  // The size of b's groups, its alignment and its scales' type decide which kernels there are to
  // choose from.
  const Matrix& groups = request.problem.group_scales;
  const Key key(request.key, request.features, &request.device, request.compute_units, invariant,
                groups.column_stride ? groups.column_shift : 0,
                request.problem.b.values.rows_aligned(16), request.problem.b.scale.type);
  const auto found = remembered.find(key);
  if (found == remembered.end()) return remembered.emplace(key, afresh()).first->second;
  // Strides are not part of the key, and a kernel may refuse them.
  return request.supports(found->second.config) ? found->second : afresh();
}

}  // namespace fp8
