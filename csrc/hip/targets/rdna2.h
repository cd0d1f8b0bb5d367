// The kernels for gfx1030.
#pragma once

#include "hip/arch/fma.h"
#include "hip/arch/rdna.h"
#include "hip/targets/shared_kernels.h"

namespace fp8::rdna2 {

using enum Scaling;
using enum Type;
using Arch = Rdna2;

template <Type kType>
using Half = FmaTile<Rdna2, kType>;

struct Shapes {
  using Large = TileShape<128, 64, 32, 4, 2>;
  using LargeAny = TileShape<64, 64, 32, 4, 2>;
  using Medium = TileShape<64, 64, 32, 2, 2>;
  using Small = TileShape<16, 64, 32, 1, 4>;
  using Transposing = TileShape<16, 64, 32, 1, 4>;
  using Skinny = SkinnyShape<4, 16, 4, 2>;
  using SkinnyAny = SkinnyShape<2, 16, 4, 1>;
  using Gated = TileShape<32, 256, 32, 2, 4>;
  using FineGated = TileShape<16, 256, 32, 1, 8>;
  using SkinnyGated = Skinny;
};
using Tiled = Math<FmaTile<Rdna2, fp16>, e4m3fn, e4m3fn>;
using Dot = Math<FmaDot<Rdna2, fp16>, e4m3fn, e4m3fn>;

// clang-format off
constexpr auto kKernels =
    tiled<Tiled, row, TileShape<128, 128, 32, 4, 2>, Shapes::Medium> +
    tiled<Tiled, block, Shapes::Large, Shapes::Small> +
    skinny<Dot, block, SkinnyShape<1, 16, 4, 4>, Shapes::Skinny> +
    im2col<Tiled, Shapes::Large> +
    gated<Tiled, block, Shapes::Gated> +
    skinny_gated<Dot, block, Shapes::SkinnyGated> +
    sixteen_bit<FmaTile<Rdna2, fp16>, Shapes, FmaDot<Rdna2, fp16>>() +
    sixteen_bit<FmaTile<Rdna2, bf16>, Shapes, FmaDot<Rdna2, bf16>>() +
    integer<FmaTile<Rdna2, int8>, TileShape<128, 64, 64, 4, 2>, TileShape<16, 64, 64, 1, 4>,
            Shapes::Skinny, TileShape<32, 256, 64, 2, 4>, FmaDot<Rdna2, int8>>;
// clang-format on

}  // namespace fp8::rdna2
