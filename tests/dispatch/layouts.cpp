// The choice on a mock GPU that has sm_90's three ways to read bf16 operands. The arguments are the
// tuned kernel, the modelled time of the kernel that reads a transposed a, and then `rows` or
// `columns` for how a lies in each call. It prints each call's kernel, and whether an entry gave
// it.
#include <cstdio>
#include <cstring>
#include <string>

#include "dispatch/choice.h"
#include "dispatch/packing.h"

namespace {

using namespace fp8;

constexpr int kSize = 1024;
float in_place_us;

Kernel mock(const char* name, Features required) {
  Kernel kernel = {
      .capabilities = {.a = {Type::bf16}, .b = {Type::bf16}, .required = required},
      .supports = [](const Kernel&, const Problem&,
                     const Config& config) { return config.split_k == 1; },
      .estimate_us = [](const Kernel& own, const Problem&, const Config&, const Rates&,
                        int) { return reads_column_major_a(own) ? in_place_us : 100.f; }};
  std::strcpy(kernel.name, name);
  return kernel;
}

Matrix lying(bool along_k) {
  return {
      .row_stride = along_k ? kSize : 1, .column_stride = along_k ? 1 : kSize, .type = Type::bf16};
}

Problem product(bool a_along_k) {
  return {.m = kSize,
          .n = kSize,
          .k = kSize,
          .a = {lying(a_along_k)},
          .b = {lying(false)},
          .epilogue = {.out = lying(true)}};
}

}  // namespace

int main(int count, char** arguments) {
  using enum Feature;
  const Kernel kernels[] = {mock("plain", {}), mock("transposed_b", {transposed_b, row_major_b}),
                            mock("transposed_ab", {transposed_b, transposed_a})};
  const Device device = {
      .target = "mock",
      .rates = {.memory_bytes_per_us = 3e6},
      .kernels = kernels,
      .kernel_count = 3,
      .pack = [](const Pack&, const Context&) -> const char* { return nullptr; }};
  in_place_us = std::stof(arguments[2]);
  set_tuning_entries({{.target = "mock",
                       .key = ProblemKey::of(product(true)),
                       .compute_units = 1,
                       .time_us = 90,
                       .kernel = arguments[1]}});
  for (int i = 3; i < count; ++i) {
    const Problem given = product(std::string(arguments[i]) == "rows");
    Problem packed = given;
    const Packing packing(packed, device);
    const Choice choice = choose({device, 1, packed, ProblemKey::of(given), {}, layouts_of(given)});
    printf("%s:%s\n", kernels[choice.config.kernel].name,
           choice.source == Source::measured ? "tuned" : "modelled");
  }
}
