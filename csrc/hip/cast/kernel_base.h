// What the cast kernels share: their arguments, a thread's vectors, a tile's scale and the scalar
// fallback.
#pragma once

#include "hip/cast/grid.h"
#include "hip/cast/prefetch.h"

namespace fp8 {

enum class ScaleSource : uint8_t {
  given,   // A cast reads its scale.
  tile,    // The thread group derives it from its own tile, in one pass.
  maxima,  // It covers more than a block can hold, so a first pass has gathered maxima.
};

struct CastArguments {
  Quantize job;
  CastGrid grid;
  ScaleSource source;
  uint32_t* maxima;  // Each block of the first pass writes the largest magnitude that it saw.
  int maxima_count;
  WeightPrefetch prefetch;  // Only NarrowKernel runs it.
};

// The vectors that a thread holds at once. Those past the end are zeros, which change no maximum.
template <class Loaded>
struct ThreadVectors {
  Loaded vectors[kVectorsPerThread];

  // The vectors are `stride` apart as `left` counts, and `step` elements apart in memory.
  FP8_DEVICE void load(const char* first, int left, int stride, int64_t step) {
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) {
      vectors[i] = {};
      if (i * stride < left) vectors[i] = Loaded::load(first + i * step * Loaded::kElementBytes);
    }
  }
  FP8_DEVICE void load(const CastGrid& grid, const char* first, int left) {
    load(first, left, grid.stride, grid.in_step);
  }

  FP8_DEVICE uint32_t amax_bits() const {
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) largest = vectors[i].update_max(largest);
    return Loaded::amax_bits(largest);
  }

  template <class Arch, Type kTo, bool kStochastic>
  FP8_DEVICE void store(const Cast& job, const CastGrid& grid, const Divisor& divisor, char* first,
                        int left) const {
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) {
      if (i * grid.stride >= left) break;
      store_narrowed<Arch, kTo, kStochastic>(job, vectors[i].values(), divisor,
                                             first + i * grid.out_step);
    }
  }
};

template <class Family>
struct CastKernel {
  using Arch = Family;
  using Arguments = CastArguments;
  static constexpr int kThreads = kMaxGroupSize, kResident = 1;
  static constexpr int kSharedBytes = kReductionBytes<Arch>;

  // Every thread reads a given scale, but one writes a derived one. The others get null.
  static FP8_DEVICE void* scale_address(const Arguments& arguments, const CastTile& tile) {
    const CastGrid& grid = arguments.grid;
    const bool writes = grid.groups.rank() == 0 &&
                        (arguments.source == ScaleSource::tile || grid.groups.index() == 0);
    const bool uses =
        arguments.job.scale.data && tile.rows && (arguments.source == ScaleSource::given || writes);
    return uses ? arguments.job.scale.address(tile.batch, tile.row, tile.column) : nullptr;
  }

  // Reduces each thread's largest magnitude to its group's, and stores the scale for it.
  static FP8_DEVICE float derive_scale(const Arguments& arguments, void* address, uint32_t& amax) {
    const CastGrid& grid = arguments.grid;
    int group_size = grid.groups.size;
    if (arguments.source == ScaleSource::maxima) {
      group_size = grid.groups.threads();
#pragma unroll 1
      for (int i = threadIdx.x; i < arguments.maxima_count; i += group_size) {
        amax = greater(amax, arguments.maxima[i]);
      }
    }
    amax = group_max<Arch>(amax, group_size);
    const float scale = arguments.job.scale_for(amax);
    if (address) arguments.job.store_scale(address, scale);
    return scale;
  }

  // The vector path is not exact for NaN or extreme values, so those go element by element.
  static FP8_DEVICE void convert_by_element(const Arguments& arguments, uint32_t index,
                                            float scale) {
    const CastGrid& grid = arguments.grid;
    const CastTile tile = grid.locate(arguments.job, opaque(index));
#pragma unroll 1
    for (ThreadSlice slice = grid.slice(tile); slice.left > 0; slice.left -= grid.stride) {
#pragma unroll 1
      for (int i = 0; i < kVectorWidth; ++i)
        arguments.job.convert(tile.batch, slice.row, slice.column + i, scale);
      slice.row += grid.tile_rows == 1 ? 0 : grid.stride;
      slice.column += grid.tile_rows == 1 ? grid.stride : 0;
    }
  }
};

}  // namespace fp8
