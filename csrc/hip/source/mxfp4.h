// MXFP4 weights for an instruction that takes their codes and their scales as they are stored.
#pragma once

#include "hip/source/conversion.h"

namespace fp8 {

template <concepts::Mma Instruction>
struct Mxfp4Math : Math<Instruction> {
  static_assert(Instruction::kTypeB == Type::e2m1);

  // The main loop reads the scales, so the source has none to apply.
  struct B : Math<Instruction>::B {
    using Operand = BlockScaledOperand;
    static Operand operand_of(const fp8::Operand& b, const Problem& problem) {
      return {b.values, problem.group_scales};
    }
  };

  static constexpr Capabilities kCapabilities =
      Math<Instruction>::kCapabilities | Capabilities{.required = {Feature::mxfp4_b}};
};

}  // namespace fp8
