// The entry point of a CPU library.
#include <cstdio>

#include "cpu/kernels.h"
#include "cpu/simd.h"

const char* fp8_open_device(int, const char*, fp8::Device* device) {
  using namespace fp8::cpu;
  *device = {.native_type = fp8::Type::e4m3fn,
             .rates = {.cycles_per_us = 3000},
             .kernels = gemm_kernels().data(),
             .kernel_count = int(gemm_kernels().size()),
             .cast = cast,
             .quantize = quantize,
             .norm_quantize = norm_quantize,
             .dequantize = dequantize,
             .route = route,
             .combine = combine,
             .plan_attention = [](const fp8::Attention&, int) { return fp8::AttentionPlan(); },
             .attend = attend,
             .append = append,
             .pool = pool,
             .depthwise = depthwise};
  snprintf(device->target, sizeof(device->target), "%s", kTarget);
  return nullptr;
}
