// A matrix product, as kernel libraries see it.
#pragma once

#include <cmath>

#include "core/matrix.h"

namespace fp8 {

// GPU kernels read this many elements of K at a time.
constexpr int kKPack = 16;

enum class Activation : uint8_t { none, relu, gelu, gelu_tanh, silu };

FP8_INLINE float activate(Activation activation, float x) {
  if (activation == Activation::none) return x;
  if (activation == Activation::relu) return x < 0 ? 0 : x;
  if (activation == Activation::gelu) return 0.5f * x * (1 + erff(x * 0.70710678f));
  // (1 + tanh(y)) / 2 is the sigmoid of 2y, so the last two differ only in the sigmoid's argument.
  const float gate = activation == Activation::silu ? x : x * (1.59576912f + 0.07135482f * x * x);
  return x / (1 + expf(-gate));
}

// out = activation(alpha * (a * scale_a) @ (b * scale_b)^T + bias + beta * addend) / scale_out
struct Problem {
  int m = 0;
  int n = 0;
  int k = 0;
  Batch batch;
  // If not 0, `offsets` holds the end row of each group, and the group is the inner batch index.
  int groups = 0;

  Matrix a;        // [m, k]
  Matrix b;        // [n, k], so that K runs along the columns of both operands.
  Matrix scale_a;  // Covers a.
  Matrix scale_b;  // Covers b.
  Matrix out;      // [m, n]
  Matrix bias;     // Broadcasts to out.
  Matrix addend;   // Broadcasts to out.
  Matrix scale_out;
  Matrix offsets;  // [1, groups]

  float alpha = 1;
  float beta = 1;
  Activation activation = Activation::none;
  bool fast_accum = false;

  FP8_INLINE Scaling scaling() const {
    const bool along_a = scale_a.column_stride != 0, along_b = scale_b.column_stride != 0;
    if (!along_a && !along_b)
      return scale_a.row_stride || scale_b.row_stride ? Scaling::row : Scaling::tensor;
    const bool fine = (along_a && scale_a.column_shift == kMxBlockShift) ||
                      (along_b && scale_b.column_shift == kMxBlockShift) ||
                      (along_b && scale_b.varies_by_row());
    if (!fine) return Scaling::block;
    const bool all_e8m0 =
        (!along_a || scale_a.type == Type::e8m0) && (!along_b || scale_b.type == Type::e8m0);
    return all_e8m0 ? Scaling::mx : Scaling::fine;
  }

  // Whether b runs along N, in aligned fours and with 32-bit offsets within a tile.
  FP8_INLINE bool has_row_major_b() const {
    return b.transposed().rows_aligned(4 * size_of(b.type)) && n % 4 == 0 && k % kKPack == 0 &&
           b.column_stride > 1 && b.column_stride <= 1 << 22;
  }

  // The row at which a group ends, forced into the matrix. Rows past the last offset form one more
  // group, number `groups`, which is filled with zeros.
  FP8_INLINE int group_end(int group) const {
    if (group < 0) return 0;
    if (group >= groups) return m;
    const int64_t index = group * offsets.column_stride;
    const int64_t end = offsets.type == Type::int32 ? static_cast<int32_t*>(offsets.data)[index]
                                                    : static_cast<int64_t*>(offsets.data)[index];
    return int(lesser<int64_t>(greater<int64_t>(end, 0), m));
  }

  // The epilogue multiplies a sum by the product of these two.
  FP8_INLINE float row_factor(BatchIndex at, int row) const {
    return scale_a.column_stride ? 1 : scale_a.factor(at, row, 0, 1);
  }
  FP8_INLINE float column_factor(BatchIndex at, int column) const {
    return alpha * column_scale(at, column);
  }
  FP8_INLINE float column_scale(BatchIndex at, int column) const {
    return scale_b.column_stride ? 1 : scale_b.factor(at, column, 0, 1);
  }

  // Whether anything follows the scales and the bias.
  FP8_INLINE bool has_extras() const {
    return addend.data || scale_out.data || activation != Activation::none;
  }
  FP8_INLINE float apply_extras(BatchIndex at, int row, int column, float value) const {
    value =
        activate(activation, value + (addend.data ? beta * addend.factor(at, row, column, 0) : 0));
    return scale_out.data ? value / load_factor(scale_out.data, 0, scale_out.type) : value;
  }
};

// Whether a main loop written for `kernel` can run a problem that needs `needed`.
constexpr bool covers(Scaling kernel, Scaling needed) {
  return kernel == needed || kernel == Scaling::fine ||
         (kernel <= Scaling::block && needed <= Scaling::row);
}

constexpr const char* name_of(Scaling scaling) {
  constexpr const char* kNames[] = {"outer", "outer", "block", "fine", "mx"};
  return kNames[int(scaling)];
}

}  // namespace fp8
