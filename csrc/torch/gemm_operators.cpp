// The products: from checked arguments to a Problem.
#include "dispatch/dispatch.h"
#include "torch/batching.h"
#include "torch/checks.h"
#include "torch/devices.h"
#include "torch/operators.h"
#include "torch/scaled_mm.h"
#include "torch/weights.h"

namespace fp8::torch {
namespace {

Weight as_weight(const Tensor& b, const Tensor& scale_b, const Tensor& global_scale_b) {
  return {{"b", b}, {"scale_b", scale_b}, {"global_scale_b", global_scale_b}, Depth::rows};
}

Operand mxfp4_input(Named a, Named scale, Sizes leading) {
  const int64_t k = 2 * a->size(1);
  if (!scale.tensor || scale->type() != Type::e8m0) {
    fail(scale.name, " is ", scale.tensor ? scale->type_name() : "None", ", but ", a.name,
         " has 4 bits, so it must be MXFP4, which has float8_e8m0fnu scales.");
  }
  if (k % kMxBlock) {
    fail(a.name, " is ", a->sizes(), ", so K is ", k, ", but for a 4-bit ", a.name,
         " it must be a multiple of ", kMxBlock, ".");
  }
  const std::array sizes = {a->size(2), k / kMxBlock};
  if (scale->dim() < 2 || scale->size(2) != sizes[0] || scale->size(1) != sizes[1] ||
      !broadcasts_to(scale->leading(), leading)) {
    fail(scale.name, " is ", scale->sizes(), ", but ", a.name, " has K = ", k,
         ", so it must end in ", Sizes(sizes), ", and its leading dimensions must broadcast to ",
         leading, ".");
  }
  Operand operand = {a->matrix(),
                     scale->numel() ? scale_matrix(scale.tensor, Scaling::mx) : Matrix()};
  operand.values.column_shift = 1;
  return operand;
}

// The sizes, and a with its scale. `leading` is what that scale's leading dimensions broadcast to.
Problem with_first_operand(Named a, Named scale_a, const Weight& weight, Sizes leading) {
  const Named& b = weight.values;
  check_operand_types(a, b);
  const bool is_packed = is_four_bit(a->type());
  const int64_t k = a->size(1) << is_packed;
  if (k != weight.k()) {
    fail(a.name, " is ", a->sizes(), " and ", b.name, " is ", b->sizes(), ", but ", b.name,
         " needs ", a->size(1), " rows.",
         weight.is_packed() && !is_packed ? " It holds two rows of 4 bits in each of its own." : "",
         k == b->size(1) << weight.is_packed() ? " For a weight w[N, K], pass w.t()." : "");
  }
  if (std::max({a->size(2), k, b->size(1)}) > kMaxExtent) {
    fail(a.name, " is ", a->sizes(), " and ", b.name, " is ", b->sizes(),
         ", but M, N and K may be at most ", kMaxExtent, ".");
  }
  return {.m = int(a->size(2)),
          .n = int(b->size(1)),
          .k = int(k),
          .a = is_packed ? mxfp4_input(a, scale_a, leading)
                         : Operand{a->matrix(), scale_matrix(scale_a, a, Depth::columns, leading)}};
}

Problem product(const Tensor& a, const Tensor& scale_a, const Weight& weight, Sizes leading = {}) {
  Problem problem = with_first_operand({"a", a}, {"scale_a", scale_a}, weight, leading);
  weight.bind(problem, leading);
  return problem;
}

// The sums themselves, to which no pass of an epilogue applies.
void check_integer_output(const Problem& problem) {
  const Epilogue& e = problem.epilogue;
  if (problem.a.values.type != Type::int8 || problem.b.values.type != Type::int8)
    fail("the output would be int32, but only a product of two int8 operands has integer sums.");
  if (problem.a.scale.data || problem.b.scale.data || e.bias.data || e.addend.data ||
      e.scale_out.data || e.alpha != 1 || e.activation != Activation::none || e.gated) {
    fail("an int32 output takes no scale, bias, addend, alpha, activation or gate.");
  }
  if (problem.k_offsets.data) fail("groups along K cannot have an int32 output.");
  if (!problem.sums_integers())
    fail("K is ", problem.k, ", but above ", kMaxIntegerK, " an int32 output could overflow.");
}

// Points the problem at `out` or, if that is absent, at a new tensor, which is returned.
Tensor bind_output(Problem& problem, Named out, Sizes sizes, std::optional<Dtype> dtype, Named a,
                   Named b) {
  const std::optional<Dtype> wanted = out.tensor ? out->dtype() : dtype;
  const bool gives_sums = wanted && wanted->type == Type::int32;
  if (gives_sums) check_integer_output(problem);
  const Type type = gives_sums ? Type::int32 : float_output(wanted, a.tensor, b.tensor);
  require_shape(out, sizes);
  if (out.tensor && dtype && dtype->type != type)
    fail(out.name, " is ", out->type_name(), ", but out_dtype is ", dtype->name(), ".");
  Tensor fresh = out.tensor ? Tensor() : Tensor::empty(sizes, type, a->device());
  problem.epilogue.out = (out.tensor ? out.tensor : fresh).matrix();
  return fresh;
}

std::vector<int64_t> result_sizes(const Tensor& a, const Tensor& b) {
  if (a.dim() < 2 || b.dim() < 2) {
    fail("a is ", a.sizes(), " and b is ", b.sizes(),
         ", but each needs at least 2 dimensions. For a vector, pass a[None] or b[:, None].");
  }
  std::vector<int64_t> sizes(std::max(a.dim(), b.dim()));
  for (size_t i = 3; i <= sizes.size(); ++i) {
    if (a.size(i) != b.size(i) && a.size(i) != 1 && b.size(i) != 1) {
      fail("a is ", a.sizes(), " and b is ", b.sizes(),
           ", but their leading dimensions do not broadcast.");
    }
    sizes[sizes.size() - i] = a.size(i) == 1 ? b.size(i) : a.size(i);
  }
  sizes[sizes.size() - 2] = a.size(2), sizes.back() = b.size(1);
  return sizes;
}

Offsets offsets_of(const Tensor& offsets, int64_t groups, int limit) {
  constexpr int64_t kMaxGroups = 1 << 20;
  const Matrix matrix = integer_matrix({"offsets", offsets});
  if (groups > kMaxGroups)
    fail("there are ", groups, " groups, but there may be at most ", kMaxGroups, ".");
  if (offsets.dim() != 1 || offsets.size(1) != groups) {
    fail("offsets is ", offsets.sizes(), ", but it must be [", groups,
         "]: the end row of each group, with no leading 0.");
  }
  return {matrix.data, matrix.column_stride, limit, matrix.type};
}

// Each group of the rows of a has its own matrix of b, and its own row of the bias.
Problem grouped_product(const Tensor& a, const Tensor& scale_a, const Weight& weight,
                        const Tensor& offsets, const Tensor& bias) {
  const Tensor& b = weight.values.tensor;
  if (a.dim() != 2 || b.dim() != 3) {
    fail("a is ", a.sizes(), " and b is ", b.sizes(),
         ", but they must be [rows, K] and [G, K, N].");
  }
  Problem problem = with_first_operand({"a", a}, {"scale_a", scale_a}, weight, {});
  problem.offsets = offsets_of(offsets, b.size(3), problem.m);
  problem.groups = b.size(3);
  weight.bind_stack(problem);
  problem.epilogue.bias = stacked_bias({"bias", bias}, problem.groups, problem.n);
  // With no groups every row is zero, which is also the product over no K.
  if (problem.groups == 0)
    problem.k = 0, problem.a.scale = problem.b.scale = problem.epilogue.bias = {};
  return problem;
}

// Each group of K gives its own matrix of the result.
Problem product_in_k_groups(const Tensor& a, const Tensor& scale_a, const Weight& weight,
                            const Tensor& offsets, const Tensor& bias) {
  if (bias || weight.is_packed()) {
    fail("b is ", weight.values->sizes(), ", so the groups lie along K, and there can be no ",
         bias ? "bias." : "4-bit data.");
  }
  Problem problem = product(a, scale_a, weight);
  problem.k_offsets = offsets_of(offsets, offsets.size(1), problem.k);
  problem.batch.inner = offsets.size(1);
  return problem;
}

}  // namespace

Tensor gemm(const Tensor& a, const Tensor& b, const OptionalTensor& scale_a,
            const OptionalTensor& scale_b, const OptionalTensor& bias,
            std::optional<Dtype> out_dtype, const std::string& activation,
            const OptionalTensor& addend, double alpha, double beta,
            const OptionalTensor& scale_out, bool fast_accum, const OptionalTensor& out,
            const OptionalTensor& global_scale_b) {
  const std::vector<int64_t> sizes = result_sizes(a, b);
  const Sizes leading = Sizes(sizes).first(sizes.size() - 2);
  const Weight weight = as_weight(b, scale_b, global_scale_b);
  Problem problem = product(a, scale_a, weight, leading);
  problem.epilogue =
      linear_epilogue({bias, activation, addend, alpha, beta, scale_out}, sizes, problem.n);
  problem.fast_accum = fast_accum;

  Call call(a.device());
  Tensor fresh = bind_output(problem, {"out", out}, sizes, out_dtype, {"a", a}, {"b", b});
  const Tensor& result = out ? static_cast<const Tensor&>(out) : fresh;
  if (result.numel() == 0) return fresh;
  Batching<7> batching(leading, {{{&a, &problem.a.values, true},
                                  {&b, &problem.b.values, false},
                                  {&scale_a, &problem.a.scale, true},
                                  {&weight.plain_scale(), &problem.b.scale, false},
                                  {&weight.group_scales(), &problem.group_scales, false},
                                  {&addend, &problem.epilogue.addend, true},
                                  {&result, &problem.epilogue.out, true}}});
  problem.m = batching.fold_into_rows(problem.m, kMaxExtent);
  const ScaledMm vendor({a, b, scale_a, scale_b, bias, result});
  batching.for_each(problem.batch, [&] { run(problem, call, &vendor); });
  return fresh;
}

Tensors gated_gemm(const Tensor& a, const Tensor& b, const OptionalTensor& scale_a,
                   const OptionalTensor& scale_b, const OptionalTensor& bias,
                   const std::string& activation, std::optional<Dtype> out_dtype,
                   const std::optional<std::string>& out_scaling, bool fast_accum,
                   const OptionalTensor& offsets, const OptionalTensor& global_scale_b) {
  std::vector<int64_t> sizes = offsets ? std::vector{a.size(2), b.size(1)} : result_sizes(a, b);
  const Sizes leading = Sizes(sizes).first(sizes.size() - 2);
  const Weight weight = as_weight(b, scale_b, global_scale_b);
  Problem problem = offsets ? grouped_product(a, scale_a, weight, offsets, bias)
                            : product(a, scale_a, weight, leading);
  if (problem.n % 2) {
    fail("b is ", b.sizes(),
         ", but its width must be even: the gate's N columns, and then the up "
         "projection's N.");
  }
  Epilogue& epilogue = problem.epilogue;
  if (!offsets) {
    require_shape({"bias", bias}, Sizes(sizes).last(1));
    epilogue.bias = wide_matrix({"bias", bias});
  }
  sizes.back() /= 2;
  epilogue.activation = parse_activation(activation);
  epilogue.gated = true;
  problem.fast_accum = fast_accum;

  Call call(a.device());
  Tensor scales;
  if (out_scaling) {
    epilogue.out_scaling = parse_scaling("out_scaling", *out_scaling, {Scaling::fine, Scaling::mx});
    if (!out_dtype) out_dtype = Dtype::of(call.device.native_type);
    if (!is_fp8(out_dtype->type))
      fail("out_dtype is ", out_dtype->name(), ", but out_scaling needs an FP8 type.");
    scales = empty_scale(sizes, epilogue.out_scaling, a.device());
    epilogue.out_scales = scale_matrix(scales, epilogue.out_scaling);
  }
  Tensor out = bind_output(problem, {"out", Tensor()}, sizes, out_dtype, {"a", a}, {"b", b});
  if (out.numel() && offsets) {
    run(problem, call);
  } else if (out.numel()) {
    Batching<7> batching(leading, {{{&a, &problem.a.values, true},
                                    {&b, &problem.b.values, false},
                                    {&scale_a, &problem.a.scale, true},
                                    {&weight.plain_scale(), &problem.b.scale, false},
                                    {&weight.group_scales(), &problem.group_scales, false},
                                    {&scales, &epilogue.out_scales, true},
                                    {&out, &epilogue.out, true}}});
    problem.m = batching.fold_into_rows(problem.m, kMaxExtent);
    batching.for_each(problem.batch, [&] { run(problem, call); });
  }
  Tensors results;
  results.push_back(std::move(out));
  if (scales) results.push_back(std::move(scales));
  return results;
}

Tensor grouped_gemm(const Tensor& a, const Tensor& b, const Tensor& offsets,
                    const OptionalTensor& scale_a, const OptionalTensor& scale_b,
                    const OptionalTensor& bias, std::optional<Dtype> out_dtype,
                    const std::string& activation, bool fast_accum, const OptionalTensor& out,
                    const OptionalTensor& global_scale_b) {
  const bool along_k = a.dim() == 2 && b.dim() == 2;
  Problem problem = (along_k ? product_in_k_groups : grouped_product)(
      a, scale_a, as_weight(b, scale_b, global_scale_b), offsets, bias);
  problem.epilogue.activation = parse_activation(activation);
  problem.fast_accum = fast_accum;

  Call call(a.device());
  const std::array sizes = {offsets.size(1), a.size(2), b.size(1)};
  Tensor fresh = bind_output(problem, {"out", out}, Sizes(sizes).last(2 + along_k), out_dtype,
                             {"a", a}, {"b", b});
  const Tensor& result = out ? static_cast<const Tensor&>(out) : fresh;
  problem.epilogue.out.inner_stride = result.stride(3);
  if (result.numel()) run(problem, call);
  return fresh;
}

Tensors gemm_list(const Tensors& a, const Tensors& b, const OptionalTensors& scale_a,
                  const OptionalTensors& scale_b, std::optional<Dtype> out_dtype,
                  const std::optional<Tensors>& out) {
  if (b.size() != a.size() || scale_a.size() != a.size() || scale_b.size() != a.size()) {
    fail("a, b, scale_a and scale_b have ", a.size(), ", ", b.size(), ", ", scale_a.size(), " and ",
         scale_b.size(), " items, but they must have as many. Pass None for a scale of 1.");
  }
  if (out && out->size() != a.size())
    fail("out has ", out->size(), " items, but a has ", a.size(), ".");
  Tensors results;
  if (a.empty()) return results;
  Call call(a[0].device());
  std::vector<Problem> problems;
  const Tensor none;
  for (size_t i = 0; i < a.size(); ++i) {
    try {
      const Named left = {"a", a[i]}, right = {"b", b[i]}, target = {"out", out ? (*out)[i] : none};
      if (a[i].dim() != 2 || b[i].dim() != 2)
        fail("a is ", a[i].sizes(), " and b is ", b[i].sizes(), ", but both must be 2-D.");
      Problem problem = product(a[i], scale_a[i], as_weight(b[i], scale_b[i], none));
      results.push_back(bind_output(problem, target, std::array{a[i].size(2), b[i].size(1)},
                                    out_dtype, left, right));
      if (problem.m && problem.n) problems.push_back(problem);
    } catch (const std::runtime_error& error) {
      fail("in problem ", i, ", ", error.what());
    }
  }
  run_list(problems, call);
  return results;
}

}  // namespace fp8::torch
