// The kernels for gfx908.
#include "hip/arch/cdna.h"
#include "hip/tables/cdna_shapes.h"
#include "hip/tables/widening.h"

namespace fp8 {
namespace {

template <Type kType>
using Half = MfmaHalf<Cdna1, kType>;

// Sums live in a register file of their own here, and promotion needs a second set outside it.
struct Shapes : CdnaHalfShapes {
  using Large = TileShape<128, 128, 64, 4, 2, 1>;
};

}  // namespace

void fill_cdna1(Device& device) {
  static const KernelTable table = widening_table<Half, Shapes>();
  table.fill<Cdna1>(device);
}

}  // namespace fp8
