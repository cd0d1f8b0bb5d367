// The lists from which a family makes its table. Every kernel costs compile time, so the rarer
// types get few shapes.
#pragma once

#include "hip/epilogue/gated.h"
#include "hip/epilogue/integer.h"
#include "hip/epilogue/linear.h"
#include "hip/gemm/launcher.h"
#include "hip/gemm/list.h"
#include "hip/gemm/pipelined.h"
#include "hip/gemm/skinny.h"
#include "hip/gemm/tiled.h"
#include "hip/gemm/tiled_item.h"
#include "hip/source/four_bit.h"
#include "hip/source/im2col.h"
#include "hip/source/mx.h"
#include "hip/source/transposed.h"
#include "hip/targets/kernel_list.h"

namespace fp8 {

template <class... Kernels>
constexpr KernelList<Launcher<Kernels>...> kernels;

// Asks for the pipelined loop in place of the plain tiled one.
template <class Shape>
struct Pipelined : Shape {};

template <class Math, class Shape, Scaling kScaling, class Epilogue>
struct LoopFor : std::type_identity<TiledGemm<Math, Shape, kScaling, Epilogue>> {};

template <class Math, class Shape, Scaling kScaling, class Epilogue>
struct LoopFor<Math, Pipelined<Shape>, kScaling, Epilogue>
    : std::type_identity<PipelinedGemm<Math, Shape, kScaling, Epilogue>> {};

template <class Epilogue, class Math, Scaling kScaling, class... Shapes>
constexpr auto tiled_with = kernels<typename LoopFor<Math, Shapes, kScaling, Epilogue>::type...>;

template <class Math, Scaling kScaling, class... Shapes>
constexpr auto tiled = tiled_with<LinearEpilogue, Math, kScaling, Shapes...>;

template <class Math, Scaling kScaling, class... Shapes>
constexpr auto skinny = kernels<SkinnyGemm<Math, Shapes, kScaling, LinearEpilogue>...>;

// For a row-major b, which then needs no packing pass.
template <class Math, Scaling kScaling, class Shape>
constexpr auto transposing =
    kernels<TiledGemm<Math, Shape, kScaling, LinearEpilogue, TransposedSource>>;

template <class Math, class Shape>
struct Convolution : LoopFor<Im2colMath<Math>, Shape, Scaling::row, LinearEpilogue>::type {
  static constexpr const char* kName = "im2col";
};

template <class Math, class... Shapes>
constexpr auto im2col = kernels<Convolution<Math, Shapes>...>;

// The tiles are 256 wide, which gives one block of 128 outputs.
template <class Math, Scaling kScaling, class... Shapes>
constexpr auto gated = tiled_with<QuantizingEpilogue<kScaleBlock>, Math, kScaling, Shapes...>;

template <class Math, Scaling kScaling, class Shape>
constexpr auto skinny_gated = kernels<SkinnyGemm<Math, Shape, kScaling, GatedEpilogue>>;

template <class K>
using TiledList = ListGemm<Launcher<K>, TiledItem<K>>;

template <class Math, Scaling kScaling, class... Shapes>
constexpr KernelList<TiledList<typename LoopFor<Math, Shapes, kScaling, PlainEpilogue>::type>...>
    list;

// The pairs of a card's own types that have e5m2 in them.
template <class Tiled, class Skinny, class... Mmas>
constexpr auto e5m2_pairs = (tiled<Math<Mmas>, Scaling::block, Tiled> + ...) +
                            (skinny<Math<Mmas>, Scaling::block, Skinny> + ...);

// A family may have a large tile of its own for 4-bit weights, which take more registers.
template <class Shapes>
struct LargeFourBit : std::type_identity<typename Shapes::Large> {};

template <class Shapes>
  requires requires { typename Shapes::FourBit; }
struct LargeFourBit<Shapes> : std::type_identity<typename Shapes::FourBit> {};

// 4-bit weights against a 16-bit instruction's own type. FP8 inputs are widened to bf16.
template <class Mma, class Shapes, class SkinnyMma>
constexpr auto four_bit() {
  using enum Scaling;
  // A wide skinny tile has fewer bytes of a to load for each of b.
  using Skinny = typename Shapes::SkinnyGated;
  constexpr auto own =
      tiled<FourBitMath<Mma>, row, typename LargeFourBit<Shapes>::type, typename Shapes::Small> +
      skinny<FourBitMath<SkinnyMma>, row, Skinny> +
      gated<FourBitMath<Mma>, row, typename Shapes::Gated> +
      skinny_gated<FourBitMath<SkinnyMma>, row, Skinny>;
  if constexpr (Mma::kTypeA == Type::bf16) {
    using Fp8 = FourBitMath<Mma, kAnyType>;
    return own + tiled<Fp8, fine, typename Shapes::LargeAny, typename Shapes::Small> +
           gated<Fp8, fine, typename Shapes::FineGated>;
  } else {
    return own;
  }
}

// MX operands on the bf16 instruction.
template <class Mma, class Shapes, Type kFromA, class... Larger>
constexpr auto widened_mx =
    tiled<MxMath<Mma, kFromA>, Scaling::row, Larger..., typename Shapes::Large> +
    skinny<MxMath<Mma, kFromA>, Scaling::row, typename Shapes::SkinnyGated> +
    gated<MxMath<Mma, kFromA>, Scaling::row, typename Shapes::Gated>;

template <class Mma, class Shapes, class... Larger>
constexpr auto every_widened_mx = widened_mx<Mma, Shapes, Type::e4m3fn, Larger...> +
                                  widened_mx<Mma, Shapes, Type::bf16, Larger...>;

// int8 by int8.
template <class Mma, class Large, class Medium, class Skinny, class Gated, class SkinnyMma = Mma>
constexpr auto integer =
    tiled_with<FromIntegers<LinearEpilogue>, Math<Mma>, Scaling::row, Large, Medium> +
    kernels<SkinnyGemm<Math<SkinnyMma>, Skinny, Scaling::row, FromIntegers<LinearEpilogue>>> +
    tiled_with<FromIntegers<QuantizingEpilogue<kScaleBlock>>, Math<Mma>, Scaling::row, Gated>;

// The kernels on a 16-bit instruction: for e4m3 and 4-bit weights against that type, and for any
// two types that widen to it, with every scaling.
template <class Mma, class Shapes, class SkinnyMma = Mma>
constexpr auto sixteen_bit() {
  using enum Scaling;
  using Weights = Math<Mma, Mma::kTypeA, Type::e4m3fn>;
  using SkinnyWeights = Math<SkinnyMma, Mma::kTypeA, Type::e4m3fn>;
  using Any = Math<Mma, kAnyType, kAnyType>;
  using SkinnyAny = Math<SkinnyMma, kAnyType, kAnyType>;
  return tiled<Weights, block, typename Shapes::Large, typename Shapes::Small> +
         skinny<SkinnyWeights, block, typename Shapes::Skinny> +
         tiled<Any, block, typename Shapes::LargeAny, typename Shapes::Medium> +
         tiled<Any, fine, typename Shapes::LargeAny, typename Shapes::Small> +
         skinny<SkinnyAny, block, typename Shapes::SkinnyAny> +
         skinny<SkinnyAny, fine, typename Shapes::SkinnyAny> +
         list<Any, fine, typename Shapes::Small> +
         transposing<Any, fine, typename Shapes::Transposing> +
         im2col<Any, typename Shapes::Medium> + gated<Weights, block, typename Shapes::Gated> +
         skinny_gated<SkinnyWeights, block, typename Shapes::SkinnyGated> +
         gated<Any, fine, typename Shapes::FineGated> + four_bit<Mma, Shapes, SkinnyMma>();
}

// The table of a family with a 16-bit matrix unit, `Half<type>`, and no FP8 one.
template <template <Type> class Half, class Shapes>
constexpr auto widening() {
  using enum Type;
  using enum Scaling;
  // Every e4m3 value is normal in fp16, which is the cheaper type to widen to.
  using E4m3 = Math<Half<fp16>, e4m3fn, e4m3fn>;
  return tiled<E4m3, row, typename Shapes::Unscaled, typename Shapes::Large> +
         tiled<E4m3, block, typename Shapes::Large, typename Shapes::Medium,
               typename Shapes::Small> +
         tiled<E4m3, fine128, typename Shapes::Fine> +
         skinny<E4m3, row, typename Shapes::Skinny, typename Shapes::SkinnyWide> +
         skinny<E4m3, block, typename Shapes::Skinny, typename Shapes::SkinnyWide> +
         im2col<E4m3, typename Shapes::Large, typename Shapes::Medium> +
         gated<E4m3, row, typename Shapes::LargeGated> +
         gated<E4m3, block, typename Shapes::Gated, typename Shapes::SmallGated> +
         skinny_gated<E4m3, block, typename Shapes::SkinnyGated> +
         sixteen_bit<Half<fp16>, Shapes>() + sixteen_bit<Half<bf16>, Shapes>() +
         every_widened_mx<Half<bf16>, Shapes>;
}

}  // namespace fp8
