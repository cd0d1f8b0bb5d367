// The kernels for gfx120x.
#pragma once

#include "hip/arch/rdna.h"
#include "hip/targets/shared_kernels.h"

namespace fp8::rdna4 {

using enum Scaling;
using enum Type;
using Arch = Rdna4;

template <Type kType>
using Half = WmmaRdna4<kType>;

struct Shapes {
  using Large = TileShape<128, 128, 64, 4, 2>;
  using LargeAny = TileShape<128, 64, 64, 4, 2>;
  using Medium = TileShape<64, 64, 64, 2, 2, 4>;
  using Small = TileShape<16, 64, 64, 1, 4, 3>;
  using Transposing = TileShape<16, 64, 64, 1, 4>;
  using Skinny = SkinnyShape<16, 16, 8, 4>;
  using SkinnyAny = SkinnyShape<16, 16, 8, 1>;
  using Gated = TileShape<64, 256, 32, 2, 4>;
  using FineGated = TileShape<16, 256, 32, 1, 4>;
  using SkinnyGated = SkinnyShape<16, 32, 8, 2>;
};
using Largest = TileShape<128, 256, 128, 2, 4>;
using Square = TileShape<128, 128, 128, 4, 2>;
using Scaled = TileShape<128, 64, 128, 4, 2>;
using Medium = TileShape<64, 64, 128, 2, 2, 4>;
using SkinnyWide = SkinnyShape<16, 32, 8, 2>;
using Native = Math<WmmaRdna4<e4m3fn>>;

// clang-format off
constexpr auto kKernels =
    tiled<Native, row, Largest, Square, Medium> +
    tiled<Native, block, Pipelined<Square>, Scaled, Medium, TileShape<32, 64, 256, 2, 2, 4>> +
    tiled<Native, fine128, Scaled> +
    skinny<Native, row, Shapes::Skinny, SkinnyWide> +
    skinny<Native, block, Shapes::Skinny, SkinnyWide> +
    list<Native, block, Medium, Scaled> +
    transposing<Native, block, TileShape<32, 128, 128, 2, 4>> +
    im2col<Native, Square, Medium> +
    gated<Native, row, Largest> +
    gated<Native, block, TileShape<64, 256, 64, 2, 4>, TileShape<16, 256, 128, 1, 4>> +
    skinny_gated<Native, block, SkinnyWide> +
    e5m2_pairs<Scaled, Shapes::Skinny, WmmaRdna4<e5m2, e4m3fn>, WmmaRdna4<e4m3fn, e5m2>,
               WmmaRdna4<e5m2, e5m2>> +
    sixteen_bit<WmmaRdna4<fp16>, Shapes>() +
    sixteen_bit<WmmaRdna4<bf16>, Shapes>() +
    every_widened_mx<Half<bf16>, Shapes> +
    integer<WmmaInt8<Rdna4>, Largest, Medium, Shapes::Skinny, TileShape<64, 256, 64, 2, 4>>;
// clang-format on

}  // namespace fp8::rdna4
