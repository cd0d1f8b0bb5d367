// Takes attention to its kernel. What is tuned is the split of the keys.
#pragma once

#include "core/attention.h"
#include "dispatch/executor.h"

namespace fp8 {

// Stands for a kernel's name in a configuration. The library chooses among its kernels itself.
constexpr const char* kAttentionKernel = "attention";

void run(Attention job, Executor& executor);

}  // namespace fp8
