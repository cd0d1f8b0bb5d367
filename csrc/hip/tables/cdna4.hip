// The kernels for gfx950.
#include "hip/alternating_gemm.h"
#include "hip/arch/cdna4.h"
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

  using Native = Math<MfmaScaled<16>>;
  table.add<AlternatingGemm<Native>>();
  table.tiled<Native, row, Square, Medium>();
  table.tiled<Native, block, Square, TileShape<64, 128, 256, 2, 2>, Medium,
              TileShape<32, 64, 256, 2, 2>, Flat>();
  table.tiled<Native, mx, Square, Medium>();
  table.tiled<Math<MfmaScaled<32>>, row, Square>();
  table.skinny<Native, row, Skinny, SkinnyWide, SkinnyShape<32, 32, 4, 2>>();
  table.skinny<Native, block, Skinny, SkinnyWide>();
  table.skinny<Native, mx, Skinny>();
  table.list<Native, block, Medium, Square>();
  table.add<TransposingGemm<Native, TileShape<32, 128, 128, 1, 4>, block>>();

  table.e5m2_pairs<Square, Skinny, MfmaScaled<16, e5m2, e4m3fn>, MfmaScaled<16, e4m3fn, e5m2>,
                   MfmaScaled<16, e5m2, e5m2>>();
  table.sixteen_bit<MfmaHalfWide<fp16>, e4m3fn, CdnaHalfShapes>();
  table.sixteen_bit<MfmaHalfWide<bf16>, e4m3fn, CdnaHalfShapes>();
  return table;
}

}  // namespace

void fill_cdna4(Device& device) {
  static const KernelTable table = make_table();
  table.fill<Cdna4>(device);
}

}  // namespace fp8
