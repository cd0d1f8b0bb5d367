// The kernels for gfx942.
#include "hip/arch/cdna.h"
#include "hip/kernel_table.h"
#include "hip/tables/cdna_shapes.h"

namespace fp8 {
namespace {

KernelTable make_table() {
  using enum Type;
  using enum Scaling;
  KernelTable table;
  using Square = TileShape<128, 128, 128, 2, 2>;
  using Medium = TileShape<64, 64, 256, 2, 2>;
  using Flat = TileShape<16, 64, 256, 1, 4>;
  using Skinny = SkinnyShape<16, 16, 4, 4>;
  using SkinnyWide = SkinnyShape<16, 64, 4, 2>;

  using Native = Math<MfmaFp8<16>>;
  table.tiled<Native, row, TileShape<256, 256, 128, 2, 4, 1>, TileShape<256, 128, 128, 4, 2, 1>,
              Square, Medium>();
  table.tiled<Native, block, Square, TileShape<64, 128, 128, 2, 2>, Medium,
              TileShape<32, 64, 256, 2, 2>, Flat>();
  table.tiled<Math<MfmaFp8<32>>, row, TileShape<256, 128, 128, 2, 4, 1>>();
  table.tiled<Math<MfmaFp8<32>>, block, TileShape<128, 128, 128, 2, 4, 1>>();
  table.skinny<Native, row, Skinny, SkinnyWide, SkinnyShape<32, 32, 4, 2>>();
  table.skinny<Native, block, Skinny, SkinnyWide>();
  table.list<Native, block, Medium, Square>();
  table.add<TransposingGemm<Native, TileShape<32, 128, 128, 1, 4>, block>>();

  // OCP checkpoints are recoded in registers and keep the FP8 rate.
  using OcpWeights = Math<MfmaFp8<16>, e4m3fnuz, e4m3fn>;
  table.tiled<OcpWeights, row, Square>();
  table.tiled<OcpWeights, block, Square, Medium>();
  table.skinny<OcpWeights, block, Skinny>();
  using Ocp = Math<MfmaFp8<16>, e4m3fn, e4m3fn>;
  table.tiled<Ocp, block, Square>();
  table.skinny<Ocp, block, Skinny>();

  table.e5m2_pairs<Square, Skinny, MfmaFp8<16, e5m2fnuz, e4m3fnuz>, MfmaFp8<16, e4m3fnuz, e5m2fnuz>,
                   MfmaFp8<16, e5m2fnuz, e5m2fnuz>>();
  table.sixteen_bit<MfmaHalf<Cdna3, fp16>, e4m3fn, CdnaHalfShapes>();
  table.sixteen_bit<MfmaHalf<Cdna3, bf16>, e4m3fn, CdnaHalfShapes>();
  return table;
}

}  // namespace

void fill_cdna3(Device& device) {
  static const KernelTable table = make_table();
  table.fill<Cdna3>(device);
}

}  // namespace fp8
