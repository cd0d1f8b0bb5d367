// The kernels behind cast and quantize. Aligned, finite octets take vector paths, and all else the
// definition in core/conversion.h, with the same results.
#pragma once

#include "hip/cast/cast_base.h"

namespace fp8 {

// A thread's next kThreadOctets octets. Those that do not exist are zeros.
template <class Loaded>
struct Round {
  Loaded octets[kThreadOctets];

  FP8_DEVICE void load(const PatchGrid& grid, const char* first, int left) {
#pragma unroll
    for (int i = 0; i < kThreadOctets; ++i) {
      octets[i] = {};
      if (i * grid.stride < left)
        octets[i] = Loaded::load(first + i * grid.in_step * Loaded::kElementBytes);
    }
  }

  FP8_DEVICE uint32_t amax_bits() const {
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < kThreadOctets; ++i) largest = octets[i].raise(largest);
    return Loaded::amax_bits(largest);
  }

  template <class Arch, Type kTo, bool kStochastic>
  FP8_DEVICE void store(const Cast& job, const PatchGrid& grid, const Divisor& divisor, char* first,
                        int left) const {
#pragma unroll
    for (int i = 0; i < kThreadOctets; ++i) {
      if (i * grid.stride >= left) break;
      store_narrowed<Arch, kTo, kStochastic>(job, octets[i].values(), divisor,
                                             first + i * grid.out_step);
    }
  }
};

// From a wide type to FP8. A team holds its patch in registers while it agrees on the scale.
template <class Arch, Type kFrom, Type kTo, bool kStochastic>
struct NarrowKernel : CastKernel<Arch> {
  // Blocks take turns at loading, so the leanest form is held to fewer registers.
  static constexpr int kResident = kTo != kAnyType && !kStochastic && is_half(kFrom) ? 3 : 1;

  static FP8_DEVICE void run(const CastArguments& arguments) {
    const Quantize& job = arguments.job;
    const PatchGrid& grid = arguments.grid;
    const Patch patch = grid.locate(job, grid.own_patch());
    const Walk walk = grid.walk(patch);
    const char* in = first_octet<size_of(kFrom)>(job.in, patch, walk);
    char* out = first_octet<1>(job.out, patch, walk);
    void* scale_at = NarrowKernel::scale_address(arguments, patch);
    wait_for_previous_kernel();
    launch_dependents();

    Round<Octet<kFrom>> round;
    round.load(grid, in, walk.left);
    float scale = arguments.source == ScaleSource::given && scale_at
                      ? load_factor(scale_at, 0, job.scale.type)
                      : 1;
    uint32_t amax = round.amax_bits();
    // The rest of a row too long for the registers is read twice, the second time from the cache.
    const int span = kThreadOctets * grid.stride;
#pragma unroll 1
    for (int done = span; done < walk.left; done += grid.stride) {
      amax = greater(amax, Octet<kFrom>::load(in + int64_t(done) * size_of(kFrom)).amax_bits());
    }
    if (arguments.source != ScaleSource::given) {
      scale = NarrowKernel::derive_scale(arguments, scale_at, amax);
      if (amax == 0) scale = 1;  // Rows of padding stay on the vector path.
    }

    const Divisor divisor(scale);
    if (!divisor.is_exact_up_to(amax))
      return NarrowKernel::convert_slowly(arguments, grid.own_patch(), scale);
#pragma unroll 1
    for (int done = 0;;) {
      round.template store<Arch, kTo, kStochastic>(job, grid, divisor, out + done,
                                                   walk.left - done);
      if ((done += span) >= walk.left) return;
      round.load(grid, in + int64_t(done) * size_of(kFrom), walk.left - done);
    }
  }
};

// From FP8 to any type.
template <class Arch>
struct WidenKernel : CastKernel<Arch> {
  static constexpr int kThreads = kSmallBlock, kResident = 4;

  static FP8_DEVICE void run(const CastArguments& arguments) {
    const Cast& job = arguments.job;
    const PatchGrid& grid = arguments.grid;
    const Patch patch = grid.locate(job, grid.own_patch());
    const Walk walk = grid.walk(patch);
    if (walk.left <= 0) return;
    char* out = job.out.address(patch.batch, walk.row, walk.column);
    wait_for_previous_kernel();
    launch_dependents();

    Round<CodeOctet> round;
    round.load(grid, first_octet<1>(job.in, patch, walk), walk.left);
    const float scale = job.scale.factor(patch.batch, patch.row, patch.column, 1);
#pragma unroll 1
    for (int left = walk.left; left > 0;
         left -= grid.stride, out += grid.out_step * size_of(job.out.type)) {
      const Octet<Type::fp32> octet = round.octets[0].template decode<Arch>(job.in.type);
      if (octet.amax_bits() >= kInfinityBits)
        return WidenKernel::convert_slowly(arguments, grid.own_patch(), scale);
      store_widened<Arch>(job, octet.values(), scale, out);
#pragma unroll
      for (int i = 1; i < kThreadOctets; ++i) round.octets[i - 1] = round.octets[i];
    }
  }
};

template <class Arch>
struct ElementKernel : CastKernel<Arch> {
  static FP8_DEVICE uint32_t amax_bits(const CastArguments& arguments, const Patch& patch) {
    const Matrix& in = arguments.job.in;
    uint32_t amax = 0;
    arguments.grid.for_each_element(patch, [&](int64_t row, int64_t column) {
      amax = greater(amax, bits_of(in.factor(patch.batch, row, column, 0)) & kMagnitudeMask);
    });
    return amax;
  }

  static FP8_DEVICE void run(const CastArguments& arguments) {
    const Quantize& job = arguments.job;
    const Patch patch = arguments.grid.locate(job, arguments.grid.own_patch());
    wait_for_previous_kernel();
    launch_dependents();
    const bool given = arguments.source == ScaleSource::given;
    uint32_t amax = arguments.source == ScaleSource::patch ? amax_bits(arguments, patch) : 0;
    const float scale = given
                            ? 1
                            : ElementKernel::derive_scale(
                                  arguments, ElementKernel::scale_address(arguments, patch), amax);
    arguments.grid.for_each_element(patch, [&](int64_t row, int64_t column) {
      job.convert(patch.batch, row, column,
                  given ? job.scale.factor(patch.batch, row, column, 1) : scale);
    });
  }
};

// The first pass for a scale of the whole tensor. With kAnyType, it reads element by element.
template <class Arch, Type kFrom>
struct AmaxKernel : CastKernel<Arch> {
  static constexpr int kThreads = kSmallBlock, kResident = 4;

  static FP8_DEVICE void run(const CastArguments& arguments) {
    wait_for_previous_kernel();
    launch_dependents();
    const PatchGrid& grid = arguments.grid;
    uint32_t amax = 0;
    for (uint64_t index = grid.own_patch(); index < grid.count; index += gridDim.x * grid.teams) {
      const Patch patch = grid.locate(arguments.job, index);
      if constexpr (kFrom == kAnyType) {
        amax = greater(amax, ElementKernel<Arch>::amax_bits(arguments, patch));
      } else {
        const Walk walk = grid.walk(patch);
        Round<Octet<kFrom>> round;
        round.load(grid, first_octet<size_of(kFrom)>(arguments.job.in, patch, walk), walk.left);
        amax = greater(amax, round.amax_bits());
      }
    }
    amax = AmaxKernel::team_max(amax, grid.threads());
    if (threadIdx.x == 0) arguments.maxima[blockIdx.x] = amax;
  }
};

// Both passes in one launch, where blocks can wait for each other.
template <class Arch, Type kFrom>
struct TensorKernel : AmaxKernel<Arch, kFrom> {
  static constexpr bool kCooperates = true;

  static FP8_DEVICE void run(const CastArguments& arguments) {
    const Quantize& job = arguments.job;
    const PatchGrid& grid = arguments.grid;
    AmaxKernel<Arch, kFrom>::run(arguments);
    grid_barrier();
    uint32_t amax = 0;
    const float scale = TensorKernel::derive_scale(
        arguments, blockIdx.x + threadIdx.x == 0 ? job.scale.data : nullptr, amax);
    const Divisor divisor(scale);
    for (uint64_t index = grid.own_patch(); index < grid.count; index += gridDim.x * grid.teams) {
      if (!divisor.is_exact_up_to(amax)) {
        TensorKernel::convert_slowly(arguments, index, scale);
        continue;
      }
      const Patch patch = grid.locate(job, index);
      const Walk walk = grid.walk(patch);
      Round<Octet<kFrom>> round;
      round.load(grid, first_octet<size_of(kFrom)>(job.in, patch, walk), walk.left);
      round.template store<Arch, Arch::kE4m3, false>(
          job, grid, divisor, first_octet<1>(job.out, patch, walk), walk.left);
    }
  }
};

}  // namespace fp8
