// Where accumulators go. An epilogue is a kernel's arguments for its output, and a sequence of
// passes over a register tile. Each pass is unrolled, and is chosen by one uniform branch.
#pragma once

#include <concepts>

#include "core/features.h"
#include "hip/arch/platform.h"

namespace fp8 {

namespace concepts {

// It also has `finish(tile, constant)`, for a register tile that has its scales and its bias.
template <class T>
concept Epilogue = std::constructible_from<T, const fp8::Epilogue&> && requires(const T epilogue) {
  { T::kCapabilities } -> std::convertible_to<Capabilities>;
  T::kParts;   // How many of the product's columns make one output.
  T::kSuffix;  // Of a kernel's name.
  epilogue.out, epilogue.alpha;
  // One number that is read from memory early, with the scales.
  { epilogue.load_constant() } -> std::same_as<float>;
};

}  // namespace concepts

template <class T>
constexpr bool supports(Feature feature) {
  return T::kCapabilities.accepted().has(feature);
}

// Nothing but the scales. It is small enough for a list to hold one for each problem.
struct PlainEpilogue {
  static constexpr Capabilities kCapabilities = {};
  static constexpr int kParts = 1;
  static constexpr const char* kSuffix = "";
  static constexpr bool kSumsIntegers = false;

  // Adds the accumulators of two parts of K.
  static FP8_DEVICE float add(float x, float y) { return x + y; }

  Matrix out;
  float alpha = 1;

  PlainEpilogue() = default;
  FP8_INLINE explicit PlainEpilogue(const Epilogue& from) : out(from.out), alpha(from.alpha) {}

  template <class Tile>
  FP8_DEVICE void finish(Tile& tile, float) const {
    tile.store(out);
  }

  // Whether `finish` would do no more than round to 16 bits and store. A kernel may then use a
  // shorter way of its own.
  FP8_INLINE bool only_rounds() const { return is_half(out.type); }

  FP8_DEVICE float load_constant() const { return 0; }
};

// What the fused epilogues share.
struct ActivatedEpilogue : PlainEpilogue {
  static constexpr Capabilities kCapabilities = {
      .supported = {Feature::alpha, Feature::bias, Feature::activation}};

  Activation activation;
  Matrix bias;

  ActivatedEpilogue() = default;
  explicit ActivatedEpilogue(const Epilogue& from)
      : PlainEpilogue(from), activation(from.activation), bias(from.bias) {}

  // An epilogue that has passes of its own must say so itself.
  FP8_INLINE bool only_rounds() const { return false; }
};

}  // namespace fp8
