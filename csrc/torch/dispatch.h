// Takes a Problem to a kernel: packs its operands if they need it, chooses and launches.
#pragma once

#include <functional>

#include "torch/choice.h"
#include "torch/vendor.h"

namespace fp8::torch {

// Only with its `tensors` can a problem go to the vendor's library.
void run(const Problem& problem, Call& call, const GemmTensors* tensors = nullptr);
void run_list(const std::vector<Problem>& problems, Call& call);

// How the tuner, `explain` and the tests steer the calls of one thread.
struct Steering {
  // If set, calls report what they would run and start no kernel.
  std::function<void(const Request&, const Choice&)> observer;
  // If not empty, calls use this kernel with `forced_config`, or fail. It may be "vendor".
  std::string forced_kernel;
  Config forced_config;
};

Steering& steering();

}  // namespace fp8::torch
