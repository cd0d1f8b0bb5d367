#include "torch/dispatch.h"

#include <algorithm>

namespace fp8::torch {
namespace {

// Replaces `matrix` by a copy with contiguous rows of `stride` elements.
void pack(Matrix& matrix, int rows, int columns, int stride, Type type, const Problem& problem,
          Call& call) {
  const Batch batch = {matrix.outer_stride ? problem.batch.outer : 1, !matrix.inner_stride ? 1
                                                                      : problem.groups
                                                                          ? problem.groups
                                                                          : problem.batch.inner};
  if (!matrix.row_stride) rows = 1;
  const int64_t size = int64_t(rows) * stride;
  Pack job = {rows, columns, batch, matrix};
  job.in.row_shift = job.in.column_shift = 0;
  job.out = {.data = call.allocate(batch.count() * size * size_of(type)),
             .row_stride = stride,
             .column_stride = 1,
             .outer_stride = matrix.outer_stride ? batch.inner * size : 0,
             .inner_stride = matrix.inner_stride ? size : 0,
             .type = type};
  if (!steering().observer) check(call.device.pack(job, call.context));
  job.out.row_shift = matrix.row_shift, job.out.column_shift = matrix.column_shift;
  if (!matrix.row_stride) job.out.row_stride = 0;
  matrix = job.out;
}

void pack_as_needed(Problem& problem, Call& call) {
  if (!call.device.pack || problem.k == 0) return;
  const int padded_k = round_up(problem.k, kPiece);
  const auto prepare = [&](Matrix& operand, Matrix& scale, int rows) {
    if (problem.scaling() == Scaling::block && scale.column_stride && scale.type != Type::fp32) {
      const int blocks = ceil_div(problem.k, kScaleBlock);
      pack(scale, ceil_div(rows, 1 << scale.row_shift), blocks, blocks, Type::fp32, problem, call);
    }
    // Tiles are addressed with 32-bit offsets, which rows this far apart would overflow.
    const bool far_apart = operand.row_stride > std::max(padded_k, 1 << 23);
    if (padded_k != problem.k || !operand.rows_aligned(16) || far_apart) {
      pack(operand, rows, problem.k, padded_k, operand.type, problem, call);
    }
  };
  prepare(problem.a, problem.scale_a, problem.m);
  prepare(problem.b, problem.scale_b, problem.n);
  problem.k = padded_k;
}

Choice choose_or_obey(const Request& request) {
  const Steering& steer = steering();
  if (steer.forced_kernel.empty()) return choose(request);
  const std::optional<Config> config = request.resolve(steer.forced_kernel, steer.forced_config);
  if (!config)
    fail("the forced configuration of ", steer.forced_kernel, " cannot run this problem.");
  return {*config, Source::forced};
}

Context context_for(const Kernel& kernel, const Problem& problem, const Config& config,
                    Call& call) {
  Context context = call.context;
  context.workspace =
      call.allocate(kernel.workspace_bytes(kernel, problem, config, context.compute_units));
  return context;
}

bool takes_in_list(const Kernel& kernel, const Problem& problem) {
  return kernel.launch_list && kernel.accepts(problem) && kernel.supports(kernel, problem, {});
}

// The kernel that takes the most of `problems`, the first among them, and of those the fastest.
const Kernel* choose_for_list(std::span<const Problem> problems, const Call& call) {
  const Kernel* best = nullptr;
  std::pair<int, float> best_score;
  for (const Kernel& kernel : std::span(call.device.kernels, call.device.kernel_count)) {
    if (!takes_in_list(kernel, problems[0])) continue;
    std::pair<int, float> score = {};
    for (const Problem& problem : problems) {
      if (!takes_in_list(kernel, problem)) continue;
      score.first -= 1;
      score.second +=
          kernel.estimate_us(kernel, problem, {}, call.device.rates, call.context.compute_units);
    }
    if (!best || score < best_score) best = &kernel, best_score = score;
  }
  return best;
}

}  // namespace

Steering& steering() {
  thread_local Steering state;
  return state;
}

void run(Problem problem, Call& call) {
  const Request request = {call.device, call.context.compute_units, problem,
                           ProblemKey::of(problem)};
  pack_as_needed(problem, call);
  const Choice choice = choose_or_obey(request);
  if (steering().observer) return steering().observer(request, choice);
  const Kernel& kernel = call.device.kernels[choice.config.kernel];
  check(kernel.launch(kernel, problem, choice.config,
                      context_for(kernel, problem, choice.config, call)));
}

void run_list(std::vector<Problem> problems, Call& call) {
  for (Problem& problem : problems) pack_as_needed(problem, call);
  for (std::span<Problem> left = problems; !left.empty();) {
    // A launch has one output type, and outputs with contiguous rows.
    const Type out_type = left[0].out.type;
    const auto fits = [&](const Problem& p) {
      return p.out.type == out_type && (p.n == 1 || p.out.column_stride == 1);
    };
    const Kernel* kernel = fits(left[0]) ? choose_for_list(left, call) : nullptr;
    size_t count = 1;
    if (kernel) {
      const auto others = std::ranges::stable_partition(
          left, [&](const Problem& p) { return fits(p) && takes_in_list(*kernel, p); });
      count = std::min<size_t>(left.size() - others.size(), kMaxListLength);
      check(kernel->launch_list(*kernel, left.data(), count,
                                context_for(*kernel, left[0], {}, call)));
    } else {
      run(left[0], call);
    }
    left = left.subspan(count);
  }
}

}  // namespace fp8::torch
