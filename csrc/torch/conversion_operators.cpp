// fp8::cast and fp8::quantize.
#include <cfloat>

#include "torch/batching.h"
#include "torch/devices.h"
#include "torch/operators.h"
#include "torch/scales.h"

namespace fp8::torch {
namespace {

constexpr std::string_view kFp8Types =
    "float8_e4m3fn, float8_e5m2, float8_e4m3fnuz or float8_e5m2fnuz";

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

}  // namespace

Tensor cast(const Tensor& x, Dtype dtype, const OptionalTensor& scale, bool saturate,
            const OptionalTensor& seed) {
  const bool from_fp8 = is_fp8(x.type()), to_fp8 = is_fp8(dtype.type);
  if (!(from_fp8 && (to_fp8 || is_wide(dtype.type))) && !(to_fp8 && is_wide(x.type()))) {
    fail("x is ", x.type_name(), " and dtype is ", dtype.name(), ", but one must be ", kFp8Types,
         ", and the other one of those, float32, bfloat16 or float16.");
  }
  if (from_fp8 && to_fp8 && scale) fail("a cast between FP8 types takes no scale.");
  require_same_device({"x", x}, {{"scale", scale}, {"seed", seed}});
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
  using enum Scaling;
  if (!is_wide(x.type()))
    fail("x is ", x.type_name(), ", but it must be float32, bfloat16 or float16.");
  if (!is_fp8(dtype.type)) fail("dtype is ", dtype.name(), ", but it must be ", kFp8Types, ".");
  if (max_value && !(*max_value >= FLT_MIN && *max_value <= FLT_MAX)) {
    fail("max_value is ", *max_value, ", but it must be positive and finite.");
  }
  require_same_device({"x", x}, {{"seed", seed}});
  const Scaling scaling = parse_scaling("scaling", scaling_name, {tensor, row, fine, block, mx});
  const bool per_tensor = scaling == tensor;
  Quantize job;
  job.seed = seed_of(seed, dtype.type);
  job.scaling = scaling;
  job.pow2 = pow2 || scaling == mx;
  job.max_value = max_value.value_or(largest_value(dtype.type));

  Call call(x.device());
  Tensor out = Tensor::empty(x.sizes(), dtype.type, x.device());
  Tensor scale = empty_scale(x.sizes(), scaling, x.device());
  if (out.numel() == 0) {
    if (scale.numel()) scale.fill(job.scale_for(0));
    return {std::move(out), std::move(scale)};
  }
  job.scale = scale_matrix(scale, scaling);

  // One scale needs one batch, which a tensor of many permuted dimensions is not.
  Matrix unused;
  const bool scattered =
      per_tensor && !Batching<1>(x.leading(), {{{&x, &unused, true}}}).is_one_batch();
  const Tensor gathered = scattered ? x.contiguous_copy() : Tensor();
  for_each_batch(job, scattered ? gathered : x, out, scale, !per_tensor, [&] {
    if (call.device.pack) call.context.workspace = call.allocate(job.workspace_bytes());
    check(call.device.quantize(job, call.context));
  });
  return {std::move(out), std::move(scale)};
}

}  // namespace fp8::torch
