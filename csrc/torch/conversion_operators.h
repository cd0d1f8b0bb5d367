// The parts of fp8::quantize that other operators use.
#pragma once

#include "torch/devices.h"

namespace fp8::torch {

Scaling parse_quantize_scaling(std::string_view name);

// Quantises a wide x. `out` and `scale` are contiguous, and have the shapes that `quantize` gives.
void quantize_into(const Tensor& x, Scaling scaling, const Tensor& out, const Tensor& scale,
                   Call& call, Bytes next_weight);

}  // namespace fp8::torch
