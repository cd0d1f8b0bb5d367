// The kernels for gfx942.
#pragma once

#include "hip/arch/cdna.h"
#include "hip/targets/cdna_shapes.h"

namespace fp8::cdna3 {

using enum Scaling;
using enum Type;
using namespace cdna_fp8_shapes;
using Arch = Cdna3;

template <Type kType>
using Half = MfmaHalf<Cdna3, kType>;

using Native = Math<MfmaFp8<16>>;
// OCP checkpoints are recoded in registers and keep the FP8 rate.
using OcpWeights = Math<MfmaFp8<16>, e4m3fnuz, e4m3fn>;
using Ocp = Math<MfmaFp8<16>, e4m3fn, e4m3fn>;

// clang-format off
constexpr auto kKernels =
    tiled<Native, row, Largest, FourWaves<224>, FourWaves<192>, FourWaves<160>,
          Pipelined<TileShape<256, 128, 128, 4, 2, 1>>, Square, Medium> +
    tiled<Native, block, Largest, FourWaves<192>, FourWaves<160>, Square,
          Pipelined<TileShape<64, 128, 128, 2, 2>>, Medium, Short, Flat> +
    tiled<Native, fine128, Square> +
    tiled<Math<MfmaFp8<32>>, row, TileShape<256, 128, 128, 2, 4, 1>> +
    tiled<Math<MfmaFp8<32>>, block, TileShape<128, 128, 128, 2, 4, 1>> +
    skinny<Native, row, Skinny, SkinnyWide, SkinnyShape<32, 32, 4, 2>> +
    skinny<Native, block, Skinny, SkinnyWide> +
    list<Native, block, Medium, Square> +
    transposing<Native, block, Transposing> +
    im2col<Native, FourWaves<192>, Square> +
    gated<Native, row, Largest> +
    gated<Native, block, LargeGated, MediumGated, FlatGated> +
    skinny_gated<Native, block, SkinnyGated> +
    tiled<OcpWeights, row, Largest, Square> +
    tiled<OcpWeights, block, Largest, Square, Medium> +
    skinny<OcpWeights, block, Skinny> +
    gated<OcpWeights, block, LargeGated, FlatGated> +
    tiled<Ocp, block, Square> +
    skinny<Ocp, block, Skinny> +
    e5m2_pairs<Square, Skinny, MfmaFp8<16, e5m2fnuz, e4m3fnuz>, MfmaFp8<16, e4m3fnuz, e5m2fnuz>,
               MfmaFp8<16, e5m2fnuz, e5m2fnuz>> +
    sixteen_bit<MfmaHalf<Cdna3, fp16>, CdnaHalfShapes>() +
    sixteen_bit<MfmaHalf<Cdna3, bf16>, CdnaHalfShapes>() +
    every_widened_mx<Half<bf16>, CdnaHalfShapes, CdnaHalfShapes::Largest> +
    cdna_integer<MfmaInt8<Cdna3>>;
// clang-format on

}  // namespace fp8::cdna3
