// Takes a Problem to a kernel: packs its operands if they need it, chooses and launches.
#pragma once

#include <functional>

#include "torch/choice.h"
#include "torch/devices.h"

namespace fp8::torch {

void run(Problem problem, Call& call);
void run_list(std::vector<Problem> problems, Call& call);

// How the tuner, `explain` and the tests steer the calls of one thread.
struct Steering {
  // If set, calls report what they would run and start no kernel.
  std::function<void(const Request&, const Choice&)> observer;
  // If not empty, calls use this kernel with `forced_config`, or fail.
  std::string forced_kernel;
  Config forced_config;
};

Steering& steering();

}  // namespace fp8::torch
