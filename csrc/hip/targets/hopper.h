// The kernels for sm_90.
#pragma once

#include "hip/epilogue/integer.h"
#include "hip/epilogue/linear.h"
#include "hip/gemm/list.h"
#include "hip/targets/kernel_list.h"
#include "hopper/widened_a.h"

namespace fp8::hopper {

using enum Type;
using enum Promotion;

// 128 rows of a. Widths come in small steps, so that one of them fills the last wave of tiles.
template <int kWidth, int kParts = 1, int kStepK = 128>
using Wide = Shape<2, kWidth, kParts, false, 1, kStepK>;

// 192 rows of a. A third warpgroup keeps the matrix unit busier while the others promote.
template <int kWidth>
using Deep = Shape<3, kWidth, 1, false>;

// For small M. Two blocks fit on an SM, so the next kernel can start beside this one.
template <int kRows, int kWarpgroups = 1, int kParts = 1, int kStepK = 128>
using Narrow = Shape<kWarpgroups, kRows, kParts, true, 2, kStepK>;

template <int kRows, int kParts = 1, int kStepK = 128>
using Tall = Shape<2, kRows, kParts, true, 1, kStepK>;

// 192 rows of b, which fill the last wave of tiles where 128 do not.
template <int kRows, int kStepK = 128>
using Broad = Shape<3, kRows, 1, true, 1, kStepK>;

// A widened b serves the most rows of a in this.
using Tallest = Flexible<Tall<256, 1, 64>>;

template <class Epilogue, Promotion kPromotion, class Math, class... Shapes>
constexpr KernelList<Launcher<Layout<Shapes, kPromotion, Math, Epilogue>>...> kernels;

template <Promotion kPromotion, class Math, class... Shapes>
constexpr auto linear = kernels<LinearEpilogue, kPromotion, Math, Shapes...>;

// These also take any 8-bit a, and so serve the pairs of types and the scalings that wgmma does
// not.
template <class Epilogue, Promotion kPromotion, class Math, class... Shapes>
constexpr KernelList<WidensA<Layout<Shapes, kPromotion, Math, Epilogue>>...> widening;

using E4m3 = Direct<e4m3fn>;

template <Promotion kPromotion>
constexpr auto e4m3_linear =
    linear<kPromotion, E4m3, Wide<128, 2>, Wide<112, 2>, Wide<192>, Wide<176>, Wide<144>, Wide<128>,
           Wide<112>, Wide<96>, Wide<64>, Shape<2, 64, 1, false, 2>, Narrow<16>, Narrow<32>,
           Narrow<48>, Narrow<64>, Narrow<32, 2>, Narrow<48, 2>, Tall<64>>;

using Quantizing = QuantizingEpilogue<kScaleBlock>;

template <Promotion kPromotion>
constexpr auto e4m3_gated =
    kernels<Quantizing, kPromotion, E4m3, Wide<128, 2>, Narrow<16, 2, 2>, Tall<16, 2>, Tall<32, 2>,
            Tall<64, 2>> +
    kernels<GatedEpilogue, kPromotion, E4m3, Wide<64, 2>, Narrow<16, 1, 2>, Narrow<32, 1, 2>>;

template <class... Shapes>
constexpr KernelList<Launcher<Layout<Shapes, add, E4m3, LinearEpilogue, true>>...> im2col;

// One kernel serves every scaling of a list.
template <class Shape, class L = Layout<Shape, scale, E4m3, PlainEpilogue>>
constexpr KernelList<ListGemm<Launcher<L>, ListItem<L>>> list;

// The block-scaled kernels for the rarer types also serve their other scalings.
// clang-format off
constexpr auto kKernels =
    e4m3_linear<add> +
    linear<none, E4m3, Wide<256>, Wide<224>, Wide<192>, Wide<176>, Wide<144>> +
    linear<none, WidenedE4m3<bf16>, Narrow<16>, Narrow<32>, Narrow<64>, Tall<64>, Tall<128>> +
    linear<none, WidenedE4m3<fp16>, Narrow<16>, Tall<64>, Tall<128>> +
    e4m3_linear<scale> +
    linear<scale, Direct<e5m2, e4m3fn>, Wide<128, 2>, Narrow<32>> +
    linear<scale, Direct<e4m3fn, e5m2>, Wide<128, 2>> +
    linear<scale, WidenedE4m3<bf16>, Narrow<16>, Tall<64>> +
    list<Wide<128>> + list<Narrow<32>> +
    e4m3_gated<add> + e4m3_gated<scale> +
    kernels<GatedEpilogue, none, WidenedE4m3<bf16>, Narrow<16, 1, 2>, Tall<64, 2>, Tall<128, 2>> +
    kernels<GatedEpilogue, none, WidenedE4m3<fp16>, Narrow<16, 1, 2>, Tall<128, 2>> +
    linear<add, E4m3, Deep<128>, Deep<96>, Deep<80>, Flexible<Tall<112>, 16>,
           Flexible<Tall<176>, 16>, Flexible<Broad<112>, 16>> +
    linear<scale, E4m3, Deep<128>, Deep<96>, Deep<80>, Wide<160>> +
    linear<fine, E4m3, Narrow<16>, Tall<64>, Tall<128>, Broad<96>> +
    kernels<Quantizing, fine, E4m3, Tall<16, 2>, Tall<64, 2>> +
    im2col<Deep<128>, Wide<160>, Wide<128>, Wide<64>> +
    linear<fine, WidenedE4m3<bf16>, Tall<128>, Tall<176>, Broad<96>> +
    linear<fine, WidenedE4m3<fp16>, Narrow<16>, Tall<128>> +
    kernels<GatedEpilogue, fine, WidenedE4m3<bf16>, Narrow<16, 1, 2>, Tall<96, 2>> +
    widening<LinearEpilogue, fine, WidenedAny<bf16>, Narrow<16>, Tall<128>> +
    widening<LinearEpilogue, none, WidenedMx, Narrow<16, 2>, Broad<16>, Broad<48>, Tall<64>,
             Tall<128>, Flexible<Broad<176, 64>>, Tallest> +
    widening<GatedEpilogue, none, WidenedMx, Narrow<16, 1, 2>> +
    widening<Quantizing, none, WidenedMx, Flexible<Tall<128, 2, 64>>> +
    widening<LinearEpilogue, none, SkinnyFourBit<bf16>, Narrow<16, 2>, Narrow<16, 2, 1, 256>,
             Narrow<16, 1, 1, 256>, Broad<16, 256>, Tall<32, 1, 256>, Broad<32, 256>> +
    widening<LinearEpilogue, none, WidenedFourBit<bf16>, Narrow<32, 2>, Tall<64>, Tall<128>,
             Flexible<Broad<176, 64>>, Tallest> +
    widening<GatedEpilogue, none, SkinnyFourBit<bf16>, Narrow<16, 1, 2>, Shape<3, 16, 2, true>, Tall<32, 2, 256>> +
    widening<GatedEpilogue, none, WidenedFourBit<bf16>, Tall<64, 2>> +
    widening<Quantizing, none, WidenedFourBit<bf16>, Flexible<Tall<128, 2, 64>>> +
    linear<none, SkinnyFourBit<fp16>, Narrow<16, 2>, Narrow<16, 1, 1, 256>> +
    linear<none, WidenedFourBit<fp16>, Tall<64>, Tallest> +
    kernels<GatedEpilogue, none, SkinnyFourBit<fp16>, Narrow<16, 1, 2>> +
    kernels<GatedEpilogue, none, WidenedFourBit<fp16>, Tall<128, 2, 64>> +
    kernels<FromIntegers<LinearEpilogue>, none, Direct<int8>, Wide<256>, Wide<128>, Narrow<64>> +
    kernels<FromIntegers<GatedEpilogue>, none, Direct<int8>, Wide<128, 2>, Narrow<16, 1, 2>> +
    widening<LinearEpilogue, none, Direct<bf16>, Wide<256, 1, 64>, Wide<128, 1, 64>, Narrow<32, 1, 1, 64>> +
    widening<LinearEpilogue, none, Direct<fp16>, Wide<256, 1, 64>, Narrow<32, 1, 1, 64>> +
    widening<LinearEpilogue, scale, Direct<bf16>, Wide<112>> +
    widening<LinearEpilogue, scale, Direct<fp16>, Wide<112>> +
    widening<GatedEpilogue, none, Direct<bf16>, Wide<128, 2, 64>, Narrow<32, 1, 2, 64>> +
    widening<GatedEpilogue, fine, WidenedAny<bf16>, Tall<64, 2>> +
    kernels<GatedEpilogue, fine, WidenedAny<fp16>, Tall<64, 2>> +
    linear<fine, WidenedAny<fp16>, Narrow<16>, Tall<128>> +
    linear<none, Transposed<bf16, false>, Wide<256, 1, 64>> +
    linear<none, Transposed<bf16, true>, Wide<256, 1, 64>>;
// clang-format on

}  // namespace fp8::hopper
