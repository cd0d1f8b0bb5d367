// The calls that the conformance program makes of each GEMM kernel, as far as it takes them.
#pragma once

#include <optional>

#include "core/library.h"

namespace conformance {

using namespace fp8;

struct Case {
  const char* name;
  // Over two tiles and several steps of K, with and without a split. The other cases are small.
  bool is_large = false;
  Type out = Type::fp32;  // e4m3fn stands for the device's own FP8 type.
  bool is_fused = false;  // It has alpha, a bias and, unless gated or a whole tile, an addend.
  Activation activation = Activation::none;
  bool scale_out = false;
  Scaling out_scaling = Scaling::tensor;
  bool whole_tile = false;  // With 16-bit results and no pass but a bias, that has code of its own.
  bool row_scales = false;  // In place of the finest that the kernel takes.
  int batch = 1, groups = 0;
  bool k_groups = false;
  bool as_experts = false;  // a is gathered, and the gate is clamped.
  bool interleaved = false;
  // For a 4-bit b, the type of its groups' scales. It is int4 if that is wide, and otherwise e2m1.
  Type group_scales = Type::e8m0;
  bool zero_points = false;
};

// clang-format off
inline constexpr Case kCases[] = {
    {.name = "plain", .is_large = true},
    {.name = "fused", .is_large = true, .out = Type::bf16, .is_fused = true, .activation = Activation::relu},
    {.name = "whole tile", .out = Type::bf16, .whole_tile = true},
    {.name = "whole tile with a bias", .out = Type::fp16, .is_fused = true, .whole_tile = true, .row_scales = true},
    {.name = "silu", .is_fused = true, .activation = Activation::silu},
    {.name = "gelu", .is_fused = true, .activation = Activation::gelu},
    {.name = "gelu_tanh", .is_fused = true, .activation = Activation::gelu_tanh},
    {.name = "gelu_sigmoid", .is_fused = true, .activation = Activation::gelu_sigmoid},
    {.name = "FP8 output", .out = Type::e4m3fn, .scale_out = true},
    {.name = "1x128 output", .out = Type::e4m3fn, .out_scaling = Scaling::fine},
    {.name = "mx output", .out = Type::e4m3fn, .out_scaling = Scaling::mx},
    {.name = "int32 output", .is_large = true, .out = Type::int32},
    {.name = "NVFP4", .is_large = true, .group_scales = Type::e4m3fn},
    {.name = "int4", .is_large = true, .group_scales = Type::fp32},
    {.name = "int4 with zero points", .is_large = true, .group_scales = Type::fp32, .zero_points = true},
    {.name = "batch", .out = Type::fp16, .batch = 2},
    {.name = "groups", .groups = 2},
    {.name = "groups along K", .batch = 2, .k_groups = true},
    {.name = "experts", .is_fused = true, .activation = Activation::relu, .groups = 2, .as_experts = true},
    {.name = "interleaved experts", .is_fused = true, .row_scales = true, .groups = 2, .as_experts = true, .interleaved = true},
};
// clang-format on

inline bool takes(const Kernel& kernel, const Case& test) {
  using enum Feature;
  const Features accepted = kernel.capabilities.accepted();
  Features needed;
  needed.add(bias, test.is_fused);
  needed.add(scale_out, test.scale_out);
  needed.add(out_scales_1x128, test.out_scaling == Scaling::fine);
  needed.add(out_scales_mx, test.out_scaling == Scaling::mx);
  needed.add(batch, test.batch > 1);
  needed.add(groups, test.groups > 0);
  needed.add(k_groups, test.k_groups);
  needed.add(gate_clamp, test.as_experts);
  needed.add(integer_sums, test.out == Type::int32);
  if (test.out == Type::int32 && accepted.has(gated)) return false;
  if (kernel.capabilities.required.has(im2col) && test.k_groups) return false;
  if (test.group_scales != Type::e8m0 && !kernel.capabilities.b.has(Type::int4)) return false;
  return accepted.includes(needed) &&
         !(test.row_scales && kernel.capabilities.required.has(mx_scales));
}

// A problem with no sizes or data. A stride of 1 says that a scale varies along that dimension.
inline Problem outline(Type a, Type b, Scaling scaling, bool weight_only = false) {
  const ScaleLayout& layout = layout_of(scaling);
  const Matrix scale = {.row_stride = 1,
                        .column_stride = layout.column_shift != 0,
                        .type = layout.type,
                        .column_shift = layout.column_shift};
  Problem problem = {.a = {{.type = a}, scale}, .b = {{.type = b}, scale}};
  problem.b.scale.row_shift = layout.row_shift;
  if (weight_only) problem.a.scale = {.row_stride = 1};
  if (is_four_bit(b)) problem.b = {{.type = b, .column_shift = 1}, {.row_stride = 1}};
  if (is_four_bit(a)) problem.a.values.column_shift = 1;
  return problem;
}

// The types and scales that ask the most of a kernel.
inline std::optional<Problem> outline_for(const Capabilities& capabilities) {
  using enum Type;
  for (Scaling scaling : {Scaling::fine, Scaling::mx, Scaling::block, Scaling::row}) {
    for (Type a : {e4m3fn, e5m2, e4m3fnuz, e5m2fnuz, fp16, bf16, int8, e2m1}) {
      for (Type b : {e5m2fnuz, e4m3fnuz, e5m2, e4m3fn, int8, fp16, bf16, e2m1}) {
        for (bool weight_only : {false, is_half(a)}) {
          const Problem problem = outline(a, b, scaling, weight_only);
          const Features others = capabilities.required - Features{Feature::mx_scales};
          if (capabilities.admit(a, b, features_of(problem) | others)) return problem;
        }
      }
    }
  }
  return std::nullopt;
}

}  // namespace conformance
