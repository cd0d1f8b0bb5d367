// norm_quantize for an aligned row that fits in registers, so that it is read once.
#pragma once

#include "hip/cast/norm_base.h"

namespace fp8 {

// Four neighbouring lanes hold 128 columns, and their i-th vectors are an MX block. So one layout
// serves every scaling, and a block's maximum takes two shuffles.
constexpr int kBlockLanes = kMxBlock / kVectorWidth;
static_assert(kVectorsPerThread * kMxBlock == kScaleBlock && kBlockLanes == kVectorsPerThread);

// kWeight is the type of the bias too.
template <class Arch, Type kFrom, Type kWeight>
struct NormKernel : NormKernelBase<Arch> {
  using Base = NormKernelBase<Arch>;
  static constexpr int kBytes = size_of(kFrom);
  static constexpr int kResident = is_half(kFrom) && is_half(kWeight) ? 2 : 1;

  // A thread's part of the row. Vectors past the end stay zeros, which change no sum or maximum.
  struct RowSlice {
    uint32_t row;  // The outputs are contiguous, so this counts through all matrices.
    int column, left;
    FloatX8 vectors[kVectorsPerThread];

    FP8_DEVICE bool has(int i) const { return i * kMxBlock < left; }

    template <Type kType>
    FP8_DEVICE ThreadVectors<WideX8<kType>> load(const char* row_start) const {
      ThreadVectors<WideX8<kType>> loaded;
      loaded.load(row_start + column * size_of(kType), left, kMxBlock, kMxBlock);
      return loaded;
    }

    FP8_DEVICE char* address_in(const Matrix& output, uint32_t columns, int bytes) const {
      return static_cast<char*>(output.data) + (uint64_t(row) * columns + column) * bytes;
    }

    template <class Body>
    FP8_DEVICE void for_each(Body body) {
#pragma unroll
      for (int i = 0; i < kVectorsPerThread; ++i) body(vectors[i], i);
    }
  };

  // A group has no load in flight while it reduces, so it keeps memory busy with a later row.
  static FP8_DEVICE void prefetch(const NormArguments& arguments, const CastTile& tile,
                                  const char* in_row) {
    const NormQuantize& job = arguments.job;
    if (arguments.grid.groups.index() == 0)
      prefetch_to_cache(job.weight.data, job.columns * size_of(kWeight));
    const int ahead = arguments.prefetch_rows;
    if (ahead && tile.rows && tile.row + ahead < job.rows) {
      prefetch_to_cache(in_row + ahead * job.in.row_stride * kBytes, job.columns * kBytes);
    }
  }

  static FP8_DEVICE void read(const NormQuantize& job, const char* in_row, const char* residual_row,
                              RowSlice& slice) {
    if (!job.residual.data) {
      const auto in = slice.template load<kFrom>(in_row);
      return slice.for_each([&](FloatX8& x, int i) { x = in.vectors[i].values(); });
    }
    const auto in = slice.template load<kFrom>(in_row);
    const auto residual = slice.template load<kFrom>(residual_row);
    char* out = slice.address_in(job.new_residual, job.columns, kBytes);
    slice.for_each([&](FloatX8& x, int i) {
      const auto sum = WideX8<kFrom>::from(in.vectors[i].values() + residual.vectors[i].values());
      if (slice.has(i)) sum.store(out + i * kMxBlock * kBytes);
      x = sum.values();
    });
  }

  static FP8_DEVICE void normalize(const NormArguments& arguments, RowSlice& slice) {
    const NormQuantize& job = arguments.job;
    // The weights are loaded first, so that the reductions hide their latency.
    const auto weight = slice.template load<kWeight>(static_cast<char*>(job.weight.data));
    if (job.norm == Norm::layer) {
      float sum = 0;
      slice.for_each([&](FloatX8& x, int) { sum += x.sum(); });
      const float mean = Base::mean_of(arguments, sum);
      slice.for_each([&](FloatX8& x, int i) { x = x + FloatX8::all(slice.has(i) ? -mean : 0); });
    }
    float squares = 0;
    slice.for_each([&](FloatX8& x, int) { squares += x.sum_of_squares(); });
    const FloatX8 inverse_rms = Base::inverse_rms_of(arguments, squares);
    slice.for_each([&](FloatX8& x, int i) { x = x * inverse_rms * weight.vectors[i].values(); });
    if (!job.bias.data) return;
    const auto bias = slice.template load<kWeight>(static_cast<char*>(job.bias.data));
    slice.for_each([&](FloatX8& x, int i) { x = x + bias.vectors[i].values(); });
  }

  // Stores the scales, and gives each vector its divisor.
  static FP8_DEVICE void derive_scales(const NormQuantize& job, const ThreadGroups& groups,
                                       RowSlice& slice, Divisor (&divisors)[kVectorsPerThread]) {
    const uint32_t columns = job.columns, block = uint32_t(slice.column) / kScaleBlock;
    const int lane = threadIdx.x % kBlockLanes;
    char* scales = static_cast<char*>(job.scale.data);
    uint32_t amax = 0;
    if (job.scaling == Scaling::mx) {
      // Lane i derives the scale of block i for all four, which saves three divisions in four.
      slice.for_each([&](FloatX8& y, int i) {
        const uint32_t of_block = group_max<Arch>(y.amax_bits(), kBlockLanes);
        if (lane == i) amax = of_block;
      });
      const uint64_t index =
          uint64_t(slice.row) * ceil_div(columns, kMxBlock) + (block * kBlockLanes + lane);
      const int first_lanes_left = slice.left + lane * kVectorWidth;
      const bool stores = lane * kMxBlock < first_lanes_left;
      const Divisor own = Base::derive_scale(job, amax, stores, scales + index);
      slice.for_each([&](FloatX8&, int i) { divisors[i] = shuffled(own, lane ^ i); });
      return;
    }
    const bool per_row = job.scaling == Scaling::row;
    slice.for_each([&](FloatX8& y, int) { amax = greater(amax, y.amax_bits()); });
    amax = group_max<Arch>(amax, per_row ? groups.size : kBlockLanes, Base::kAmaxSlot);
    const uint32_t scales_per_row = per_row ? 1 : ceil_div(columns, kScaleBlock);
    const uint64_t index = uint64_t(slice.row) * scales_per_row + block;
    const bool stores = (per_row ? slice.column : lane) == 0 && slice.has(0);
    const Divisor divisor = Base::derive_scale(job, amax, stores, scales + index * sizeof(float));
    slice.for_each([&](FloatX8&, int i) { divisors[i] = divisor; });
  }

  static FP8_DEVICE void write(const NormQuantize& job, RowSlice& slice,
                               const Divisor (&divisors)[kVectorsPerThread]) {
    char* out = slice.address_in(job.out, job.columns, 1);
    const auto store_all = [&](auto encode) {
      slice.for_each([&](FloatX8& y, int i) {
        if (slice.has(i)) *reinterpret_cast<Vec64*>(out + i * kMxBlock) = encode(y, divisors[i]);
      });
    };
    bool is_usual = true;
    slice.for_each([&](FloatX8&, int i) { is_usual &= Base::is_usual(job, divisors[i]); });
    if (is_usual) [[likely]] {
      store_all([&](FloatX8 y, Divisor divisor) { return Base::encode_usual(job, y, divisor); });
    } else {
      store_all([&](FloatX8 y, Divisor divisor) { return Base::encode_any(job, y, divisor); });
    }
  }

  static FP8_DEVICE void run(const NormArguments& arguments) {
    const NormQuantize& job = arguments.job;
    const ThreadGroups& groups = arguments.grid.groups;
    const CastTile tile = arguments.grid.locate(job, groups.index());
    const uint32_t rank = groups.rank();
    const int column = rank / kBlockLanes * kScaleBlock + rank % kBlockLanes * kVectorWidth;
    const bool has_row = groups.index() < arguments.grid.count;
    RowSlice slice = {groups.index(), column, has_row ? int(job.columns) - column : 0};
    const char* in_row = first_vector<kBytes>(job.in, tile, {tile.row});
    const char* residual_row =
        job.residual.data ? first_vector<kBytes>(job.residual, tile, {tile.row}) : nullptr;
    if (rank == 0) prefetch(arguments, tile, in_row);
    launch_dependents();  // Early, as in NarrowKernel.
    wait_for_previous_kernel();

    read(job, in_row, residual_row, slice);
    normalize(arguments, slice);
    Divisor divisors[kVectorsPerThread];
    derive_scales(job, groups, slice, divisors);
    write(job, slice, divisors);
  }
};

}  // namespace fp8
