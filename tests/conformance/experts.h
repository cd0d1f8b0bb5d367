// Checks the kernels around the products of experts against the host: routing, the weighted sum,
// and the packing of gathered rows and of groups along K.
#pragma once

#include <algorithm>
#include <numeric>

#include "conformance/buffer.h"
#include "conformance/tally.h"

namespace conformance {

// A row of int32 in GPU memory.
struct Integers : Matrix {
  std::vector<int> values;
  Buffer buffer;

  explicit Integers(std::vector<int> given)
      : Matrix{.type = Type::int32}, values(std::move(given)), buffer(*this, 1, values.size()) {
    buffer.fill([&, i = 0]() mutable { return values[i++]; });
  }

  static std::vector<int> random(int count, int least, int end) {
    std::vector<int> drawn(count);
    std::ranges::generate(drawn, [=] { return least + rand() % (end - least); });
    return drawn;
  }

  int32_t* pointer() const { return static_cast<int32_t*>(data); }

  int64_t differences(const std::vector<int>& expected) {
    buffer.download();
    int64_t wrong = 0;
    for (size_t i = 0; i < expected.size(); ++i) wrong += buffer.integer(i) != expected[i];
    return wrong;
  }
};

inline void check_routing(const Device& device, int tokens, int top_k, int experts, Tally& tally) {
  const int slots = tokens * top_k;
  const auto poison = [](int count) { return std::vector(count, -7); };
  Integers ids(Integers::random(slots, -1, 2 * experts + 1)),
      map(Integers::random(2 * experts, -1, experts));
  Integers offsets(poison(experts)), token_of_row(poison(slots)), row_of_slot(poison(slots));
  ids.row_stride = top_k;
  const Routing job = {slots,
                       FastDivisor(top_k),
                       experts,
                       ids,
                       {},
                       map,
                       2 * experts,
                       offsets.pointer(),
                       token_of_row.pointer(),
                       row_of_slot.pointer()};
  Integers workspace(poison(job.workspace_bytes() / sizeof(int32_t)));
  const char* error = device.route(job, {.workspace = workspace.data});

  const auto expert_of = [&](int slot) {
    const int id = ids.values[slot];
    return id < 0 || id >= 2 * experts || map.values[id] < 0 ? experts : map.values[id];
  };
  std::vector<int> sorted(slots), ends(experts), tokens_of(slots), rows_of(slots);
  std::iota(sorted.begin(), sorted.end(), 0);
  std::ranges::stable_sort(sorted, {}, expert_of);
  for (int expert = 0; expert < experts; ++expert)
    ends[expert] = std::ranges::upper_bound(sorted, expert, {}, expert_of) - sorted.begin();
  for (int row = 0; row < slots; ++row)
    tokens_of[row] = sorted[row] / top_k, rows_of[sorted[row]] = row < ends.back() ? row : -1;
  tally.report("routing of " + std::to_string(slots) + " slots to " + std::to_string(experts),
               error,
               offsets.differences(ends) + token_of_row.differences(tokens_of) +
                   row_of_slot.differences(rows_of));
}

inline void check_combine(const Device& device, Type type, int columns, Tally& tally) {
  constexpr int kRows = 5, kTerms = 10, kSources = 7;
  Integers sources(Integers::random(kRows * kTerms, -1, kSources));
  Combine job = {kRows, kTerms, columns, {.type = type}, sources.pointer(), {}, {.type = type}};
  Buffer in(job.in, kSources, columns), weights(job.weights, kRows, kTerms),
      out(job.out, kRows, columns);
  for (Buffer* each : {&in, &weights}) each->fill([] { return rand() % 9 - 4; });
  out.fill([] { return NAN; });
  const char* error = device.combine(job, {});
  out.download();
  int64_t wrong = 0;
  for (int i = 0; i < kRows * columns; ++i) {
    float sum = 0;
    for (int term = 0; term < kTerms; ++term) {
      const int source = sources.values[i / columns * kTerms + term];
      if (source >= 0) sum += weights.value(i / columns, term) * in.value(source, i % columns);
    }
    wrong += out.value(i / columns, i % columns) != sum;
  }
  tally.report(
      std::string("weighted sum of ") + name_of(type) + ", " + std::to_string(columns) + " columns",
      error, wrong);
}

// With groups, which end at columns 5 and 40, the second moves by one gap.
inline void check_gathering_pack(const Device& device, Type type, int columns, bool has_groups,
                                 Tally& tally) {
  constexpr int kRows = 70, kSources = 9;
  const int width = round_up(columns, kKPack) + has_groups * kGroupGap;
  Integers rows(Integers::random(kRows, 0, kSources)), ends({5, 40});
  Pack job = {.rows = kRows, .columns = columns, .in = {.type = type}, .out = {.type = type}};
  Buffer in(job.in, kSources, columns), out(job.out, kRows, width);
  in.fill([] { return 1 + rand() % 9; }), out.fill([] { return NAN; });
  job.row_map = rows.pointer();
  if (has_groups) job.groups = 2, job.offsets = {ends.data, 1, columns};
  const char* error = device.pack(job, {});
  out.download();
  int64_t wrong = 0;
  for (int i = 0; i < kRows * width; ++i) {
    const int column = i % width, source = has_groups && column >= 5 ? column - kGroupGap : column;
    const bool is_copied =
        has_groups ? column < 5 || (source >= 5 && source < 40) : column < columns;
    wrong +=
        out.value(i / width, column) != (is_copied ? in.value(rows.values[i / width], source) : 0);
  }
  tally.report(std::string("gathering pack of ") + name_of(type) + ", " + std::to_string(columns) +
                   (has_groups ? " columns in groups" : " columns"),
               error, wrong);
}

inline void check_experts(const Device& device, Tally& tally) {
  check_routing(device, 1, 8, 128, tally);
  check_routing(device, 100, 3, 5, tally);
  check_routing(device, 700, 6, 70, tally);
  check_routing(device, 300, 2, kMaxExperts, tally);
  for (Type type : {Type::fp16, Type::bf16, Type::fp32}) check_combine(device, type, 264, tally);
  check_combine(device, Type::bf16, 67, tally);
  for (Type type : {Type::e4m3fn, Type::bf16, Type::fp32})
    check_gathering_pack(device, type, 80, false, tally);
  check_gathering_pack(device, Type::e4m3fn, 75, false, tally);
  check_gathering_pack(device, Type::e4m3fn, 48, true, tally);
}

}  // namespace conformance
