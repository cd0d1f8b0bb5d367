// norm_quantize: each row is normalised in an fp32 buffer, and quantised from there.
#include <atomic>
#include <cmath>
#include <memory>
#include <new>
#include <numeric>
#include <span>

#include "cpu/conversion.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/rows.h"

namespace fp8::cpu {
namespace {

template <class Body>
void for_each_segment(int64_t columns, Body body) {
  for (int64_t first = 0; first < columns; first += kSegment) {
    body(first, int(lesser<int64_t>(kSegment, columns - first)));
  }
}

// Reads a row of `in`, with the residual added if there is one.
void read_input(const NormQuantize& job, BatchIndex batch, int64_t row, float* values) {
  for_each_segment(job.columns, [&](int64_t first, int count) {
    read_row(job.in, batch, row, first, count, values + first);
    if (!job.residual.data) return;
    alignas(Floats) float sums[kSegment];
    read_row(job.residual, batch, row, first, count, sums);
    for (int i = 0; i < count; ++i) sums[i] += values[first + i];
    write_row(job.new_residual, batch, row, first, count, sums, false);
    read_row(job.new_residual, batch, row, first, count, values + first);
  });
}

// The mean of `term(value)`. Segments are added in double, so that the error does not grow with K.
template <class Term>
float mean_of(const float* values, int64_t columns, Term term) {
  double total = 0;
  for_each_segment(columns, [&](int64_t first, int count) {
    Floats lanes = {};
    int i = 0;
    for (; i + kLanes <= count; i += kLanes) lanes += term(load<Floats>(values + first + i));
    for (; i < count; ++i) total += term(values[first + i]);
    total += sum_lanes({lanes})[0];
  });
  return float(total) / columns;
}

// For a row whose squares lie outside the range of fp32.
void standardize_in_double(const NormQuantize& job, std::span<float> row) {
  double mean = 0, mean_square = 0;
  if (job.norm == Norm::layer) mean = std::accumulate(row.begin(), row.end(), 0.0) / row.size();
  for (const float x : row) mean_square += (x - mean) * (x - mean) / row.size();
  const double inverse_rms = 1 / std::sqrt(mean_square + job.eps);
  for (float& x : row) x = (x - mean) * inverse_rms;
}

void normalize(const NormQuantize& job, float* values) {
  float mean = job.norm == Norm::layer ? mean_of(values, job.columns, [](auto x) { return x; }) : 0;
  const float mean_square =
      mean_of(values, job.columns, [=](auto x) { return (x - mean) * (x - mean); });
  float inverse_rms = 1 / std::sqrt(mean_square + job.eps);
  if (!(inverse_rms > 0 && inverse_rms < 0x1p50f)) {
    standardize_in_double(job, std::span(values, job.columns));
    mean = 0, inverse_rms = 1;
  }
  for_each_segment(job.columns, [&](int64_t first, int count) {
    alignas(Floats) float factors[kSegment];
    float* x = values + first;
    read_row(job.weight, {}, 0, first, count, factors);
    for (int i = 0; i < count; ++i) x[i] = (x[i] - mean) * inverse_rms * factors[i];
    if (!job.bias.data) return;
    read_row(job.bias, {}, 0, first, count, factors);
    for (int i = 0; i < count; ++i) x[i] += factors[i];
  });
}

}  // namespace

const char* norm_quantize(const NormQuantize& job, const Context& context) {
  std::atomic<bool> out_of_memory = false;
  const auto task = [&](int64_t begin, int64_t end) {
    const std::unique_ptr<float[]> values(new (std::nothrow) float[round_up(job.columns, kRun)]);
    if (!values) return out_of_memory.store(true);
    Quantize from_buffer = job;
    from_buffer.in = {.data = values.get(), .column_stride = 1, .type = Type::fp32};
    for (int64_t i = begin; i < end; ++i) {
      const BatchIndex batch = job.batch.locate(i / job.rows);
      read_input(job, batch, i % job.rows, values.get());
      normalize(job, values.get());
      quantize_row(from_buffer, batch, i % job.rows);
    }
  };
  const char* error = parallel_for(context, job.batch.count() * job.rows,
                                   ceil_div(kGrainElements, job.columns), task);
  return out_of_memory ? "CPU out of memory. Tried to allocate a row in float32." : error;
}

}  // namespace fp8::cpu
