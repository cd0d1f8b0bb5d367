// Runs every kernel of the AMD library through the HIP runtime, and compares with the host.
// It needs no torch, so it also runs under an emulator.
//
//   conformance LIBRARY [PART_OF_A_KERNEL_NAME | cast]
#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <string>

#include "conformance/attention.h"
#include "conformance/conversions.h"
#include "conformance/experts.h"
#include "conformance/products.h"

namespace conformance {
namespace {

int run(const char* path, const std::string& filter) {
  void* library = dlopen(path, RTLD_NOW);
  auto* open_device = reinterpret_cast<decltype(&fp8_open_device)>(
      library ? dlsym(library, "fp8_open_device") : nullptr);
  Device device = {};
  if (const char* error =
          open_device ? open_device(0, getenv("CONFORMANCE_TARGET"), &device) : dlerror()) {
    fprintf(stderr, "cannot open GPU 0 %s: %s\n", device.target, error);
    return 2;
  }
  Tally tally;
  int kernels = 0;
  for (int index = 0; index < device.kernel_count && filter != "cast"; ++index) {
    if (!strstr(device.kernels[index].name, filter.c_str())) continue;
    check_products(device, index, tally);
    ++kernels;
  }
  if (kernels == 0 && filter != "cast") tally.report("products", "no kernel ran", 0);
  if (filter.empty() || filter == "cast")
    check_all_conversions(device, tally), check_experts(device, tally),
        check_all_attention(device, tally), check_windows(device, tally);
  printf("%s: %d GEMM kernels, %d checks right, %d wrong\n", device.target, kernels, tally.passed,
         tally.failed);
  return tally.failed != 0;
}

}  // namespace
}  // namespace conformance

int main(int count, char** arguments) {
  if (count < 2)
    return fprintf(stderr, "usage: conformance LIBRARY [PART_OF_A_KERNEL_NAME | cast]\n"), 2;
  return conformance::run(arguments[1], count > 2 ? arguments[2] : "");
}
