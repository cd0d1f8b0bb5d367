// Tensors of [images, channels, ...], and the windows that slide over them.
#pragma once

#include "core/window.h"
#include "torch/tensor.h"

namespace fp8::torch {

// With any padding of its groups, a pixel then has a stride that kernels read in place.
constexpr int64_t kMaxChannels = 1 << 19;

// The sizes of a batch of images. A tensor of one image may lack the first.
struct ImageSizes {
  int64_t images, channels;
  std::vector<int64_t> extents;
  bool is_batch;

  // Checks that the tensor has `axes` dimensions after its channels.
  static ImageSizes of(Named tensor, int axes);
  // As a tensor of these images has them.
  std::vector<int64_t> sizes() const;
  // A new tensor, which is channels-last in memory.
  Tensor allocate(Type type, DeviceIndex device) const;
  // Such a tensor, with a row for each pixel.
  Matrix rows_of(const Tensor& dense) const {
    return {.data = dense.data(), .row_stride = channels, .column_stride = 1, .type = dense.type()};
  }
};

// Each has one number for all axes, or one for each.
struct WindowOptions {
  Sizes taps, stride, padding, dilation;
  bool ceil_mode = false;
};

Window window_over(const ImageSizes& input, const WindowOptions& options);
ImageSizes outputs_of(const Window& window, ImageSizes input, int64_t channels);

// A tensor that broadcasts to `sizes`, as a dense matrix with a row for each pixel. Each group's
// channels are a matrix of the inner batch, and are padded with zeros to a multiple. A tensor that
// does not lie so is copied.
class ChannelsLast {
 public:
  ChannelsLast(const Tensor& tensor, const ImageSizes& sizes, int groups = 1, int multiple = 1);

  Matrix matrix;
  int channels;  // Of one group, with the padding.

 private:
  Tensor copy_;
};

}  // namespace fp8::torch
