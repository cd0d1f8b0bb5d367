// Scale tensors: what a given one covers, and the shape of a new one.
#pragma once

#include "torch/tensor.h"

namespace fp8::torch {

// Which of the covered tensor's last two dimensions is K. A cast has none.
enum class Depth { none, columns, rows };

void check_scale_type(Named scale);

// The scale as a matrix that is indexed like `covered`. Its leading dimensions must broadcast to
// `leading`.
Matrix scale_matrix(Named scale, Named covered, Depth depth, Sizes leading);

// The same for a stack of matrices, whose index is the inner batch index.
Matrix stacked_scale(Named scale, Named covered, Depth depth);

// Reads the name that `argument` gives to one of the `allowed` scalings.
Scaling parse_scaling(std::string_view argument, std::string_view name,
                      std::initializer_list<Scaling> allowed);

// The sizes of the scale of a matrix.
std::array<int64_t, 2> scale_sizes(int64_t rows, int64_t columns, Scaling scaling);

// A new scale for a tensor of these sizes, and a matrix of it that is indexed like that tensor.
Tensor empty_scale(Sizes covered, Scaling scaling, DeviceIndex device);
Matrix scale_matrix(const Tensor& scale, Scaling scaling);

}  // namespace fp8::torch
