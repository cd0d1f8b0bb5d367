// Casts and quantisation, as kernel libraries see them.
#pragma once

#include "core/groups.h"
#include "core/matrix.h"

namespace fp8 {

// out = in / scale to FP8 or int8, and in * scale from FP8. `out` has contiguous rows.
struct Cast {
  int64_t rows = 0;
  int64_t columns = 0;
  Batch batch;
  Matrix in;
  Matrix out;
  Matrix scale;
  const int64_t* seed = nullptr;  // If given, rounding is stochastic.
  int64_t first_element = 0;      // Where `out` starts in its tensor, which keys the random bits.
  bool saturate = true;

  FP8_INLINE bool narrows() const { return !is_wide(out.type); }

  // SplitMix64 at a position in the output, so that no split of the work changes the result.
  FP8_INLINE uint32_t random_bits(uint64_t seed_value, int64_t out_index) const {
    uint64_t state = seed_value + uint64_t(first_element + out_index + 1) * 0x9e3779b97f4a7c15;
    state = (state ^ state >> 30) * 0xbf58476d1ce4e5b9;
    state = (state ^ state >> 27) * 0x94d049bb133111eb;
    return uint32_t(state >> 32);
  }

  // The largest magnitude that a cast from FP8 makes of a finite value.
  FP8_INLINE float widening_limit() const {
    if (!saturate) return float_from(kInfinityBits);
    return out.type == Type::fp16 ? 65504 : out.type == Type::bf16 ? 0x1.fep127f : 0x1.fffffep127f;
  }

  // If not, `widen` is a plain product for values up to this magnitude.
  FP8_INLINE bool may_overflow(float magnitude, float factor) const {
    return magnitude * __builtin_fabsf(factor) > widening_limit();
  }

  // Rounding to FP8 may have taken a value just beyond the range of the type that it came from.
  static FP8_INLINE float widen(float value, float factor, float limit) {
    const float product = value * factor;
    const uint32_t larger =
        greater(bits_of(value) & kMagnitudeMask, bits_of(factor) & kMagnitudeMask);
    const bool overflows = (larger < kInfinityBits) & (__builtin_fabsf(product) > limit);
    return overflows ? __builtin_copysignf(limit, product) : product;
  }

  // The definition of a cast, for one element. Vector paths give the same bits.
  FP8_INLINE void convert(BatchIndex at, int64_t row, int64_t column, float factor) const {
    float value = load_value(in.data, in.index(at, row, column), in.type);
    // Arithmetic on a GPU would lose the sign of a NaN.
    if (value == value) value = narrows() ? value / factor : widen(value, factor, widening_limit());
    const int64_t index = out.index(at, row, column);
    if (out.type == Type::int8) {
      static_cast<uint8_t*>(out.data)[index] = encode_int8(value);
    } else if (seed) {
      static_cast<uint8_t*>(out.data)[index] =
          encode_stochastic(value, format_of(out.type), saturate, random_bits(*seed, index));
    } else {
      store_value(out.data, index, out.type, value, saturate);
    }
  }
};

struct Bytes {
  const char* data = nullptr;
  int64_t count = 0;
};

// A cast to FP8 that writes its scale instead of reading it.
struct Quantize : Cast {
  Scaling scaling = Scaling::row;
  bool pow2 = false;
  float max_value = 0;
  Bytes next_weight;  // Of the product that follows. A GPU may start to fetch it.

  FP8_INLINE float scale_for(uint32_t amax_bits) const {
    return fp8::scale_for(amax_bits, max_value, pow2);
  }
  FP8_INLINE void store_scale(void* address, float value) const {
    fp8::store_scale(address, scale.type, value);
  }

  // A GPU gathers a large scale's maxima in a first pass: kTensorMaxima for the tensor, or
  // kRowMaxima for each row of a transposed input.
  static constexpr int kTensorMaxima = 1024, kRowMaxima = 16;
  int64_t workspace_bytes() const {
    if (scaling == Scaling::tensor) return 4 * kTensorMaxima;
    const bool by_columns = scaling == Scaling::row && in.row_stride == 1;
    return by_columns && columns > kScaleBlock ? 4 * kRowMaxima * rows * batch.count() : 0;
  }

  // The extent of one scale, for every scaling but `tensor`.
  FP8_INLINE int block_rows() const { return 1 << scale.row_shift; }
  FP8_INLINE int64_t block_columns() const {
    return scale.column_shift ? 1 << scale.column_shift : columns;
  }
};

enum class Norm : uint8_t { rms, layer };

// Adds the residual, normalises each row in fp32 and quantises it. A scale never spans two rows.
// `out`, `scale` and `new_residual` are contiguous, through the batch too.
struct NormQuantize : Quantize {
  Norm norm = Norm::rms;
  float eps = 0;
  Matrix weight, bias;  // Each is one row with a row stride of 0. The bias may be absent.
  // Both are absent, or have the type of `in`. The norm sees the rounded in + residual, so that
  // the result is that of a separate addition.
  Matrix residual, new_residual;
};

// Copies `in` to `out`, whose contiguous rows are padded with zeros up to its row stride.
// The types are the same, or `out` is fp32.
struct Pack {
  int rows = 0;
  int columns = 0;
  Batch batch;
  Matrix in;
  Matrix out;
  const int32_t* row_map = nullptr;  // If given, the row of `in` for each of `out`.
  // If not 0, the columns are in this many groups, which get gaps between them. For a scale, a
  // column stands for 2^column_shift of those that `offsets` counts.
  int groups = 0;
  int column_shift = 0;
  Offsets offsets;

  // Then `in` keeps its column shift, and the columns count elements. Other copies count bytes.
  bool widens() const { return in.type == Type::e2m1 && out.type == Type::e4m3fn; }

  FP8_INLINE int source_row(int row) const { return row_map ? row_map[row] : row; }
  // For a column of `out`.
  FP8_INLINE ColumnSpan span_at(int column) const {
    return groups ? span_among_gaps(offsets, groups, column, column_shift) : ColumnSpan{0, columns};
  }
  // The nearest column that `in` has.
  FP8_INLINE int clamped(int column) const { return lesser(greater(column, 0), columns - 1); }
};

}  // namespace fp8
