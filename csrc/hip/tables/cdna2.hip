// The kernels for gfx90a.
#include "hip/arch/cdna.h"
#include "hip/arch/fma.h"
#include "hip/tables/cdna_shapes.h"
#include "hip/tables/widening.h"

namespace fp8 {
namespace {

template <Type kType>
using Half = MfmaHalf<Cdna2, kType>;

KernelTable make_table() {
  KernelTable table = widening_table<Half, CdnaHalfShapes>();
  // fp16 against e5m2 suits neither MFMA: one flushes the small codes, the other rounds the fp16.
  using Exact = Math<FmaTile<Cdna2, Type::fp16>, kAnyType, kAnyType>;
  table.tiled<Exact, Scaling::fine, TileShape<32, 32, 32, 2, 2>>();
  table.list<Exact, Scaling::fine, TileShape<32, 32, 32, 2, 2>>();
  return table;
}

}  // namespace

void fill_cdna2(Device& device) {
  static const KernelTable table = make_table();
  table.fill<Cdna2>(device);
}

}  // namespace fp8
