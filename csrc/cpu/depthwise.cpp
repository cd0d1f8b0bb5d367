// Depthwise convolution.
#include <algorithm>

#include "cpu/conversion.h"
#include "cpu/epilogue.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/rows.h"

namespace fp8::cpu {
namespace {

// A few channels of a range of outputs.
void convolve(const Depthwise& job, int first_row, int end_row, int column, int count) {
  const auto& [window, product] = job;
  const Epilogue& epilogue = product.epilogue;
  alignas(Floats) float sums[kSegment], values[kSegment], weights[kSegment];
  float scales[kSegment], biases[kSegment];
  for (int j = 0; j < count; ++j) {
    scales[j] = epilogue.alpha * epilogue_scale(product.b.scale, {}, column + j);
    biases[j] = epilogue.bias.factor({}, 0, column + j, 0);
  }
  for (int row = first_row; row < end_row; ++row) {
    std::fill_n(sums, count, 0.f);
    const Place corner = window.corner(row);
    for (int tap = 0; tap < window.taps(); ++tap) {
      const Place place = corner + window.offset(tap);
      if (window.is_inside(place)) {
        read_row(product.a.values, {}, place.pixel, column, count, values);
      } else {
        std::fill_n(values, count, 0.f);
      }
      read_row(product.b.values, {}, tap, column, count, weights);
      for (int j = 0; j < count; ++j) sums[j] += values[j] * weights[j];
    }
    const float scale_a = epilogue_scale(product.a.scale, {}, row);
    for (int j = 0; j < count; ++j) sums[j] = apply_scales(sums[j], scale_a, scales[j]) + biases[j];
    finish_row(epilogue, {{}, row, column, count, sums}, nullptr);
  }
}

}  // namespace

const char* depthwise(const Depthwise& job, const Context& context) {
  const int channels = job.product.n;
  const int64_t grain = ceil_div(kGrainElements, int64_t(job.window.taps()) * channels);
  return parallel_for(context, job.product.m, grain, [&](int64_t begin, int64_t end) {
    for (int column = 0; column < channels; column += kSegment)
      convolve(job, begin, end, column, lesser<int>(kSegment, channels - column));
  });
}

}  // namespace fp8::cpu
