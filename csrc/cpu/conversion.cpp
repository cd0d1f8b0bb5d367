// Casts and quantisation, a cache-sized segment of a row at a time.
#include "cpu/conversion.h"

#include <atomic>
#include <cmath>

#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/rows.h"

namespace fp8::cpu {
namespace {

// The columns of one task. Those of short blocks are read twice, so they must stay in L1.
constexpr int64_t kTaskColumns = 1 << 14, kShortBlockColumns = 4 * kSegment;

struct Region {
  BatchIndex batch;
  int64_t row, row_end, column, column_end;

  // Calls `body(row, column, count, values)` for each segment of the input.
  template <class Body>
  void read(const Cast& job, Body body) const {
    alignas(Floats) float values[kSegment];
    for (int64_t r = row; r < row_end; ++r) {
      for (int64_t c = column; c < column_end; c += kSegment) {
        const int count = lesser<int64_t>(kSegment, column_end - c);
        // The hardware stops prefetching while a segment is being converted.
        const uintptr_t ahead = reinterpret_cast<uintptr_t>(job.in.address(batch, r, c)) + 4096;
        for (int line = 0; line < count * size_of(job.in.type); line += 64) {
          __builtin_prefetch(reinterpret_cast<const void*>(ahead + line));
        }
        read_row(job.in, batch, r, c, count, values);
        body(r, c, count, values);
      }
    }
  }
};

template <class Body>
const char* for_each_region(const Cast& job, const Context& context, int rows, int64_t columns,
                            Body body) {
  const int64_t across = ceil_div(job.columns, columns), down = ceil_div(job.rows, rows);
  const int64_t grain = ceil_div(kGrainElements, rows * lesser(columns, job.columns));
  return parallel_for(
      context, job.batch.count() * down * across, grain, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) {
          const int64_t row = i / across % down * rows, column = i % across * columns;
          body(Region{job.batch.locate(i / across / down), row, lesser(row + rows, job.rows),
                      column, lesser(column + columns, job.columns)});
        }
      });
}

void convert(const Cast& job, const Region& region) {
  const float largest = largest_value(Type::e5m2), limit = job.widening_limit();
  region.read(job, [&](int64_t row, int64_t column, int count, float* values) {
    // Vector widening leaves payloads in NaNs, which the other back ends do not.
    for (int i = 0; i < (is_fp8(job.in.type) ? count : 0); ++i) {
      values[i] =
          values[i] == values[i] ? values[i] : std::copysign(float_from(kNanBits), values[i]);
    }
    if (job.scale.data) {
      for_each_scale(job.scale, region.batch, row, column, count,
                     [&](int first, int end, float factor) {
                       if (job.narrows()) {
                         for (int i = first; i < end; ++i) values[i] /= factor;
                       } else if (job.may_overflow(largest, factor)) {
                         for (int i = first; i < end; ++i)
                           values[i] = Cast::widen(values[i], factor, limit);
                       } else {
                         for (int i = first; i < end; ++i) values[i] *= factor;
                       }
                     });
    }
    if (!job.seed)
      return write_row(job.out, region.batch, row, column, count, values, job.saturate);
    const Cast local = job;  // The stores below could otherwise alias it.
    const int64_t index = job.out.index(region.batch, row, column), seed = *job.seed;
    const Format format = format_of(job.out.type);
    for (int i = 0; i < count; ++i) {
      static_cast<uint8_t*>(local.out.data)[index + i] =
          encode_stochastic(values[i], format, local.saturate, local.random_bits(seed, index + i));
    }
  });
}

using cpu::amax_bits;

uint32_t amax_bits(const Cast& job, const Region& region) {
  uint32_t amax = 0;
  region.read(job, [&](int64_t, int64_t, int count, const float* values) {
    amax = greater(amax, amax_bits(values, count));
  });
  return amax;
}

bool has_short_blocks(const Quantize& job) {
  return job.block_rows() == 1 && job.scale.column_shift;
}

// The region is what one scale covers, or several short blocks of a row.
void quantize_region(const Quantize& job, const Region& region) {
  if (has_short_blocks(job)) {
    region.read(job, [&](int64_t row, int64_t column, int count, const float* values) {
      for (int first = 0, block = job.block_columns(); first < count; first += block) {
        const uint32_t amax = amax_bits(values + first, lesser(block, count - first));
        job.store_scale(job.scale.address(region.batch, row, column + first), job.scale_for(amax));
      }
    });
  } else {
    job.store_scale(job.scale.address(region.batch, region.row, region.column),
                    job.scale_for(amax_bits(job, region)));
  }
  convert(job, region);
}

}  // namespace

const char* cast(const Cast& job, const Context& context) {
  return for_each_region(job, context, 1, kTaskColumns,
                         [&](const Region& region) { convert(job, region); });
}

const char* quantize(const Quantize& job, const Context& context) {
  if (job.scaling == Scaling::tensor) {
    std::atomic<uint32_t> amax = 0;
    const char* error = for_each_region(job, context, 1, kTaskColumns, [&](const Region& region) {
      const uint32_t own = amax_bits(job, region);
      for (uint32_t seen = amax; seen < own && !amax.compare_exchange_weak(seen, own);) continue;
    });
    job.store_scale(job.scale.data, job.scale_for(amax));
    return error ? error : cast(job, context);
  }
  const int64_t columns = has_short_blocks(job) ? kShortBlockColumns : job.block_columns();
  return for_each_region(job, context, job.block_rows(), columns,
                         [&](const Region& region) { quantize_region(job, region); });
}

void quantize_row(const Quantize& job, BatchIndex batch, int64_t row) {
  quantize_region(job, {batch, row, row + 1, 0, job.columns});
}

}  // namespace fp8::cpu
