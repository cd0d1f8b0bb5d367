// Dequantises 4-bit weights into memory, for what cannot unpack them on its way to a product.
#pragma once

#include "core/four_bit.h"
#include "core/matrix.h"

namespace fp8 {

// `out` is wide and dense. Its columns are those of K from `first` on, in whole groups of
// kLeastGroup. A 16-bit result saturates, because the largest values may have been rounded up.
struct Dequantize {
  int rows = 0, first = 0, columns = 0;
  Batch batch;
  Matrix codes, group_scales;  // Both are indexed by K.
  Matrix global_scale;         // May be absent.
  Matrix out;

  // What the codes of one group stand for.
  struct Group {
    bool is_e2m1;
    float scale, zero_point, global_scale, limit;

    FP8_INLINE float value(uint32_t code) const {
      const float magnitude = e2m1_magnitude(code & 7);
      const float bare = !is_e2m1 ? code - zero_point : code & 8 ? -magnitude : magnitude;
      const float x = bare * scale * global_scale;
      return __builtin_fabsf(x) > limit ? __builtin_copysignf(limit, x) : x;
    }
  };

  FP8_INLINE Group group_at(BatchIndex at, int row, int column) const {
    const int64_t index = group_scales.index(at, row, first + column);
    const Type type = group_scales.type;
    Group group = {
        .is_e2m1 = codes.type == Type::e2m1,
        .scale = load_value(group_scales.data, index, type == Type::int32 ? Type::fp32 : type),
        .global_scale = global_scale.factor(at, row, 0, 1),
        .limit = out.type == Type::fp16   ? 65504
                 : out.type == Type::bf16 ? 0x1.fep127f
                                          : float_from(kInfinityBits)};
    if (!group.is_e2m1) {
      const Int4Group of_int4 = Int4Group::of(bits_of(group.scale), type);
      group.scale = of_int4.scale, group.zero_point = of_int4.zero_point;
    }
    return group;
  }

  // The byte that holds this column and the next.
  FP8_INLINE const uint8_t* pair_at(BatchIndex at, int row, int column) const {
    return static_cast<const uint8_t*>(codes.data) + codes.index(at, row, first + column);
  }
};

}  // namespace fp8
