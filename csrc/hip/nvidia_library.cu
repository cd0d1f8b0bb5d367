// The entry point of the NVIDIA library.
#include <cstdio>
#include <vector>

#include "hip/arch/platform.h"
#include "hip/targets/registry.h"

namespace fp8 {
namespace {

__global__ void probe() {}

// The shared kernels, and then Hopper's own if sm_90 was built.
const FamilyTable& hopper_table() {
  static const FamilyTable table = [] {
    FamilyTable all = family_tables().at("nvidia");
    // On an H100, the loop that takes any scales is this much slower than its instructions suggest.
    constexpr float kFineSlowdown = 2.5f;
    for (Kernel& kernel : all.kernels) {
      if (kernel.capabilities.supported.includes(loop_capabilities(Scaling::fine).supported))
        kernel.macs_per_cycle /= kFineSlowdown;
    }
    if (const auto own = family_tables().find("hopper"); own != family_tables().end()) {
      all.kernels.insert(all.kernels.end(), own->second.kernels.begin(), own->second.kernels.end());
      all.add_attention = own->second.add_attention;
    }
    return all;
  }();
  return table;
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
  device->is_capturing = is_capturing;
  (version == 90 ? hopper_table() : family_tables().at("nvidia")).fill(*device);
  return nullptr;
}
