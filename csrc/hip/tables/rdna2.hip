// The kernels for gfx1030.
#include "hip/arch/fma.h"
#include "hip/arch/rdna.h"
#include "hip/kernel_table.h"

namespace fp8 {
namespace {

KernelTable make_table() {
  using enum Type;
  using enum Scaling;
  KernelTable table;
  struct Shapes {
    using Large = TileShape<128, 64, 32, 4, 2>;
    using Medium = TileShape<64, 64, 32, 2, 2>;
    using Small = TileShape<16, 64, 32, 1, 4>;
    using Transposing = TileShape<16, 64, 32, 1, 4>;
    using Skinny = SkinnyShape<4, 16, 4, 2>;
    using SkinnyAny = SkinnyShape<2, 16, 4, 1>;
  };

  using Tiled = Math<FmaTile<Rdna2, fp16>, e4m3fn, e4m3fn>;
  table.tiled<Tiled, row, TileShape<128, 128, 32, 4, 2>, Shapes::Medium>();
  table.tiled<Tiled, block, Shapes::Large, Shapes::Small>();
  table.skinny<Math<FmaDot<Rdna2, fp16>, e4m3fn, e4m3fn>, block, SkinnyShape<1, 16, 4, 4>,
               Shapes::Skinny>();

  table.sixteen_bit<FmaTile<Rdna2, fp16>, e4m3fn, Shapes, FmaDot<Rdna2, fp16>>();
  table.sixteen_bit<FmaTile<Rdna2, bf16>, e4m3fn, Shapes, FmaDot<Rdna2, bf16>>();
  return table;
}

}  // namespace

void fill_rdna2(Device& device) {
  static const KernelTable table = make_table();
  table.fill<Rdna2>(device);
}

}  // namespace fp8
