#pragma once
#include "hip/cast/cast.h"
#include "hip/cast/pack.h"
namespace fp8 {
template <class Arch>
void add_conversions(Device& device) {
  device.cast = start_cast<Arch>;
  device.quantize = start_quantize<Arch>;
  device.pack = PackKernel<Arch>::start;
}
}  // namespace fp8
