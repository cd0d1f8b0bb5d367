// The weighted sum of each token's rows. A thread adds its terms in order, so no atomics are
// needed.
#pragma once

#include "hip/cast/grid.h"

namespace fp8 {

struct CombineArguments {
  Combine job;
  FastDivisor row_threads;
};

// A thread has one vector of the output or, with kAnyType, one element at any alignment.
template <class Family, Type kFrom>
struct CombineKernel {
  using Arch = Family;
  using Arguments = CombineArguments;
  static constexpr int kThreads = kSmallBlock, kResident = 2, kSharedBytes = 0;
  static constexpr int kWidth = kFrom == kAnyType ? 1 : kVectorWidth;
  static constexpr int kAtOnce = 8;  // Terms whose loads are in flight together.

  static FP8_DEVICE void combine_element(const Combine& job, int row, int column) {
    float sum = 0;
#pragma unroll 1
    for (int term = 0; term < job.terms; ++term) {
      if (const int source = job.source(row, term); source >= 0)
        sum = fmaf(job.weights.factor({}, row, term, 1), job.in.factor({}, source, column, 0), sum);
    }
    store_value(job.out.data, job.out.index({}, row, column), job.out.type, sum, false);
  }

  static FP8_DEVICE void combine_vector(const Combine& job, int row, int column) {
    const char* in = job.in.address({}, 0, column);
    FloatX8 sum = {};
#pragma unroll 1
    for (int first = 0; first < job.terms; first += kAtOnce) {
      int sources[kAtOnce];
      WideX8<kFrom> terms[kAtOnce];
      // A term that is left out loads the first row, so that no load needs a branch.
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        sources[i] = job.source(row, lesser(first + i, job.terms - 1));
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        terms[i] =
            WideX8<kFrom>::load(in + greater(sources[i], 0) * job.in.row_stride * size_of(kFrom));
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i >= job.terms || sources[i] < 0) continue;
        const float weight = job.weights.factor({}, row, first + i, 1);
        const FloatX8 x = terms[i].values();
        sum.for_each([&](float& total, int j) { total = fmaf(weight, x.value[j], total); });
      }
    }
    store_wide(job.out.address({}, row, column), sum, job.out.type);
  }

  static FP8_DEVICE void run(const Arguments& arguments) {
    const auto& [job, row_threads] = arguments;
    const uint32_t index = blockIdx.x * kThreads + threadIdx.x, row = row_threads.divide(index);
    const int column = (index - row * row_threads.value) * kWidth;
    wait_for_previous_kernel();
    launch_dependents();
    if (row >= job.rows) return;
    if constexpr (kFrom == kAnyType) {
      combine_element(job, row, column);
    } else {
      combine_vector(job, row, column);
    }
  }
};

template <class Arch>
const char* start_combine(const Combine& job, const Context& context) {
  const auto start = [&]<Type kFrom>() {
    using K = CombineKernel<Arch, kFrom>;
    const int64_t row_threads = job.columns / K::kWidth;
    const int64_t blocks = ceil_div(job.rows * row_threads, K::kThreads);
    if (blocks > max_blocks(K::kThreads)) return kTooManyElements;
    return launch<K>({job, FastDivisor(row_threads)}, blocks, context);
  };
  const bool by_vectors = job.columns % kVectorWidth == 0 && has_aligned_vectors(job.in) &&
                          has_aligned_vectors(job.out);
  return by_vectors ? with_wide_type(job.in.type, start) : start.template operator()<kAnyType>();
}

}  // namespace fp8
