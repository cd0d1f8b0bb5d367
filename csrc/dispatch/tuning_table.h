// Tuned configurations. Python reads the files and hands their entries over.
#pragma once

#include <compare>
#include <string>
#include <vector>

#include "core/library.h"

namespace fp8 {

// What identifies a problem for tuning. M is last, so that neighbours in M sort together.
struct ProblemKey {
  int n, k, batch, groups;
  Type a, b, out;
  Scaling scaling;
  bool fast_accum, row_major_b;
  bool listed;  // The sizes are those of the largest of `batch` problems of a gemm_list.
  bool gated;
  Scaling out_scaling;
  int taps;  // Of a convolution's window, or 0.
  // With heads, this is attention: m sequences of `queries` tokens, n keys each, and heads of k.
  int heads, kv_heads, queries, page_size;
  bool causal;
  int m;

  static ProblemKey of(const Problem& problem);
  // Lengths change with every step and prompt, so they are rounded up into bands.
  static ProblemKey of(const Attention& job);
  // A product of this kind with no data, for the cost model.
  Problem example() const;
  auto operator<=>(const ProblemKey&) const = default;
};

enum class Origin : uint8_t { user, shipped, estimated };  // From the most trusted.

struct Entry {
  std::string target;
  ProblemKey key;
  Origin origin;
  int compute_units;
  float time_us;
  bool vendor_wins;
  std::string kernel;
  Config config;  // Apart from its kernel index, which only a device can give.
};

void set_tuning_entries(std::vector<Entry> entries);
// Changes whenever the entries do.
uint64_t tuning_generation();

// The entries for this problem, and for the nearest tuned values of M on either side.
std::vector<Entry> entries_near(std::string_view target, const ProblemKey& key);

}  // namespace fp8
