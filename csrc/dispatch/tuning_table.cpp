#include "dispatch/tuning_table.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <mutex>
#include <tuple>

namespace fp8 {
namespace {

std::mutex mutex;
std::vector<Entry> table;  // Sorted by target and key.
std::atomic<uint64_t> generation = 1;

using Position = std::tuple<std::string_view, const ProblemKey&>;
Position position_of(const Entry& entry) { return {entry.target, entry.key}; }

// For e2m1, row scaling stands for NVFP4, which has fewer kernels than MXFP4.
Scaling scaling_of(const Problem& problem) {
  if (is_four_bit(problem.a.values.type)) return Scaling::mx;
  const Scaling scaling = problem.scaling();
  return scaling == Scaling::row && problem.has_mxfp4_b() ? Scaling::tensor : scaling;
}

}  // namespace

ProblemKey ProblemKey::of(const Problem& problem) {
  return {.n = problem.n,
          .k = problem.mean_k() - problem.im2col.added_channels * problem.im2col.window.taps(),
          .batch = int(problem.batch.count()),
          .groups = problem.groups,
          .a = problem.a.values.type,
          .b = problem.b.values.type,
          .out = problem.epilogue.out.type,
          .scaling = scaling_of(problem),
          .fast_accum = problem.fast_accum,
          .row_major_b = problem.has_row_major_b(),
          .listed = false,
          .gated = problem.epilogue.gated,
          .out_scaling = problem.epilogue.out_scaling,
          .taps = problem.im2col ? problem.im2col.window.taps() : 0,
          .m = problem.m};
}

ProblemKey ProblemKey::of(const Attention& job) {
  constexpr uint32_t kBandsPerDoubling = 4;
  const uint32_t mean = greater((job.tokens + job.sequences / 2) / job.sequences, 1);
  const uint32_t tokens = job.query_offsets.data ? mean : job.tokens;
  const uint32_t keys = job.window ? lesser<uint32_t>(job.keys, job.window + tokens - 1) : job.keys;
  const uint32_t band = greater(std::bit_floor(tokens) / kBandsPerDoubling, 1u);
  return {.n = int(std::bit_ceil(keys)),
          .k = job.size,
          .batch = 1,
          .a = job.q.values.type,
          .b = job.k.values.type,
          .out = job.out.type,
          .scaling = job.k.scale.row_stride ? Scaling::row : Scaling::tensor,
          .out_scaling = Scaling::tensor,
          .heads = job.heads(),
          .kv_heads = job.kv_heads,
          .queries = int(round_up(tokens, band)),
          .page_size = job.block_table.data ? int(job.page_size.value) : 0,
          .causal = job.causal && tokens > 1,  // A lone query sees every key either way.
          .m = job.sequences};
}

Problem ProblemKey::example() const {
  const ScaleLayout& layout = layout_of(scaling);
  const int padded_k = round_up<int64_t>(k, greater(taps, 1) * kKPack);
  const Matrix scale_b = {.row_stride = scaling != Scaling::tensor,
                          .column_stride = layout.column_shift != 0,
                          .type = layout.type,
                          .row_shift = layout.row_shift,
                          .column_shift = layout.column_shift};
  const auto values = [&](Type type) -> Matrix {
    const int shift = is_four_bit(type);
    return {
        .row_stride = padded_k >> shift, .column_stride = 1, .type = type, .column_shift = shift};
  };
  const bool is_mxfp4 = b == Type::e2m1 && (scaling != Scaling::row || is_four_bit(a));
  Im2col im2col;
  if (taps) im2col.window = {m, {{.taps = FastDivisor(taps)}}};
  return {.m = m,
          .n = n,
          .k = padded_k,
          .batch = {1, batch},
          .groups = groups,
          .a = {values(a)},
          .b = {values(b), scale_b},
          .epilogue = {.out = {.type = out}, .gated = gated, .out_scaling = out_scaling},
          .fast_accum = fast_accum,
          .group_scales = {.type = is_mxfp4 ? Type::e8m0 : Type::fp32},
          .im2col = im2col};
}

void set_tuning_entries(std::vector<Entry> entries) {
  std::ranges::stable_sort(entries, {}, position_of);  // Files are nearly in this order already.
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

}  // namespace fp8
