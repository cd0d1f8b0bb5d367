// The kernels behind cast and quantize. Aligned, finite data moves as vectors. All else goes
// through the scalar definition in core/conversion.h, which gives the same bits.
#pragma once

#include "hip/arch/grid_barrier.h"
#include "hip/cast/kernel_base.h"

namespace fp8 {

// Casts a wide type to FP8. A tile stays in registers while its scale is found, so it is read once.
template <class Arch, Type kFrom, Type kTo, bool kStochastic>
struct NarrowKernel : CastKernel<Arch> {
  // More resident blocks keep more loads in flight, so the leanest form gets fewer registers.
  static constexpr int kResident = kTo != kAnyType && !kStochastic && is_half(kFrom) ? 3 : 1;

  static FP8_DEVICE void run(const CastArguments& arguments) {
    launch_dependents();  // Early, as a product takes longer to start than a few rows take here.
    if (arguments.prefetch.run<Arch>(arguments.grid.groups.threads())) return;
    const Quantize& job = arguments.job;
    const CastGrid& grid = arguments.grid;
    const CastTile tile = grid.locate(job, grid.groups.index());
    const ThreadSlice slice = grid.slice(tile);
    const char* in = first_vector<size_of(kFrom)>(job.in, tile, slice);
    char* out = first_vector<1>(job.out, tile, slice);
    void* scale_at = NarrowKernel::scale_address(arguments, tile);
    wait_for_previous_kernel();

    ThreadVectors<WideX8<kFrom>> held;
    held.load(grid, in, slice.left);
    float scale = arguments.source == ScaleSource::given && scale_at
                      ? load_factor(scale_at, 0, job.scale.type)
                      : 1;
    uint32_t amax = held.amax_bits();
    // The rest of a row too long for the registers is read twice, the second time from the cache.
    const int span = kVectorsPerThread * grid.stride;
#pragma unroll 1
    for (int done = span; done < slice.left; done += grid.stride) {
      amax = greater(amax, WideX8<kFrom>::load(in + int64_t(done) * size_of(kFrom)).amax_bits());
    }
    if (arguments.source != ScaleSource::given) {
      scale = NarrowKernel::derive_scale(arguments, scale_at, amax);
      if (amax == 0) scale = 1;  // Rows of padding stay on the vector path.
    }

    const Divisor divisor(scale);
    if (!divisor.is_exact_up_to(amax))
      return NarrowKernel::convert_by_element(arguments, grid.groups.index(), scale);
#pragma unroll 1
    for (int done = 0;;) {
      held.template store<Arch, kTo, kStochastic>(job, grid, divisor, out + done,
                                                  slice.left - done);
      if ((done += span) >= slice.left) return;
      held.load(grid, in + int64_t(done) * size_of(kFrom), slice.left - done);
    }
  }
};

// Casts FP8 to any type.
template <class Arch>
struct WidenKernel : CastKernel<Arch> {
  static constexpr int kThreads = kSmallBlock, kResident = 4;

  static FP8_DEVICE void run(const CastArguments& arguments) {
    const Cast& job = arguments.job;
    const CastGrid& grid = arguments.grid;
    const CastTile tile = grid.locate(job, grid.groups.index());
    const ThreadSlice slice = grid.slice(tile);
    if (slice.left <= 0) return;
    char* out = job.out.address(tile.batch, slice.row, slice.column);
    wait_for_previous_kernel();
    launch_dependents();

    ThreadVectors<Fp8X8> held;
    held.load(grid, first_vector<1>(job.in, tile, slice), slice.left);
    const float scale = job.scale.factor(tile.batch, tile.row, tile.column, 1);
#pragma unroll 1
    for (int left = slice.left; left > 0;
         left -= grid.stride, out += grid.out_step * size_of(job.out.type)) {
      const WideX8<Type::fp32> decoded = held.vectors[0].template decode<Arch>(job.in.type);
      if (decoded.amax_bits() >= kInfinityBits)
        return WidenKernel::convert_by_element(arguments, grid.groups.index(), scale);
      store_widened<Arch>(job, decoded.values(), scale, out);
      shift_down(held.vectors);
    }
  }
};

// Takes any layout and any types, because it moves one element at a time.
template <class Arch>
struct ElementKernel : CastKernel<Arch> {
  static FP8_DEVICE uint32_t amax_bits(const CastArguments& arguments, const CastTile& tile) {
    const Matrix& in = arguments.job.in;
    uint32_t amax = 0;
    arguments.grid.for_each_element(tile, [&](int64_t row, int64_t column) {
      amax = greater(amax, bits_of(in.factor(tile.batch, row, column, 0)) & kMagnitudeMask);
    });
    return amax;
  }

  static FP8_DEVICE void run(const CastArguments& arguments) {
    const Quantize& job = arguments.job;
    const CastTile tile = arguments.grid.locate(job, arguments.grid.groups.index());
    wait_for_previous_kernel();
    launch_dependents();
    const bool given = arguments.source == ScaleSource::given;
    uint32_t amax = arguments.source == ScaleSource::tile ? amax_bits(arguments, tile) : 0;
    const float scale = given ? 1
                              : ElementKernel::derive_scale(
                                    arguments, ElementKernel::scale_address(arguments, tile), amax);
    arguments.grid.for_each_element(tile, [&](int64_t row, int64_t column) {
      job.convert(tile.batch, row, column,
                  given ? job.scale.factor(tile.batch, row, column, 1) : scale);
    });
  }
};

// Gathers the maxima for a scale of the whole tensor. With kAnyType, it reads element by element.
template <class Arch, Type kFrom>
struct AmaxKernel : CastKernel<Arch> {
  static constexpr int kThreads = kSmallBlock, kResident = 4;

  static FP8_DEVICE void run(const CastArguments& arguments) {
    wait_for_previous_kernel();
    launch_dependents();
    const CastGrid& grid = arguments.grid;
    uint32_t amax = 0;
    for (uint64_t index = grid.groups.index(); index < grid.count;
         index += gridDim.x * grid.groups.per_block) {
      const CastTile tile = grid.locate(arguments.job, index);
      if constexpr (kFrom == kAnyType) {
        amax = greater(amax, ElementKernel<Arch>::amax_bits(arguments, tile));
      } else {
        const ThreadSlice slice = grid.slice(tile);
        ThreadVectors<WideX8<kFrom>> held;
        held.load(grid, first_vector<size_of(kFrom)>(arguments.job.in, tile, slice), slice.left);
        amax = greater(amax, held.amax_bits());
      }
    }
    amax = group_max<Arch>(amax, grid.groups.threads());
    if (threadIdx.x == 0) arguments.maxima[blockIdx.x] = amax;
  }
};

// Runs both passes with a grid barrier between them, which saves a launch.
template <class Arch, Type kFrom>
struct TensorKernel : AmaxKernel<Arch, kFrom> {
  static constexpr bool kCooperates = true;

  static FP8_DEVICE void run(const CastArguments& arguments) {
    const Quantize& job = arguments.job;
    const CastGrid& grid = arguments.grid;
    AmaxKernel<Arch, kFrom>::run(arguments);
    grid_barrier();
    uint32_t amax = 0;
    const float scale = TensorKernel::derive_scale(
        arguments, blockIdx.x + threadIdx.x == 0 ? job.scale.data : nullptr, amax);
    const Divisor divisor(scale);
    for (uint64_t index = grid.groups.index(); index < grid.count;
         index += gridDim.x * grid.groups.per_block) {
      if (!divisor.is_exact_up_to(amax)) {
        TensorKernel::convert_by_element(arguments, index, scale);
        continue;
      }
      const CastTile tile = grid.locate(job, index);
      const ThreadSlice slice = grid.slice(tile);
      ThreadVectors<WideX8<kFrom>> held;
      held.load(grid, first_vector<size_of(kFrom)>(job.in, tile, slice), slice.left);
      held.template store<Arch, Arch::kE4m3, false>(
          job, grid, divisor, first_vector<1>(job.out, tile, slice), slice.left);
    }
  }
};

}  // namespace fp8
