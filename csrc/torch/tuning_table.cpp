#include "torch/tuning_table.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <tuple>

namespace fp8::torch {
namespace {

std::mutex mutex;
std::vector<Entry> table;  // Sorted by target and key.
std::atomic<uint64_t> generation = 1;

using Position = std::tuple<std::string_view, ProblemKey>;
Position position_of(const Entry& entry) { return {entry.target, entry.key}; }

}  // namespace

ProblemKey ProblemKey::of(const Problem& p) {
  return {p.n,         p.k,          int(p.batch.count()), p.groups, p.a.type, p.b.type, p.out.type,
          p.scaling(), p.fast_accum, p.has_row_major_b(),  false,    p.m};
}

Problem ProblemKey::example() const {
  Problem problem = {
      .m = m, .n = n, .k = round_up(k, kKPack), .batch = {1, batch}, .groups = groups};
  problem.a = {.row_stride = problem.k, .column_stride = 1, .type = a};
  problem.b = {.row_stride = problem.k, .column_stride = 1, .type = b};
  problem.out.type = out;
  problem.fast_accum = fast_accum;
  const bool is_mx = scaling == Scaling::mx;
  problem.scale_b = {.row_stride = scaling != Scaling::tensor,
                     .column_stride = scaling >= Scaling::block,
                     .type = is_mx ? Type::e8m0 : Type::fp32,
                     .row_shift = scaling == Scaling::block ? kScaleBlockShift : 0,
                     .column_shift = is_mx ? kMxBlockShift : kScaleBlockShift};
  return problem;
}

void set_tuning_entries(std::vector<Entry> entries) {
  std::ranges::sort(entries, {}, position_of);
  const std::lock_guard lock(mutex);
  table.swap(entries);
  ++generation;
}

uint64_t tuning_generation() { return generation; }

std::vector<Entry> entries_near(std::string_view target, const ProblemKey& key) {
  // Enough to get past estimates and other cards' entries to a measured neighbour.
  constexpr ptrdiff_t kReach = 16;
  ProblemKey lowest = key, highest = key;
  lowest.m = 0, highest.m = INT32_MAX;
  const std::lock_guard lock(mutex);
  const auto from = [&](const ProblemKey& at) {
    return std::ranges::lower_bound(table, Position{target, at}, {}, position_of);
  };
  const auto first = from(lowest), last = from(highest);
  const auto exact = std::ranges::equal_range(table, Position{target, key}, {}, position_of);
  return {exact.begin() - std::min(kReach, exact.begin() - first),
          exact.end() + std::min(kReach, last - exact.end())};
}

}  // namespace fp8::torch
