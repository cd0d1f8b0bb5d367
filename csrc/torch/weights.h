// The second operand of a product and its scales, whether it has 4 bits or more.
#pragma once

#include "core/gemm.h"
#include "torch/scales.h"

namespace fp8::torch {

struct Weight {
  Named values, scale, global_scale;
  Depth depth;

  bool is_packed() const { return is_four_bit(values->type()); }
  int64_t n() const { return values->size(depth == Depth::rows ? 1 : 2); }
  int64_t k() const { return values->size(depth == Depth::rows ? 2 : 1) << is_packed(); }

  // The tensors behind the problem's `b.scale` and `group_scales`.
  const Tensor& plain_scale() const { return (is_packed() ? global_scale : scale).tensor; }
  const Tensor& group_scales() const { return (is_packed() ? scale : global_scale).tensor; }

  // Makes this the problem's b. The scales' leading dimensions must broadcast to `leading`.
  void bind(Problem& problem, Sizes leading) const;
  // The same for a stack of matrices, whose index is the inner batch index.
  void bind_stack(Problem& problem) const;
};

}  // namespace fp8::torch
