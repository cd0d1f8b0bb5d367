// The kernels for sm_90.
#include "hopper/table_entry.h"

namespace fp8 {
namespace hopper {
namespace {

template <int kWidth, int kParts = 1, int kStaging = 4096, bool kRs = false>
using Wide = Shape<2, kWidth, kParts, false, 1, kStaging, kRs>;
// Two blocks fit on an SM, so the next kernel can start beside this one.
template <int kRows, int kGroups = 1>
using Narrow = Shape<kGroups, kRows, 1, true, 2, 2048>;
template <int kRows>
using Tall = Shape<2, kRows, 1, true, 1, 2048>;

template <Promotion kPromotion>
void add_e4m3(std::vector<Kernel>& kernels) {
  add_kernels<kPromotion, Type::e4m3fn, Type::e4m3fn, Wide<128, 2, 2048>, Wide<128, 2, 8192>, Wide<128, 2, 2048, true>, Wide<112, 2>, Wide<192>, Wide<176>,
              Wide<128>, Wide<64>, Narrow<16>, Narrow<32>, Narrow<64>, Tall<64>>(kernels);
}

}  // namespace
}  // namespace hopper

void add_hopper_kernels(std::vector<Kernel>& kernels) {
  using namespace hopper;
  using enum Type;
  add_e4m3<Promotion::add>(kernels);
  add_e4m3<Promotion::scale>(kernels);
  add_kernels<Promotion::add, e4m3fn, e4m3fn, Wide<128, 2>>(kernels);
  add_kernels<Promotion::none, e4m3fn, e4m3fn, Wide<256>, Wide<224>, Wide<192>, Wide<176>>(kernels);
  add_kernels<Promotion::none, bf16, e4m3fn, Narrow<16>, Narrow<64>, Tall<64>, Tall<128>, Tall<192>>(kernels);
}

}  // namespace fp8
