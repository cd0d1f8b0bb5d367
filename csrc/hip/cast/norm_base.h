// What the kernels behind norm_quantize share. A thread group takes a whole row, because every
// result depends on all of it.
#pragma once

#include "hip/cast/kernel_base.h"

namespace fp8 {

struct NormArguments {
  NormQuantize job;
  CastGrid grid;      // A tile is a row.
  Divisor columns;    // The host finds the reciprocal, which saves the kernels a division.
  int prefetch_rows;  // A row's group prefetches the row that is this many further on.
  bool aligned;       // Every matrix consists of whole, aligned vectors.
};

template <class Family>
struct NormKernelBase {
  using Arch = Family;
  using Arguments = NormArguments;
  // Each reduction has shared memory of its own, which saves the barriers between them.
  enum Slot { kMeanSlot, kSquaresSlot, kAmaxSlot, kSlots };
  static constexpr int kThreads = kMaxGroupSize, kSharedBytes = kSlots * kReductionBytes<Arch>;

  // The division is correctly rounded, so that a row of equal values can become exact zeros.
  static FP8_DEVICE float mean_of(const Arguments& arguments, float own_sum) {
    return arguments.columns.divide(
        group_sum<Arch>(own_sum, arguments.grid.groups.size, kMeanSlot));
  }

  static FP8_DEVICE FloatX8 inverse_rms_of(const Arguments& arguments, float own_squares) {
    const float squares = group_sum<Arch>(own_squares, arguments.grid.groups.size, kSquaresSlot);
    return FloatX8::all(
        reciprocal_sqrt(squares * arguments.columns.reciprocal + arguments.job.eps));
  }

  // Derives the scale for a block's largest magnitude, and stores it if `stores`.
  static FP8_DEVICE Divisor derive_scale(const NormQuantize& job, uint32_t amax, bool stores,
                                         char* address) {
    const float scale = job.scale_for(amax);
    if (stores) job.store_scale(address, scale);
    return Divisor(amax ? scale : 1);  // Blocks of zeros stay on the usual path.
  }

  // The card's instruction serves its own e4m3, and neither NaN nor an extreme scale.
  static FP8_DEVICE bool is_usual(const NormQuantize& job, const Divisor& divisor) {
    return Arch::kE4m3 != kAnyType && job.out.type == Arch::kE4m3 && divisor.is_in_range();
  }

  static FP8_DEVICE Vec64 encode_usual(const NormQuantize& job, const FloatX8& y,
                                       const Divisor& divisor) {
    return narrow<Arch, Arch::kE4m3, false>(job, y, divisor, nullptr);
  }

  // A power of two on both sides brings an extreme scale into range, and changes no quotient.
  static FP8_DEVICE Vec64 encode_any(const NormQuantize& job, FloatX8 y, Divisor divisor) {
    if (!divisor.is_in_range()) {
      const bool is_small = divisor.divisor < 1;
      const float factor = is_small ? 0x1p66f : 0x1p-66f, inverse = is_small ? 0x1p-66f : 0x1p66f;
      y = y * FloatX8::all(factor);
      divisor.divisor *= factor, divisor.reciprocal *= inverse;
    }
    return narrow<Arch, kAnyType, false>(job, y, divisor, nullptr);
  }
};

}  // namespace fp8
