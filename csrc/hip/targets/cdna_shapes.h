// Tile shapes that the Instinct families share.
#pragma once

#include "hip/targets/shared_kernels.h"

namespace fp8 {

// For 16-bit MFMA.
struct CdnaHalfShapes {
  using Unscaled = TileShape<256, 128, 64, 4, 2, 1>;
  using Largest = Pipelined<TileShape<256, 256, 64, 4, 2, 1>>;
  using Large = Pipelined<TileShape<128, 128, 64, 2, 2>>;
  using Fine = Large;
  using LargeAny = TileShape<128, 128, 64, 2, 4, 1>;
  using Medium = TileShape<64, 128, 64, 2, 2>;
  using Small = TileShape<32, 64, 128, 2, 2>;
  using Transposing = TileShape<32, 128, 64, 1, 4>;
  using Skinny = SkinnyShape<16, 16, 4, 4>;
  using SkinnyWide = SkinnyShape<16, 64, 4, 1>;
  using SkinnyAny = SkinnyShape<16, 16, 4, 1>;
  using LargeGated = TileShape<128, 256, 64, 2, 4, 1>;
  using Gated = TileShape<64, 256, 64, 2, 4, 1>;
  using SmallGated = TileShape<16, 256, 64, 1, 4, 1>;
  using FineGated = SmallGated;
  using SkinnyGated = SkinnyShape<16, 32, 4, 2>;
};

namespace cdna_fp8_shapes {

// Heights come in small steps, so that one of them fills the last wave of tiles.
template <int kRows>
using FourWaves = Pipelined<TileShape<kRows, 256, 128, 2, 2, 1>>;
using Largest = Pipelined<TileShape<256, 256, 128, 4, 2, 1>>;
using Square = Pipelined<TileShape<128, 128, 128, 2, 2>>;
using Medium = TileShape<64, 64, 256, 2, 2>;
using Short = TileShape<32, 64, 256, 2, 2>;
using Flat = TileShape<16, 64, 256, 1, 4>;
using Transposing = TileShape<32, 128, 128, 1, 4>;
using Skinny = SkinnyShape<16, 16, 4, 4>;
using SkinnyWide = SkinnyShape<16, 64, 4, 2>;
using LargeGated = Pipelined<TileShape<128, 256, 128, 2, 4, 1>>;
using MediumGated = TileShape<64, 256, 128, 2, 4, 1>;
using FlatGated = TileShape<16, 256, 128, 1, 4, 1>;
using SkinnyGated = SkinnyShape<16, 32, 4, 2>;

}  // namespace cdna_fp8_shapes

template <class Mma, class Large = cdna_fp8_shapes::Largest>
constexpr auto cdna_integer = integer<Mma, Large, cdna_fp8_shapes::Medium, cdna_fp8_shapes::Skinny,
                                      cdna_fp8_shapes::MediumGated>;

}  // namespace fp8
