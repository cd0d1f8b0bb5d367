// Checks of single arguments that several operators share. Each names what came and what would fit.
#pragma once

#include <optional>

#include "core/gemm.h"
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

// A product's output has `dtype` or else the type of a 16-bit operand, or else bf16.
Type float_output(std::optional<Dtype> dtype, const Tensor& a, const Tensor& b);

// What gemm and conv do to their sums.
struct EpilogueArguments {
  const Tensor& bias;
  const std::string& activation;
  const Tensor& addend;
  double alpha, beta;
  const Tensor& scale_out;
};

// All but `out`, for an output of these sizes whose bias has `columns` elements.
Epilogue linear_epilogue(const EpilogueArguments& arguments, Sizes sizes, int64_t columns);

}  // namespace fp8::torch
