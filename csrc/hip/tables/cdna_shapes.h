// Tile shapes for 16-bit MFMA, on every Instinct family.
#pragma once

#include "hip/kernel_table.h"

namespace fp8 {

struct CdnaHalfShapes {
  using Unscaled = TileShape<256, 128, 64, 4, 2, 1>;
  using Large = TileShape<128, 128, 64, 2, 2>;
  using Medium = TileShape<64, 128, 64, 2, 2>;
  using Small = TileShape<32, 64, 128, 2, 2>;
  using Transposing = TileShape<32, 128, 64, 1, 4>;
  using Skinny = SkinnyShape<16, 16, 4, 4>;
  using SkinnyWide = SkinnyShape<16, 64, 4, 1>;
  using SkinnyAny = SkinnyShape<16, 16, 4, 1>;
};

}  // namespace fp8
