// The kernels for gfx110x and gfx115x.
#include "hip/arch/rdna.h"
#include "hip/tables/widening.h"

namespace fp8 {
namespace {

struct Shapes {
  using Unscaled = TileShape<128, 128, 32, 4, 2>;
  using Large = TileShape<128, 128, 64, 4, 2>;
  using Medium = TileShape<64, 64, 32, 2, 2, 4>;
  using Small = TileShape<16, 64, 64, 1, 4, 3>;
  using Transposing = TileShape<16, 64, 64, 1, 4>;
  using Skinny = SkinnyShape<16, 16, 8, 4>;
  using SkinnyWide = SkinnyShape<16, 32, 8, 2>;
  using SkinnyAny = SkinnyShape<16, 16, 8, 1>;
};

}  // namespace

void fill_rdna3(Device& device) {
  static const KernelTable table = widening_table<WmmaRdna3, Shapes>();
  table.fill<Rdna3>(device);
}

}  // namespace fp8
