// Whether strided tensors share memory, element by element.
#pragma once

#include <optional>

#include "torch/tensor.h"

namespace fp8::torch {

// Both functions give up on strides that would take long to decide, and then report an overlap.

// Whether two of a tensor's elements are in one place.
bool overlaps_itself(const Tensor& tensor);

struct Access {
  const Tensor* tensor;  // Null to leave this access out.
  bool writes;
};

// The indices of a write and of another access that share memory.
std::optional<std::pair<size_t, size_t>> find_overlap(std::span<const Access> accesses);

}  // namespace fp8::torch
