// Lets a kernel for a 16-bit a take one of 8 bits, which is first widened in the workspace. That is
// exact, and wgmma can widen only one of its operands in registers.
#pragma once

#include "hip/cast/grid.h"
#include "hip/source/conversion.h"
#include "hopper/launcher.h"

namespace fp8::hopper {

// Applies a's MX scales too, if it has them. Only bf16 has their range. A thread takes half of each
// of two kpacks, so that a warp's stores fill whole sectors.
template <Type kTo>
struct WideningKernel {
  static constexpr int kThreads = kSmallBlock, kResident = 4, kSharedBytes = 0;

  struct Arguments {
    Operand in;
    Vec128* out;
    Batch batch;
    FastDivisor row_kpacks, rows;
    uint32_t kpacks;
  };

  static FP8_DEVICE void run(const Arguments& arguments) {
    const auto& [in, out, batches, row_kpacks, rows, kpacks] = arguments;
    const uint32_t first = blockIdx.x * kThreads + threadIdx.x / 2, half = threadIdx.x % 2;
    launch_dependents();  // Early, so that the product can start to prefetch b.
    wait_for_previous_kernel();
    struct {
      Vec64 half[2];
    } codes;
    float scales[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t index = lesser(first + i * kThreads / 2, kpacks - 1);
      const uint32_t line = row_kpacks.divide(index), matrix = rows.divide(line);
      const uint32_t row = line - matrix * rows.value;
      const uint32_t column = (index - line * row_kpacks.value) * kKPack + half * kKPack / 2;
      const BatchIndex batch = batches.locate(matrix);
      codes.half[i] = load64(row_address(in.values, batch, row, 1) + column);
      scales[i] = 1;
      if (in.scale.data)
        scales[i] = load_factor(in.scale.data, in.scale.index(batch, row, column), Type::e8m0);
    }
    auto wide =
        Conversion<Nvidia, kAnyType, kTo>{in.values.type}.convert({bit_cast<Vec128>(codes)});
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      for (uint32_t& pair : wide.vec[i].word) {
        const Float2 values = unpack_pair<kTo>(pair);
        pair = pack_pair<kTo>(values.x * scales[i], values.y * scales[i]);
      }
      if (const uint32_t index = first + i * kThreads / 2; index < kpacks)
        store128(out + 2 * index + half, wide.vec[i]);
    }
  }
};

// A part of a product, whose widened a fits in the workspace.
template <Type kTo>
struct Slab {
  static constexpr int64_t kMaxBytes = 64 << 20;
  static constexpr int kRowMultiple = 256;  // Of every scale's block.

  Problem problem;
  int rows_before = 0;

  int rows() const { return problem.gather.rows ? problem.gather.source_rows : problem.m; }
  Batch batch() const {
    const auto& [values, scale] = problem.a;
    return {values.outer_stride || scale.outer_stride ? problem.batch.outer : 1,
            values.inner_stride || scale.inner_stride ? problem.batch.inner : 1};
  }
  int64_t bytes() const { return batch().count() * rows() * problem.k * size_of(kTo); }

  // Gathered rows may come from anywhere in a.
  bool must_be_halved() const { return bytes() > kMaxBytes && !problem.gather.rows; }

  std::array<Slab, 2> halves() const {
    Slab first = *this, second = *this;
    Problem &x = first.problem, &y = second.problem;
    BatchIndex skipped;
    int row = 0;
    if (batch().outer > 1) {
      y.batch.outer -= skipped.outer = x.batch.outer /= 2;
    } else if (batch().inner > 1) {
      y.batch.inner -= skipped.inner = x.batch.inner /= 2;
    } else {
      y.m -= row = x.m = round_up(x.m / 2, kRowMultiple);
      second.rows_before += row;
    }
    Epilogue& epilogue = y.epilogue;
    advance({&y.a.values, &y.a.scale, &epilogue.out, &epilogue.addend, &epilogue.out_scales},
            skipped, row);
    advance({&y.b.values, &y.b.scale, &y.group_scales, &epilogue.bias}, skipped);
    return {first, second};
  }

  // The problem that the kernel sees. MX scales have been applied, and others are left to it.
  Problem widened(void* workspace) const {
    const int64_t size = int64_t(rows()) * problem.k;
    Problem wide = problem;
    wide.a.values = {.data = workspace,
                     .row_stride = problem.k,
                     .column_stride = 1,
                     .outer_stride = batch().outer > 1 ? batch().inner * size : 0,
                     .inner_stride = batch().inner > 1 ? size : 0,
                     .type = kTo};
    if (applies_scale()) wide.a.scale = {};
    return wide;
  }

  const char* widen(const Context& context) const {
    const uint32_t row_kpacks = problem.k / kKPack, kpacks = batch().count() * rows() * row_kpacks;
    return launch<WideningKernel<kTo>>(
        {{problem.a.values, applies_scale() ? problem.a.scale : Matrix()},
         static_cast<Vec128*>(context.workspace),
         batch(),
         FastDivisor(row_kpacks),
         FastDivisor(rows()),
         kpacks},
        ceil_div(kpacks, kSmallBlock), context);
  }

 private:
  bool applies_scale() const {
    return problem.a.scale.column_stride && problem.a.scale.type == Type::e8m0;
  }
};

template <class L>
struct WidensA : Launcher<L> {
  using Base = Launcher<L>;
  using Slab = hopper::Slab<L::kTypeA>;
  static_assert(is_half(L::kTypeA));
  static constexpr Capabilities kCapabilities = {
      Base::kCapabilities.a | kEveryByte, Base::kCapabilities.b,
      Base::kCapabilities.supported | (L::kTypeA == Type::bf16 && L::kPromotion == Promotion::none
                                           ? Features{Feature::mx_scales}
                                           : Features()),
      Base::kCapabilities.required};

  static bool is_narrow(const Problem& problem) { return problem.a.values.type != L::kTypeA; }

  static size_t workspace_bytes(const Kernel&, const Problem& problem, const Config&, int) {
    const Slab whole = {problem};
    return !is_narrow(problem) ? 0 : whole.must_be_halved() ? Slab::kMaxBytes : whole.bytes();
  }

  static bool supports(const Kernel& kernel, const Problem& problem, const Config& config) {
    const bool fits = problem.k <= Slab::kMaxBytes / size_of(L::kTypeA) / Slab::kRowMultiple;
    return (!is_narrow(problem) || fits) && Base::supports(kernel, problem, config);
  }

  static const char* start(const Kernel& kernel, const Problem& problem, const Config& config,
                           const Context& context) {
    return is_narrow(problem) ? start_slab({problem}, config, context)
                              : Base::start(kernel, problem, config, context);
  }

 private:
  static const char* start_slab(const Slab& slab, const Config& config, const Context& context) {
    if (slab.must_be_halved()) {
      for (const Slab& half : slab.halves()) {
        if (auto error = start_slab(half, config, context)) return error;
      }
      return nullptr;
    }
    if (auto error = slab.widen(context)) return error;
    return Base::start_after(slab.rows_before, slab.widened(context.workspace), config, context);
  }
};

}  // namespace fp8::hopper
