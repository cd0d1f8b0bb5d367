// The kernels for gfx908.
#pragma once

#include "hip/arch/cdna.h"
#include "hip/targets/cdna_shapes.h"

namespace fp8::cdna1 {

using enum Scaling;
using enum Type;
using Arch = Cdna1;

template <Type kType>
using Half = MfmaHalf<Cdna1, kType>;

// Accumulators have a register file of their own here, and promotion needs a second set outside it.
struct Shapes : CdnaHalfShapes {
  using Large = TileShape<128, 128, 64, 4, 2, 1>;
  using Fine = Large;
};

constexpr auto kKernels =
    widening<Half, Shapes>() + cdna_integer<MfmaInt8<Cdna1>, TileShape<256, 128, 128, 4, 2, 1>>;

}  // namespace fp8::cdna1
