// What one scale covers, and how a scale is derived from its block.
#pragma once

#include "core/formats.h"

namespace fp8 {

constexpr int kScaleBlockShift = 7, kScaleBlock = 1 << kScaleBlockShift;
constexpr int kMxBlockShift = 5, kMxBlock = 1 << kMxBlockShift;

// For a tensor, this is the layout of its scale. For a product, it is the finest layout that the
// main loop or the epilogue has to handle, which is usually the weight's. Only a main loop has
// fine128, which is fine with no MX blocks.
enum class Scaling : uint8_t { tensor, row, block, fine, mx, fine128 };

struct ScaleLayout {
  const char* name;        // Of a product's scaling, in the tuning database.
  const char* block_name;  // Of a tensor's scaling, as `quantize` takes it.
  // log2 of a block's rows and columns. No column shift means all columns.
  int row_shift, column_shift;
  Type type;
};

// In the order of Scaling.
inline constexpr ScaleLayout kScaleLayouts[] = {
    {"tensor", "tensor", 0, 0, Type::fp32},
    {"row", "row", 0, 0, Type::fp32},
    {"block", "128x128", kScaleBlockShift, kScaleBlockShift, Type::fp32},
    {"fine", "1x128", 0, kScaleBlockShift, Type::fp32},
    {"mx", "mx", 0, kMxBlockShift, Type::e8m0},
    {"1x128", "1x128", 0, kScaleBlockShift, Type::fp32},
};
static_assert(sizeof(kScaleLayouts) / sizeof(ScaleLayout) == int(Scaling::fine128) + 1);

constexpr const ScaleLayout& layout_of(Scaling scaling) { return kScaleLayouts[int(scaling)]; }

// From a block's largest magnitude over the type's. Magnitudes are compared as integers, which
// ranks NaN above infinity.
FP8_INLINE float scale_from_ratio(float ratio, bool pow2) {
  const uint32_t bits = greater(bits_of(ratio), 1u << 23);
  if (bits >= kInfinityBits) return float_from(kNanBits);
  return float_from(pow2 ? (bits + 0x7fffff) & kInfinityBits : bits);
}

// The scale that maps a block's largest magnitude to `max_value`.
FP8_INLINE float scale_for(uint32_t amax_bits, float max_value, bool pow2) {
  return scale_from_ratio(float_from(amax_bits) / max_value, pow2);
}

FP8_INLINE void store_scale(void* address, Type type, float scale) {
  if (type == Type::e8m0) {
    *static_cast<uint8_t*>(address) = encode_e8m0(scale);
  } else {
    *static_cast<float*>(address) = scale;
  }
}

}  // namespace fp8
