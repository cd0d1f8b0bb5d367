#include "dispatch/packing.h"

#include <algorithm>

#include "dispatch/error.h"

namespace fp8 {

Packing::Packing(Problem& problem, const Device& device) : problem_(problem) {
  if (!device.pack || problem.k == 0) return;
  const int padded_k = round_up(problem.k, kKPack);
  const auto prepare = [&](Operand& operand, int rows) {
    auto& [values, scale] = operand;
    if (problem.scaling() == Scaling::block && scale.column_stride && scale.type != Type::fp32) {
      const int blocks = ceil_div(problem.k, kScaleBlock);
      plan(scale, ceil_div(rows, 1 << scale.row_shift), blocks, blocks, Type::fp32);
    }
    // Tiles are addressed with 32-bit offsets, which rows this far apart would overflow.
    const bool far_apart = values.row_stride > std::max(padded_k, 1 << 23);
    if (padded_k != problem.k || !values.rows_aligned(16) || far_apart) {
      plan(values, rows, problem.k, padded_k, values.type);
    }
  };
  prepare(problem.a, problem.m);
  prepare(problem.b, problem.n);
  problem.k = padded_k;
}

// The copy has contiguous rows of `stride` elements.
void Packing::plan(Matrix& matrix, int rows, int columns, int stride, Type type) {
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
}

void Packing::run(const Kernel& kernel, Executor& executor) {
  for (auto& [target, original, job] : copies_) {
    if (target == &problem_.b.values && reads_row_major_b(kernel)) {
      *target = original;
      continue;
    }
    const int64_t elements = job.batch.count() * job.rows * job.out.row_stride;
    target->data = job.out.data = executor.allocate(elements * size_of(job.out.type));
    check(executor.device.pack(job, executor.context));
  }
}

}  // namespace fp8
