// fp8::moe: routing, two grouped products and the weighted sum.
#include <cfloat>
#include <cmath>

#include "dispatch/dispatch.h"
#include "torch/batching.h"
#include "torch/checks.h"
#include "torch/devices.h"
#include "torch/operators.h"
#include "torch/weights.h"

namespace fp8::torch {
namespace {

// The input of a product: 16-bit values, or FP8 data and their scale.
struct Input {
  Tensor values, scale;
  Operand operand;

  static Input of(Tensor values, Tensor scale = {}) {
    const Operand operand = {values.matrix(),
                             scale_matrix({"scale", scale}, {"x", values}, Depth::columns, {})};
    return {std::move(values), std::move(scale), operand};
  }
};

// One of the two products, and how its input is prepared.
struct Projection {
  Problem problem;
  std::optional<Scaling> scaling;  // Nothing keeps the input in 16 bits.
  const OptionalTensor& static_scale;

  Projection(const Weight& weight, Named bias, std::string_view scale_name,
             const OptionalTensor& input_scale, std::optional<Scaling> input_scaling, Type half)
      : scaling(input_scaling), static_scale(input_scale) {
    const Named& values = weight.values;
    const Type type = values->type();
    if (!is_fp8(type) && !is_four_bit(type) && type != Type::int8 &&
        (quantizes() || type != half)) {
      fail(values.name, " is ", values->type_name(),
           ", but it must be FP8 or int8, or have 4 bits. With input_scaling=None it may also be ",
           Dtype::of(half).name(), ".");
    }
    if (static_scale && static_scale.numel() != 1)
      fail(scale_name, " is ", static_scale.sizes(),
           ", but it must have one element, which all experts share.");
    problem.groups = values->size(3), problem.n = weight.n(), problem.k = weight.k();
    weight.bind_stack(problem);
    problem.epilogue.bias = stacked_bias(bias, problem.groups, problem.n);
    problem.zeroes_padding = false;
    scale_matrix({scale_name, static_scale}, values, Depth::none, {});
  }

  bool quantizes() const { return scaling || static_scale; }
  bool has_integers() const { return problem.b.values.type == Type::int8; }

  // `wide` must outlive the result.
  Input prepare(const Tensor& wide, Type native) const {
    if (static_scale) {
      // A static scale is for the e4m3 type of the weight's encoding.
      const Type type = has_integers()                               ? Type::int8
                        : format_of(problem.b.values.type).is_fnuz() ? Type::e4m3fnuz
                                                                     : Type::e4m3fn;
      Input input = Input::of(cast(wide, Dtype::of(type), static_scale, true, {}));
      input.operand.scale = static_scale.matrix();
      return input;
    }
    if (!scaling) return {.operand = {wide.matrix()}};
    auto [values, scale] = quantize(wide, Dtype::of(has_integers() ? Type::int8 : native),
                                    layout_of(*scaling).block_name, false, {}, {});
    return Input::of(std::move(values), std::move(scale));
  }

  Tensor multiply(const Operand& input, Type type, Call& call) {
    Tensor out =
        Tensor::empty(std::array<int64_t, 2>{problem.m, problem.out_columns()}, type, call.index);
    problem.a = input, problem.epilogue.out = out.matrix();
    if (out.numel()) run(problem, call);
    return out;
  }
};

void check_shapes(const Tensor& x, const Weight& up, const Weight& down, const Tensor& ids) {
  const Tensor &w_up = up.values.tensor, &w_down = down.values.tensor;
  if (x.dim() != 2)
    fail("x is ", x.sizes(), ", but it must be [tokens, hidden]. Flatten its leading dimensions.");
  const int64_t hidden = x.size(1), width = down.k();
  if (w_up.dim() != 3 || w_down.dim() != 3 || w_up.size(3) != w_down.size(3) || up.k() != hidden ||
      w_down.size(2) != hidden || (w_up.size(2) != width && w_up.size(2) != 2 * width)) {
    fail("w_up is ", w_up.sizes(), " and w_down is ", w_down.sizes(), ", but x is ", x.sizes(),
         ", so they must be [experts, 2 * width, ", hidden, "] and [experts, ", hidden,
         ", width]. Without a gate, w_up has width rows.",
         up.is_packed() || down.is_packed() ? " A 4-bit weight has half as many columns." : "",
         w_up.size(2) == hidden && w_down.size(1) == hidden
             ? " For weights of [experts, in, out], pass w.mT."
             : "");
  }
  if (ids.dim() != 2 || ids.size(2) != x.size(2))
    fail("expert_ids is ", ids.sizes(), ", but x is ", x.sizes(), ", so it must be [", x.size(2),
         ", top_k].");
  if (w_up.size(3) > kMaxExperts)
    fail("w_up has ", w_up.size(3), " experts, but it may have at most ", kMaxExperts, ".");
  if (std::max({ids.numel(), hidden, w_up.size(2)}) > kMaxExtent)
    fail("tokens times top_k, and each size of a weight, may be at most ", kMaxExtent, ".");
}

void set_gate(Problem& up, int64_t width, std::optional<double> limit, double up_offset,
              bool interleaved) {
  Epilogue& epilogue = up.epilogue;
  epilogue.gated = up.n != width;
  if (!epilogue.gated && width && (limit || up_offset != 0 || interleaved))
    fail(
        "limit, up_offset and interleaved are for a gate, but w_up has only as many rows as w_down "
        "has columns.");
  if (limit && !(*limit > 0)) fail("limit is ", *limit, ", but it must be positive.");
  if (!(std::abs(up_offset) <= FLT_MAX))
    fail("up_offset is ", up_offset, ", but it must be finite.");
  epilogue.clamp = {float(limit.value_or(INFINITY)), float(up_offset)};
  epilogue.interleaved = interleaved;
}

// Launches the sort. Its results live as long as the call.
void route(Routing& job, bool sorts_weights, Call& call) {
  const int64_t words = job.experts + (2 + sorts_weights) * int64_t(job.slots);
  job.offsets =
      static_cast<int32_t*>(call.allocate(words * sizeof(int32_t) + job.workspace_bytes()));
  job.token_of_row = job.offsets + job.experts;
  job.row_of_slot = job.token_of_row + job.slots;
  if (sorts_weights) job.weight_of_row = reinterpret_cast<float*>(job.row_of_slot + job.slots);
  Context context = call.context;
  context.workspace = job.offsets + words;
  check(call.device.route(job, context));
}

Tensor combined(const Tensor& in, int64_t rows, int terms, const int32_t* sources,
                const Matrix& weights, Type type, Call& call) {
  Tensor out = Tensor::empty(std::array{rows, in.size(1)}, type, call.index);
  check(call.device.combine(
      {int(rows), terms, int(in.size(1)), in.matrix(), sources, weights, out.matrix()},
      call.context));
  return out;
}

// A gate's epilogue quantises its result to FP8, unless the scale is static.
Input hidden_rows(Projection& up, const Projection& down, const Operand& input, Type wide,
                  Call& call) {
  const Type native = call.device.native_type;
  Epilogue& epilogue = up.problem.epilogue;
  if (epilogue.gated && down.scaling && !down.static_scale && !down.has_integers()) {
    Tensor scale = empty_scale(std::array<int64_t, 2>{up.problem.m, down.problem.k}, *down.scaling,
                               call.index);
    epilogue.out_scaling = *down.scaling, epilogue.out_scales = scale_matrix(scale, *down.scaling);
    return Input::of(up.multiply(input, native, call), std::move(scale));
  }
  up.problem.zeroes_padding = down.quantizes();  // That reads every row.
  Tensor values = up.multiply(input, wide, call);
  return down.quantizes() ? down.prepare(values, native) : Input::of(std::move(values));
}

}  // namespace

Tensor moe(const Tensor& x, const Tensor& w_up, const Tensor& w_down, const Tensor& expert_ids,
           const Tensor& expert_weights, const std::string& activation,
           const OptionalTensor& scale_up, const OptionalTensor& scale_down,
           const OptionalTensor& bias_up, const OptionalTensor& bias_down,
           const std::optional<std::string>& input_scaling, const OptionalTensor& input_scale_up,
           const OptionalTensor& input_scale_down, const OptionalTensor& expert_map,
           bool weights_first, std::optional<double> limit, double up_offset, bool interleaved,
           std::optional<Dtype> out_dtype, const OptionalTensor& global_scale_up,
           const OptionalTensor& global_scale_down) {
  using enum Scaling;
  wide_matrix({"x", x});
  const Weight of_up = {
      {"w_up", w_up}, {"scale_up", scale_up}, {"global_scale_up", global_scale_up}, Depth::columns};
  const Weight of_down = {{"w_down", w_down},
                          {"scale_down", scale_down},
                          {"global_scale_down", global_scale_down},
                          Depth::columns};
  check_shapes(x, of_up, of_down, expert_ids);
  require_shape({"expert_weights", expert_weights}, expert_ids.sizes());
  if (expert_map && expert_map.dim() != 1)
    fail("expert_map is ", expert_map.sizes(),
         ", but it must be 1-D: each expert's local number, or -1.");
  const Type out_type = out_dtype ? out_dtype->type : x.type();
  if (!is_wide(out_type))
    fail("out_dtype is ", out_dtype->name(), ", but it must be float32, bfloat16 or float16.");

  // An epilogue has no whole rows, so FP8 hidden rows get scales for blocks. Those would end an
  // integer sum. Against 4-bit weights, MX scales have the faster kernels.
  std::optional<Scaling> of_x, of_hidden;
  if (input_scaling) {
    of_x = parse_scaling("input_scaling", *input_scaling, {tensor, row, fine, mx});
    of_hidden = of_x == mx || w_down.type() == Type::int8 ? *of_x
                : is_four_bit(w_down.type())              ? mx
                                                          : fine;
  }
  const Type half = x.type() == Type::fp16 ? Type::fp16 : Type::bf16;
  Projection up(of_up, {"bias_up", bias_up}, "input_scale_up", input_scale_up, of_x, half);
  Projection down(of_down, {"bias_down", bias_down}, "input_scale_down", input_scale_down,
                  of_hidden, half);
  up.problem.epilogue.activation = parse_activation(activation);
  set_gate(up.problem, down.problem.k, limit, up_offset, interleaved);
  const int tokens = x.size(2), top_k = expert_ids.size(1);
  Routing routing = {.slots = tokens * top_k,
                     .top_k = FastDivisor(greater(top_k, 1)),
                     .experts = up.problem.groups,
                     .ids = integer_matrix({"expert_ids", expert_ids}),
                     .weights = wide_matrix({"expert_weights", expert_weights}),
                     .expert_map = integer_matrix({"expert_map", expert_map}),
                     .all_experts = expert_map ? expert_map.size(1) : up.problem.groups};

  Call call(x.device());
  if (!x.numel() || !routing.slots || !routing.experts) {
    Tensor zeros = Tensor::empty(x.sizes(), out_type, call.index);
    zeros.fill(0);
    return zeros;
  }
  route(routing, weights_first, call);
  for (Problem* problem : {&up.problem, &down.problem}) {
    problem->m = routing.slots;
    problem->offsets = {routing.offsets, 1, routing.slots};
  }

  // Tokens that must be weighted or narrowed are sorted by that pass. Others are quantised once
  // each, and gathered by the product.
  const Type input_type = up.quantizes() ? x.type() : half;
  Tensor sorted;
  if (weights_first || input_type != x.type()) {
    sorted = combined(x, routing.slots, 1, routing.token_of_row, {routing.weight_of_row, 1},
                      input_type, call);
  } else {
    up.problem.gather = {routing.token_of_row, tokens};
  }
  const Input input = up.prepare(sorted ? sorted : x, call.device.native_type);
  const Input hidden =
      hidden_rows(up, down, input.operand, down.quantizes() ? x.type() : half, call);
  const Tensor rows = down.multiply(hidden.operand, out_type, call);
  return combined(rows, tokens, top_k, routing.row_of_slot,
                  weights_first ? Matrix() : routing.weights, out_type, call);
}

}  // namespace fp8::torch
