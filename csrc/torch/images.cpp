#include "torch/images.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "torch/batching.h"

namespace fp8::torch {
namespace {

// A coordinate in the padding, or past it, then still differs in 32 bits from any in the image.
constexpr int64_t kMaxAxis = 1 << 29;

std::vector<int64_t> dense_strides(Sizes sizes) {
  std::vector<int64_t> strides(sizes.size());
  std::exclusive_scan(
      sizes.rbegin(), sizes.rend(), strides.rbegin(), int64_t(1),
      [](int64_t stride, int64_t size) { return stride * greater<int64_t>(size, 1); });
  return strides;
}

int64_t option_for(std::string_view name, Sizes option, size_t axis, size_t axes, int64_t least) {
  if (option.size() != 1 && option.size() != axes) {
    fail(name, " is ", option, ", but the window has ", axes, axes == 1 ? " axis" : " axes",
         ". Pass one number, or one for each axis.");
  }
  const int64_t value = option[option.size() == 1 ? 0 : axis];
  if (value < least || value > kMaxAxis)
    fail(name, " is ", option, ", but it must be from ", least, " to ", kMaxAxis, ".");
  return value;
}

}  // namespace

ImageSizes ImageSizes::of(Named tensor, int axes) {
  const int leading = tensor->dim() - axes;
  if (leading != 1 && leading != 2) {
    fail(tensor.name, " is ", tensor->sizes(), ", but it must have ", axes + 2, " dimensions, or ",
         axes + 1, " for one image.");
  }
  const Sizes own = tensor->sizes().last(axes + 1);
  if (std::ranges::min(own) == 0 || own[0] > kMaxChannels) {
    fail(tensor.name, " is ", tensor->sizes(), ", but it must have from 1 to ", kMaxChannels,
         " channels, and no empty axis.");
  }
  return {tensor->size(axes + 2), own[0], {own.begin() + 1, own.end()}, leading == 2};
}

std::vector<int64_t> ImageSizes::sizes() const {
  std::vector<int64_t> all = {images, channels};
  all.insert(all.end(), extents.begin(), extents.end());
  all.erase(all.begin(), all.begin() + !is_batch);
  return all;
}

Tensor ImageSizes::allocate(Type type, DeviceIndex device) const {
  const std::vector<int64_t> shown = sizes();
  std::vector<int64_t> in_memory = shown;
  std::ranges::rotate(in_memory.begin() + is_batch, in_memory.begin() + is_batch + 1,
                      in_memory.end());
  const Tensor dense = Tensor::empty(in_memory, type, device);
  std::vector<int64_t> strides = dense_strides(in_memory);
  std::ranges::rotate(strides.begin() + is_batch, strides.end() - 1, strides.end());
  return dense.restrided(shown, strides);
}

Window window_over(const ImageSizes& input, const WindowOptions& options) {
  Window window;
  const size_t axes = input.extents.size();
  double pixels = input.images, outputs = input.images, all_taps = 1;
  for (size_t i = 0; i < axes; ++i) {
    const int64_t taps = option_for("kernel_size", options.taps, i, axes, 1),
                  stride = option_for("stride", options.stride, i, axes, 1),
                  padding = option_for("padding", options.padding, i, axes, 0),
                  dilation = option_for("dilation", options.dilation, i, axes, 1);
    const int64_t extent = input.extents[i], span = (taps - 1) * dilation + 1;
    const int64_t room = extent + 2 * padding - span + options.ceil_mode * (stride - 1);
    if (room < 0 || extent > kMaxAxis) {
      fail("x is ", input.sizes(), " and the window spans ", span, " with a padding of ", padding,
           ", but each axis must hold the window, and have at most ", kMaxAxis, " pixels.");
    }
    int64_t count = room / stride + 1;
    // As in torch, rounding up adds no window that starts in the padding after the image.
    count -= options.ceil_mode && (count - 1) * stride >= extent + padding;
    window.axes[kWindowAxes - axes + i] = {uint32_t(extent), FastDivisor(count), FastDivisor(taps),
                                           uint32_t(stride), uint32_t(dilation), uint32_t(padding)};
    pixels *= extent, outputs *= count, all_taps *= taps;
  }
  if (std::max({pixels, outputs, all_taps}) > kMaxExtent) {
    fail("x is ", input.sizes(), ", but it, the output and the window may each have at most ",
         kMaxExtent, " pixels.");
  }
  window.images = input.images;
  return window;
}

ImageSizes outputs_of(const Window& window, ImageSizes input, int64_t channels) {
  std::ranges::transform(std::span(window.axes).last(input.extents.size()), input.extents.begin(),
                         [](const WindowAxis& axis) { return axis.outputs.value; });
  input.channels = channels;
  return input;
}

ChannelsLast::ChannelsLast(const Tensor& tensor, const ImageSizes& sizes, int groups, int multiple)
    : channels(round_up(sizes.channels / groups, multiple)) {
  // Both the tensor and the matrix are seen as [images, ..., groups, channels].
  const int axes = sizes.extents.size();
  const int64_t given = sizes.channels / groups, channel_stride = tensor.stride(axes + 1);
  std::vector<int64_t> shape = {sizes.images}, strides = {tensor.stride(axes + 2)};
  for (int i = 0; i < axes; ++i)
    shape.push_back(sizes.extents[i]), strides.push_back(tensor.stride(axes - i));
  shape.insert(shape.end(), {groups, channels});
  strides.insert(strides.end(), {given * channel_stride, channel_stride});

  const std::vector<int64_t> dense = dense_strides(shape);
  const int alignment = lesser(multiple * size_of(tensor.type()), 16);
  bool lies_so = channels == given && reinterpret_cast<uintptr_t>(tensor.data()) % alignment == 0;
  for (size_t i = 0; i < shape.size(); ++i) lies_so &= shape[i] == 1 || strides[i] == dense[i];
  if (!lies_so) {
    copy_ = Tensor::empty(shape, tensor.type(), tensor.device());
    if (channels != given) copy_.fill(0);
    shape.back() = given;
    copy_.restrided(shape, dense).copy_from(tensor.restrided(shape, strides));
  }
  matrix = {.data = (lies_so ? tensor : copy_).data(),
            .row_stride = groups * channels,
            .column_stride = 1,
            .inner_stride = groups > 1 ? channels : 0,
            .type = tensor.type()};
}

}  // namespace fp8::torch
