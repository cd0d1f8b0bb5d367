// One translation unit of a family's kernels. The build compiles this file several times:
//
//   FP8_FAMILY           names the family's header in this folder, and its namespace
//   FP8_UNIT, FP8_UNITS  choose a share of its GEMM kernels. Without them, the unit has the others.
//   FP8_OWN_TARGETS      adds up the macros by which hipcc announces the family's targets
//
// For the library's other targets the unit is empty. It still has a code object for each, because
// the HIP runtime gives up on a bundle at the first card that it has none for.
#if !defined(__HIP_DEVICE_COMPILE__) || FP8_OWN_TARGETS

#define FP8_QUOTE(text) #text
#define FP8_EXPAND_AND_QUOTE(text) FP8_QUOTE(text)
// clang-format off
#include FP8_EXPAND_AND_QUOTE(hip/targets/FP8_FAMILY.h)
// clang-format on

#ifndef FP8_UNIT
#include "hip/attention/launch.h"
#include "hip/cast/table.h"
#endif

namespace fp8 {
namespace {

struct Registration {
  Registration() {
    FamilyTable& table = family_tables()[FP8_EXPAND_AND_QUOTE(FP8_FAMILY)];
#ifdef FP8_UNIT
    FP8_FAMILY::kKernels.add_to<FP8_UNIT, FP8_UNITS>(table);
#else
    table.add_conversions = add_conversions<FP8_FAMILY::Arch>;
    table.add_attention = AttentionKernels<FP8_FAMILY::Arch, FP8_FAMILY::Half>::add_to;
#endif
  }
} const registration;

}  // namespace
}  // namespace fp8

#endif
