#include "torch/scales.h"

#include <optional>
#include <set>

#include "torch/batching.h"

namespace fp8::torch {
namespace {

// The sizes that a scale may have along one dimension.
struct Axis {
  int64_t extent;
  bool each, mx;

  // log2 of the elements that one scale covers. A size of 1 needs none, as its stride is 0.
  std::optional<int> shift(int64_t size) const {
    if (size == 1 || (each && size == extent)) return 0;
    if (size == ceil_div(extent, kScaleBlock)) return kScaleBlockShift;
    if (mx && size == ceil_div(extent, kMxBlock)) return kMxBlockShift;
    return std::nullopt;
  }

  std::string choices(std::string_view unit) const {
    std::set<int64_t> sizes = {1, ceil_div(extent, kScaleBlock)};
    if (each) sizes.insert(extent);
    if (mx) sizes.insert(ceil_div(extent, kMxBlock));
    const std::string list = alternatives(sizes);
    return list + " " + text(unit) + (list == "1" ? "" : "s");
  }
};

std::string likely_slip(Named scale, Axis rows, Axis columns, Depth depth) {
  if (rows.shift(scale->size(1)) && columns.shift(scale->size(2))) {
    return depth == Depth::rows ? " For a weight's scale, pass scale.t()." : " Is it transposed?";
  }
  rows.mx = depth != Depth::columns, columns.mx = depth != Depth::rows;
  if (rows.shift(scale->size(2)) && columns.shift(scale->size(1))) {
    return " Blocks of 32 need a float8_e8m0fnu scale.";
  }
  return "";
}

Matrix vector_scale(Named scale, Named covered, Depth depth) {
  if (depth == Depth::none) {
    fail(scale.name, " is ", scale->sizes(),
         ", but it must have one element or at least 2 dimensions. "
         "Pass scale[:, None] to scale rows, or scale[None] to scale columns.");
  }
  const bool per_row = depth == Depth::columns;
  const int64_t extent = covered->size(per_row ? 2 : 1);
  if (scale->size(1) != extent) {
    fail(scale.name, " is ", scale->sizes(), ", but ", covered.name, " is ", covered->sizes(),
         ", so a 1-D scale needs 1 or ", extent, " elements, one for each ",
         per_row ? "row." : "column.");
  }
  return per_row ? scale->matrix().transposed() : scale->matrix();
}

}  // namespace

void check_scale_type(Named scale) {
  if (!is_wide(scale->type()) && scale->type() != Type::e8m0) {
    fail(scale.name, " is ", scale->type_name(),
         ", but a scale must be float32, bfloat16, float16 or float8_e8m0fnu.");
  }
}

Matrix scale_matrix(Named scale, Named covered, Depth depth, Sizes leading) {
  if (!scale.tensor) return {};
  check_scale_type(scale);
  const bool is_e8m0 = scale->type() == Type::e8m0;
  if (scale->numel() == 1) return scale->matrix();
  if (scale->dim() == 1) return vector_scale(scale, covered, depth);

  const Axis rows = {covered->size(2), depth != Depth::rows, is_e8m0 && depth != Depth::columns};
  const Axis columns = {covered->size(1), depth != Depth::columns, is_e8m0 && depth != Depth::rows};
  const auto row_shift = rows.shift(scale->size(2)), column_shift = columns.shift(scale->size(1));
  if (!row_shift || !column_shift) {
    fail(scale.name, " is ", scale->sizes(), ", but ", covered.name, " is ", covered->sizes(),
         ", so ", scale->type() == Type::bf16 ? "a " : "an ", name_of(scale->type()),
         " scale needs ", rows.choices("row"), " and ", columns.choices("column"), ".",
         likely_slip(scale, rows, columns, depth));
  }
  if (!broadcasts_to(scale->leading(), leading)) {
    fail(scale.name, " is ", scale->sizes(), ", but its leading dimensions must broadcast to ",
         leading, ".");
  }
  if (scale->numel() == 0) return {};
  Matrix matrix = scale->matrix();
  matrix.row_shift = *row_shift, matrix.column_shift = *column_shift;
  return matrix;
}

Matrix stacked_scale(Named scale, Named covered, Depth depth) {
  if (scale.tensor && scale->numel() != 1 && scale->dim() != 3) {
    fail(scale.name, " is ", scale->sizes(),
         ", but it must have one element or 3 dimensions, like ",
         depth == Depth::rows ? "[G, 1, N]." : "[G, N, 1].");
  }
  Matrix matrix = scale_matrix(scale, covered, depth, covered->leading());
  matrix.inner_stride = scale->stride(3);
  return matrix;
}

Scaling parse_scaling(std::string_view argument, std::string_view name,
                      std::initializer_list<Scaling> allowed) {
  for (Scaling scaling : allowed) {
    if (layout_of(scaling).block_name == name) return scaling;
  }
  std::vector<std::string_view> names;
  for (Scaling scaling : allowed) names.push_back(layout_of(scaling).block_name);
  fail(argument, " is '", name, "', but it must be ", alternatives(names), ".",
       name == "block" ? " Block scaling is 1x128 for inputs and 128x128 for weights." : "");
}

std::array<int64_t, 2> scale_sizes(int64_t rows, int64_t columns, Scaling scaling) {
  if (scaling == Scaling::tensor) return {1, 1};
  const ScaleLayout& layout = layout_of(scaling);
  return {ceil_div(rows, 1 << layout.row_shift),
          layout.column_shift ? ceil_div(columns, 1 << layout.column_shift) : 1};
}

Tensor empty_scale(Sizes covered, Scaling scaling, DeviceIndex device) {
  std::vector<int64_t> sizes = {1, 1};
  if (scaling != Scaling::tensor) {
    sizes.assign(covered.begin(), covered.end());
    if (sizes.size() < 2) sizes.insert(sizes.begin(), 2 - sizes.size(), 1);
    std::ranges::copy(scale_sizes(sizes.end()[-2], sizes.back(), scaling), sizes.end() - 2);
  }
  return Tensor::empty(sizes, layout_of(scaling).type, device);
}

Matrix scale_matrix(const Tensor& scale, Scaling scaling) {
  Matrix matrix = scale.matrix();
  matrix.row_shift = layout_of(scaling).row_shift;
  matrix.column_shift = layout_of(scaling).column_shift;
  return matrix;
}

}  // namespace fp8::torch
