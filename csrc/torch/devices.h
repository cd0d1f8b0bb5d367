// The loaded kernel libraries, and the devices that they serve.
#pragma once

#include "core/library.h"
#include "torch/tensor.h"

namespace fp8::torch {

// Makes the library at `path` serve CPU tensors or GPU tensors.
void use_cpu_library(const std::string& path);
void use_gpu_library(const std::string& path);
// The error for GPU tensors when no library serves them.
void set_missing_gpu_message(const std::string& message);

// The result lives as long as the process.
const Device& device_at(DeviceIndex index);
// Describes a kind of card, which need not be present.
Device describe_target(const std::string& library_path, const std::string& target);

// While one lives, its device is the current one.
class DeviceGuard {
 public:
  explicit DeviceGuard(DeviceIndex index);
  DeviceGuard(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  DeviceGuardOpaque* handle_ = nullptr;
};

// An operator's call, on torch's current stream and allocator. The allocator orders the reuse of
// temporary memory after the call's kernels on that stream.
class Call final : DeviceGuard, public Executor {
 public:
  explicit Call(DeviceIndex index);
  void* allocate(int64_t bytes) override;
  // Takes memory for the next few allocations of these sizes in one trip through torch's allocator.
  void reserve(std::initializer_list<int64_t> sizes);

 private:
  std::vector<Tensor> temporaries_;
  std::span<char> reserved_;
};

}  // namespace fp8::torch
