// Checks a GEMM kernel against the host. Operands are small integers and scales are powers of two,
// so that every order of adding is exact.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>
#include <ranges>
#include <string_view>

#include "conformance/buffer.h"
#include "conformance/cases.h"
#include "conformance/tally.h"
#include "conformance/windows.h"

namespace conformance {

inline double activated(Activation activation, double x) {
  switch (activation) {
    case Activation::relu:
      return std::max(x, 0.);
    case Activation::gelu:
      return x / 2 * std::erfc(-x / std::sqrt(2));
    case Activation::gelu_tanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    case Activation::silu:
      return x / (1 + std::exp(-x));
    case Activation::gelu_sigmoid:
      return x / (1 + std::exp(-1.702 * x));
    default:
      return x;
  }
}

// One problem for one kernel, with its tensors. The matrices of a batch or a list, and the groups'
// weights, are stacked along their rows.
class Product {
 public:
  Product(const Device& device, const Kernel& kernel, const Problem& outline, const Case& test)
      : device_(device),
        kernel_(kernel),
        // gfx11's WMMA is exact only on terms of one sign.
        is_signed_(!std::string_view(device.target).starts_with("gfx11")),
        problem_(sized(outline, test)),
        rows_(test.batch * problem_.m),
        weights_(is_list() ? kListLength : std::max(test.batch, test.groups)),
        weight_rows_(is_list() ? round_up(problem_.n, kScaleBlock) : problem_.n),
        a_(problem_.a.values, test.batch * rows_of_a(),
           problem_.im2col ? problem_.im2col.channels.value : problem_.k),
        b_(problem_.b.values, weights_ * weight_rows_, problem_.k),
        scale_a_(problem_.a.scale, rows_, problem_.k),
        scale_b_(problem_.b.scale, weights_ * weight_rows_, problem_.k),
        out_(problem_.epilogue.out, rows_, problem_.out_columns()) {
    Epilogue& epilogue = problem_.epilogue;
    if (is_four_bit(problem_.b.values.type)) {
      group_scales_.emplace(problem_.group_scales, weights_ * weight_rows_, problem_.k).fill([] {
        return 1 << rand() % 2;
      });
      if (weights_ > 1) group_scales_->stack(problem_.group_scales, weight_rows_);
    }
    if (reads_row_major_b(kernel)) b_.transpose(problem_.b.values);
    if (weights_ > 1)
      b_.stack(problem_.b.values, weight_rows_), scale_b_.stack(problem_.b.scale, weight_rows_);
    if (test.batch > 1) {
      a_.stack(problem_.a.values, rows_of_a()), scale_a_.stack(problem_.a.scale, problem_.m);
      out_.stack(epilogue.out, problem_.m);
    }
    // Where products must have one sign, both operands are negative at every other k.
    const auto fill = [&](Buffer& operand, int run) {
      operand.fill([&, i = 0]() mutable {
        return is_signed_ ? rand() % 5 - 2 : (1 + rand() % 2) * (i++ / run % 2 ? -1 : 1);
      });
    };
    fill(a_, 1), fill(b_, reads_row_major_b(kernel) ? weights_ * weight_rows_ : 1);
    // The sums stay exact with every code of 4 bits, and with every int8 where nothing is scaled.
    const auto takes_any_code = [&](const Operand& operand) {
      return test.out == Type::int32 || (is_four_bit(operand.values.type) && is_signed_ &&
                                         test.is_large && !test.is_fused && !test.zero_points);
    };
    if (takes_any_code(problem_.a)) a_.fill_with_any_codes();
    if (takes_any_code(problem_.b)) b_.fill_with_any_codes();
    if (test.zero_points) b_.add_zero_points(*group_scales_, problem_.group_scales);
    for (Buffer* scale : {&scale_a_, &scale_b_})
      scale->fill([&] { return test.out == Type::int32 ? 1 : 1 << rand() % 2; });
    const auto small = [] { return rand() % 9 - 4; };
    if (test.is_fused) bias_.emplace(epilogue.bias, 1, problem_.n).fill(small);
    if (test.is_fused && !epilogue.gated && !test.whole_tile)
      addend_.emplace(epilogue.addend, rows_, problem_.n).fill(small);
    if (test.scale_out) scale_out_.emplace(epilogue.scale_out, 1, 1).fill([] { return 4; });
    const auto offsets = [&](int step, int limit) -> Offsets {
      Matrix ends = {.type = Type::int32};
      offsets_.emplace(ends, 1, 2).fill([step, end = 0]() mutable { return end += step; });
      return {ends.data, 1, limit};
    };
    if (test.groups) problem_.offsets = offsets(kGroupRows, problem_.m);
    if (test.k_groups) problem_.k_offsets = offsets(kScaleBlock, 2 * kScaleBlock);
    if (test.as_experts) {
      Matrix rows = {.type = Type::int32};
      row_map_.emplace(rows, 1, rows_).fill([row = rows_]() mutable { return --row; });
      problem_.gather = {static_cast<int32_t*>(rows.data), rows_};
    }
    if (epilogue.out_scaling != Scaling::tensor)
      out_scales_.emplace(epilogue.out_scales, rows_, problem_.out_columns(), true);
    expected_ = results();
  }

  bool supports(const Config& config) const { return kernel_.supports(kernel_, problem_, config); }

  void check(const Config& config, const std::string& name, Tally& tally) {
    Matrix scratch;
    Buffer workspace(scratch, 1, kernel_.workspace_bytes(kernel_, problem_, config, 1) / 4 + 1);
    const Context context = {.compute_units = device_.compute_units, .workspace = scratch.data};
    for (Buffer* written : {&out_, &workspace}) written->fill([] { return NAN; });
    if (out_scales_) out_scales_->fill([] { return NAN; });
    const char* error =
        is_list() ? launch_list(context) : kernel_.launch(kernel_, problem_, config, context);
    tally.report(name, error, count_wrong());
  }

 private:
  static constexpr int kGroupRows = 2, kFewRows = 5;  // So with two groups, a row is in none.
  // A list starts with the case's product. The others have few rows, and one block of K.
  static constexpr int kListLength = 3;

  struct Expected {
    float value;  // Before any quantisation.
    float error;  // That an activation other than relu may add.
  };

  bool is_list() const { return kernel_.capabilities.required.has(Feature::list); }
  int first_row_of(int item) const { return item ? rows_ - (kListLength - item) * kFewRows : 0; }

  const char* launch_list(const Context& context) const {
    std::vector<Problem> list(kListLength, problem_);
    for (int item = 0; item < kListLength; ++item) {
      Problem& each = list[item];
      each.m = first_row_of(item + 1) - first_row_of(item), each.k = depth_of(item).size();
      advance({&each.a.values, &each.a.scale, &each.epilogue.out}, {}, first_row_of(item));
      advance({&each.b.values, &each.b.scale, &each.group_scales}, {.inner = item});
    }
    return kernel_.launch_list(kernel_, list.data(), kListLength, context);
  }

  int weight_of(int row) const {
    if (is_list()) return std::max(kListLength - 1 - (rows_ - 1 - row) / kFewRows, 0);
    return row / (problem_.groups ? kGroupRows : problem_.m);
  }

  // The part of K that a weight's product sums.
  std::ranges::iota_view<int, int> depth_of(int weight) const {
    if (!problem_.k_offsets.data)
      return std::views::iota(0, is_list() && weight ? kScaleBlock : problem_.k);
    const int first = weight * (kScaleBlock + kGroupGap);
    return std::views::iota(first, first + kScaleBlock);
  }

  Problem sized(Problem problem, const Case& test) const {
    const Features features = kernel_.capabilities.accepted();
    Epilogue& epilogue = problem.epilogue;
    epilogue.gated = features.has(Feature::gated);
    const bool is_plain = test.is_large && !test.is_fused;
    problem.m = test.is_large ? kernel_.tile_m + 3 : test.whole_tile ? kernel_.tile_m : kFewRows;
    if (is_list()) problem.m += (kListLength - 1) * kFewRows;
    problem.n = kernel_.tile_n - (!is_plain ? 0 : reads_row_major_b(kernel_) ? 4 : 3);
    const int tail = !features.has(Feature::ragged_k)                      ? kScaleBlock
                     : kernel_.capabilities.required.has(Feature::mxfp4_b) ? 3 * kMxBlock
                                                                           : 3 * kKPack;
    problem.k = test.is_large ? 2 * std::max(kernel_.tile_k, kScaleBlock) + tail : kScaleBlock;
    if (test.whole_tile && !test.is_fused) problem.k = 5 * kScaleBlock;  // Every ring wraps round.
    if (test.batch > 1 || test.groups) problem.n = kScaleBlock;
    if (epilogue.gated)
      problem.n = 2 * (problem.b.scale.row_shift || !test.is_large ? kScaleBlock : 77);
    if (kernel_.capabilities.required.has(Feature::im2col)) {
      // The product takes only its first outputs and columns.
      const Window window = uneven_window(problem.m);
      problem.im2col = {window, FastDivisor(round_up(ceil_div(problem.k, window.taps()), kKPack))};
    }
    problem.batch.inner = test.batch;
    problem.groups = test.groups;
    if (test.k_groups) problem.k = 2 * kScaleBlock + kGroupGap;
    if (test.as_experts) epilogue.clamp = {.limit = 3, .up_offset = 1};
    epilogue.interleaved = test.interleaved;
    if (const Type type = test.group_scales; is_four_bit(problem.b.values.type)) {
      problem.b.values.type = is_wide(type) ? Type::int4 : Type::e2m1;
      const int shift = is_wide(type) ? kScaleBlockShift : type == Type::e8m0 ? kMxBlockShift : 4;
      problem.group_scales = {
          .row_stride = 1, .column_stride = 1, .type = type, .column_shift = shift};
    }

    epilogue.out.type = is_fp8(test.out) ? device_.native_type : test.out;
    epilogue.activation = test.activation;
    if (test.is_fused) {  // This brings the sums near 0, where activations bend.
      epilogue.alpha = 1.f / (is_signed_ ? 16 : 4 * std::bit_ceil(uint32_t(problem.k)));
      epilogue.beta = -2, epilogue.addend.type = epilogue.bias.type = Type::bf16;
    }
    epilogue.out_scaling = test.out_scaling;
    if (test.out_scaling != Scaling::tensor) {
      const ScaleLayout& layout = layout_of(test.out_scaling);
      epilogue.out_scales = {.row_stride = 1,
                             .column_stride = 1,
                             .type = layout.type,
                             .column_shift = layout.column_shift};
    }
    return problem;
  }

  int rows_of_a() const { return problem_.im2col ? problem_.im2col.window.pixels() : problem_.m; }

  std::vector<float> patches() const {
    const Window& window = problem_.im2col.window;
    const FastDivisor channels = problem_.im2col.channels;
    std::vector<float> values;
    for (int row = 0; row < rows_; ++row) {
      for (int column = 0; column < problem_.k; ++column) {
        const int pixel = pixel_under(window, row % problem_.m, column / channels.value);
        const int first = row / problem_.m * window.pixels();
        values.push_back(pixel < 0 ? 0
                                   : a_.value(first + pixel, column % channels.value) *
                                         scale_a_.value(row, 0));
      }
    }
    return values;
  }

  std::vector<Expected> results() const {
    const Epilogue& epilogue = problem_.epilogue;
    const std::vector<float> x = problem_.im2col ? patches() : a_.scaled_by(scale_a_),
                             y = b_.scaled_by(scale_b_, group_scales_ ? &*group_scales_ : nullptr);
    const int k = problem_.k, columns = problem_.out_columns();
    const auto linear = [&](int row, int column) -> float {
      const int weight = weight_of(row);
      if (weight == weights_) return 0;
      const int source = row_map_ ? rows_ - 1 - row : row;
      float sum = 0;
      for (int at : depth_of(weight))
        sum += x[source * k + at] * y[(weight * weight_rows_ + column) * k + at];
      return epilogue.alpha * sum + (bias_ ? bias_->value(0, column) : 0) +
             (addend_ ? epilogue.beta * addend_->value(row, column) : 0);
    };
    const float roundings = epilogue.activation > Activation::relu ? 0x1p-20f : 0;
    std::vector<Expected> values;
    for (int i = 0; i < rows_ * columns; ++i) {
      const int row = i / columns, column = i % columns * (1 + epilogue.interleaved);
      const float limit = epilogue.clamp.limit, first = std::min(linear(row, column), limit);
      float up = 1;
      if (epilogue.gated) {
        up = linear(row, column + (epilogue.interleaved ? 1 : columns));
        up = std::clamp(up, -limit, limit) + epilogue.clamp.up_offset;
      }
      values.push_back(
          {float(activated(epilogue.activation, first)) * up, roundings * std::abs(first * up)});
    }
    return values;
  }

  int64_t count_wrong() {
    out_.download();
    if (out_scales_) out_scales_->download();
    const Epilogue& epilogue = problem_.epilogue;
    const Type type = epilogue.out.type == Type::int32 ? Type::fp32 : epilogue.out.type;
    const int columns = problem_.out_columns(), block = 1 << epilogue.out_scales.column_shift;
    int64_t wrong = 0;
    float scale = scale_out_ ? scale_out_->value(0, 0) : 1;
    for (int i = 0; i < rows_ * columns; ++i) {
      const int row = i / columns, column = i % columns;
      if (out_scales_ && column % block == 0) {
        uint32_t amax = 0;
        for (int j = 0; j < block; ++j)
          amax = std::max(amax, bits_of(std::abs(expected_[i + j].value)));
        scale = scale_for(amax, largest_value(type), epilogue.out_scaling == Scaling::mx);
        wrong += out_scales_->value(row, column) != scale;
      }
      float rounded;
      store_value(&rounded, 0, type, expected_[i].value / scale, true);
      const float got = out_.value(row, column), want = load_value(&rounded, 0, type);
      wrong += got != want && !(std::abs(got - want) <= expected_[i].error);
    }
    return wrong;
  }

  const Device& device_;
  const Kernel& kernel_;
  bool is_signed_;
  Problem problem_;
  int rows_, weights_, weight_rows_;
  Buffer a_, b_, scale_a_, scale_b_, out_;
  std::optional<Buffer> bias_, addend_, scale_out_, offsets_, row_map_, out_scales_, group_scales_;
  std::vector<Expected> expected_;
};

inline void check_products(const Device& device, int index, Tally& tally) {
  const Kernel& kernel = device.kernels[index];
  const std::optional<Problem> problem = outline_for(kernel.capabilities);
  if (!problem) return tally.report(kernel.name, "it accepts no problem", 0);
  for (const Case& test : kCases) {
    if (!takes(kernel, test)) continue;
    const Problem by_row = outline(problem->a.values.type, problem->b.values.type, Scaling::row);
    Product product(device, kernel, test.row_scales ? by_row : *problem, test);
    for (int split_k = 1; split_k <= 1 + test.is_large; ++split_k) {
      const Config config = {.kernel = index, .split_k = split_k};
      if (split_k > 1 && !product.supports(config)) continue;
      product.check(config, kernel.name + (" split_k=" + std::to_string(split_k)) + " " + test.name,
                    tally);
    }
  }
}

}  // namespace conformance
