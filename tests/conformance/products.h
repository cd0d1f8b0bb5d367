// Checks a GEMM kernel against the host. Operands are small integers and scales are powers of two,
// so that every order of adding is exact.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>

#include "conformance/buffer.h"
#include "conformance/tally.h"

namespace conformance {

// A problem with no sizes or data. A stride of 1 says that a scale varies along that dimension.
inline Problem outline(Type a, Type b, Scaling scaling) {
  const ScaleLayout& layout = layout_of(scaling);
  const Matrix scale = {.row_stride = 1,
                        .column_stride = layout.column_shift != 0,
                        .type = layout.type,
                        .column_shift = layout.column_shift};
  Problem problem = {.a = {{.type = a}, scale}, .b = {{.type = b}, scale}};
  problem.b.scale.row_shift = layout.row_shift;
  return problem;
}

// The types and scales that ask the most of a kernel.
inline std::optional<Problem> outline_for(const Capabilities& capabilities) {
  using enum Type;
  for (Scaling scaling : {Scaling::fine, Scaling::mx, Scaling::block, Scaling::row}) {
    for (Type a : {e4m3fn, e5m2, e4m3fnuz, e5m2fnuz, fp16, bf16}) {
      for (Type b : {e5m2fnuz, e4m3fnuz, e5m2, e4m3fn, int8, fp16, bf16}) {
        const Problem problem = outline(a, b, scaling);
        const Features others = capabilities.required - Features{Feature::mx_scales};
        if (capabilities.admit(a, b, features_of(problem) | others)) return problem;
      }
    }
  }
  return std::nullopt;
}

// One problem for one kernel, with its tensors.
class Product {
 public:
  // If `fused`, it has all that the kernel's epilogue offers, and a narrow output.
  Product(const Device& device, const Kernel& kernel, const Problem& outline, bool fused)
      : device_(device),
        kernel_(kernel),
        problem_(sized(outline, fused)),
        a_(problem_.a.values, problem_.m, problem_.k),
        b_(problem_.b.values, problem_.n, problem_.k),
        scale_a_(problem_.a.scale, problem_.m, problem_.k),
        scale_b_(problem_.b.scale, problem_.n, problem_.k),
        out_(problem_.epilogue.out, problem_.m, problem_.out_columns()) {
    if (reads_row_major_b(kernel)) b_.transpose(problem_.b.values);
    for (Buffer* operand : {&a_, &b_}) operand->fill([] { return rand() % 5 - 2; });
    for (Buffer* scale : {&scale_a_, &scale_b_}) scale->fill([] { return 1 << rand() % 2; });
    Epilogue& epilogue = problem_.epilogue;
    if (fused) bias_.emplace(epilogue.bias, 1, problem_.n).fill([] { return rand() % 9 - 4; });
    if (fused && !epilogue.gated)
      addend_.emplace(epilogue.addend, problem_.m, problem_.n).fill([] { return rand() % 9 - 4; });
    if (epilogue.out_scaling != Scaling::tensor)
      out_scales_.emplace(epilogue.out_scales, problem_.m, problem_.out_columns(), true);
    expected_ = results();
  }

  bool supports(const Config& config) const { return kernel_.supports(kernel_, problem_, config); }

  void check(const Config& config, const std::string& name, Tally& tally) {
    Matrix scratch;
    Buffer workspace(scratch, 1, kernel_.workspace_bytes(kernel_, problem_, config, 1) / 4 + 1);
    const Context context = {.compute_units = device_.compute_units, .workspace = scratch.data};
    for (Buffer* written : {&out_, &workspace}) written->fill([] { return NAN; });
    if (out_scales_) out_scales_->fill([] { return NAN; });
    const char* error = kernel_.launch ? kernel_.launch(kernel_, problem_, config, context)
                                       : kernel_.launch_list(kernel_, &problem_, 1, context);
    tally.report(name, error, count_wrong());
  }

 private:
  Problem sized(Problem problem, bool fused) const {
    const Features features = kernel_.capabilities.accepted();
    Epilogue& epilogue = problem.epilogue;
    epilogue.gated = features.has(Feature::gated);
    problem.m = kernel_.tile_m + 3;
    problem.n = fused ? kernel_.tile_n : kernel_.tile_n - (reads_row_major_b(kernel_) ? 4 : 3);
    problem.k = 2 * std::max(kernel_.tile_k, 128) + (features.has(Feature::ragged_k) ? 48 : 128);
    if (epilogue.gated) problem.n = 2 * (problem.b.scale.row_shift ? kScaleBlock : 77);
    if (!fused) return problem;

    epilogue.alpha = 0.25f, epilogue.beta = -2, epilogue.activation = Activation::relu;
    epilogue.out.type = epilogue.addend.type = epilogue.bias.type = Type::bf16;
    if (features.has(Feature::out_scales_1x128)) {
      epilogue.out_scaling = Scaling::fine;
      epilogue.out.type = device_.native_type;
      epilogue.out_scales = {.row_stride = 1, .column_stride = 1, .column_shift = kScaleBlockShift};
    }
    return problem;
  }

  // In fp32, before any quantisation.
  std::vector<float> results() const {
    const Epilogue& epilogue = problem_.epilogue;
    const std::vector<float> x = a_.scaled_by(scale_a_), y = b_.scaled_by(scale_b_);
    const int k = problem_.k, columns = problem_.out_columns();
    const auto linear = [&](int row, int column) {
      float sum = 0;
      for (int at = 0; at < k; ++at) sum += x[row * k + at] * y[column * k + at];
      return epilogue.alpha * sum + (bias_ ? bias_->value(0, column) : 0) +
             (addend_ ? epilogue.beta * addend_->value(row, column) : 0);
    };
    std::vector<float> values;
    for (int i = 0; i < problem_.m * columns; ++i) {
      float value = linear(i / columns, i % columns);
      if (epilogue.activation == Activation::relu) value = std::max(value, 0.f);
      values.push_back(epilogue.gated ? value * linear(i / columns, columns + i % columns) : value);
    }
    return values;
  }

  int64_t count_wrong() {
    out_.download();
    if (out_scales_) out_scales_->download();
    const Type type = problem_.epilogue.out.type;
    const int columns = problem_.out_columns();
    int64_t wrong = 0;
    for (int row = 0; row < problem_.m; ++row) {
      const float* values = &expected_[row * columns];
      float scale = 1;
      if (out_scales_) {  // A row is one block.
        uint32_t amax = 0;
        for (int j = 0; j < columns; ++j) amax = std::max(amax, bits_of(std::abs(values[j])));
        scale = scale_for(amax, largest_value(type), false);
        wrong += out_scales_->value(row, 0) != scale;
      }
      for (int j = 0; j < columns; ++j) {
        float rounded;
        store_value(&rounded, 0, type, values[j] / scale, true);
        wrong += out_.value(row, j) != load_value(&rounded, 0, type);
      }
    }
    return wrong;
  }

  const Device& device_;
  const Kernel& kernel_;
  Problem problem_;
  Buffer a_, b_, scale_a_, scale_b_, out_;
  std::optional<Buffer> bias_, addend_, out_scales_;
  std::vector<float> expected_;
};

inline void check_products(const Device& device, int index, Tally& tally) {
  const Kernel& kernel = device.kernels[index];
  const std::optional<Problem> problem = outline_for(kernel.capabilities);
  if (!problem) return tally.report(kernel.name, "it accepts no problem", 0);
  for (bool fused : {false, true}) {
    if (fused && !kernel.capabilities.accepted().has(Feature::activation)) continue;
    Product product(device, kernel, *problem, fused);
    for (int split_k : {1, 2}) {
      const Config config = {.kernel = index, .split_k = split_k};
      if (split_k > 1 && !product.supports(config)) continue;
      const std::string name = kernel.name + (" split_k=" + std::to_string(split_k));
      product.check(config, fused ? name + " fused" : name, tally);
    }
  }
}

}  // namespace conformance
