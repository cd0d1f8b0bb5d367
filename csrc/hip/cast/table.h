// Gives a device its kernels other than the products.
#pragma once

#include "hip/cast/dequantize_kernel.h"
#include "hip/cast/launch.h"
#include "hip/cast/pack_kernel.h"
#include "hip/experts/combine.h"
#include "hip/experts/routing.h"
#include "hip/window/depthwise.h"
#include "hip/window/pool.h"

namespace fp8 {

template <class Arch>
void add_conversions(Device& device) {
  device.cast = start_cast<Arch>;
  device.quantize = start_quantize<Arch>;
  device.norm_quantize = start_norm_quantize<Arch>;
  device.dequantize = DequantizeKernel<Arch>::start;
  device.route = RoutingKernel<Arch>::start;
  device.combine = start_combine<Arch>;
  device.pool = start_pool<Arch>;
  device.depthwise = DepthwiseKernel<Arch>::start;
  device.pack = PackKernel<Arch>::start;
}

}  // namespace fp8
