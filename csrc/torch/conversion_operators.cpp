// fp8::cast, fp8::quantize, fp8::norm_quantize and fp8::dequantize.
#include "torch/conversion_operators.h"

#include <cfloat>

#include "torch/batching.h"
#include "torch/checks.h"
#include "torch/devices.h"
#include "torch/operators.h"
#include "torch/scales.h"
#include "torch/weights.h"

namespace fp8::torch {
namespace {

constexpr std::string_view kFp8Types =
    "float8_e4m3fn, float8_e5m2, float8_e4m3fnuz or float8_e5m2fnuz";

void require_fp8(Dtype dtype) {
  if (!is_fp8(dtype.type)) fail("dtype is ", dtype.name(), ", but it must be ", kFp8Types, ".");
}

// A norm's weight or bias as a matrix of one row.
Matrix norm_parameter(Named parameter, const Tensor& x) {
  if (!parameter.tensor) return {};
  const Matrix matrix = wide_matrix(parameter);
  if (parameter->dim() != 1 || parameter->size(1) != x.size(1)) {
    fail(parameter.name, " is ", parameter->sizes(), ", but x is ", x.sizes(), ", so it must be [",
         x.size(1), "].");
  }
  return matrix;
}

Norm parse_norm(const std::string& name) {
  if (name != "rms" && name != "layer") fail("norm is '", name, "', but it must be rms or layer.");
  return name == "rms" ? Norm::rms : Norm::layer;
}

// New data and a new scale for x.
std::pair<Tensor, Tensor> empty_quantized(const Tensor& x, Type type, Scaling scaling) {
  return {Tensor::empty(x.sizes(), type, x.device()), empty_scale(x.sizes(), scaling, x.device())};
}

// Sets how a job derives its scales, and where it writes them.
void prepare(Quantize& job, const Tensor& out, const Tensor& scale, Scaling scaling,
             bool pow2 = false, std::optional<double> max_value = {}) {
  const Type type = out.type();
  job.scaling = scaling;
  job.pow2 = pow2 || scaling == Scaling::mx;
  job.max_value = max_value.value_or(type == Type::int8 ? INT8_MAX : largest_value(type));
  // No kernel runs on an empty tensor, but a row without columns still has a scale.
  if (out.numel() == 0 && scale.numel()) scale.fill(job.scale_for(0));
  job.scale = scale_matrix(scale, scaling);
}

const int64_t* seed_of(const Tensor& seed, Type out_type) {
  if (!seed) return nullptr;
  if (seed.type() != Type::int64 || seed.numel() != 1) {
    fail("seed is ", seed.type_name(), " ", seed.sizes(), ", but it must be one int64.");
  }
  if (!is_fp8(out_type)) fail("a seed rounds to FP8 stochastically, but dtype is not an FP8 type.");
  return static_cast<const int64_t*>(seed.data());
}

// Fills in a job's extents, in as few and as long rows as the strides allow, and calls `body` for
// each batch. With `keep_rows`, rows are not joined to each other.
template <class Body>
void for_each_batch(Cast& job, const Tensor& x, const Tensor& out, const Tensor& scale,
                    bool keep_rows, Body body) {
  job.in = x.matrix(), job.out = out.matrix();
  job.columns = x.size(1);
  Batching<3> batching(x.leading(),
                       {{{&x, &job.in, true}, {&out, &job.out, true}, {&scale, &job.scale, true}}});
  job.rows = job.scale.row_shift ? x.size(2) : batching.fold_into_rows(x.size(2), INT64_MAX);
  if (job.columns == 1) job.in.column_stride = job.out.column_stride = 1;
  if (!keep_rows && !job.scale.row_stride && !job.scale.column_stride &&
      job.in.row_stride == job.columns * job.in.column_stride) {
    job.columns *= job.rows;
    job.rows = 1;
    job.in.row_stride = job.out.row_stride = 0;
  }
  const char* start = static_cast<char*>(job.out.data);
  batching.for_each(job.batch, [&] {
    job.first_element = static_cast<char*>(job.out.data) - start;
    body();
  });
}

void run_quantize(Quantize& job, const Tensor& x, const Tensor& out, const Tensor& scale,
                  Call& call) {
  if (out.numel() == 0) return;
  const bool per_tensor = job.scaling == Scaling::tensor;
  // One scale needs one batch, which a tensor of many permuted dimensions is not.
  Matrix unused;
  const bool scattered =
      per_tensor && !Batching<1>(x.leading(), {{{&x, &unused, true}}}).is_one_batch();
  const Tensor gathered = scattered ? x.contiguous_copy() : Tensor();
  for_each_batch(job, scattered ? gathered : x, out, scale, !per_tensor, [&] {
    if (call.device.pack) call.context.workspace = call.allocate(job.workspace_bytes());
    check(call.device.quantize(job, call.context));
  });
}

}  // namespace

Scaling parse_quantize_scaling(std::string_view name) {
  using enum Scaling;
  return parse_scaling("scaling", name, {tensor, row, fine, block, mx});
}

void quantize_into(const Tensor& x, Scaling scaling, const Tensor& out, const Tensor& scale,
                   Call& call, Bytes next_weight) {
  Quantize job = {.next_weight = next_weight};
  prepare(job, out, scale, scaling);
  run_quantize(job, x, out, scale, call);
}

Tensor cast(const Tensor& x, Dtype dtype, const OptionalTensor& scale, bool saturate,
            const OptionalTensor& seed) {
  const bool from_fp8 = is_fp8(x.type()), to_fp8 = is_fp8(dtype.type);
  if (!(from_fp8 && (to_fp8 || is_wide(dtype.type))) &&
      !((to_fp8 || dtype.type == Type::int8) && is_wide(x.type()))) {
    fail("x is ", x.type_name(), " and dtype is ", dtype.name(), ", but one must be ", kFp8Types,
         ", and the other one of those, float32, bfloat16 or float16. Those three can also be cast "
         "to int8.");
  }
  if (from_fp8 && to_fp8 && scale) fail("a cast between FP8 types takes no scale.");
  Cast job = {.scale = scale_matrix({"scale", scale}, {"x", x}, Depth::none, x.leading()),
              .seed = seed_of(seed, dtype.type),
              .saturate = saturate};

  Call call(x.device());
  Tensor out = Tensor::empty(x.sizes(), dtype.type, x.device());
  if (out.numel() == 0) return out;
  for_each_batch(job, x, out, scale, false, [&] { check(call.device.cast(job, call.context)); });
  return out;
}

std::pair<Tensor, Tensor> quantize(const Tensor& x, Dtype dtype, const std::string& scaling_name,
                                   bool pow2, std::optional<double> max_value,
                                   const OptionalTensor& seed) {
  wide_matrix({"x", x});
  if (!is_fp8(dtype.type) && dtype.type != Type::int8)
    fail("dtype is ", dtype.name(), ", but it must be ", kFp8Types, ", or int8.");
  if (max_value && !(*max_value >= FLT_MIN && *max_value <= FLT_MAX)) {
    fail("max_value is ", *max_value, ", but it must be positive and finite.");
  }
  const Scaling scaling = parse_quantize_scaling(scaling_name);
  Quantize job;
  job.seed = seed_of(seed, dtype.type);

  Call call(x.device());
  auto [out, scale] = empty_quantized(x, dtype.type, scaling);
  prepare(job, out, scale, scaling, pow2, max_value);
  run_quantize(job, x, out, scale, call);
  return {std::move(out), std::move(scale)};
}

Tensors norm_quantize(const Tensor& x, const Tensor& weight, double eps,
                      const OptionalTensor& residual, const std::string& scaling_name,
                      std::optional<Dtype> dtype, const OptionalTensor& bias,
                      const std::string& norm_name) {
  using enum Scaling;
  wide_matrix({"x", x});
  if (x.dim() == 0) fail("x is [], but it must have at least 1 dimension.");
  if (residual &&
      (residual.type() != x.type() || !std::ranges::equal(residual.sizes(), x.sizes()))) {
    fail("residual is ", residual.type_name(), " ", residual.sizes(), ", but it must be ",
         x.type_name(), " ", x.sizes(), ", as x is.");
  }
  if (dtype) require_fp8(*dtype);
  if (!(eps >= 0 && eps <= FLT_MAX))
    fail("eps is ", eps, ", but it must be finite and at least 0.");
  const Scaling scaling = parse_scaling("scaling", scaling_name, {row, fine, mx});
  NormQuantize job;
  job.norm = parse_norm(norm_name);
  job.eps = eps;
  job.weight = norm_parameter({"weight", weight}, x);
  job.bias = norm_parameter({"bias", bias}, x);

  Call call(x.device());
  auto [out, scale] = empty_quantized(x, dtype ? dtype->type : call.device.native_type, scaling);
  prepare(job, out, scale, scaling);
  Tensor new_residual = residual ? Tensor::empty(x.sizes(), x.type(), x.device()) : Tensor();
  if (out.numel()) {
    job.in = x.matrix(), job.out = out.matrix();
    job.residual = residual.matrix(), job.new_residual = new_residual.matrix();
    Batching<5> batching(x.leading(), {{{&x, &job.in, true},
                                        {&out, &job.out, true},
                                        {&scale, &job.scale, true},
                                        {&residual, &job.residual, true},
                                        {&new_residual, &job.new_residual, true}}});
    job.rows = batching.fold_into_rows(x.size(2), INT64_MAX), job.columns = x.size(1);
    batching.for_each(job.batch, [&] { check(call.device.norm_quantize(job, call.context)); });
  }
  Tensors results;
  for (Tensor* result : {&out, &scale, &new_residual}) {
    if (*result) results.push_back(std::move(*result));
  }
  return results;
}

Tensor dequantize(const Tensor& weight, const Tensor& scale, const OptionalTensor& global_scale,
                  Dtype dtype, int64_t first, std::optional<int64_t> end) {
  const Weight bound = {
      {"weight", weight}, {"scale", scale}, {"global_scale", global_scale}, Depth::columns};
  if (!bound.is_packed() || weight.dim() < 2) {
    fail("weight is ", weight.type_name(), " ", weight.sizes(),
         ", but it must be 4-bit [..., N, K / 2]. For FP8, use cast.");
  }
  if (!is_wide(dtype.type))
    fail("dtype is ", dtype.name(), ", but it must be float32, bfloat16 or float16.");
  if (std::max(bound.n(), bound.k()) > kMaxExtent)
    fail("weight is ", weight.sizes(), ", but N and K may be at most ", kMaxExtent, ".");
  Problem problem;
  bound.bind(problem, weight.leading());
  const int64_t last = end.value_or(bound.k());
  if (first < 0 || first > last || last > bound.k() || first % kLeastGroup || last % kLeastGroup) {
    fail("first is ", first, " and end is ", last, ", but they must be multiples of ", kLeastGroup,
         " in that order, from 0 to K, which is ", bound.k(), ".");
  }

  Call call(weight.device());
  std::vector<int64_t> sizes(weight.sizes().begin(), weight.sizes().end());
  sizes.back() = last - first;
  Tensor out = Tensor::empty(sizes, dtype.type, weight.device());
  if (out.numel() == 0) return out;
  Dequantize job = {.rows = int(bound.n()),
                    .first = int(first),
                    .columns = int(last - first),
                    .codes = problem.b.values,
                    .group_scales = problem.group_scales,
                    .global_scale = problem.b.scale,
                    .out = out.matrix()};
  Batching<4>(weight.leading(), {{{&weight, &job.codes},
                                  {&scale, &job.group_scales},
                                  {&global_scale, &job.global_scale},
                                  {&out, &job.out}}})
      .for_each(job.batch, [&] { check(call.device.dequantize(job, call.context)); });
  return out;
}

}  // namespace fp8::torch
