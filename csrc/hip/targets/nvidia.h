// The shared kernels for NVIDIA cards.
#pragma once

#include "hip/arch/nvidia.h"
#include "hip/targets/shared_kernels.h"

namespace fp8::nvidia {

using enum Scaling;
using enum Type;
using Arch = Nvidia;

template <Type kType>
using Half = MmaSync<kType>;

struct Shapes {
  using Large = TileShape<128, 64, 64, 4, 2, 1>;
  using LargeAny = TileShape<128, 128, 64, 2, 4, 1>;
  using Medium = TileShape<64, 64, 64, 2, 4>;
  using Small = TileShape<32, 64, 128, 2, 2>;
  using Transposing = TileShape<32, 128, 64, 1, 4>;
  using Skinny = SkinnyShape<8, 16, 8, 2, 3>;
  using SkinnyAny = SkinnyShape<8, 16, 8, 1>;
  using Gated = TileShape<32, 256, 64, 2, 4, 1>;
  using FineGated = TileShape<32, 256, 64, 2, 4, 1>;
  using SkinnyGated = SkinnyShape<8, 32, 8, 1>;
};
using Square = TileShape<128, 128, 128, 2, 4, 1>;
using Medium = TileShape<64, 64, 128, 2, 2>;
using Native = Math<MmaSync<e4m3fn>>;

// clang-format off
constexpr auto kKernels =
    tiled<Native, row, Square, Medium> +
    tiled<Native, block, Square, Medium, Pipelined<TileShape<64, 128, 128, 2, 2>>> +
    tiled<Native, fine128, Square> +
    skinny<Native, row, Shapes::Skinny, SkinnyShape<16, 16, 8, 2>> +
    skinny<Native, block, Shapes::Skinny, SkinnyShape<16, 16, 8, 2>> +
    list<Native, block, Medium> +
    transposing<Native, block, TileShape<32, 128, 128, 1, 8, 1>> +
    im2col<Native, Square, Medium> +
    gated<Native, block, TileShape<64, 256, 64, 2, 4, 1>> +
    skinny_gated<Native, block, Shapes::SkinnyGated> +
    sixteen_bit<MmaSync<fp16>, Shapes>() +
    tiled<Math<Half<fp16>, kAnyType, kAnyType>, block, Square> +
    sixteen_bit<MmaSync<bf16>, Shapes>() +
    every_widened_mx<Half<bf16>, Shapes> +
    integer<MmaSyncInt8, Square, Medium, Shapes::Skinny, TileShape<64, 256, 64, 2, 4, 1>>;
// clang-format on

}  // namespace fp8::nvidia
