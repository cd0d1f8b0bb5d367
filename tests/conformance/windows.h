// Sliding windows, worked out apart from the kernels' own arithmetic, and the checks of the pools.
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

inline void check_pools(const Device& device, Tally& tally) {
  using enum Type;
  for (Type type : {e4m3fn, e5m2, e4m3fnuz, e5m2fnuz}) {
    for (int channels : {16, 3}) {
      const Matrix codes = {.type = type}, wide = {.type = bf16};
      check_pool(device, {.channels = channels, .in = codes, .out = codes, .takes_max = true}, tally);
      check_pool(device, {.channels = channels, .in = codes, .out = wide}, tally);
    }
  }
}

}  // namespace conformance
