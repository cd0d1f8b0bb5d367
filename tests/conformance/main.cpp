// Runs every kernel of the AMD library through the HIP runtime, and compares with the host.
// It needs no torch, so it also runs under an emulator.
//
//   conformance LIBRARY [PART_OF_A_KERNEL_NAME]
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <optional>
#include <string>

#include "conformance/buffer.h"
#include "conformance/conversions.h"
#include "conformance/tally.h"

namespace conformance {
namespace {

using enum Type;

struct Kind {
  Type a, b;
  Scaling scaling;
};

Problem outline(Kind kind) {
  const bool is_mx = kind.scaling == Scaling::mx, blocked = kind.scaling == Scaling::block;
  const bool along_k = kind.scaling > Scaling::row;
  const Matrix scale = {.row_stride = 1,
                        .column_stride = along_k,
                        .type = is_mx ? e8m0 : fp32,
                        .column_shift = !along_k ? 0
                                        : is_mx  ? kMxBlockShift
                                                 : kScaleBlockShift};
  Problem problem = {
      .a = {.type = kind.a}, .b = {.type = kind.b}, .scale_a = scale, .scale_b = scale};
  problem.scale_b.row_shift = blocked ? kScaleBlockShift : 0;
  return problem;
}

// The types and scales that ask the most of a kernel.
std::optional<Kind> kind_for(const Kernel& kernel) {
  for (Scaling scaling : {Scaling::fine, Scaling::mx, Scaling::block, Scaling::row}) {
    for (Type a : {e4m3fn, e5m2, e4m3fnuz, e5m2fnuz, fp16, bf16}) {
      for (Type b : {e5m2fnuz, e4m3fnuz, e5m2, e4m3fn, int8, fp16, bf16}) {
        if (kernel.accepts(outline({a, b, scaling}))) return Kind{a, b, scaling};
      }
    }
  }
  return std::nullopt;
}

// Small integers and scales that are powers of two, so that every order of summing is exact.
void check_gemm(const Device& device, int index, Tally& tally) {
  const Kernel& kernel = device.kernels[index];
  const std::optional<Kind> kind = kind_for(kernel);
  if (!kind) return tally.report(kernel.name, "it accepts no problem", 0);
  Problem problem = outline(*kind);
  const int m = problem.m = kernel.tile_m + 3,
            n = problem.n = kernel.tile_n - (kernel.reads_row_major_b ? 4 : 3);
  const int k = problem.k =
      2 * std::max(kernel.tile_k, 128) + (strstr(kernel.name, "alternating") ? 128 : 48);
  Buffer a(problem.a, m, k), b(problem.b, n, k), scale_a(problem.scale_a, m, k),
      scale_b(problem.scale_b, n, k);
  Buffer out(problem.out, m, n);
  if (kernel.reads_row_major_b) b.turn(problem.b);
  for (Buffer* operand : {&a, &b}) operand->fill([] { return rand() % 5 - 2; });
  for (Buffer* scale : {&scale_a, &scale_b}) scale->fill([] { return 1 << rand() % 2; });
  const std::vector<float> x = a.scaled_by(scale_a), y = b.scaled_by(scale_b);

  for (int split_k : {1, 2}) {
    const Config config = {.kernel = index, .split_k = split_k};
    if (split_k > 1 && !kernel.supports(kernel, problem, config)) continue;
    Matrix scratch;
    Buffer workspace(scratch, 1, kernel.workspace_bytes(kernel, problem, config, 1) / 4 + 1);
    const Context context = {.compute_units = device.compute_units, .workspace = scratch.data};
    out.fill([] { return NAN; });
    const char* error = kernel.launch ? kernel.launch(kernel, problem, config, context)
                                      : kernel.launch_list(kernel, &problem, 1, context);
    out.download();
    int64_t wrong = 0;
    for (int i = 0; i < m * n; ++i) {
      float sum = 0;
      for (int at = 0; at < k; ++at) sum += x[i / n * k + at] * y[i % n * k + at];
      wrong += out.value(i / n, i % n) != sum;
    }
    tally.report(kernel.name + (" split_k=" + std::to_string(split_k)), error, wrong);
  }
}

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
  for (int index = 0; index < device.kernel_count; ++index) {
    if (strstr(device.kernels[index].name, filter.c_str())) check_gemm(device, index, tally);
  }
  if (filter.empty() || filter == "cast") check_all_conversions(device, tally);
  printf("%s: %d right, %d wrong\n", device.target, tally.passed, tally.failed);
  return tally.failed || !tally.passed;
}

}  // namespace
}  // namespace conformance

int main(int count, char** arguments) {
  if (count < 2)
    return fprintf(stderr, "usage: conformance LIBRARY [PART_OF_A_KERNEL_NAME | cast]\n"), 2;
  return conformance::run(arguments[1], count > 2 ? arguments[2] : "");
}
