// The activations, with no branches. Each is within a few units in the last place of its input.
#pragma once

#include "core/basics.h"

namespace fp8 {

enum class Activation : uint8_t { none, relu, gelu, gelu_tanh, silu, gelu_sigmoid };

// In the order of Activation.
inline constexpr const char* kActivationNames[] = {"none",      "relu", "gelu",
                                                   "gelu_tanh", "silu", "gelu_sigmoid"};

constexpr float kLog2E = 1.44269504f;

// x * sigmoid(-slope * x / log2(e)). `Math` has exp2 and reciprocal. They may flush subnormals, and
// be off by two last places.
template <class Math>
struct Swish {
  float slope;

  FP8_INLINE float operator()(float x) const {
    return x * Math::reciprocal(1 + Math::exp2(x * slope));
  }
};

template <Activation kActivation, class Math>
FP8_INLINE float activate(float x) {
  if constexpr (kActivation == Activation::relu) {
    return x < 0 ? 0 : x;
  } else if constexpr (kActivation == Activation::gelu) {
    // A minimax fit of log2(erfc(t / sqrt(2)) / 2), which puts the tail within 6e-8. It falls for
    // every t, so it needs no clamp.
    const float t = __builtin_fabsf(x);
    float p = -1.6976971e-6f * t + 2.74086677e-5f;
    p = ((p * t - 1.36931572e-4f) * t - 2.38072608e-4f) * t + 7.17304856e-3f;
    p = (((p * t - 5.25570372e-2f) * t - 0.459192911f) * t - 1.15110644f) * t - 1;
    const float tail = Math::exp2(p);
    return x * (x > 0 ? 1 - tail : tail);
  } else {
    static_assert(kActivation == Activation::gelu_tanh);
    // (1 + tanh(y)) / 2 is the sigmoid of 2y.
    return Swish<Math>{x * x * (-kLog2E * 0.07135482f) - kLog2E * 1.59576912f}(x);
  }
}

template <Activation kActivation, class Math>
struct Activate {
  FP8_INLINE float operator()(float x) const { return activate<kActivation, Math>(x); }
};

// Chooses once for a whole tile, and passes the compiled activation to `tile.map`.
template <class Math, class Tile>
FP8_INLINE void apply_activation(Activation activation, Tile& tile) {
  if (activation == Activation::none) return;
  if (activation == Activation::silu || activation == Activation::gelu_sigmoid)
    return tile.map(Swish<Math>{activation == Activation::silu ? -kLog2E : -1.702f * kLog2E});
  if (activation == Activation::relu) return tile.map(Activate<Activation::relu, Math>());
  if (activation == Activation::gelu) return tile.map(Activate<Activation::gelu, Math>());
  tile.map(Activate<Activation::gelu_tanh, Math>());
}

}  // namespace fp8
