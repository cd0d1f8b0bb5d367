// The epilogue of gemm and grouped_gemm.
#pragma once

#include "core/divisor.h"
#include "hip/epilogue/epilogue.h"

namespace fp8 {

struct LinearEpilogue : ActivatedEpilogue {
  static constexpr Capabilities kCapabilities =
      ActivatedEpilogue::kCapabilities |
      Capabilities{.supported = {Feature::addend, Feature::scale_out}};

  Matrix addend;
  const void* scale_out;
  Type scale_out_type;
  float beta;

  LinearEpilogue() = default;
  explicit LinearEpilogue(const Epilogue& from)
      : ActivatedEpilogue(from),
        addend(from.addend),
        scale_out(from.scale_out.data),
        scale_out_type(from.scale_out.type),
        beta(from.beta) {}

  template <class Tile>
  FP8_DEVICE void finish(Tile& tile, float out_scale) const {
    if (addend.data) tile.add(addend, beta);
    apply_activation<FastMath>(activation, tile);
    if (scale_out) {
      const ScaledDivisor divisor(out_scale);
      tile.map([&](float x) { return divisor.divide(x); });
    }
    tile.store(out);
  }

  FP8_INLINE bool only_rounds() const {
    return !addend.data && activation == Activation::none && !scale_out && is_half(out.type);
  }

  FP8_DEVICE float load_constant() const {
    return scale_out ? load_factor(scale_out, 0, scale_out_type) : 1;
  }
};

}  // namespace fp8
