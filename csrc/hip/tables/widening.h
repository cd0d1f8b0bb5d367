// The table of a family with a 16-bit matrix unit and no FP8 one.
#pragma once

#include "hip/kernel_table.h"

namespace fp8 {

// `Half<type>` is the family's matrix instruction, and `Shapes` names its tile shapes.
template <template <Type> class Half, class Shapes>
KernelTable widening_table() {
  using enum Type;
  using enum Scaling;
  KernelTable table;

  // Every e4m3 value is normal in fp16, which is the cheaper type to widen to.
  using E4m3 = Math<Half<fp16>, e4m3fn, e4m3fn>;
  table.tiled<E4m3, row, typename Shapes::Unscaled, typename Shapes::Large>();
  table.tiled<E4m3, block, typename Shapes::Large, typename Shapes::Medium,
              typename Shapes::Small>();
  table.skinny<E4m3, row, typename Shapes::Skinny, typename Shapes::SkinnyWide>();
  table.skinny<E4m3, block, typename Shapes::Skinny, typename Shapes::SkinnyWide>();

  table.sixteen_bit<Half<fp16>, e4m3fn, Shapes>();
  table.sixteen_bit<Half<bf16>, e4m3fn, Shapes>();
  return table;
}

}  // namespace fp8
