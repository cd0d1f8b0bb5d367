// The entry point of the AMD library: finds the table for a card.
#include <cstdio>
#include <string>
#include <string_view>

#include "hip/arch/platform.h"
#include "hip/targets/registry.h"

namespace fp8 {
namespace {

// The build defines FP8_TARGETS without quotes, which hipcc would pass through a shell.
#define FP8_QUOTE(...) #__VA_ARGS__
#define FP8_EXPAND_AND_QUOTE(...) FP8_QUOTE(__VA_ARGS__)
constexpr std::string_view kBuiltTargets = FP8_EXPAND_AND_QUOTE(FP8_TARGETS);

struct Target {
  std::string_view name, family;
  Type native_type;
  int compute_units;  // Of the card named, as HIP counts them. A real card reports its own.
  Rates rates;
};

using enum Type;
const Target kTargets[] = {
    {"gfx908", "cdna1", e4m3fn, 120, {1500, 1.0e6, 20}},    // MI100
    {"gfx90a", "cdna2", e4m3fn, 104, {1700, 1.3e6, 32}},    // MI210, half an MI250
    {"gfx942", "cdna3", e4m3fnuz, 304, {1700, 4.0e6, 40}},  // MI300X
    {"gfx950", "cdna4", e4m3fn, 256, {2000, 6.0e6, 48}},    // MI355X
    {"gfx1030", "rdna2", e4m3fn, 40, {2200, 0.45e6, 40}},   // RX 6900 XT
    {"gfx1031", "rdna2", e4m3fn, 20, {2400, 0.35e6, 40}},   // RX 6700 XT
    {"gfx1032", "rdna2", e4m3fn, 16, {2400, 0.23e6, 40}},   // RX 6600 XT
    {"gfx1033", "rdna2", e4m3fn, 4, {1600, 0.07e6, 40}},    // Steam Deck
    {"gfx1034", "rdna2", e4m3fn, 8, {2600, 0.13e6, 40}},    // RX 6500 XT
    {"gfx1035", "rdna2", e4m3fn, 6, {2200, 0.07e6, 40}},    // Radeon 680M
    {"gfx1036", "rdna2", e4m3fn, 1, {2200, 0.06e6, 40}},    // Ryzen 7000's graphics
    {"gfx1100", "rdna3", e4m3fn, 48, {2300, 0.85e6, 48}},   // RX 7900 XTX
    {"gfx1101", "rdna3", e4m3fn, 30, {2300, 0.55e6, 48}},   // RX 7800 XT
    {"gfx1102", "rdna3", e4m3fn, 16, {2400, 0.26e6, 48}},   // RX 7600
    {"gfx1103", "rdna3", e4m3fn, 6, {2600, 0.08e6, 48}},    // Radeon 780M
    {"gfx1150", "rdna3", e4m3fn, 8, {2600, 0.10e6, 48}},    // Radeon 890M
    {"gfx1151", "rdna3", e4m3fn, 20, {2600, 0.22e6, 48}},   // Radeon 8060S
    {"gfx1152", "rdna3", e4m3fn, 4, {2800, 0.09e6, 48}},    // Radeon 860M
    {"gfx1153", "rdna3", e4m3fn, 1, {2800, 0.07e6, 48}},    // Radeon 820M
    {"gfx1200", "rdna4", e4m3fn, 16, {2700, 0.29e6, 64}},   // RX 9060 XT
    {"gfx1201", "rdna4", e4m3fn, 32, {2700, 0.58e6, 64}},   // RX 9070 XT
};

}  // namespace
}  // namespace fp8

const char* fp8_open_device(int index, const char* target, fp8::Device* device) {
  hipDeviceProp_t properties = {};
  if (!target) {
    const hipError_t error = hipGetDeviceProperties(&properties, index);
    if (error != hipSuccess) return hipGetErrorString(error);
    target = properties.gcnArchName;
  }
  // The code is built to run with any setting of the features that follow a colon.
  const std::string name(std::string_view(target).substr(0, std::string_view(target).find(':')));
  snprintf(device->target, sizeof(device->target), "%s", name.c_str());

  for (const fp8::Target& known : fp8::kTargets) {
    if (known.name != name) continue;
    if (fp8::kBuiltTargets.find(name) == std::string_view::npos) return fp8::kNotBuilt;
    device->compute_units =
        properties.multiProcessorCount ? properties.multiProcessorCount : known.compute_units;
    device->native_type = known.native_type;
    device->rates = known.rates;
    device->is_capturing = fp8::is_capturing;
    fp8::family_tables().at(known.family).fill(*device);
    return nullptr;
  }
  if (name.starts_with("gfx125"))
    return "it has other matrix instructions than RDNA4, and no kernels";
  return "it is not one of the supported AMD targets";
}
