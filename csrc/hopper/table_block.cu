// The sm_90 kernels for block scales. Those for the rarer types also serve their other scalings.
#include "hopper/shapes.h"

namespace fp8::hopper {

void add_block_scaled_kernels(std::vector<Kernel>& kernels) {
  using enum Type;
  add_e4m3_kernels<Promotion::scale>(kernels);
  add_kernels<Promotion::scale, e5m2, e4m3fn, Wide<128, 2>, Narrow<32>>(kernels);
  add_kernels<Promotion::scale, e4m3fn, e5m2, Wide<128, 2>>(kernels);
  add_kernels<Promotion::scale, bf16, e4m3fn, Narrow<16>, Tall<64>>(kernels);
  add_list_kernels<Wide<128>, Narrow<32>>(kernels);
}

}  // namespace fp8::hopper
