// What a product asks of a kernel, and the one check that a kernel provides it.
#pragma once

#include "core/enum_set.h"
#include "core/gemm.h"

namespace fp8 {

enum class Feature : uint8_t {
  batch,
  groups,
  list,  // It is one of the products of a gemm_list launch.
  alpha,
  bias,
  addend,
  activation,
  scale_out,
  gated,
  out_scales_1x128,
  out_scales_mx,
  block_scales,
  fine_scales,
  mx_scales,  // With fine_scales too, only one operand has them.
  row_major_b,
  ragged_k,  // K is not a multiple of kScaleBlock.
  fast_accum,
  k_groups,
  gathered_a,
  interleaved,
  gate_clamp,
  integer_sums,
  // a has 16 bits, and scales that change along K. A weight-only MX kernel cannot apply them.
  scaled_half_a,
  // The same of b. A kernel for 16 bits by 16 may apply the MX scales of a alone.
  scaled_half_b,
  float_scaled_a,  // Its scales along K are not e8m0, so a widened a cannot hold them exactly.
  im2col,
  mxfp4_b,  // In whole blocks, each of which is an aligned vector.
  // The operand runs along M or N, in aligned vectors.
  transposed_a,
  transposed_b,
};

// In the order of Feature.
inline constexpr const char* kFeatureNames[] = {
    "batch",         "groups",       "list",          "alpha",         "bias",
    "addend",        "activation",   "scale_out",     "gated",         "out_scales_1x128",
    "out_scales_mx", "block_scales", "fine_scales",   "mx_scales",     "row_major_b",
    "ragged_k",      "fast_accum",   "k_groups",      "gathered_a",    "interleaved",
    "gate_clamp",    "integer_sums", "scaled_half_a", "scaled_half_b", "float_scaled_a",
    "im2col",        "mxfp4_b",      "transposed_a",  "transposed_b"};

using Features = EnumSet<Feature>;
using Types = EnumSet<Type>;

inline constexpr Types kEveryFp8 = {Type::e4m3fn, Type::e5m2, Type::e4m3fnuz, Type::e5m2fnuz};
inline constexpr Types kEveryFourBit = {Type::e2m1, Type::int4};

// These describe operands as they are given. A kernel that requires none of them gets copies that
// run along K.
inline Features layouts_of(const Problem& problem) {
  const auto is_transposed = [](const Matrix& values) {
    return values.column_stride > 1 && values.transposed().rows_aligned(16);
  };
  Features features;
  features.add(Feature::row_major_b, problem.has_row_major_b());
  features.add(Feature::transposed_a, is_transposed(problem.a.values));
  features.add(Feature::transposed_b, is_transposed(problem.b.values));
  return features;
}

// Every field of a Problem that changes the result must show here, so that no kernel ignores it.
inline Features features_of(const Problem& problem) {
  using enum Feature;
  const Epilogue& epilogue = problem.epilogue;
  const Scaling scaling = problem.scaling();
  Features features = layouts_of(problem);
  features.add(batch, problem.batch.count() > 1);
  features.add(groups, problem.groups > 0);
  features.add(alpha, epilogue.alpha != 1);
  features.add(bias, epilogue.bias.data);
  features.add(addend, epilogue.addend.data);
  features.add(activation, epilogue.activation != Activation::none);
  features.add(scale_out, epilogue.scale_out.data);
  features.add(gated, epilogue.gated);
  features.add(out_scales_1x128, epilogue.out_scaling == Scaling::fine);
  features.add(out_scales_mx, epilogue.out_scaling == Scaling::mx);
  features.add(block_scales, scaling == Scaling::block);
  features.add(fine_scales, scaling == Scaling::fine);
  features.add(mx_scales, scaling == Scaling::mx || problem.has_mx_blocks());
  features.add(ragged_k, problem.k % kScaleBlock != 0);
  features.add(fast_accum, problem.fast_accum);
  features.add(k_groups, problem.k_offsets.data);
  features.add(gathered_a, problem.gather.rows);
  features.add(interleaved, epilogue.interleaved);
  features.add(gate_clamp, epilogue.clamp.changes_values());
  features.add(integer_sums, problem.sums_integers());
  features.add(scaled_half_a, is_half(problem.a.values.type) && problem.a.scale.column_stride);
  features.add(scaled_half_b, is_half(problem.b.values.type) && problem.b.scale.column_stride);
  features.add(float_scaled_a, problem.a.scale.column_stride && problem.a.scale.type != Type::e8m0);
  features.add(im2col, bool(problem.im2col));
  features.add(mxfp4_b, problem.has_mxfp4_b() && problem.k % kMxBlock == 0 &&
                            problem.b.values.rows_aligned(kMxBlock / 2));
  return features;
}

// What a kernel, or a part of one, declares.
struct Capabilities {
  Types a, b;
  Features supported;
  Features required;  // A problem must have these. They count as supported.

  // No kernel has to declare these: full precision is always allowed, a transposed operand or a
  // gathered a is packed, and a kernel for e2m1 can dequantise MXFP4.
  static constexpr Features kOptional = {Feature::fast_accum,   Feature::row_major_b,
                                         Feature::gathered_a,   Feature::mxfp4_b,
                                         Feature::transposed_a, Feature::transposed_b};

  constexpr Features accepted() const { return supported | required | kOptional; }

  constexpr bool admit(Type a_type, Type b_type, Features features) const {
    return a.has(a_type) && b.has(b_type) && accepted().includes(features) &&
           features.includes(required);
  }

  friend constexpr Capabilities operator|(const Capabilities& x, const Capabilities& y) {
    return {x.a | y.a, x.b | y.b, x.supported | y.supported, x.required | y.required};
  }
};

// Of a main loop that is written for a scaling. The epilogue applies tensor and row scales.
constexpr Capabilities loop_capabilities(Scaling scaling) {
  using enum Feature;
  switch (scaling) {
    case Scaling::block:
      return {.supported = {block_scales, scaled_half_a, scaled_half_b, float_scaled_a}};
    case Scaling::fine:
      return {.supported = {block_scales, fine_scales, mx_scales, scaled_half_a, scaled_half_b,
                            float_scaled_a}};
    case Scaling::fine128:
      return {.supported = {block_scales, fine_scales, float_scaled_a}};
    case Scaling::mx:
      return {.required = {mx_scales}};
    default:
      return {};
  }
}

// The word for that in a kernel's name.
constexpr const char* loop_name(Scaling scaling) {
  return scaling <= Scaling::row ? "outer" : layout_of(scaling).name;
}

}  // namespace fp8
