// A matrix product, as kernel libraries see it: two operands and an epilogue.
#pragma once

#include "core/activation.h"
#include "core/four_bit.h"
#include "core/groups.h"
#include "core/matrix.h"
#include "core/window.h"

namespace fp8 {

// GPU kernels load this many elements of K at a time.
constexpr int kKPack = 16;
static_assert(kLeastGroup % kKPack == 0);

// 4-bit data that reach the matrix unit as they are have twice as many, which fill a vector.
FP8_INLINE constexpr int kpack_of(Type type) { return kKPack << is_four_bit(type); }

// The longest sum of int8 products, in whole kpacks, that cannot overflow int32.
constexpr int kMaxIntegerK = (1 << 17) - kKPack;

// K runs along the columns of both operands.
struct Operand {
  Matrix values;
  Matrix scale;
};

// Comparisons, unlike fmin, let NaN through.
struct GateClamp {
  float limit = __builtin_inff();
  float up_offset = 0;

  FP8_INLINE bool changes_values() const {
    return bits_of(limit) != kInfinityBits || up_offset != 0;
  }
  FP8_INLINE float gate(float x) const { return x > limit ? limit : x; }
  FP8_INLINE float up(float x) const { return (x < -limit ? -limit : gate(x)) + up_offset; }
};

// Row i of a and of its scale is row `rows[i]` of matrices that have `source_rows`.
struct Gather {
  const int32_t* rows = nullptr;
  int source_rows = 0;
};

// With x = alpha * product + bias:
//
//   out = activation(x + beta * addend) / scale_out, or if gated
//   out = activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset),
//
// where gate is the first half of x's columns and up the second.
struct Epilogue {
  Matrix out;
  Matrix bias;    // Broadcasts to the product.
  Matrix addend;  // Broadcasts to out.
  Matrix scale_out;
  float alpha = 1;
  float beta = 1;
  Activation activation = Activation::none;
  bool gated = false;
  bool interleaved = false;  // Gate and up are the even and the odd columns instead.
  GateClamp clamp;
  // With fine or mx, the result is quantised in such blocks and `out_scales` is written.
  Scaling out_scaling = Scaling::tensor;
  Matrix out_scales;

  // How many of the product's columns make one column of out.
  int parts() const { return gated ? 2 : 1; }
};

struct Problem {
  int m = 0;
  int n = 0;
  int k = 0;
  Batch batch;
  // If not 0, `offsets` holds the end row of each group, and the group is the inner batch index.
  int groups = 0;
  Offsets offsets;
  bool zeroes_padding = true;  // If not, the rows of out that are in no group are left as they are.
  // If given, matrix i of the batch sums only the i-th group of K.
  Offsets k_offsets;

  Operand a;  // [m, k]. If it has 4 bits, both operands are MXFP4 and K is whole blocks.
  Operand b;  // [n, k]
  Epilogue epilogue;
  bool fast_accum = false;
  Gather gather;
  // Of a 4-bit b, whose values have a column shift of 1. Its `scale` is then the global one.
  Matrix group_scales;
  Im2col im2col;

  int out_columns() const { return n / epilogue.parts(); }
  // The length of an output's sum, if groups along K are equal.
  int mean_k() const { return k_offsets.data ? ceil_div(k_offsets.limit, batch.inner) : k; }

  bool has_mx_blocks() const {
    return (a.scale.column_stride && a.scale.column_shift == kMxBlockShift) ||
           (b.scale.column_stride && b.scale.column_shift == kMxBlockShift);
  }

  bool has_mxfp4_b() const {
    return b.values.type == Type::e2m1 && group_scales.type == Type::e8m0;
  }

  // A main loop for `block` has a scale of b for every 128 columns of a tile. The second half of a
  // gated tile has that only if it starts on a block.
  Scaling scaling() const {
    const bool along_a = a.scale.column_stride != 0, along_b = b.scale.column_stride != 0;
    if (!along_a && !along_b) {
      return a.scale.row_stride || b.scale.row_stride ? Scaling::row : Scaling::tensor;
    }
    const bool cuts_blocks =
        epilogue.gated && b.scale.row_stride && (epilogue.interleaved || n / 2 % kScaleBlock != 0);
    const bool fine = has_mx_blocks() || (along_b && (b.scale.varies_by_row() || cuts_blocks));
    if (!fine) return Scaling::block;
    const bool all_e8m0 =
        (!along_a || a.scale.type == Type::e8m0) && (!along_b || b.scale.type == Type::e8m0);
    return all_e8m0 ? Scaling::mx : Scaling::fine;
  }

  // Scales along K end an integer sum after each block, and those short sums are exact in fp32.
  bool sums_integers() const {
    return a.values.type == Type::int8 && b.values.type == Type::int8 && k <= kMaxIntegerK &&
           scaling() <= Scaling::row;
  }

  // Whether b runs along N, aligned to four elements and with 32-bit offsets within a tile.
  bool has_row_major_b() const {
    const Matrix& values = b.values;
    return !k_offsets.data && !is_four_bit(values.type) &&
           values.transposed().rows_aligned(4 * size_of(values.type)) && n % 4 == 0 &&
           k % kKPack == 0 && values.column_stride > 1 && values.column_stride <= 1 << 22;
  }
};

// A convolution with one filter for each channel. Its sums are the columns of `product`, in which
// a has a row for each pixel and b one for each tap. Both are dense and aligned to four elements.
struct Depthwise {
  static constexpr int kChannelMultiple = 4;

  Window window;
  Problem product;
};

// The scale of an operand's row, unless it changes along K and the main loop has applied it.
FP8_INLINE float epilogue_scale(const Matrix& scale, BatchIndex batch, int row) {
  return scale.column_stride ? 1 : scale.factor(batch, row, 0, 1);
}

// The scales are multiplied first, so that two which cancel cannot overflow.
FP8_INLINE float apply_scales(float accumulator, float scale_a, float scale_b) {
  return accumulator * (scale_a * scale_b);
}

}  // namespace fp8
