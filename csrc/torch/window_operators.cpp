// fp8::conv, fp8::max_pool and fp8::avg_pool.
#include "dispatch/dispatch.h"
#include "torch/batching.h"
#include "torch/checks.h"
#include "torch/devices.h"
#include "torch/images.h"
#include "torch/operators.h"
#include "torch/scales.h"

namespace fp8::torch {
namespace {

void check_weight(const Tensor& weight, const ImageSizes& input, int64_t groups) {
  const int64_t filters = weight.sizes()[0];
  if (groups < 1 || filters == 0 || filters % groups || input.channels % groups) {
    fail("x is ", input.sizes(), " and weight is ", weight.sizes(), ", but groups is ", groups,
         ". It must divide the channels of x and the first size of weight, which is not 0.");
  }
  if (weight.sizes()[1] != input.channels / groups) {
    fail("x is ", input.sizes(), " and weight is ", weight.sizes(), ", but with groups=", groups,
         " the second size of weight must be ", input.channels / groups, ".");
  }
}

// A window of one tap that visits each pixel leaves the rows of a as they are.
bool is_pointwise(const Window& window) {
  return std::ranges::all_of(window.axes, [](const WindowAxis& axis) {
    return axis.taps.value == 1 && axis.stride == 1 && axis.padding == 0;
  });
}

// A scale of one element, or of one for each index along the first dimension, as a column.
Matrix scale_along_first(Named scale, Named covered, int64_t count, bool may_be_flat) {
  if (!scale.tensor) return {};
  check_scale_type(scale);
  if (scale->numel() == 1) return scale->matrix();
  std::vector<int64_t> sizes(covered->dim(), 1);
  sizes[0] = count;
  const Sizes wanted =
      Sizes(sizes).first(may_be_flat && scale->dim() <= 2 ? scale->dim() : sizes.size());
  if (!std::ranges::equal(scale->sizes(), wanted)) {
    fail(scale.name, " is ", scale->sizes(), ", but ", covered.name, " is ", covered->sizes(),
         ", so it must have one element or be ", Sizes(sizes), ".");
  }
  return {.data = scale->data(), .row_stride = scale->stride(scale->dim()), .type = scale->type()};
}

// Gives each output the scale of its image.
Tensor scale_of_each_output(const Tensor& scale, const Window& window) {
  const std::array<int64_t, 2> sizes = {window.images, window.outputs() / window.images};
  return scale.restrided(sizes, std::array<int64_t, 2>{scale.stride(scale.dim()), 0})
      .contiguous_copy();
}

struct Operands {
  const Tensor &x, &weight;
  const ImageSizes &of_x, &of_weight;
};

// Each group is a matrix of the batch.
void run_as_product(Problem problem, const Window& window, const Operands& operands, int groups,
                    Call& call) {
  const int multiple = call.device.pack ? kKPack : 1;
  const ChannelsLast a(operands.x, operands.of_x, groups, multiple),
      b(operands.weight, operands.of_weight, 1, multiple);
  problem.n /= groups, problem.k = window.taps() * a.channels, problem.batch.inner = groups;
  problem.a.values = a.matrix, problem.b.values = b.matrix;
  problem.b.values.row_stride = problem.k;
  if (!is_pointwise(window))
    problem.im2col = {window, FastDivisor(a.channels),
                      int(a.channels - operands.of_weight.channels)};
  if (groups > 1) {
    for (Matrix* each : {&problem.b.values, &problem.b.scale})
      each->inner_stride = problem.n * each->row_stride;
    for (Matrix* each : {&problem.epilogue.out, &problem.epilogue.addend, &problem.epilogue.bias})
      each->inner_stride = problem.n * each->column_stride;
  }
  run(problem, call);
}

void run_depthwise(Depthwise job, const Operands& operands, Call& call) {
  // The weight is read as one image, whose channels are the filters.
  const Tensor& weight = operands.weight;
  const ImageSizes filters = {1, job.product.n, operands.of_weight.extents, false};
  std::vector<int64_t> strides = {weight.stride(weight.dim())};
  for (int i = weight.dim() - 2; i > 0; --i) strides.push_back(weight.stride(i));
  const Tensor image = weight.restrided(filters.sizes(), strides);
  const ChannelsLast a(operands.x, operands.of_x, 1, Depthwise::kChannelMultiple),
      b(image, filters, 1, Depthwise::kChannelMultiple);
  job.product.a.values = a.matrix, job.product.b.values = b.matrix;
  check(call.device.depthwise(job, call.context));
}

Tensor pool(Pool job, const Tensor& x, WindowOptions options, Type out_type) {
  if (!is_fp8(x.type())) fail("x is ", x.type_name(), ", but it must have an FP8 type.");
  if (options.stride.empty()) options.stride = options.taps;
  const int axes = options.taps.size() > 1 ? options.taps.size() : greater(x.dim() - 2, 1);
  if (axes > kWindowAxes) {
    fail("x is ", x.sizes(), " and kernel_size is ", options.taps, ", but a window has at most ",
         kWindowAxes, " axes.");
  }
  const ImageSizes input = ImageSizes::of({"x", x}, axes);
  job.window = window_over(input, options);
  for (const WindowAxis& axis : job.window.axes) {
    if (axis.padding > axis.taps.value / 2)
      fail("padding is ", options.padding, ", but it may be at most half of kernel_size.");
  }

  Call call(x.device());
  const ImageSizes output = outputs_of(job.window, input, input.channels);
  Tensor out = output.allocate(out_type, x.device());
  if (out.numel() == 0) return out;
  const ChannelsLast pixels(x, input);
  job.channels = input.channels, job.in = pixels.matrix, job.out = output.rows_of(out);
  check(call.device.pool(job, call.context));
  return out;
}

}  // namespace

Tensor conv(const Tensor& x, const Tensor& weight, const OptionalTensor& scale_x,
            const OptionalTensor& scale_weight, const OptionalTensor& bias, const Integers& stride,
            const Integers& padding, const Integers& dilation, int64_t groups,
            std::optional<Dtype> out_dtype, const std::string& activation,
            const OptionalTensor& addend, double alpha, double beta,
            const OptionalTensor& scale_out, bool fast_accum) {
  const Named images = {"x", x}, filters = {"weight", weight};
  const int axes = weight.dim() - 2;
  if (axes < 1 || axes > kWindowAxes) {
    fail("weight is ", weight.sizes(),
         ", but it must be [out channels, in channels of a group] and then 1, 2 or 3 sizes.");
  }
  for (const Named& operand : {images, filters}) {
    if (!is_fp8(operand->type()) && !is_half(operand->type())) {
      fail(operand.name, " is ", operand->type_name(),
           ", but it must be float16, bfloat16 or an FP8 type.");
    }
  }
  check_operand_types(images, filters);
  const ImageSizes input = ImageSizes::of(images, axes), taps = ImageSizes::of(filters, axes);
  check_weight(weight, input, groups);
  const Window window = window_over(input, {taps.extents, stride, padding, dilation});
  const ImageSizes output = outputs_of(window, input, taps.images);
  const std::vector<int64_t> sizes = output.sizes();
  if (taps.images > kMaxChannels || window.taps() * round_up(taps.channels, kKPack) > kMaxExtent) {
    fail("weight is ", weight.sizes(), ", but it may have at most ", kMaxChannels,
         " out channels, and ", kMaxExtent, " elements for each.");
  }

  Problem problem = {.m = window.outputs(), .n = int(taps.images), .fast_accum = fast_accum};
  problem.a.scale = scale_along_first({"scale_x", scale_x}, images, input.images, false);
  problem.b.scale = scale_along_first({"scale_weight", scale_weight}, filters, taps.images, true);
  Epilogue& epilogue = problem.epilogue =
      linear_epilogue({bias, activation, addend, alpha, beta, scale_out}, sizes, taps.images);

  Call call(x.device());
  Tensor out = output.allocate(float_output(out_dtype, x, weight), x.device());
  if (out.numel() == 0) return out;
  epilogue.out = output.rows_of(out);
  std::optional<ChannelsLast> added;
  if (epilogue.addend.data) epilogue.addend = added.emplace(addend, output).matrix;
  Tensor row_scales;
  if (problem.a.scale.row_stride) {
    row_scales = scale_of_each_output(scale_x, window);
    problem.a.scale.data = row_scales.data(), problem.a.scale.row_stride = 1;
  }
  const Operands operands = {x, weight, input, taps};
  if (groups == taps.images && groups == input.channels &&
      groups % Depthwise::kChannelMultiple == 0) {
    run_depthwise({window, problem}, operands, call);
  } else {
    run_as_product(problem, window, operands, groups, call);
  }
  return out;
}

Tensor max_pool(const Tensor& x, const Integers& kernel_size, const Integers& stride,
                const Integers& padding, const Integers& dilation, bool ceil_mode) {
  return pool({.takes_max = true}, x, {kernel_size, stride, padding, dilation, ceil_mode},
              x.type());
}

Tensor avg_pool(const Tensor& x, const Integers& kernel_size, const Integers& stride,
                const Integers& padding, bool ceil_mode, bool count_include_pad,
                std::optional<int64_t> divisor_override, std::optional<Dtype> out_dtype) {
  if (divisor_override == 0) fail("divisor_override is 0, but nothing can be divided by that.");
  const Pool job = {.counts_padding = count_include_pad,
                    .divisor = float(divisor_override.value_or(0))};
  return pool(job, x, {kernel_size, stride, padding, Integers{1}, ceil_mode},
              out_dtype ? float_output(out_dtype, x, x) : x.type());
}

}  // namespace fp8::torch
