// The kernels for sm_90.
#pragma once

#include "hip/epilogue/linear.h"
#include "hip/gemm/list.h"
#include "hip/targets/kernel_list.h"
#include "hopper/launcher.h"

namespace fp8::hopper {

using enum Type;
using enum Promotion;

// 128 rows of a. Widths come in small steps, so that one of them fills the last wave of tiles.
template <int kWidth, int kParts = 1>
using Wide = Shape<2, kWidth, kParts, false>;

// For small M. Two blocks fit on an SM, so the next kernel can start beside this one.
template <int kRows, int kWarpgroups = 1, int kParts = 1>
using Narrow = Shape<kWarpgroups, kRows, kParts, true, 2>;

template <int kRows, int kParts = 1>
using Tall = Shape<2, kRows, kParts, true>;

template <class Epilogue, Promotion kPromotion, Type kA, Type kB, class... Shapes>
constexpr KernelList<Launcher<Layout<Shapes, kPromotion, kA, kB, Epilogue>>...> kernels;

template <Promotion kPromotion, Type kA, Type kB, class... Shapes>
constexpr auto linear = kernels<LinearEpilogue, kPromotion, kA, kB, Shapes...>;

template <Promotion kPromotion>
constexpr auto e4m3_linear =
    linear<kPromotion, e4m3fn, e4m3fn, Wide<128, 2>, Wide<112, 2>, Wide<192>, Wide<176>, Wide<144>,
           Wide<128>, Wide<112>, Wide<96>, Wide<64>, Shape<2, 64, 1, false, 2>, Narrow<16>,
           Narrow<32>, Narrow<64>, Narrow<32, 2>, Tall<64>>;

using Quantizing = QuantizingEpilogue<kScaleBlock>;

template <Promotion kPromotion>
constexpr auto e4m3_gated = kernels<Quantizing, kPromotion, e4m3fn, e4m3fn, Wide<128, 2>,
                                    Narrow<16, 2, 2>, Tall<16, 2>, Tall<32, 2>, Tall<64, 2>> +
                            kernels<GatedEpilogue, kPromotion, e4m3fn, e4m3fn, Wide<64, 2>,
                                    Narrow<16, 1, 2>, Narrow<32, 1, 2>>;

// One kernel serves every scaling of a list.
template <class Shape, class L = Layout<Shape, scale, e4m3fn, e4m3fn, PlainEpilogue>>
constexpr KernelList<ListGemm<Launcher<L>, ListItem<L>>> list;

// The block-scaled kernels for the rarer types also serve their other scalings.
// clang-format off
constexpr auto kKernels =
    e4m3_linear<add> +
    linear<none, e4m3fn, e4m3fn, Wide<256>, Wide<224>, Wide<192>, Wide<176>, Wide<144>> +
    linear<none, bf16, e4m3fn, Narrow<16>, Narrow<32>, Narrow<64>, Tall<64>, Tall<128>> +
    linear<none, fp16, e4m3fn, Narrow<16>, Tall<64>, Tall<128>> +
    e4m3_linear<scale> +
    linear<scale, e5m2, e4m3fn, Wide<128, 2>, Narrow<32>> +
    linear<scale, e4m3fn, e5m2, Wide<128, 2>> +
    linear<scale, bf16, e4m3fn, Narrow<16>, Tall<64>> +
    list<Wide<128>> + list<Narrow<32>> +
    e4m3_gated<add> + e4m3_gated<scale> +
    kernels<GatedEpilogue, none, bf16, e4m3fn, Narrow<16, 1, 2>, Tall<64, 2>, Tall<128, 2>> +
    kernels<GatedEpilogue, none, fp16, e4m3fn, Narrow<16, 1, 2>, Tall<128, 2>>;
// clang-format on

}  // namespace fp8::hopper
