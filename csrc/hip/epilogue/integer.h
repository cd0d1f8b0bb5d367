// An epilogue for int32 accumulators. They travel as the bits of floats, through shared memory and
// split-K's workspace, and are converted only once all of K has been added.
#pragma once

#include "hip/epilogue/epilogue.h"

namespace fp8 {

template <concepts::Epilogue Base>
struct FromIntegers : Base {
  static constexpr Capabilities kCapabilities =
      Base::kCapabilities | Capabilities{.required = {Feature::integer_sums}};
  static constexpr bool kSumsIntegers = true;

  bool stores_int32;  // An int32 output has no passes, so the store of an fp32 serves it.

  FromIntegers() = default;
  explicit FromIntegers(const Epilogue& from)
      : Base(from), stores_int32(from.out.type == Type::int32) {
    if (stores_int32) this->out.type = Type::fp32;
  }

  static FP8_DEVICE float add(float x, float y) { return float_from(bits_of(x) + bits_of(y)); }
};

}  // namespace fp8
