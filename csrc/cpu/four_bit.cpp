#include "cpu/four_bit.h"

#include <array>
#include <cfenv>

#include "cpu/codebook.h"
#include "cpu/microkernel.h"

namespace fp8::cpu {
namespace {

FP8_INLINE uint64_t sixteen_codes(const char* row, int64_t stride, int first) {
  if (stride == 1) [[likely]]
    return load<uint64_t>(row + (first >> 1));
  uint64_t packed = 0;
  for (int i = 0; i < 8; ++i) packed |= uint64_t(uint8_t(row[(first / 2 + i) * stride])) << 8 * i;
  return packed;
}

FP8_INLINE void store_vectors(float* values, const Sixteen& sixteen) {
#pragma GCC unroll 4
  for (int i = 0; i < Sixteen::kVectors; ++i) store(values + i * kLanes, sixteen.vectors[i]);
}

// A scaled e2m1 has six significant bits at most, so bf16 holds it even after rounding to fp16.
using E2m1Codebook = Codebook<Type::bf16>;

// A codebook for each code of the scale.
template <Type kScale, Type kHalf>
const E2m1Codebook* e2m1_codebooks() {
  static const auto codebooks = [] {
    // They outlive this call, whose thread may be flushing subnormals.
    std::fenv_t environment;
    std::fegetenv(&environment);
    std::fesetenv(FE_DFL_ENV);
    std::array<E2m1Codebook, 256> all;
    for (int scale = 0; scale < 256; ++scale) {
      const uint8_t code = scale;
      float unscaled[kLeastGroup];
      for (int i = 0; i < 8; ++i) unscaled[i] = e2m1_magnitude(i), unscaled[i + 8] = -unscaled[i];
      Sixteen values = load<Sixteen>(unscaled);
      for (Floats& each : values.vectors)
        each = rounded<kHalf>(each * load_value(&code, 0, kScale));
      all[scale] = E2m1Codebook::of(values);
    }
    std::fesetenv(&environment);
    return all;
  }();
  return codebooks.data();
}

// A format finds the codebook for a group's scale, and says how many elements to use it for.
struct E2m1Format {
  const E2m1Codebook* codebooks;

  // Finding the codebook again costs less than a loop over so short a group.
  static constexpr int span(int) { return kLeastGroup; }
  FP8_INLINE const E2m1Codebook* codebook(const char* scale) const {
    return codebooks + uint8_t(*scale);
  }
  static FP8_INLINE Sixteen look_up(const E2m1Codebook* codebook, uint64_t packed) {
    return codebook->look_up(packed);
  }
};

template <Type kHalf>
struct Int4Format {
  Type scale_type;

  static constexpr int span(int rest_of_group) { return rest_of_group; }
  FP8_INLINE Codebook<kHalf> codebook(const char* scale) const {
    const Int4Group group =
        Int4Group::of(scale_type == Type::int32 ? load<uint32_t>(scale)
                                                : bits_of(load_factor(scale, 0, scale_type)),
                      scale_type);
    constexpr float kCodes[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    Sixteen values;
#pragma GCC unroll 4
    for (int i = 0; i < Sixteen::kVectors; ++i) {
      const Floats codes = load<Floats>(kCodes + i * kLanes);
      values.vectors[i] = (codes - float(group.zero_point)) * group.scale;
    }
    return Codebook<kHalf>::of(values);
  }
  static FP8_INLINE Sixteen look_up(const Codebook<kHalf>& codebook, uint64_t packed) {
    return codebook.look_up(packed);
  }
};

// Calls `body(format)` with the format of b.
template <class Body>
FP8_INLINE void with_format(const Problem& problem, Body body) {
  using enum Type;
  const bool is_fp16 = half_for(problem.a.values.type) == fp16;
  const Type scale = problem.group_scales.type;
  if (problem.b.values.type == int4)
    return is_fp16 ? body(Int4Format<fp16>{scale}) : body(Int4Format<bf16>{scale});
  // NVFP4 is exact in either type.
  body(E2m1Format{scale == e4m3fn ? e2m1_codebooks<e4m3fn, bf16>()
                  : is_fp16       ? e2m1_codebooks<e8m0, fp16>()
                                  : e2m1_codebooks<e8m0, bf16>()});
}

// Where the groups lie along a row of b, counted in elements from `column` on.
struct Groups {
  int column, shift;
  int64_t step;

  Groups(const Matrix& scales, int column)
      : column(column),
        shift(scales.column_stride ? lesser(scales.column_shift, 31) : 31),
        step(scales.column_stride * size_of(scales.type)) {}

  FP8_INLINE int64_t scale_offset(int at) const { return ((column + at) >> shift) * step; }
  // The elements from `at` to the end of its group, or to `count`.
  FP8_INLINE int rest(int at, int count) const {
    const int64_t size = int64_t(1) << shift;
    return lesser<int64_t>(size - ((column + at) & (size - 1)), count - at);
  }
};

template <class Format>
void read_as(Format format, const Problem& problem, BatchIndex batch, int row, int column,
             int count, float* values) {
  const char* codes = problem.b.values.address(batch, row, column);
  const char* scales = problem.group_scales.address(batch, row, 0);
  const int64_t stride = problem.b.values.column_stride;
  const Groups groups(problem.group_scales, column);
  for (int first = 0, span; first < count; first += span) {
    span = format.span(groups.rest(first, count));
    const auto codebook = format.codebook(scales + groups.scale_offset(first));
    for (int k = 0; k < span; k += kLeastGroup) {
      store_vectors(values + first + k,
                    format.look_up(codebook, sixteen_codes(codes, stride, first + k)));
    }
  }
}

template <int kRows, class Format>
void stream_as(Format format, const Problem& problem, const FourBitColumns& b, const float* a,
               int stride, int depth, float* acc, int acc_stride) {
  const Groups groups(problem.group_scales, b.k);
  const int64_t ahead = kTileColumns * problem.b.values.row_stride;
  const char *codes[kTileColumns], *scales[kTileColumns];
  for (int j = 0; j < kTileColumns; ++j) {
    codes[j] = problem.b.values.address(b.batch, b.rows[j], b.k);
    scales[j] = problem.group_scales.address(b.batch, b.rows[j], 0);
  }
  Floats lanes[kRows][kTileColumns] = {};
  for (int first = 0, span; first < depth; first += span) {
    span = format.span(groups.rest(first, depth));
    const int64_t offset = groups.scale_offset(first);
    decltype(format.codebook(nullptr)) codebooks[kTileColumns];
#pragma GCC unroll 8
    for (int j = 0; j < kTileColumns; ++j) codebooks[j] = format.codebook(scales[j] + offset);
    for (int i = 0; i < span; i += kLeastGroup) {
      const int k = first + i;
      if (k % 128 == 0) {
        for (int j = 0; j < kTileColumns; ++j) prefetch(codes[j] + (k >> 1), ahead);
      }
#pragma GCC unroll 8
      for (int j = 0; j < kTileColumns; ++j) {
        const Sixteen of_b = format.look_up(codebooks[j], sixteen_codes(codes[j], 1, k));
#pragma GCC unroll 4
        for (int v = 0; v < Sixteen::kVectors; ++v) {
#pragma GCC unroll 8
          for (int r = 0; r < kRows; ++r)
            lanes[r][j] += load<Floats>(a + r * stride + k + v * kLanes) * of_b.vectors[v];
        }
      }
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r)
    store(acc + r * acc_stride, load<Four>(acc + r * acc_stride) + sum_lanes(lanes[r]));
}

}  // namespace

void read_four_bit_row(const Problem& problem, BatchIndex batch, int row, int column, int count,
                       float* values) {
  with_format(problem,
              [&](auto format) { read_as(format, problem, batch, row, column, count, values); });
}

void read_e2m1_row(const Matrix& codes, BatchIndex batch, int row, int column, int count,
                   float* values) {
  const char* source = codes.address(batch, row, column);
  const E2m1Codebook unscaled = e2m1_codebooks<Type::e8m0, Type::bf16>()[encode_e8m0(1)];
  for (int k = 0; k < count; k += kLeastGroup)
    store_vectors(values + k, unscaled.look_up(sixteen_codes(source, codes.column_stride, k)));
}

void multiply_streaming_four_bit(const Problem& problem, const FourBitColumns& b, const float* a,
                                 int rows, int stride, int depth, float* acc, int acc_stride) {
  with_format(problem, [&](auto format) {
    with_rows<kStreamingRows>(rows, [&]<int kRows>() {
      stream_as<kRows>(format, problem, b, a, stride, depth, acc, acc_stride);
    });
  });
}

}  // namespace fp8::cpu
