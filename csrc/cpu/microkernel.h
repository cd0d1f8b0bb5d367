// The innermost loops. Both operands run along K, so vectors do too and nothing is transposed;
// the lanes are added up once for each block of K.
#pragma once

#include "cpu/rows.h"

namespace fp8::cpu {

constexpr int kStreamingRows = kTileRows * 2 / 3;

// Into L2. The address may lie beyond the tensor.
FP8_INLINE void prefetch(const char* from, int64_t ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + ahead), 0,
                     2);
}

// acc[i][j] += a[i] . b[j], for rows of fp32 that are `stride` apart.
template <int kRows>
void multiply_tile(const float* a, const float* b, int stride, int depth, float* acc,
                   int acc_stride) {
  Floats lanes[kRows][kTileColumns] = {};
  for (int k = 0; k < depth; k += kLanes) {
    Floats of_a[kRows];
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) of_a[i] = load<Floats>(a + i * stride + k);
#pragma GCC unroll 8
    for (int j = 0; j < kTileColumns; ++j) {
      Floats of_b = load<Floats>(b + j * stride + k);
#ifdef __AVX2__
      asm("" : "+v"(of_b));  // Or the compiler loads it again for each row.
#endif
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) lanes[i][j] += of_a[i] * of_b;
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
    store(acc + i * acc_stride, load<Four>(acc + i * acc_stride) + sum_lanes(lanes[i]));
  }
}

// The same for int8 values that were widened to 16 bits, for which compilers find the instruction
// that multiplies and adds pairs. `acc` holds the bits of int32 sums.
template <int kRows>
void multiply_integers(const int16_t* a, const int16_t* b, int stride, int depth, float* acc,
                       int acc_stride) {
  int32_t sums[kRows][kTileColumns] = {};
  for (int k = 0; k < depth; ++k) {
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
      for (int j = 0; j < kTileColumns; ++j) sums[i][j] += a[i * stride + k] * b[j * stride + k];
    }
  }
  for (int i = 0; i < kRows; ++i) {
    for (int j = 0; j < kTileColumns; ++j) {
      float* total = acc + i * acc_stride + j;
      store(total, load<int32_t>(total) + sums[i][j]);
    }
  }
}

// For a few rows of a, b is widened in registers and never stored. `b` has kTileColumns rows, and
// `depth` is a multiple of kRun. `scales` has a row for each of b, with an entry for each `span`
// elements.
template <Type kType, int kRows, bool kScaled>
void multiply_streaming(const float* a, const char* const* b, int stride, int depth, int span,
                        const float* scales, int64_t ahead, float* acc, int acc_stride) {
  Floats lanes[kRows][kTileColumns] = {};
  for (int first = 0; first < depth; first += span, ++scales) {
    float factor[kTileColumns];
    for (int j = 0; j < (kScaled ? kTileColumns : 0); ++j)
      factor[j] = scales[j * stride] * kGain<kType>;
    for (int k = first; k < lesser(first + span, depth); k += kRun) {
#pragma GCC unroll 8
      for (int j = 0; j < kTileColumns; ++j) {
        const char* codes = b[j] + k * size_of(kType);
        prefetch(codes, ahead);
        Run run = widen<kType>(codes);
        if constexpr (kScaled) run.low *= factor[j], run.high *= factor[j];
#pragma GCC unroll 8
        for (int i = 0; i < kRows; ++i) {
          lanes[i][j] += load<Floats>(a + i * stride + k) * run.low;
          lanes[i][j] += load<Floats>(a + i * stride + k + kLanes) * run.high;
        }
      }
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
    const Four more = sum_lanes(lanes[i]) * (kScaled ? 1 : kGain<kType>);
    store(acc + i * acc_stride, load<Four>(acc + i * acc_stride) + more);
  }
}

// Calls `body.operator()<rows>()` for 1 <= rows <= kMost.
template <int kMost, class Body>
FP8_INLINE void with_rows(int rows, Body body) {
  if constexpr (kMost > 1) {
    if (rows < kMost) return with_rows<kMost - 1>(rows, body);
  }
  body.template operator()<kMost>();
}

}  // namespace fp8::cpu
