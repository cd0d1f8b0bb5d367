// The sm_90 kernels for scales that do not change along K.
#include "hopper/shapes.h"

namespace fp8 {

void add_hopper_kernels(std::vector<Kernel>& kernels) {
  using namespace hopper;
  using enum Type;
  add_e4m3_kernels<Promotion::add>(kernels);
  add_kernels<Promotion::none, e4m3fn, e4m3fn, Wide<256>, Wide<224>, Wide<192>, Wide<176>,
              Wide<144>>(kernels);
  add_kernels<Promotion::none, bf16, e4m3fn, Narrow<16>, Narrow<32>, Narrow<64>, Tall<64>,
              Tall<128>>(kernels);
  add_kernels<Promotion::none, fp16, e4m3fn, Narrow<16>, Tall<64>, Tall<128>>(kernels);
  add_block_scaled_kernels(kernels);
}

}  // namespace fp8
