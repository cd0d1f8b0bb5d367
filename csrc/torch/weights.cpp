#include "torch/weights.h"

#include <bit>

#include "torch/batching.h"

namespace fp8::torch {
namespace {

void check_scale_type(const Weight& weight) {
  using enum Type;
  const auto& [values, scale, global_scale, depth] = weight;
  const Type type = scale.tensor ? scale->type() : other;
  const bool is_for_e2m1 = type == e8m0 || type == e4m3fn;
  if (values->type() == e2m1 ? is_for_e2m1 : is_wide(type) || type == int32) return;
  fail(scale.name, " is ", scale.tensor ? scale->type_name() : "None", ", but ", values.name,
       " is ", values->type_name(),
       values->type() == e2m1
           ? ", which needs float8_e8m0fnu scales (MXFP4) or float8_e4m3fn ones (NVFP4)."
           : ", which holds pairs of int4 and needs float32, bfloat16 or float16 scales, or the "
             "result of with_zero_points.",
       is_for_e2m1 ? " For MXFP4 or NVFP4, view the bytes as float4_e2m1fn_x2." : "");
}

// As a matrix of [N, K].
Matrix group_scale_matrix(const Weight& weight, Sizes leading) {
  const auto& [values, scale, global_scale, depth] = weight;
  check_scale_type(weight);
  if (weight.k() % kLeastGroup) {
    fail(values.name, " is ", values->sizes(), ", so K is ", weight.k(),
         ", but for 4-bit data it must be a multiple of ", kLeastGroup, ".");
  }
  const bool by_rows = depth == Depth::rows;
  const int64_t groups = scale->size(by_rows ? 2 : 1), rows = scale->size(by_rows ? 1 : 2);
  int shift = std::countr_zero(unsigned(kLeastGroup));
  while (shift < 30 && ceil_div(weight.k(), int64_t(1) << shift) > groups) ++shift;
  const bool fits = groups == 1 || ceil_div(weight.k(), int64_t(1) << shift) == groups;
  if (!fits || (rows != 1 && rows != weight.n()) || (scale->dim() == 1 && scale->numel() != 1)) {
    fail(scale.name, " is ", scale->sizes(), ", but ", values.name, " has N = ", weight.n(),
         " and K = ", weight.k(), ", so it must be ", by_rows ? "[K / group, N]" : "[N, K / group]",
         ", where a group is 16, 32, 64 or a larger power of two.",
         by_rows && groups == weight.n() ? " For a weight's scale, pass scale.t()." : "");
  }
  if (const int group = scale->type() == Type::e8m0 ? kMxBlock : kLeastGroup;
      values->type() == Type::e2m1 && groups != ceil_div(weight.k(), group)) {
    fail(scale.name, " is ", scale->sizes(), ", but e2m1 has one ", scale->type_name(),
         " scale for each ", group, " of K, which is ", weight.k(), ".");
  }
  if (!broadcasts_to(scale->leading(), leading)) {
    fail(scale.name, " is ", scale->sizes(), ", but its leading dimensions must broadcast to ",
         leading, ".");
  }
  Matrix matrix = by_rows ? scale->matrix().transposed() : scale->matrix();
  matrix.column_shift = shift;
  return matrix;
}

// `plain_scale` is indexed like the tensor of values.
void bind_with(const Weight& weight, Problem& problem, const Matrix& plain_scale, Sizes leading) {
  const auto& [values, scale, global_scale, depth] = weight;
  problem.b = {values->matrix(), plain_scale};
  if (depth == Depth::rows) problem.b = {problem.b.values.transposed(), plain_scale.transposed()};
  if (!weight.is_packed()) {
    if (!global_scale.tensor) return;
    fail(global_scale.name, " is for 4-bit data, but ", values.name, " is ", values->type_name(),
         ". Multiply it into ", scale.name, ".");
  }
  if (problem.b.scale.column_stride || problem.b.scale.row_shift) {
    fail(global_scale.name, " is ", global_scale->sizes(),
         ", but a global scale covers all of a matrix, or all of K for each of N.");
  }
  problem.b.values.column_shift = 1;
  problem.group_scales = group_scale_matrix(weight, leading);
  if (problem.a.scale.column_stride && is_half(problem.a.values.type))
    fail("against 4-bit data, only an FP8 or MXFP4 operand may have scales that change along K.");
  if (is_four_bit(problem.a.values.type) && !problem.has_mxfp4_b()) {
    fail(scale.name, " is ", scale->type_name(),
         ", but against a 4-bit a it must be float8_e8m0fnu (MXFP4). NVFP4 weights take FP8, "
         "float16 or bfloat16 inputs.");
  }
}

}  // namespace

void Weight::bind(Problem& problem, Sizes leading) const {
  bind_with(*this, problem,
            scale_matrix(is_packed() ? global_scale : scale, values, depth, leading), leading);
}

void Weight::bind_stack(Problem& problem) const {
  bind_with(*this, problem, stacked_scale(is_packed() ? global_scale : scale, values, depth),
            values->leading());
  problem.b.values.inner_stride = values->stride(3);
  problem.group_scales.inner_stride = group_scales().stride(3);
}

}  // namespace fp8::torch
