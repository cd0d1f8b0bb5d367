// Where a call runs, and where its temporary memory comes from.
#pragma once

#include "core/library.h"

namespace fp8 {

// A GPU's index, or kCpu.
using DeviceIndex = int;
constexpr DeviceIndex kCpu = -1;

class Executor {
 public:
  // Memory that stays valid for the kernels that this call starts.
  virtual void* allocate(int64_t bytes) = 0;

  const DeviceIndex index;
  const Device& device;
  Context context;

 protected:
  Executor(DeviceIndex index, const Device& device) : index(index), device(device) {}
  ~Executor() = default;
};

}  // namespace fp8
