#include "cpu/four_bit.h"

#include "cpu/rows.h"

namespace fp8::cpu {
namespace {

using Integers = int32_t __attribute__((vector_size(sizeof(Floats))));
using Words = uint32_t __attribute__((vector_size(sizeof(Floats))));

FP8_INLINE uint64_t sixteen_codes(const char* row, int64_t stride, int first) {
  uint64_t packed = stride == 1 ? load<uint64_t>(row + first / 2) : 0;
  for (int i = 0; i < (stride == 1 ? 0 : 8); ++i)
    packed |= uint64_t(uint8_t(row[(first / 2 + i) * stride])) << 8 * i;
  return packed;
}

// The codes from number `first` on, out of sixteen.
FP8_INLINE Integers codes_of(uint64_t packed, int first) {
  Words words, shifts;
  for (int i = 0; i < kLanes; ++i)
    words[i] = packed >> (first + i) / 8 * 32, shifts[i] = (first + i) % 8 * 4;
  return Integers(words >> shifts & 15);
}

// The three low bits are an exponent and a mantissa, but for the two smallest magnitudes.
FP8_INLINE Floats decode_e2m1(Integers codes) {
  const Integers magnitude = codes & 7;
  const Integers bits = ((magnitude & (magnitude > 1)) + 252) << 22 & (magnitude > 0);
  return Floats(Words(bits) | Words(codes & 8) << 28);
}

template <Type kHalf>
FP8_INLINE Floats rounded(Floats x) {
  if constexpr (kHalf == Type::bf16) {
    const Words bits = Words(x), nearest = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
    return x == x ? Floats(nearest) : x;
  } else {
    return rounded_to_fp16(x);
  }
}

template <Type kType, Type kHalf>
void read_as(const Problem& problem, BatchIndex batch, int row, int column, int count,
             float* values) {
  const Matrix &codes = problem.b.values, &scales = problem.group_scales;
  const char *source = codes.address(batch, row, column), *of_row = scales.address(batch, row, 0);
  const int64_t stride = codes.column_stride, step = scales.column_stride * size_of(scales.type);
  const int shift = scales.column_shift;
  const Type type = scales.type;
  Int4Group group = {};
  for (int first = 0; first < count; first += kLeastGroup) {
    if (first == 0 || ((column + first) & ((1 << shift) - 1)) == 0) {
      const char* address = of_row + ((column + first) >> shift) * step;
      if constexpr (kType == Type::e2m1) {
        group.scale = load_value(address, 0, type);
      } else {
        const bool is_word = type == Type::int32;
        group = Int4Group::of(
            is_word ? load<uint32_t>(address) : bits_of(load_factor(address, 0, type)), type);
      }
    }
    const uint64_t packed = sixteen_codes(source, stride, first);
#pragma GCC unroll 4
    for (int i = 0; i < kLeastGroup; i += kLanes) {
      const Integers each = codes_of(packed, i);
      const Floats unscaled = kType == Type::e2m1
                                  ? decode_e2m1(each)
                                  : __builtin_convertvector(each - int(group.zero_point), Floats);
      store(values + first + i, rounded<kHalf>(unscaled * group.scale));
    }
  }
}

}  // namespace

void read_four_bit_row(const Problem& problem, BatchIndex batch, int row, int column, int count,
                       float* values) {
  using enum Type;
  const bool is_fp16 = half_for(problem.a.values.type) == fp16;
  const auto read = problem.b.values.type == e2m1
                        ? (is_fp16 ? read_as<e2m1, fp16> : read_as<e2m1, bf16>)
                        : (is_fp16 ? read_as<int4, fp16> : read_as<int4, bf16>);
  read(problem, batch, row, column, count, values);
}

void read_e2m1_row(const Matrix& codes, BatchIndex batch, int row, int column, int count,
                   float* values) {
  const char* source = codes.address(batch, row, column);
  for (int first = 0; first < count; first += kLeastGroup) {
    const uint64_t packed = sixteen_codes(source, codes.column_stride, first);
    for (int i = 0; i < kLeastGroup; i += kLanes)
      store(values + first + i, decode_e2m1(codes_of(packed, i)));
  }
}

}  // namespace fp8::cpu
