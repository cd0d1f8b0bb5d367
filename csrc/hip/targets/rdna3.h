// The kernels for gfx110x and gfx115x.
#pragma once

#include "hip/arch/rdna.h"
#include "hip/targets/shared_kernels.h"

namespace fp8::rdna3 {

using enum Scaling;
using enum Type;
using Arch = Rdna3;

template <Type kType>
using Half = WmmaRdna3<kType>;

struct Shapes {
  using Unscaled = TileShape<128, 128, 32, 4, 2>;
  using Large = TileShape<128, 128, 64, 4, 2>;
  using FourBit = Unscaled;
  using Fine = TileShape<128, 64, 64, 4, 2>;
  using LargeAny = TileShape<128, 64, 32, 4, 2>;
  using Medium = TileShape<64, 64, 32, 2, 2, 4>;
  using Small = TileShape<16, 64, 64, 1, 4, 3>;
  using Transposing = TileShape<16, 64, 64, 1, 4>;
  using Skinny = SkinnyShape<16, 16, 8, 4>;
  using SkinnyWide = SkinnyShape<16, 32, 8, 2>;
  using SkinnyAny = SkinnyShape<16, 16, 8, 1>;
  using LargeGated = TileShape<64, 256, 32, 2, 4>;
  using Gated = TileShape<32, 256, 32, 2, 4>;
  using SmallGated = TileShape<16, 256, 32, 1, 4>;
  using FineGated = TileShape<16, 256, 32, 1, 8>;
  using SkinnyGated = SkinnyWide;
};

using E4m3 = Math<WmmaRdna3<fp16>, e4m3fn, e4m3fn>;

// The larger a tile, the less of its time goes to widening.
constexpr auto kKernels =
    widening<WmmaRdna3, Shapes>() + tiled<E4m3, row, TileShape<128, 256, 64, 2, 4>> +
    gated<E4m3, block, Shapes::LargeGated> +
    integer<WmmaInt8<Rdna3>, TileShape<128, 128, 64, 4, 2>, TileShape<64, 64, 64, 2, 2, 4>,
            Shapes::Skinny, TileShape<64, 256, 64, 2, 4>>;

}  // namespace fp8::rdna3
