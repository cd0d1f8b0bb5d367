// Attention on sm_90. Decoding keeps the shared kernel.
#include "hip/targets/registry.h"
#include "hopper/attention/launcher.h"

namespace fp8::hopper {
namespace {

template <Type kType>
using Half = MmaSync<kType>;

// This unit has code for sm_90 alone. With the shared kernels' own type, the linker could keep its
// copies of them for other cards too.
struct Hopper : Nvidia {};

template <class Arch, template <Type> class, Type kTypeQ, int kSize>
using Prefill = PrefillLauncher<Arch, AttentionLayout<kTypeQ, kSize>>;

struct Registration {
  Registration() {
    family_tables()["hopper"].add_attention = AttentionKernels<Hopper, Half, Prefill>::add_to;
  }
} const registration;

}  // namespace
}  // namespace fp8::hopper
