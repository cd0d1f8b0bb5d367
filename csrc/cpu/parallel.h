// Threading, through the caller's thread pool.
#pragma once

#include "core/library.h"

namespace fp8::cpu {

// Calls `body(begin, end)` on parts of [0, count) that are no shorter than `grain`.
template <class Body>
const char* parallel_for(const Context& context, int64_t count, int64_t grain, Body body) {
  const auto call = [](int64_t begin, int64_t end, void* state) {
    (*static_cast<Body*>(state))(begin, end);
  };
  return context.parallel_for(0, count, grain, call, &body) ? "the thread pool failed" : nullptr;
}

}  // namespace fp8::cpu
