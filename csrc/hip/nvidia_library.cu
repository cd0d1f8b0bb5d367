// The entry point of the NVIDIA library.
#include <cstdio>
#include <vector>

#include "hip/arch/platform.h"

namespace fp8 {

void fill_nvidia(Device&);
// Null unless sm_90 was built.
__attribute__((weak)) void add_hopper_kernels(std::vector<Kernel>&);

namespace {

__global__ void probe() {}

void add_hopper(Device& device) {
  static const std::vector<Kernel> kernels = [&] {
    std::vector<Kernel> all(device.kernels, device.kernels + device.kernel_count);
    add_hopper_kernels(all);
    return all;
  }();
  device.kernels = kernels.data();
  device.kernel_count = kernels.size();
}

}  // namespace
}  // namespace fp8

const char* fp8_open_device(int index, const char* target, fp8::Device* device) {
  using namespace fp8;
  cudaDeviceProp properties = {.major = 9, .multiProcessorCount = 132};
  if (target) {
    if (sscanf(target, "sm_%d", &properties.major) != 1) return "it is not an NVIDIA target";
    properties.minor = properties.major % 10, properties.major /= 10;
  } else if (index >= kMaxDevices) {
    return "at most 64 devices are supported";
  } else if (auto error = describe(cudaGetDeviceProperties(&properties, index))) {
    return error;
  }
  const int version = properties.major * 10 + properties.minor;
  snprintf(device->target, sizeof(device->target), "sm_%d", version);
  if (version < 80) return "NVIDIA cards are supported from sm_80 on";
  if (!target) {
    cudaFuncAttributes attributes;
    const cudaError_t error = cudaFuncGetAttributes(&attributes, probe);
    if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction) {
      return kNotBuilt;
    }
    if (error != cudaSuccess) return describe(error);
  }

  device->compute_units = properties.multiProcessorCount;
  device->native_type = Type::e4m3fn;
  // An H100's figures, with memory in proportion to the SMs.
  device->rates = {1600, 2.64e6f / 132 * properties.multiProcessorCount, 53};
  fill_nvidia(*device);
  if (version == 90 && add_hopper_kernels) add_hopper(*device);
  return nullptr;
}
