// Left alone, warpgroups that start to multiply together stay together, and then all leave the
// matrix unit idle at once. These barriers make them issue their multiplies in order.
#pragma once

#include "hopper/async.h"

namespace fp8::hopper {

template <int kWarpgroups>
class Turns {
 public:
  FP8_DEVICE Turns(int warp, bool is_used) : own_(warp / 4), is_used_(is_used) {
    if (own_ == kWarpgroups - 1) pass();
  }
  FP8_DEVICE ~Turns() {
    if (own_ == 0) take();
  }

  FP8_DEVICE void take() const {
    if (is_used_) asm volatile("bar.sync %0, 256;" ::"r"(kTurnBarriers + own_) : "memory");
  }
  FP8_DEVICE void pass() const {
    const int next = kWarpgroups == 2 ? 1 - own_ : (own_ + 1) % kWarpgroups;
    if (is_used_) asm volatile("bar.arrive %0, 256;" ::"r"(kTurnBarriers + next) : "memory");
  }

 private:
  int own_;
  bool is_used_;
};

}  // namespace fp8::hopper
