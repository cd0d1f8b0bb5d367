// Max and average pooling.
#include <algorithm>

#include "cpu/conversion.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/rows.h"

namespace fp8::cpu {
namespace {

// Unlike fmax, this keeps NaN.
float max_of(float largest, float x) { return x > largest || x != x ? x : largest; }

void pool_segment(const Pool& job, int row, int column, int count) {
  alignas(Floats) float results[kSegment], values[kSegment];
  std::fill_n(results, count, job.takes_max ? -__builtin_inff() : 0);
  const Place corner = job.window.corner(row);
  for (int tap = 0; tap < job.window.taps(); ++tap) {
    const Place place = corner + job.window.offset(tap);
    if (!job.window.is_inside(place)) continue;
    read_row(job.in, {}, place.pixel, column, count, values);
    if (job.takes_max) {
      for (int i = 0; i < count; ++i) results[i] = max_of(results[i], values[i]);
    } else {
      for (int i = 0; i < count; ++i) results[i] += values[i];
    }
  }
  if (!job.takes_max) {
    const float divisor = job.divisor_at(corner);
    for (int i = 0; i < count; ++i) results[i] /= divisor;
  }
  // A maximum is one of the inputs, so an infinite one stays so.
  const bool saturates = !job.takes_max || job.out.type != Type::e5m2;
  write_row(job.out, {}, row, column, count, results, saturates);
}

}  // namespace

const char* pool(const Pool& job, const Context& context) {
  const int64_t grain = ceil_div(kGrainElements, int64_t(job.window.taps()) * job.channels);
  return parallel_for(context, job.window.outputs(), grain, [&](int64_t begin, int64_t end) {
    for (int row = begin; row < end; ++row) {
      for (int column = 0; column < job.channels; column += kSegment)
        pool_segment(job, row, column, lesser<int>(kSegment, job.channels - column));
    }
  });
}

}  // namespace fp8::cpu
