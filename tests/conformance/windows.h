// Sliding windows, worked out apart from the kernels' own arithmetic, and the checks of the pools
// and of depthwise convolution.
#pragma once

#include <algorithm>

#include "conformance/buffer.h"
#include "conformance/tally.h"

namespace conformance {

// Each axis has its own sizes. It has at least so many outputs.
inline Window uneven_window(int outputs) {
  return {ceil_div(outputs, 3 * 2 * 5),
          {{2, FastDivisor(3), FastDivisor(2), 1, 1, 1},
           {4, FastDivisor(2), FastDivisor(3), 2, 1, 1},
           {7, FastDivisor(5), FastDivisor(3), 1, 2, 1}}};
}

// -1 stands for padding.
inline int pixel_under(const Window& window, int output, int tap) {
  int pixel = 0, pitch = 1;
  for (int i = kWindowAxes - 1; i >= 0; --i) {
    const auto& [extent, outputs, taps, stride, dilation, padding] = window.axes[i];
    const int at = output % outputs.value * stride + tap % taps.value * dilation - padding;
    if (at < 0 || at >= int(extent)) return -1;
    pixel += at * pitch, pitch *= extent;
    output /= outputs.value, tap /= taps.value;
  }
  return pixel + output * pitch;
}

inline void check_pool(const Device& device, Pool job, Tally& tally) {
  const Window& window = job.window = uneven_window(40);
  Buffer in(job.in, window.pixels(), job.channels), out(job.out, window.outputs(), job.channels);
  in.fill([] { return rand() % 17 - 8; }), out.fill([] { return NAN; });
  const char* error = device.pool(job, {});
  out.download();
  int64_t wrong = 0;
  for (int i = 0; i < window.outputs() * job.channels; ++i) {
    const int row = i / job.channels, column = i % job.channels;
    float sum = 0, largest = -INFINITY, rounded;
    for (int tap = 0; tap < window.taps(); ++tap) {
      if (const int pixel = pixel_under(window, row, tap); pixel >= 0)
        sum += in.value(pixel, column), largest = std::max(largest, in.value(pixel, column));
    }
    store_value(&rounded, 0, job.out.type, job.takes_max ? largest : sum / window.taps(), true);
    wrong += out.value(row, column) != load_value(&rounded, 0, job.out.type);
  }
  tally.report(std::string(job.takes_max ? "max" : "avg") + "_pool " + name_of(job.in.type) +
                   " to " + name_of(job.out.type) + " of " + std::to_string(job.channels),
               error, wrong);
}

inline void check_depthwise(const Device& device, Type of_x, Type of_weight, Tally& tally) {
  const Window window = uneven_window(70);
  Problem p = {.m = window.outputs(),
               .n = 68,
               .a = {{.type = of_x}, {.row_stride = 1}},
               .b = {{.type = of_weight}, {.row_stride = 1}}};
  Buffer x(p.a.values, window.pixels(), p.n), weight(p.b.values, window.taps(), p.n);
  Buffer scale_x(p.a.scale, p.m, 1), scale_weight(p.b.scale, p.n, 1);
  Buffer bias(p.epilogue.bias, 1, p.n), out(p.epilogue.out, p.m, p.n);
  for (Buffer* each : {&x, &weight, &scale_x, &scale_weight, &bias})
    each->fill([] { return rand() % 7 - 3; });
  out.fill([] { return NAN; });
  const char* error = device.depthwise({window, p}, {});
  out.download();
  int64_t wrong = 0;
  for (int i = 0; i < p.m * p.n; ++i) {
    const int row = i / p.n, column = i % p.n;
    float sum = 0;
    for (int tap = 0; tap < window.taps(); ++tap) {
      if (const int pixel = pixel_under(window, row, tap); pixel >= 0)
        sum += x.value(pixel, column) * weight.value(tap, column);
    }
    sum *= scale_x.value(row, 0) * scale_weight.value(column, 0);
    wrong += out.value(row, column) != sum + bias.value(0, column);
  }
  tally.report(std::string("depthwise ") + name_of(of_x) + " by " + name_of(of_weight), error,
               wrong);
}

inline void check_windows(const Device& device, Tally& tally) {
  using enum Type;
  for (Type half : {fp16, bf16}) check_depthwise(device, half, half, tally);
  for (Type type : {e4m3fn, e5m2, e4m3fnuz, e5m2fnuz}) {
    check_depthwise(device, type, e4m3fn, tally);
    for (int channels : {16, 8, 3}) {
      const Matrix codes = {.type = type}, wide = {.type = bf16};
      check_pool(device, {.channels = channels, .in = codes, .out = codes, .takes_max = true},
                 tally);
      check_pool(device, {.channels = channels, .in = codes, .out = wide}, tally);
    }
  }
}

}  // namespace conformance
