#include "torch/checks.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "torch/batching.h"
#include "torch/scales.h"

namespace fp8::torch {

void check_operand_types(Named a, Named b) {
  const Type x = a->type(), y = b->type();
  const auto widens = [](Type half, Type other) {
    return is_half(half) && (is_fp8(other) || other == Type::int8 || other == half);
  };
  if ((is_fp8(x) && is_fp8(y)) || widens(x, y) || widens(y, x)) return;
  if (x == Type::int8 && y == x) return;
  if (is_four_bit(y) && (is_half(x) || is_fp8(x))) return;
  if (x == Type::e2m1 && y == x) return;
  fail(a.name, " is ", a->type_name(), " and ", b.name, " is ", b->type_name(),
       ", but both must be FP8, both int8, or one float16 or bfloat16 and the other FP8, int8 or "
       "the same type. Against FP8, float16 or bfloat16, ",
       b.name, " may also have 4 bits.",
       is_four_bit(x) ? " The first may have 4 bits only if both are MXFP4, in float4_e2m1fn_x2."
                      : "",
       x == Type::fp32 || y == Type::fp32 ? " Pass float32 data through quantize first." : "");
}

Activation parse_activation(const std::string& name) {
  const auto* found = std::ranges::find(kActivationNames, name);
  if (found == std::end(kActivationNames))
    fail("activation is '", name, "', but it must be ", alternatives(kActivationNames), ".");
  return Activation(found - kActivationNames);
}

Type float_output(std::optional<Dtype> dtype, const Tensor& a, const Tensor& b) {
  if (!dtype) return is_half(a.type()) ? a.type() : is_half(b.type()) ? b.type() : Type::bf16;
  if (!is_wide(dtype->type) && !is_fp8(dtype->type)) {
    fail("the output would be ", dtype->name(),
         ", but it must be bfloat16, float16, float32 or an FP8 type.");
  }
  return dtype->type;
}

Epilogue linear_epilogue(const EpilogueArguments& arguments, Sizes sizes, int64_t columns) {
  const auto& [bias, activation, addend, alpha, beta, scale_out] = arguments;
  require_shape({"bias", bias}, {&columns, 1});
  for (const auto& [name, factor] : {std::pair("alpha", alpha), {"beta", beta}}) {
    if (std::isfinite(factor) && std::isinf(float(factor)))
      fail(name, " is ", factor, ", but it must be within float32's range.");
  }
  Epilogue epilogue = {.bias = wide_matrix({"bias", bias}),
                       .addend = wide_matrix({"addend", addend}),
                       .alpha = float(alpha),
                       .beta = float(beta),
                       .activation = parse_activation(activation)};
  if (addend && (size_t(addend.dim()) > sizes.size() || !broadcasts_to(addend.sizes(), sizes)))
    fail("addend is ", addend.sizes(), ", but it must broadcast to the output, ", sizes, ".");
  if (beta == 0) epilogue.addend = {};
  if (!scale_out) return epilogue;
  if (scale_out.numel() != 1)
    fail("scale_out is ", scale_out.sizes(), ", but it must have one element.");
  check_scale_type({"scale_out", scale_out});
  epilogue.scale_out = scale_out.matrix();
  return epilogue;
}

Matrix wide_matrix(Named argument) {
  if (argument.tensor && !is_wide(argument->type())) {
    fail(argument.name, " is ", argument->type_name(),
         ", but it must be float32, bfloat16 or float16.");
  }
  return argument->matrix();
}

void require_shape(Named argument, Sizes sizes) {
  if (argument.tensor && !std::ranges::equal(argument->sizes(), sizes)) {
    fail(argument.name, " is ", argument->sizes(), ", but it must be ", sizes, ".");
  }
}

Matrix stacked_bias(Named bias, int64_t groups, int64_t columns) {
  require_shape(bias, std::array{groups, columns});
  Matrix matrix = wide_matrix(bias);
  matrix.inner_stride = std::exchange(matrix.row_stride, 0);
  return matrix;
}

Matrix integer_matrix(Named argument) {
  if (argument.tensor && argument->type() != Type::int32 && argument->type() != Type::int64)
    fail(argument.name, " is ", argument->type_name(), ", but it must be int32 or int64.");
  return argument->matrix();
}

}  // namespace fp8::torch
