// Gives a device its casts, quantisation and packing.
#pragma once

#include "hip/cast/launch.h"
#include "hip/cast/pack_kernel.h"

namespace fp8 {

template <class Arch>
void add_conversions(Device& device) {
  device.cast = start_cast<Arch>;
  device.quantize = start_quantize<Arch>;
  device.pack = PackKernel<Arch>::start;
}

}  // namespace fp8
