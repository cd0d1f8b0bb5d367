// The route through aten::_scaled_mm to the vendor's library: hipBLASLt or cuBLASLt.
#pragma once

#include "torch/devices.h"
#include "torch/tuning_table.h"

namespace fp8::torch {

// When a call takes the route: never, where it was measured to win, or wherever it can.
enum class VendorUse : uint8_t { never, if_faster, always };
void set_vendor_use(VendorUse use);
VendorUse vendor_use();

// The tensors that a Problem's matrices start in.
struct GemmTensors {
  const Tensor &a, &b, &scale_a, &scale_b, &bias, &out;
};

// False for what _scaled_mm cannot express, and for what it has refused on this thread before.
bool vendor_takes(const Problem& problem, const ProblemKey& key, const Call& call);
// The library allocates and loads code on its first call, which a graph's capture forbids.
bool vendor_is_ready(const ProblemKey& key, const Call& call);
// Returns false if the library refuses.
bool run_vendor(const Problem& problem, const ProblemKey& key, const GemmTensors& tensors,
                const Call& call);

}  // namespace fp8::torch
