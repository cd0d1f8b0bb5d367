// The tile shapes for sm_90. The table is in two files, which compile side by side.
#pragma once

#include "hopper/table_entry.h"

namespace fp8::hopper {

// 128 rows of a. Widths come in small steps, so that one of them fills the last wave of tiles.
template <int kWidth, int kParts = 1>
using Wide = Shape<2, kWidth, kParts, false>;

// For small M. Two blocks fit on an SM, so the next kernel can start beside this one.
template <int kRows, int kGroups = 1>
using Narrow = Shape<kGroups, kRows, 1, true, 2>;

template <int kRows>
using Tall = Shape<2, kRows, 1, true>;

template <Promotion kPromotion>
void add_e4m3_kernels(std::vector<Kernel>& kernels) {
  add_kernels<kPromotion, Type::e4m3fn, Type::e4m3fn, Wide<128, 2>, Wide<112, 2>, Wide<192>,
              Wide<176>, Wide<144>, Wide<128>, Wide<112>, Wide<96>, Wide<64>,
              Shape<2, 64, 1, false, 2>, Narrow<16>, Narrow<32>, Narrow<64>, Narrow<32, 2>,
              Tall<64>>(kernels);
}

void add_block_scaled_kernels(std::vector<Kernel>& kernels);

}  // namespace fp8::hopper
