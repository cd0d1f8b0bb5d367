// The kernels for gfx120x.
#include "hip/arch/rdna.h"
#include "hip/kernel_table.h"

namespace fp8 {
namespace {

KernelTable make_table() {
  using enum Type;
  using enum Scaling;
  KernelTable table;
  struct Shapes {
    using Large = TileShape<128, 128, 64, 4, 2>;
    using Medium = TileShape<64, 64, 64, 2, 2, 4>;
    using Small = TileShape<16, 64, 64, 1, 4, 3>;
    using Transposing = TileShape<16, 64, 64, 1, 4>;
    using Skinny = SkinnyShape<16, 16, 8, 4>;
    using SkinnyAny = SkinnyShape<16, 16, 8, 1>;
  };
  using Square = TileShape<128, 128, 128, 4, 2>;
  using Scaled = TileShape<128, 64, 128, 4, 2>;
  using Medium = TileShape<64, 64, 128, 2, 2, 4>;
  using SkinnyWide = SkinnyShape<16, 32, 8, 2>;

  using Native = Math<WmmaRdna4<e4m3fn>>;
  table.tiled<Native, row, TileShape<128, 256, 128, 2, 4>, Square, Medium>();
  table.tiled<Native, block, Scaled, Medium, TileShape<32, 64, 256, 2, 2, 4>>();
  table.skinny<Native, row, Shapes::Skinny, SkinnyWide>();
  table.skinny<Native, block, Shapes::Skinny, SkinnyWide>();
  table.list<Native, block, Medium, Scaled>();
  table.add<TransposingGemm<Native, TileShape<32, 128, 128, 2, 4>, block>>();

  table.e5m2_pairs<Scaled, Shapes::Skinny, WmmaRdna4<e5m2, e4m3fn>, WmmaRdna4<e4m3fn, e5m2>,
                   WmmaRdna4<e5m2, e5m2>>();
  table.sixteen_bit<WmmaRdna4<fp16>, e4m3fn, Shapes>();
  table.sixteen_bit<WmmaRdna4<bf16>, e4m3fn, Shapes>();
  return table;
}

}  // namespace

void fill_rdna4(Device& device) {
  static const KernelTable table = make_table();
  table.fill<Rdna4>(device);
}

}  // namespace fp8
