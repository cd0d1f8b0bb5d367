// Depthwise convolution.
#include <algorithm>

#include "cpu/conversion.h"
#include "cpu/epilogue.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/rows.h"

namespace fp8::cpu {
namespace {

// This many outputs share each widening of a tap's weights, and their accumulators stay in L1.
constexpr int kOutputs = 16;

// Adds the window of each output to its row of `acc`, for a few channels.
template <Type kType>
void sum_taps(const Depthwise& job, int first_row, int rows, int column, int count,
              float (*acc)[kSegment]) {
  const auto& [window, product] = job;
  const int whole_runs = count / kRun * kRun;
  Place corners[kOutputs];
  for (int i = 0; i < rows; ++i) corners[i] = window.corner(first_row + i);
  alignas(Floats) float weights[kSegment], rest[kRun];
  for (int tap = 0; tap < window.taps(); ++tap) {
    read_row(product.b.values, {}, tap, column, count, weights);
    const Place offset = window.offset(tap);
    for (int i = 0; i < rows; ++i) {
      const auto add = [&, sum = acc[i]](int j, Floats low, Floats high) {
        store(sum + j, load<Floats>(sum + j) + low * load<Floats>(weights + j));
        j += kLanes;
        store(sum + j, load<Floats>(sum + j) + high * load<Floats>(weights + j));
      };
      const Place place = corners[i] + offset;
      if (!window.is_inside(place)) {
        // A weight that is not finite makes NaN of the padding.
        for (int j = 0; j < count; j += kRun) add(j, Floats{}, Floats{});
        continue;
      }
      const char* codes = product.a.values.address({}, place.pixel, column);
      for (int j = 0; j < whole_runs; j += kRun) {
        const Run run = widen<kType>(codes + j * size_of(kType));
        add(j, run.low * kGain<kType>, run.high * kGain<kType>);
      }
      if (whole_runs < count) {
        read_row(product.a.values, {}, place.pixel, column + whole_runs, count - whole_runs, rest);
        add(whole_runs, load<Floats>(rest), load<Floats>(rest + kLanes));
      }
    }
  }
}

// A few channels of a range of outputs.
void convolve(const Depthwise& job, int first_row, int end_row, int column, int count) {
  const Problem& product = job.product;
  const Epilogue& epilogue = product.epilogue;
  alignas(Floats) float acc[kOutputs][kSegment];
  float scales[kSegment], biases[kSegment];
  for (int j = 0; j < count; ++j) {
    scales[j] = epilogue.alpha * epilogue_scale(product.b.scale, {}, column + j);
    biases[j] = epilogue.bias.factor({}, 0, column + j, 0);
  }
  for (int first = first_row, rows; first < end_row; first += rows) {
    rows = lesser(kOutputs, end_row - first);
    for (int i = 0; i < rows; ++i) std::fill_n(acc[i], round_up(count, kRun), 0.f);
    with_type(product.a.values.type,
              [&]<Type kType>() { sum_taps<kType>(job, first, rows, column, count, acc); });
    for (int i = 0; i < rows; ++i) {
      const float scale_a = epilogue_scale(product.a.scale, {}, first + i);
      float* sum = acc[i];
      for (int j = 0; j < count; ++j) sum[j] = apply_scales(sum[j], scale_a, scales[j]) + biases[j];
      finish_row(epilogue, {{}, first + i, column, count, sum}, nullptr);
    }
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
