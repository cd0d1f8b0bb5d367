// Takes a Problem to a kernel: packs its operands if they need it, chooses and launches.
#pragma once

#include <functional>

#include "dispatch/choice.h"
#include "dispatch/packing.h"
#include "dispatch/vendor.h"

namespace fp8 {

// Only with a `vendor` can a problem go to the vendor's library.
void run(const Problem& problem, Executor& executor, const VendorCall* vendor = nullptr);
void run_list(const std::vector<Problem>& problems, Executor& executor);

// How the tuner, `explain` and the tests steer the calls of one thread.
struct Steering {
  // If set, calls report what they would run and start no kernel.
  struct Observers {
    std::function<void(const Request&, const Choice&, const std::vector<CopyReport>&)> product;
    std::function<void(const ProblemKey&, const Choice&, const std::vector<int>& splits)> attention;
  } observers;
  // If not empty, products use this kernel with `forced_config`, or fail. It may be "vendor".
  // Attention obeys only kAttentionKernel.
  std::string forced_kernel;
  Config forced_config;
};

Steering& steering();

}  // namespace fp8
