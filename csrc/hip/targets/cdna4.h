// The kernels for gfx950.
#pragma once

#include "hip/arch/cdna4.h"
#include "hip/gemm/ping_pong.h"
#include "hip/source/mxfp4.h"
#include "hip/targets/cdna_shapes.h"

namespace fp8::cdna4 {

using enum Scaling;
using enum Type;
using namespace cdna_fp8_shapes;
using Arch = Cdna4;

template <Type kType>
using Half = MfmaHalfWide<kType>;

using Native = Math<MfmaScaled<16>>;
template <Type kA>
using Fp4 = Mxfp4Math<MfmaFp4<kA>>;

template <Scaling kScaling, int kRows, class Epilogue = LinearEpilogue>
constexpr auto ping_pong =
    kernels<PingPongGemm<Native, TileShape<kRows, 256, 128, 2, 4, 1>, kScaling, Epilogue>>;

// clang-format off
constexpr auto kKernels =
    ping_pong<row, 256> + ping_pong<row, 192> + ping_pong<block, 192> + ping_pong<mx, 192> +
    tiled<Native, row, Square, Medium> +
    tiled<Native, block, Largest, Square, TileShape<64, 128, 256, 2, 2>, Medium, Short, Flat> +
    tiled<Native, fine128, Square> +
    tiled<Native, mx, FourWaves<256>, Square, Medium> +
    tiled<Math<MfmaScaled<32>>, row, TileShape<128, 128, 128, 2, 2>> +
    skinny<Native, row, Skinny, SkinnyWide, SkinnyShape<32, 32, 4, 2>> +
    skinny<Native, block, Skinny, SkinnyWide> +
    skinny<Native, mx, Skinny> +
    list<Native, block, Medium, Square> +
    transposing<Native, block, Transposing> +
    im2col<Native, FourWaves<192>, Square> +
    ping_pong<row, 256, QuantizingEpilogue<kScaleBlock>> +
    ping_pong<block, 192, QuantizingEpilogue<kScaleBlock>> +
    gated<Native, block, LargeGated, MediumGated, FlatGated> +
    gated<Native, mx, LargeGated, FlatGated> +
    skinny_gated<Native, block, SkinnyGated> +
    tiled<Fp4<e4m3fn>, mx, Largest, Medium> +
    skinny<Fp4<e4m3fn>, mx, SkinnyGated> +
    gated<Fp4<e4m3fn>, mx, MediumGated> +
    tiled<Fp4<e2m1>, mx, Largest> +
    e5m2_pairs<Square, Skinny, MfmaScaled<16, e5m2, e4m3fn>, MfmaScaled<16, e4m3fn, e5m2>,
               MfmaScaled<16, e5m2, e5m2>> +
    sixteen_bit<MfmaHalfWide<fp16>, CdnaHalfShapes>() +
    sixteen_bit<MfmaHalfWide<bf16>, CdnaHalfShapes>() +
    widened_mx<Half<bf16>, CdnaHalfShapes, bf16, CdnaHalfShapes::Largest> +
    cdna_integer<MfmaInt8Wide>;
// clang-format on

}  // namespace fp8::cdna4
