// The window of a convolution or a pooling, which slides over channels-last images.
#pragma once

#include "core/fast_divisor.h"
#include "core/matrix.h"

namespace fp8 {

// Images of fewer dimensions have a size of 1 in the first axes.
constexpr int kWindowAxes = 3;

struct WindowAxis {
  uint32_t extent = 1;  // Of the image, without padding.
  FastDivisor outputs, taps;
  uint32_t stride = 1, dilation = 1, padding = 0;
};

// A pixel's coordinates and its number, or the distance between two pixels. The padding before an
// image wraps round, so one comparison finds it and the padding after.
struct Place {
  uint32_t at[kWindowAxes];
  uint32_t pixel;

  FP8_INLINE Place operator+(Place other) const {
    for (int i = 0; i < kWindowAxes; ++i) other.at[i] += at[i];
    other.pixel += pixel;
    return other;
  }
};

// Pixels and outputs are numbered through all images, with the last axis running fastest.
struct Window {
  int images = 0;
  WindowAxis axes[kWindowAxes];

  FP8_INLINE int pixels() const {
    return images * axes[0].extent * axes[1].extent * axes[2].extent;
  }
  FP8_INLINE int outputs() const {
    return images * axes[0].outputs.value * axes[1].outputs.value * axes[2].outputs.value;
  }
  FP8_INLINE int taps() const {
    return axes[0].taps.value * axes[1].taps.value * axes[2].taps.value;
  }

  // Where an output's first tap lies.
  FP8_INLINE Place corner(uint32_t output) const {
    Place place;
    for (int i = kWindowAxes - 1; i >= 0; --i)
      place.at[i] = take_digit(output, axes[i].outputs) * axes[i].stride - axes[i].padding;
    return numbered(place, output);
  }

  // From a window's first tap to another.
  FP8_INLINE Place offset(uint32_t tap) const {
    Place place;
    for (int i = kWindowAxes - 1; i > 0; --i)
      place.at[i] = take_digit(tap, axes[i].taps) * axes[i].dilation;
    place.at[0] = tap * axes[0].dilation;
    return numbered(place, 0);
  }

  FP8_INLINE bool is_inside(const Place& place) const {
    bool inside = true;
    for (int i = 0; i < kWindowAxes; ++i) inside &= place.at[i] < axes[i].extent;
    return inside;
  }

 private:
  static FP8_INLINE uint32_t take_digit(uint32_t& number, const FastDivisor& base) {
    const uint32_t whole = number;
    number = base.divide(whole);
    return whole - number * base.value;
  }

  FP8_INLINE Place numbered(Place place, uint32_t image) const {
    place.pixel = image;
    for (int i = 0; i < kWindowAxes; ++i) place.pixel = place.pixel * axes[i].extent + place.at[i];
    return place;
  }
};

// Makes a product a convolution. The rows of a in memory are pixels, and the product's row for an
// output is the `channels` of each of its taps in turn, with zeros for padding.
struct Im2col {
  Window window;
  FastDivisor channels;
  int added_channels = 0;  // The last few may be zeros that the call did not have.

  FP8_INLINE explicit operator bool() const { return window.images; }
};

// Each row of `out` is the maximum or the mean of a window of the rows of `in`. Both are dense.
struct Pool {
  Window window;
  int channels = 0;
  Matrix in, out;
  bool takes_max = false;
  bool counts_padding = true;
  float divisor = 0;  // If not 0, it replaces the count.

  // A mean has no dilation. What a last window has beyond the padding never counts.
  FP8_INLINE float divisor_at(const Place& corner) const {
    if (divisor) return divisor;
    int count = 1;
    for (int i = 0; i < kWindowAxes; ++i) {
      const WindowAxis& axis = window.axes[i];
      const int first = corner.at[i], margin = counts_padding ? axis.padding : 0;
      count *= lesser<int>(first + axis.taps.value, axis.extent + margin) - greater(first, -margin);
    }
    return count;
  }
};

}  // namespace fp8
