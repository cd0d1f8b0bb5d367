#include "dispatch/packing.h"

#include <algorithm>
#include <utility>

#include "dispatch/error.h"

namespace fp8 {
namespace {

// Tiles are addressed with 32-bit offsets, which rows far apart would overflow.
bool is_readable(const Matrix& values, int k, int alignment = 16) {
  return k % kKPack == 0 && values.rows_aligned(alignment) &&
         values.row_stride <= std::max(k, 1 << 23);
}

bool needs_fp32(const Problem& problem, const Matrix& scale) {
  return problem.scaling() != Scaling::mx && !problem.has_mx_blocks() && scale.column_stride &&
         scale.type != Type::fp32;
}

// The rows of a gathered tile may lie anywhere in a, which a kernel may first widen to 16 bits.
bool can_gather_in_place(const Problem& problem) {
  const auto reaches = [&](const Matrix& matrix) {
    return problem.gather.source_rows * matrix.row_stride * greater(size_of(matrix.type), 2) <
           INT32_MAX;
  };
  const auto& [values, scale] = problem.a;
  return is_readable(values, problem.k) && !needs_fp32(problem, scale) && reaches(values) &&
         reaches(scale);
}

}  // namespace

Packing::Packing(Problem& problem, const Device& device) : problem_(problem), given_k_(problem.k) {
  if (!device.pack || problem.k == 0) return;
  const int packed_k = problem.k_offsets.data
                           ? round_up(problem.k, kGroupGap) + (problem.batch.inner - 1) * kGroupGap
                           : round_up(problem.k, kKPack);
  if (!problem.gather.rows || !can_gather_in_place(problem))
    plan_operand(problem.a, problem.m, packed_k, std::exchange(problem.gather, {}).rows);
  plan_operand(problem.b, problem.n, packed_k, nullptr);
  if (Matrix& scales = problem.group_scales; is_half(scales.type)) {
    const int groups = scales.column_stride ? ceil_div(problem.k, 1 << scales.column_shift) : 1;
    plan(scales, problem.n, groups, groups, Type::fp32);
    scales.column_stride = groups > 1;
  }
  problem.k = packed_k;
}

void Packing::plan_operand(Operand& operand, int rows, int packed_k, const int32_t* row_map) {
  const bool has_gaps = problem_.k_offsets.data;
  const auto copy = [&](Matrix& matrix, Type type) {
    const bool is_gathered = row_map && matrix.row_stride;
    const int shift = matrix.column_shift;
    const bool along_k = &matrix == &operand.values || matrix.column_stride;
    const auto columns = [&](int k) { return along_k ? ceil_div(k, 1 << shift) : 1; };
    Pack& job = plan(matrix, ceil_div(rows, 1 << matrix.row_shift), columns(problem_.k),
                     columns(packed_k), type);
    matrix.column_stride = along_k;
    if (is_gathered) job.row_map = row_map;
    if (has_gaps)
      job.groups = problem_.batch.inner, job.column_shift = shift, job.offsets = problem_.k_offsets;
  };
  auto& [values, scale] = operand;
  const bool widens = needs_fp32(problem_, scale);
  if (widens || (has_gaps && scale.column_stride) || (row_map && scale.row_stride))
    copy(scale, widens ? Type::fp32 : scale.type);
  // Every GPU has kernels that read a 4-bit b in half vectors.
  const int alignment = &operand == &problem_.b ? 16 >> values.column_shift : 16;
  if (!is_readable(values, problem_.k, alignment) || has_gaps || (row_map && values.row_stride))
    copy(values, values.type);
}

void Packing::plan_widening() {
  Matrix& values = problem_.a.values;
  Pack& job = plan(values, problem_.m, problem_.k, problem_.k, Type::e4m3fn);
  job.in.column_shift = std::exchange(values.column_shift, 0);
}

// The copy has contiguous rows of `stride` elements.
Pack& Packing::plan(Matrix& matrix, int rows, int columns, int stride, Type type) {
  const int inner = problem_.groups ? problem_.groups : problem_.batch.inner;
  const Batch batch = {matrix.outer_stride ? problem_.batch.outer : 1,
                       matrix.inner_stride ? inner : 1};
  if (!matrix.row_stride) rows = 1;
  const int64_t size = int64_t(rows) * stride;
  Pack job = {rows, columns, batch, matrix};
  job.in.row_shift = job.in.column_shift = 0;
  job.out = {.row_stride = stride,
             .column_stride = 1,
             .outer_stride = matrix.outer_stride ? batch.inner * size : 0,
             .inner_stride = matrix.inner_stride ? size : 0,
             .type = type};
  const Matrix original = copies_.emplace_back(Copy{&matrix, matrix, job}).original;
  matrix = job.out;
  matrix.row_shift = original.row_shift, matrix.column_shift = original.column_shift;
  if (!original.row_stride) matrix.row_stride = 0;
  return copies_.back().job;
}

bool Packing::is_needed(const Copy& copy, const Kernel& kernel) const {
  if (copy.target == &problem_.a.values) return !reads_column_major_a(kernel);
  return copy.target != &problem_.b.values || !reads_row_major_b(kernel);
}

bool Packing::widens_a(const Kernel& kernel) const {
  return problem_.k && type_of_a_for(kernel, problem_.a.values.type) != problem_.a.values.type;
}

std::vector<CopyReport> Packing::report(const Kernel& kernel) const {
  using enum CopyCause;
  std::vector<CopyReport> reports;
  if (problem_.gather.rows && !gathers_a(kernel)) reports.push_back({"a", gather});
  if (widens_a(kernel)) reports.push_back({"a", four_bit});
  for (const Copy& copy : copies_) {
    if (!is_needed(copy, kernel)) continue;
    const auto& [target, original, job] = copy;
    reports.push_back({target == &problem_.a.values   ? "a"
                       : target == &problem_.b.values ? "b"
                       : target == &problem_.a.scale  ? "scale_a"
                                                      : "scale_b",
                       problem_.k_offsets.data         ? k_groups
                       : job.row_map                   ? gather
                       : original.type != job.out.type ? scale_type
                       : given_k_ % kKPack             ? ragged_k
                       : original.column_stride != 1   ? layout
                                                       : alignment});
  }
  return reports;
}

void Packing::run(const Kernel& kernel, Executor& executor) {
  if (problem_.gather.rows && !gathers_a(kernel))
    plan_operand(problem_.a, problem_.m, problem_.k, std::exchange(problem_.gather, {}).rows);
  const auto make = [&](Copy& copy) {
    auto& [target, original, job] = copy;
    const int64_t elements = job.batch.count() * job.rows * job.out.row_stride;
    target->data = job.out.data = executor.allocate(elements * size_of(job.out.type));
    check(executor.device.pack(job, executor.context));
  };
  for (Copy& copy : copies_) {
    if (is_needed(copy, kernel)) {
      make(copy);
    } else {
      *copy.target = copy.original;
    }
  }
  if (reads_column_major_a(kernel)) problem_.k = given_k_;  // Neither operand was padded.
  // Last, as it may read a copy that has just been made.
  if (widens_a(kernel)) plan_widening(), make(copies_.back());
}

}  // namespace fp8
