// norm_quantize for any length, layout and types. It reads the row again for each reduction, and
// those reads come from the cache.
#pragma once

#include "hip/cast/norm_base.h"

namespace fp8 {

template <class Arch>
struct MultiPassNormKernel : NormKernelBase<Arch> {
  using Base = NormKernelBase<Arch>;
  static constexpr int kResident = 2;

  // A thread's place in the row. Past the end, `count` is 0 and loads give zeros.
  struct Cursor {
    const CastTile& tile;
    int64_t column;
    int count;
    bool aligned;

    FP8_DEVICE char* address_in(const Matrix& matrix) const {
      return matrix.address(tile.batch, tile.row, column);
    }

    FP8_DEVICE FloatX8 load(const Matrix& matrix) const {
      return count ? load_wide(matrix, address_in(matrix), aligned, count) : FloatX8{};
    }

    FP8_DEVICE FloatX8 load_centered(const Matrix& matrix, float mean) const {
      FloatX8 x = load(matrix);
      x.for_each([&](float& value, int i) { value -= i < count ? mean : 0; });
      return x;
    }
  };

  // Every thread of a block takes as many steps, so that `body` may shuffle.
  template <class Body>
  static FP8_DEVICE void for_each_vector(const NormArguments& arguments, const CastTile& tile,
                                         Body body) {
    const ThreadGroups& groups = arguments.grid.groups;
    const int64_t columns = arguments.job.columns;
#pragma unroll 1
    for (int64_t first = 0; first < columns; first += groups.size * kVectorWidth) {
      const int64_t column = first + groups.rank() * kVectorWidth;
      const int count =
          tile.rows && column < columns ? lesser<int64_t>(columns - column, kVectorWidth) : 0;
      body(Cursor{tile, column, count, arguments.aligned});
    }
  }

  static FP8_DEVICE void add_residual(const NormQuantize& job, const Cursor& at) {
    if (!at.count) return;
    FloatX8 h = at.load(job.in) + at.load(job.residual);
    char* out = at.address_in(job.new_residual);
    if (at.aligned) return store_wide(out, h, job.in.type);
    h.for_each([&](float value, int i) {
      if (i < at.count) store_value(out, i, job.in.type, value, false);
    });
  }

  static FP8_DEVICE void run(const NormArguments& arguments) {
    const NormQuantize& job = arguments.job;
    const CastTile tile = arguments.grid.locate(job, arguments.grid.groups.index());
    const auto pass = [&](auto body) { for_each_vector(arguments, tile, body); };
    wait_for_previous_kernel();
    launch_dependents();

    // A thread reads back only what it wrote itself, so no barrier is needed.
    if (job.residual.data) pass([&](const Cursor& at) { add_residual(job, at); });
    const Matrix& h = job.residual.data ? job.new_residual : job.in;

    float mean = 0, squares = 0;
    if (job.norm == Norm::layer) {
      float sum = 0;
      pass([&](const Cursor& at) { sum += at.load(h).sum(); });
      mean = Base::mean_of(arguments, sum);
    }
    pass([&](const Cursor& at) { squares += at.load_centered(h, mean).sum_of_squares(); });
    const FloatX8 inverse_rms = Base::inverse_rms_of(arguments, squares);

    const auto normalized = [&](const Cursor& at) {
      const FloatX8 y = at.load_centered(h, mean) * inverse_rms * at.load(job.weight);
      return job.bias.data ? y + at.load(job.bias) : y;
    };
    const bool per_row = job.scaling == Scaling::row;
    uint32_t amax = 0;
    if (per_row) {
      pass([&](const Cursor& at) { amax = greater(amax, normalized(at).amax_bits()); });
      amax = group_max<Arch>(amax, arguments.grid.groups.size, Base::kAmaxSlot);
    }
    pass([&](const Cursor& at) {
      const FloatX8 y = normalized(at);
      const int block = 1 << job.scale.column_shift;
      if (!per_row) amax = group_max<Arch>(y.amax_bits(), block / kVectorWidth);
      if (!at.count) return;
      const bool stores = (per_row ? at.column : at.column & (block - 1)) == 0;
      const Divisor divisor = Base::derive_scale(job, amax, stores, at.address_in(job.scale));
      const Vec64 codes = Base::is_usual(job, divisor) ? Base::encode_usual(job, y, divisor)
                                                       : Base::encode_any(job, y, divisor);
      char* out = at.address_in(job.out);
      if (at.aligned) {
        *reinterpret_cast<Vec64*>(out) = codes;
      } else {
#pragma unroll 1
        for (int i = 0; i < at.count; ++i) out[i] = bit_cast<uint64_t>(codes) >> 8 * i;
      }
    });
  }
};

}  // namespace fp8
