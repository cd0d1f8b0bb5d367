// The routing and the weighted sum of a layer of experts.
#include <algorithm>
#include <numeric>

#include "cpu/conversion.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/rows.h"

namespace fp8::cpu {

const char* route(const Routing& job, const Context& context) {
  const std::span next_rows(static_cast<int32_t*>(context.workspace), job.buckets());
  std::ranges::fill(next_rows, 0);
  for (int slot = 0; slot < job.slots; ++slot) ++next_rows[job.bucket_of(slot)];
  std::exclusive_scan(next_rows.begin(), next_rows.end(), next_rows.begin(), 0);
  std::ranges::copy(next_rows.subspan(1), job.offsets);
  for (int slot = 0; slot < job.slots; ++slot) {
    const int bucket = job.bucket_of(slot);
    job.place(slot, bucket, next_rows[bucket]++);
  }
  return nullptr;
}

const char* combine(const Combine& job, const Context& context) {
  const int64_t grain = ceil_div(kGrainElements, int64_t(job.terms) * job.columns);
  return parallel_for(context, job.rows, grain, [&](int64_t begin, int64_t end) {
    alignas(Floats) float sums[kSegment], values[kSegment];
    for (int64_t row = begin; row < end; ++row) {
      for (int column = 0; column < job.columns; column += kSegment) {
        const int count = lesser<int>(kSegment, job.columns - column);
        std::fill_n(sums, count, 0.f);
        for (int term = 0; term < job.terms; ++term) {
          if (job.source(row, term) < 0) continue;
          read_row(job.in, {}, job.source(row, term), column, count, values);
          const float weight = job.weights.factor({}, row, term, 1);
          for (int i = 0; i < count; ++i) sums[i] += weight * values[i];
        }
        write_row(job.out, {}, row, column, count, sums, false);
      }
    }
  });
}

}  // namespace fp8::cpu
