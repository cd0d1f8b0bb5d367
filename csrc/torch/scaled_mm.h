// Reaches the vendor's library through aten::_scaled_mm.
#pragma once

#include "dispatch/vendor.h"
#include "torch/tensor.h"

namespace fp8::torch {

class ScaledMm final : public VendorCall {
 public:
  // The tensors that a Problem's matrices start in.
  struct Tensors {
    const Tensor &a, &b, &scale_a, &scale_b, &bias, &out;
  };

  explicit ScaledMm(const Tensors& tensors) : tensors_(tensors) {}
  bool run(const Problem& problem) const override;

 private:
  Tensors tensors_;
};

}  // namespace fp8::torch
