// Chooses the configuration that runs a problem.
#pragma once

#include <optional>
#include <span>

#include "dispatch/tuning_table.h"

namespace fp8 {

enum class Source : uint8_t { measured, nearest, estimated, built_in, forced };

struct Choice {
  Config config;
  Source source;
  bool vendor = false;  // The vendor's library is to be asked first.
};

bool takes_in_list(const Kernel& kernel, const Problem& problem);

// What decides the bits of a sum. K is split into equal parts.
struct Summation {
  std::string_view order;  // As kernels name it.
  int split_k;

  auto operator<=>(const Summation&) const = default;
};

// A problem on a device, as it will be after packing. `key` is of the problem as it came.
struct Request {
  const Device& device;
  int compute_units;
  const Problem& problem;
  ProblemKey key;
  std::span<const Problem> list = {};  // All that a listed problem stands for.
  Features layouts = {};               // Of the operands as they came.
  Features features = features_asked();
  std::optional<Summation> summation = {};  // If given, only configurations that have it will do.

  Features features_asked() const;
  bool admits(const Kernel& kernel) const;
  bool supports(const Config& config) const;
  float estimate_us(const Config& config) const;
  // Completes a configuration that names its kernel, if that kernel exists and can run it.
  std::optional<Config> resolve(std::string_view kernel, Config config) const;
  // Every supported kernel, split and multicast, in the default tile order.
  std::vector<Config> candidates() const;
};

// While this is on, in every thread, a row's bits depend on no other row, nor on their number.
void set_batch_invariant(bool on);
bool is_batch_invariant();

// In order: a measured entry, the measured entry with the nearest M, an estimated entry, and the
// cost model's best. That comes first if it reads a transposed a in place. Each thread remembers
// its choices.
Choice choose(const Request& request);

}  // namespace fp8
