// The kernels for gfx950.
#pragma once

#include "hip/arch/cdna4.h"
#include "hip/gemm/ping_pong.h"
#include "hip/targets/cdna_shapes.h"

namespace fp8::cdna4 {

using enum Scaling;
using enum Type;
using namespace cdna_fp8_shapes;
using Arch = Cdna4;

using Native = Math<MfmaScaled<16>>;

// clang-format off
constexpr auto kKernels =
    kernels<PingPongGemm<Native, TileShape<256, 256, 128, 2, 4, 1>, row, LinearEpilogue>> +
    tiled<Native, row, Square, Medium> +
    tiled<Native, block, Square, TileShape<64, 128, 256, 2, 2>, Medium, Short, Flat> +
    tiled<Native, mx, Square, Medium> +
    tiled<Math<MfmaScaled<32>>, row, Square> +
    skinny<Native, row, Skinny, SkinnyWide, SkinnyShape<32, 32, 4, 2>> +
    skinny<Native, block, Skinny, SkinnyWide> +
    skinny<Native, mx, Skinny> +
    list<Native, block, Medium, Square> +
    transposing<Native, block, Transposing> +
    kernels<PingPongGemm<Native, TileShape<256, 256, 128, 2, 4, 1>, row, QuantizingEpilogue<kScaleBlock>>> +
    gated<Native, block, LargeGated, MediumGated, FlatGated> +
    gated<Native, mx, LargeGated, FlatGated> +
    skinny_gated<Native, block, SkinnyGated> +
    e5m2_pairs<Square, Skinny, MfmaScaled<16, e5m2, e4m3fn>, MfmaScaled<16, e4m3fn, e5m2>,
               MfmaScaled<16, e5m2, e5m2>> +
    sixteen_bit<MfmaHalfWide<fp16>, CdnaHalfShapes>() +
    sixteen_bit<MfmaHalfWide<bf16>, CdnaHalfShapes>();
// clang-format on

}  // namespace fp8::cdna4
