// The shared kernels for NVIDIA cards.
#include "hip/arch/nvidia.h"
#include "hip/kernel_table.h"

namespace fp8 {
namespace {

KernelTable make_table() {
  using enum Type;
  using enum Scaling;
  KernelTable table;
  struct Shapes {
    using Large = TileShape<128, 64, 64, 4, 2, 1>;
    using Medium = TileShape<64, 64, 64, 2, 4>;
    using Small = TileShape<32, 64, 128, 2, 2>;
    using Transposing = TileShape<32, 128, 64, 1, 4>;
    using Skinny = SkinnyShape<8, 16, 8, 2, 3>;
    using SkinnyAny = SkinnyShape<8, 16, 8, 1>;
  };
  using Square = TileShape<128, 128, 128, 2, 4, 1>;
  using Medium = TileShape<64, 64, 128, 2, 2>;

  using Native = Math<MmaSync<e4m3fn>>;
  table.tiled<Native, row, Square, Medium>();
  table.tiled<Native, block, Square, Medium>();
  table.skinny<Native, row, SkinnyShape<8, 16, 8, 2, 3>, SkinnyShape<16, 16, 8, 2, 2>>();
  table.skinny<Native, block, SkinnyShape<8, 16, 8, 2, 3>, SkinnyShape<16, 16, 8, 2>>();
  table.list<Native, block, Medium>();
  table.add<TransposingGemm<Native, TileShape<32, 128, 128, 1, 8, 1>, block>>();

  table.sixteen_bit<MmaSync<fp16>, e4m3fn, Shapes>();
  table.sixteen_bit<MmaSync<bf16>, e4m3fn, Shapes>();
  return table;
}

}  // namespace

void fill_nvidia(Device& device) {
  static const KernelTable table = make_table();
  table.fill<Nvidia>(device);
}

}  // namespace fp8
