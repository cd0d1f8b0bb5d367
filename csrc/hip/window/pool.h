// Max and average pooling. Neighbouring threads take neighbouring channels of one output, and the
// windows that overlap share their loads in the cache.
#pragma once

#include "hip/cast/grid.h"
#include "hip/window/reductions.h"

namespace fp8 {

struct PoolArguments {
  static constexpr int kListed = 28;

  Pool job;
  FastDivisor row_threads;
  // Working one out takes as long as folding a tap in. These serve any window up to 3x3x3.
  Place offsets[kListed];

  FP8_DEVICE Place offset(int tap) const {
    return tap < kListed ? offsets[tap] : job.window.offset(tap);
  }
};

// A thread has kWidth channels of one output.
template <class Family, template <class, int> class Reduction, int kWidth>
struct PoolKernel {
  using Arch = Family;
  using Arguments = PoolArguments;
  static constexpr int kThreads = kSmallBlock, kResident = 4, kSharedBytes = 0;
  static constexpr int kAtOnce = 4;  // Taps whose loads are in flight together.

  static bool takes(const Pool& job) {
    const auto has_vectors = [](const Matrix& matrix) {
      return matrix.rows_aligned(lesser<int>(kWidth * size_of(matrix.type), sizeof(Vec128)));
    };
    return job.channels % kWidth == 0 && has_vectors(job.in) && has_vectors(job.out);
  }

  static FP8_DEVICE void run(const Arguments& arguments) {
    const Pool& job = arguments.job;
    const FastDivisor& row_threads = arguments.row_threads;
    const uint32_t index = blockIdx.x * kThreads + threadIdx.x, row = row_threads.divide(index);
    const int column = (index - row * row_threads.value) * kWidth, taps = job.window.taps();
    wait_for_previous_kernel();
    launch_dependents();
    if (row >= uint32_t(job.window.outputs())) return;

    const Place corner = job.window.corner(row);
    const char* in = static_cast<const char*>(job.in.data) + column;
    Reduction<Arch, kWidth> reduction(job);
#pragma unroll 1
    for (int first = 0; first < taps; first += kAtOnce) {
      uint32_t inside = 0;  // A bit for each tap.
      Fp8Codes<kWidth> codes[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i >= taps) break;
        const Place place = corner + arguments.offset(first + i);
        const bool exists = job.window.is_inside(place);
        inside |= exists << i;
        codes[i] = Fp8Codes<kWidth>::load(in + uint64_t(exists ? place.pixel : 0) *
                                                   uint32_t(job.channels));
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (inside >> i & 1) reduction.fold(codes[i]);
      }
    }
    reduction.store(corner, job.out.address({}, row, column));
  }

  static const char* start(const Pool& job, const Context& context) {
    const int64_t row_threads = job.channels / kWidth;
    const int64_t blocks = ceil_div(job.window.outputs() * row_threads, kThreads);
    if (blocks > max_blocks(kThreads)) return kTooManyElements;
    Arguments arguments = {job, FastDivisor(row_threads)};
    for (int tap = 0; tap < Arguments::kListed; ++tap)
      arguments.offsets[tap] = job.window.offset(tap);
    return launch<PoolKernel>(arguments, blocks, context);
  }
};

template <class Arch, template <class, int> class Reduction>
const char* start_widest_pool(const Pool& job, const Context& context) {
  using Wide = PoolKernel<Arch, Reduction, 2 * kVectorWidth>;
  using Narrow = PoolKernel<Arch, Reduction, kVectorWidth>;
  using Single = PoolKernel<Arch, Reduction, 1>;
  return (Wide::takes(job)     ? Wide::start
          : Narrow::takes(job) ? Narrow::start
                               : Single::start)(job, context);
}

template <class Arch>
const char* start_pool(const Pool& job, const Context& context) {
  return (job.takes_max ? start_widest_pool<Arch, WindowMax>
                        : start_widest_pool<Arch, WindowMean>)(job, context);
}

}  // namespace fp8
