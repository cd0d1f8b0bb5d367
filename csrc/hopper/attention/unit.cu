// Attention on sm_90. Decoding keeps the shared kernel.
#include "hip/attention/launch.h"
#include "hip/targets/registry.h"
#include "hopper/attention/kernel.h"

namespace fp8::hopper {
namespace {

template <Type kType>
using Half = MmaSync<kType>;

template <class, template <Type> class, Type kTypeQ, int kSize>
using Prefill = AttentionKernel<AttentionLayout<kTypeQ, kSize>>;

struct Registration {
  Registration() {
    family_tables()["hopper"].add_attention = AttentionKernels<Nvidia, Half, Prefill>::add_to;
  }
} const registration;

}  // namespace
}  // namespace fp8::hopper
