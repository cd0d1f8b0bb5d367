// What follows the scales and the bias, for part of one row at a time.
#pragma once

#include "core/features.h"

namespace fp8::cpu {

inline constexpr Capabilities kEpilogueCapabilities = {
    .supported = {Feature::alpha, Feature::bias, Feature::addend, Feature::activation,
                  Feature::scale_out, Feature::gated, Feature::out_scales_1x128,
                  Feature::out_scales_mx, Feature::gate_clamp}};

// Consecutive columns of a row of the output. They start on a block of out_scales.
struct RowSegment {
  BatchIndex batch;
  int row, column, count;
  float* values;

  template <class Function>
  FP8_INLINE void map(Function function) const {
    for (int j = 0; j < count; ++j) values[j] = function(values[j]);
  }
};

// Stores the segment. `up` is used only if the epilogue is gated.
void finish_row(const Epilogue& epilogue, RowSegment segment, float* up);

}  // namespace fp8::cpu
