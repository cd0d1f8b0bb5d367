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

namespace conformance {
namespace {

using enum Type;

struct Tally {
  int passed = 0, failed = 0;

  void report(const std::string& name, const char* error, int64_t wrong) {
    ++(error || wrong ? failed : passed);
    printf("%s %s", error || wrong ? "FAIL" : "ok  ", name.c_str());
    if (error || wrong) printf(": %s", error ? error : (std::to_string(wrong) + " wrong").c_str());
    printf("\n");
    fflush(stdout);
  }
};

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

// Each code must be the definition's or, with a seed, one of the two around the value.
int64_t wrong_codes(const Quantize& job, const Buffer& in, const Buffer& scale, const Buffer& out) {
  const Format format = format_of(job.out.type);
  int64_t wrong = 0;
  for (int row = 0; row < job.rows; ++row) {
    for (int column = 0; column < job.columns; ++column) {
      const float x = in.value(row, column) / scale.value(row, column),
                  stored = out.value(row, column);
      const auto is = [&](uint32_t code) { return stored == decode(code, format); };
      wrong += job.seed ? !is(encode_stochastic(x, format, true, 0)) &&
                              !is(encode_stochastic(x, format, true, ~0u))
                        : !is(encode(x, format, true));
    }
  }
  return wrong;
}

void check_conversions(const Device& device, Type wide, Type narrow, int columns, bool turned,
                       Tally& tally) {
  const int rows = turned ? 8 : 3;
  const std::string name = std::string(name_of(wide)) + " and " + name_of(narrow) + ", " +
                           std::to_string(columns) + (turned ? " columns, transposed" : " columns");
  Matrix scratch, seed = {.type = int64};
  Buffer workspace(scratch, 1, Quantize::kTensorMaxima), seed_buffer(seed, 1, 1);
  const Context context = {.compute_units = device.compute_units, .workspace = scratch.data};
  Quantize job = {
      {.rows = rows, .columns = columns, .in = {.type = wide}, .out = {.type = narrow}}};
  Buffer in(job.in, rows, columns), out(job.out, rows, columns);
  if (turned) in.turn(job.in);
  in.fill([] { return std::ldexp(rand() % 2001 - 1000, -rand() % 20); });

  for (Scaling scaling : {Scaling::tensor, Scaling::row, Scaling::fine}) {
    const bool blocked = scaling == Scaling::fine;
    job.scaling = scaling;
    job.max_value = 2 * largest_value(narrow);  // So that some values saturate.
    job.seed = blocked && !turned ? static_cast<int64_t*>(seed.data) : nullptr;
    job.scale = {.row_stride = scaling != Scaling::tensor,
                 .column_stride = blocked,
                 .column_shift = blocked * kScaleBlockShift};
    Buffer scale(job.scale, rows, columns, true);
    const char* error = device.quantize(job, context);
    out.download(), scale.download();
    int64_t wrong = wrong_codes(job, in, scale, out);

    Cast back = {.rows = rows, .columns = columns, .in = job.out, .scale = job.scale};
    Buffer restored(back.out, rows, columns);
    if (!error) error = device.cast(back, context);
    restored.download();
    const std::vector<float> expected = out.scaled_by(scale);
    for (int i = 0; i < rows * columns; ++i)
      wrong += restored.value(i / columns, i % columns) != expected[i];
    tally.report("quantize and cast, " + name + ", scaling " + std::to_string(int(scaling)), error,
                 wrong);
  }
}

void check_pack(const Device& device, Tally& tally) {
  Pack job = {.rows = 70, .columns = 75, .in = {.type = e4m3fn}, .out = {.type = e4m3fn}};
  Buffer in(job.in, 75, 70), out(job.out, 70, 80);
  in.fill([] { return rand() % 9; }), out.fill([] { return NAN; });
  std::swap(job.in.row_stride, job.in.column_stride);
  const char* error = device.pack(job, {});
  out.download();
  int64_t wrong = 0;
  for (int i = 0; i < 70 * 80; ++i)
    wrong += out.value(i / 80, i % 80) != (i % 80 < 75 ? in.value(i % 80, i / 80) : 0);
  tally.report("pack", error, wrong);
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
  if (filter.empty() || filter == "cast") {
    for (Type wide : {fp16, bf16, fp32}) {
      for (Type narrow : {e4m3fn, e5m2, e4m3fnuz, e5m2fnuz})
        check_conversions(device, wide, narrow, 4104, false, tally);
      for (Type narrow : {e4m3fn, e4m3fnuz})
        check_conversions(device, wide, narrow, 264, true, tally);
    }
    check_conversions(device, bf16, device.native_type, 131, false, tally);
    check_pack(device, tally);
  }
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
