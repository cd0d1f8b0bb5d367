#include "torch/checks.h"

#include <algorithm>
#include <array>
#include <utility>

namespace fp8::torch {

void check_operand_types(Named a, Named b) {
  const Type x = a->type(), y = b->type();
  const auto widens = [](Type half, Type other) {
    return is_half(half) && (is_fp8(other) || other == Type::int8 || other == half);
  };
  if ((is_fp8(x) && is_fp8(y)) || widens(x, y) || widens(y, x)) return;
  fail(a.name, " is ", a->type_name(), " and ", b.name, " is ", b->type_name(),
       ", but both must be FP8, or one float16 or bfloat16 and the other FP8, int8 or the same "
       "type.",
       x == Type::fp32 || y == Type::fp32 ? " Pass float32 data through quantize first." : "");
}

Activation parse_activation(const std::string& name) {
  const auto* found = std::ranges::find(kActivationNames, name);
  if (found == std::end(kActivationNames))
    fail("activation is '", name, "', but it must be ", alternatives(kActivationNames), ".");
  return Activation(found - kActivationNames);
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
