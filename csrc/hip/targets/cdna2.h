// The kernels for gfx90a.
#pragma once

#include "hip/arch/cdna.h"
#include "hip/arch/fma.h"
#include "hip/targets/cdna_shapes.h"

namespace fp8::cdna2 {

using enum Scaling;
using enum Type;
using Arch = Cdna2;

template <Type kType>
using Half = MfmaHalf<Cdna2, kType>;

// fp16 against e5m2 suits neither MFMA: one flushes the small codes, the other rounds the fp16.
using Exact = Math<FmaTile<Cdna2, fp16>, kAnyType, kAnyType>;
using Small = TileShape<32, 32, 32, 2, 2>;

using E4m3 = Math<Half<fp16>, e4m3fn, e4m3fn>;
using Largest = CdnaHalfShapes::Largest;

constexpr auto kKernels =
    widening<Half, CdnaHalfShapes>() + tiled<E4m3, row, Largest> + tiled<E4m3, block, Largest> +
    tiled<Exact, fine, Small> + list<Exact, fine, Small> + im2col<Exact, Small> +
    gated<Exact, fine, TileShape<16, 256, 32, 1, 4, 1>> + cdna_integer<MfmaInt8<Cdna2>>;

}  // namespace fp8::cdna2
