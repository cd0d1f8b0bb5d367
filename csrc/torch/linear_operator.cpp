// fp8::linear: a layer's whole call. It makes no view or allocation that it can do without, because
// a decoding model waits for the host.
#include "dispatch/dispatch.h"
#include "torch/batching.h"
#include "torch/conversion_operators.h"
#include "torch/devices.h"
#include "torch/operators.h"
#include "torch/scaled_mm.h"
#include "torch/weights.h"

namespace fp8::torch {
namespace {

// A tensor of [..., columns] as one matrix. It is copied only if its rows are not evenly spaced.
class Rows {
 public:
  explicit Rows(const Tensor& tensor) : given_(tensor) {
    if (!tensor || tensor.dim() == 2) return;
    int64_t count = 1, stride = 0;
    bool is_even = true;
    for (int i = 2; i <= tensor.dim(); ++i) {
      if (count == 1) stride = tensor.stride(i);
      is_even &= tensor.size(i) == 1 || tensor.stride(i) == count * stride;
      count *= tensor.size(i);
    }
    const std::array sizes = {count, tensor.size(1)};
    if (is_even) {
      view_.emplace(tensor.data(), tensor.dtype(), tensor.device(), sizes,
                    std::array{stride, tensor.stride(1)});
    } else {
      copy_ = tensor.contiguous_copy();
      view_.emplace(copy_.data(), tensor.dtype(), tensor.device(), sizes);
    }
  }

  const Tensor& operator*() const { return view_ ? *view_ : given_; }

 private:
  const Tensor& given_;
  Tensor copy_;
  std::optional<BorrowedMatrix> view_;
};

void check_input_scale(const Tensor& x, const Tensor& scale) {
  if (is_wide(x.type())) {
    if (!scale || scale.numel() == 1) return;
    fail("input_scale is ", scale.sizes(), ", but for a wide x it must have one element.");
  }
  if (!scale) fail("x is ", x.type_name(), ", so it needs an input_scale.");
  const auto rows_of = [](const Tensor& each) { return each.sizes().first(each.dim() - 1); };
  if (scale.numel() == 1 || x.dim() == 1) return;
  if (!std::ranges::equal(rows_of(scale), rows_of(x))) {
    fail("input_scale is ", scale.sizes(), " and x is ", x.sizes(),
         ", but it must have one element, or a row for each row of x.");
  }
}

void check_arguments(const Tensor& x, const Weight& bound, const Tensor& bias, Type out_type) {
  const Tensor& weight = bound.values.tensor;
  const bool is_integer = weight.type() == Type::int8;
  if (!(is_fp8(weight.type()) || is_integer || bound.is_packed()) || weight.dim() != 2) {
    fail("weight is ", weight.type_name(), " ", weight.sizes(),
         ", but it must be FP8 [N, K], int8 [N, K] or 4-bit [N, K / 2].");
  }
  if (!is_wide(x.type()) && (is_integer ? x.type() != Type::int8 : !is_fp8(x.type()))) {
    fail("x is ", x.type_name(), ", but it must be float32, bfloat16, float16 or ",
         is_integer ? "int8." : "an FP8 type.");
  }
  if (x.dim() == 0 || x.size(1) != bound.k()) {
    fail("x is ", x.sizes(), " and weight is ", weight.sizes(), ", but the last size of x must be ",
         bound.k(), ".");
  }
  if (bias && (!is_wide(bias.type()) || bias.dim() != 1 || bias.size(1) != weight.size(2))) {
    fail("bias is ", bias.type_name(), " ", bias.sizes(),
         ", but it must be float32, bfloat16 or float16 [", weight.size(2), "].");
  }
  if (!is_wide(out_type)) {
    fail("x is ", x.type_name(),
         ", and the output must be float32, bfloat16 or float16. Pass one "
         "of those as out_dtype.");
  }
}

// None if the weight has gaps.
Bytes dense_bytes(const Tensor& weight) {
  if (weight.stride(1) != 1 || weight.stride(2) != weight.size(1)) return {};
  return {static_cast<const char*>(weight.data()), weight.numel()};
}

// Writes (a * scale_a) @ (weight * scale).T + bias to the rows of a contiguous `out`.
void multiply(const Tensor& a, const Tensor& scale_a, const Weight& bound, const Tensor& bias,
              const Tensor& out, Call& call) {
  const Tensor& weight = bound.values.tensor;
  Problem problem = {
      .m = int(a.size(2)),
      .n = int(weight.size(2)),
      .k = int(a.size(1)),
      .a = {a.matrix(), scale_matrix({"input_scale", scale_a}, {"x", a}, Depth::columns, {})},
      .epilogue = {.out = out.matrix(), .bias = bias.matrix()}};
  bound.bind(problem, {});
  if (!problem.m || !problem.n) return;
  problem.epilogue.out.row_stride = problem.m == 1 ? 0 : problem.n;
  const ScaledMm vendor({a, weight, scale_a, bound.scale.tensor, bias, out});
  run(problem, call, &vendor);
}

}  // namespace

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& scale,
              const std::optional<std::string>& input_scaling, const OptionalTensor& input_scale,
              const OptionalTensor& bias, std::optional<Dtype> out_dtype,
              const OptionalTensor& global_scale) {
  const Weight bound = {
      {"weight", weight}, {"scale", scale}, {"global_scale", global_scale}, Depth::columns};
  const Type out_type = out_dtype ? out_dtype->type : x.type();
  check_arguments(x, bound, bias, out_type);
  check_input_scale(x, input_scale);
  std::vector<int64_t> sizes(x.sizes().begin(), x.sizes().end());
  sizes.back() = weight.size(2);
  Call call(x.device());
  Tensor out = Tensor::empty(sizes, out_type, x.device());
  const auto finish = [&](const Tensor& a, const Tensor& scale_a) {
    multiply(a, scale_a, bound, bias, out, call);
    return std::move(out);
  };

  const Rows rows(x);
  const int64_t m = (*rows).size(2), k = x.size(1);
  if (std::max({m, k, weight.size(2)}) > kMaxExtent) {
    fail("x has the rows ", (*rows).sizes(), " and weight is ", weight.sizes(),
         ", but M, N and K may be at most ", kMaxExtent, ".");
  }
  if (!is_wide(x.type())) return finish(*rows, *Rows(input_scale));
  const auto to_match = [&](Type fp8) {
    return Dtype::of(weight.type() == Type::int8 ? Type::int8 : fp8);
  };
  if (input_scale) {
    const Dtype dtype = to_match(is_fnuz(weight.type()) ? Type::e4m3fnuz : Type::e4m3fn);
    return finish(cast(*rows, dtype, input_scale, true, {}), input_scale);
  }
  if (input_scaling) {
    // This launch overlaps the product's start. Quantising one row inside the product is no faster.
    const Dtype dtype = to_match(call.device.native_type);
    const Scaling scaling = parse_quantize_scaling(*input_scaling);
    const Dtype scale_dtype = Dtype::of(layout_of(scaling).type);
    const std::array blocks = scale_sizes(m, k, scaling);
    const int64_t scale_bytes = blocks[0] * blocks[1] * size_of(scale_dtype.type);
    const bool has_maxima = scaling == Scaling::tensor;
    call.reserve(
        {m * k, scale_bytes, has_maxima * Quantize::kTensorMaxima * int64_t(sizeof(float))});
    const BorrowedMatrix data(call.allocate(m * k), dtype, x.device(), {m, k});
    const BorrowedMatrix data_scale(call.allocate(scale_bytes), scale_dtype, x.device(), blocks);
    quantize_into(*rows, scaling, data, data_scale, call, dense_bytes(weight));
    return finish(data, data_scale);
  }
  if (is_half(x.type())) return finish(*rows, {});
  const Tensor rounded = Tensor::empty((*rows).sizes(), Type::bf16, x.device());
  rounded.copy_from(*rows);
  return finish(rounded, {});
}

}  // namespace fp8::torch
