// Reads parts of the patches of a convolution.
#pragma once

#include "core/gemm.h"
#include "cpu/rows.h"

namespace fp8::cpu {

// As read_row, for the product's row of an output. The codes are joined before they are widened,
// because a tap may have only a few channels.
inline void read_patch(const Problem& problem, BatchIndex batch, int output, int column, int count,
                       float* values) {
  constexpr int kAtOnce = 16 * kRun;
  const Window& window = problem.im2col.window;
  const FastDivisor channels = problem.im2col.channels;
  const Matrix& images = problem.a.values;
  const int bytes = size_of(images.type);
  const Place corner = window.corner(output);
  alignas(Floats) char codes[kAtOnce * sizeof(uint16_t)];
  const Matrix joined = {.data = codes, .column_stride = 1, .type = images.type};
  for (int first = 0; first < count; first += kAtOnce) {
    const int length = lesser(kAtOnce, count - first);
    for (int done = 0, run; done < length; done += run) {
      const int at = column + first + done, tap = channels.divide(at);
      const int channel = at - tap * channels.value;
      const Place place = corner + window.offset(tap);
      run = lesser<int>(channels.value - channel, length - done);
      if (window.is_inside(place)) {
        std::memcpy(codes + done * bytes, images.address(batch, place.pixel, channel), run * bytes);
      } else {
        std::memset(codes + done * bytes, 0, run * bytes);
      }
    }
    read_row(joined, {}, 0, 0, length, values + first);
  }
}

}  // namespace fp8::cpu
