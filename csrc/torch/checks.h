// Checks of single arguments that several operators share. Each names what came and what would fit.
#pragma once

#include "core/activation.h"
#include "torch/tensor.h"

namespace fp8::torch {

// An absent tensor passes the checks of one argument, and gives an absent matrix.
Matrix wide_matrix(Named argument);
Matrix integer_matrix(Named argument);
// A bias of [groups, columns], as one row for each inner batch index.
Matrix stacked_bias(Named bias, int64_t groups, int64_t columns);
void require_shape(Named argument, Sizes sizes);
void check_operand_types(Named a, Named b);
Activation parse_activation(const std::string& name);

}  // namespace fp8::torch
