// Gives a device its casts, quantisation, norm and packing.
#pragma once

#include "hip/cast/launch.h"
#include "hip/cast/pack_kernel.h"

namespace fp8 {

template <class Arch>
void add_conversions(Device& device) {
  device.cast = start_cast<Arch>;
  device.quantize = start_quantize<Arch>;
  device.norm_quantize = start_norm_quantize<Arch>;
  device.pack = PackKernel<Arch>::start;
}

}  // namespace fp8
