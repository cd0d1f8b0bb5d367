// Max and average pooling. Neighbouring threads take neighbouring channels of one output, and the
// windows that overlap share their loads in the cache.
#pragma once

#include "hip/cast/grid.h"

namespace fp8 {

struct PoolArguments {
  Pool job;
  FastDivisor row_threads;
};

// A thread has one vector of channels or, without kByVectors, one channel at any alignment.
template <class Family, bool kByVectors>
struct PoolKernel {
  using Arch = Family;
  using Arguments = PoolArguments;
  static constexpr int kThreads = kSmallBlock, kResident = 4, kSharedBytes = 0;
  static constexpr int kWidth = kByVectors ? kVectorWidth : 1;
  static constexpr int kAtOnce = 3;  // Taps along the last axis whose loads are in flight together.

  // Folds in the taps along the last axis from `place` on.
  static FP8_DEVICE void fold_line(const Pool& job, const char* in, Place place, FloatX8& result) {
    const WindowAxis& axis = job.window.axes[kWindowAxes - 1];
#pragma unroll 1
    for (uint32_t first = 0; first < axis.taps.value; first += kAtOnce) {
      bool exists[kAtOnce];
      Fp8X8 codes[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        exists[i] = job.window.is_inside(place) & (first + i < axis.taps.value);
        const char* address = in + uint64_t(exists[i] ? place.pixel : 0) * uint32_t(job.channels);
        codes[i] = kByVectors ? Fp8X8::load(address) : Fp8X8{uint8_t(*address)};
        place = place + Place{{0, 0, axis.dilation}, axis.dilation};
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (!exists[i]) continue;
        const FloatX8 x = codes[i].template decode<Arch>(job.in.type).values();
        if (job.takes_max) {
          result.for_each([&](float& own, int j) { own = Pool::max_of(own, x.value[j]); });
        } else {
          result = result + x;
        }
      }
    }
  }

  static FP8_DEVICE void store(const Pool& job, char* out, const FloatX8& x) {
    const Type type = job.out.type;
    if (!kByVectors) return store_value(out, 0, type, x.value[0], job.saturates());
    if (is_wide(type)) return store_wide(out, x, type);
    if (type == kNativeFp8<Arch>)
      return Packed<kNativeFp8<Arch>, kVectorWidth>::template round<Arch>(x.value).store(out);
    Vec64 codes = {};
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i)
      codes.word[i / 4] |= encode(x.value[i], format_of(type), job.saturates()) << i % 4 * 8;
    store64(out, codes);
  }

  static FP8_DEVICE void run(const Arguments& arguments) {
    const Pool& job = arguments.job;
    const uint32_t index = blockIdx.x * kThreads + threadIdx.x;
    const uint32_t row = arguments.row_threads.divide(index);
    const int column = (index - row * arguments.row_threads.value) * kWidth;
    wait_for_previous_kernel();
    launch_dependents();
    if (row >= uint32_t(job.window.outputs())) return;

    const Place corner = job.window.corner(row);
    const char* in = static_cast<const char*>(job.in.data) + column;
    FloatX8 result = FloatX8::all(job.start());
#pragma unroll 1
    for (int tap = 0; tap < job.window.taps(); tap += job.window.axes[kWindowAxes - 1].taps.value)
      fold_line(job, in, corner + job.window.offset(tap), result);
    if (!job.takes_max) {
      const float divisor = job.divisor_at(corner);
      result.for_each([&](float& sum, int) { sum /= divisor; });
    }
    store(job, job.out.address({}, row, column), result);
  }

  static const char* start(const Pool& job, const Context& context) {
    const int64_t row_threads = job.channels / kWidth;
    const int64_t blocks = ceil_div(job.window.outputs() * row_threads, kThreads);
    if (blocks > max_blocks(kThreads)) return kTooManyElements;
    return launch<PoolKernel>({job, FastDivisor(row_threads)}, blocks, context);
  }
};

template <class Arch>
const char* start_pool(const Pool& job, const Context& context) {
  const bool by_vectors = has_aligned_vectors(job.in) && has_aligned_vectors(job.out);
  return (by_vectors ? PoolKernel<Arch, true>::start : PoolKernel<Arch, false>::start)(job,
                                                                                       context);
}

}  // namespace fp8
