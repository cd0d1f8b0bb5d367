// Chooses and starts the kernels for a cast, a quantisation or a norm.
#pragma once

#include <algorithm>

#include "hip/cast/cast_kernels.h"
#include "hip/cast/multi_pass_norm_kernel.h"
#include "hip/cast/norm_kernel.h"
#include "hip/cast/transposing_kernel.h"

namespace fp8 {

template <class Arch>
const char* start_conversion(CastArguments arguments, const Context& context) {
  const Cast& job = arguments.job;
  const auto start = [&]<class K>() {
    const uint32_t blocks = arguments.grid.blocks() + arguments.prefetch.blocks();
    return launch<K>(arguments, blocks, context, arguments.grid.groups.threads());
  };
  if (!is_vectorizable(job, arguments.grid) || (is_fp8(job.in.type) && job.seed)) {
    return start.template operator()<ElementKernel<Arch>>();
  }
  if (is_fp8(job.in.type)) return start.template operator()<WidenKernel<Arch>>();
  arguments.prefetch = WeightPrefetch(arguments.job.next_weight, arguments.grid.blocks());
  return with_wide_type(job.in.type, [&]<Type kFrom>() {
    const auto start_to = [&]<Type kTo>() {
      // Without the instruction, stochastic rounding is the same for every type.
      constexpr Type kRandomTo = Arch::kRoundsStochastically ? kTo : kAnyType;
      return job.seed ? start.template operator()<NarrowKernel<Arch, kFrom, kRandomTo, true>>()
                      : start.template operator()<NarrowKernel<Arch, kFrom, kTo, false>>();
    };
    if (job.saturate && job.out.type == Arch::kE4m3)
      return start_to.template operator()<Arch::kE4m3>();
    if (job.saturate && job.out.type == Arch::kE5m2)
      return start_to.template operator()<Arch::kE5m2>();
    return start_to.template operator()<kAnyType>();
  });
}

template <class Arch>
const char* start_transposing(const CastArguments& cast, bool gathers, const Context& context) {
  const Cast& job = cast.job;
  const int64_t across = gathers ? Quantize::kRowMaxima : ceil_div(job.columns, kTransposeTile);
  const int64_t down = ceil_div(job.rows, kTransposeTile),
                blocks = across * down * job.batch.count();
  if (blocks > max_blocks(kSmallBlock)) return kTooManyElements;
  const TransposingArguments arguments = {cast, uint32_t(across), uint32_t(down), gathers};
  return with_wide_type(job.in.type, [&]<Type kFrom>() {
    return job.saturate && job.out.type == Arch::kE4m3
               ? launch<TransposingKernel<Arch, kFrom, Arch::kE4m3>>(arguments, blocks, context)
               : launch<TransposingKernel<Arch, kFrom, kAnyType>>(arguments, blocks, context);
  });
}

template <class Arch>
const char* start_cast(const Cast& cast, const Context& context) {
  CastArguments arguments = {.job = {cast}, .source = ScaleSource::given};
  if (needs_transpose(cast)) return start_transposing<Arch>(arguments, false, context);
  const bool blocked = cast.scale.column_stride && cast.scale.column_shift;
  const bool fits = blocked
                        ? arguments.grid.cover(cast, 1, 1 << cast.scale.column_shift, Arch::kWave)
                        : arguments.grid.cover_rows(cast, Arch::kWave);
  return fits ? start_conversion<Arch>(arguments, context) : kTooManyElements;
}

// Lays out the pass that finds the largest magnitude of a whole tensor.
template <class Arch>
bool plan_first_pass(CastArguments& arguments, const Context& context) {
  if (!arguments.grid.cover_rows(arguments.job, Arch::kWave)) return false;
  const int resident = AmaxKernel<Arch, kAnyType>::kResident * context.compute_units;
  arguments.source = ScaleSource::maxima;
  arguments.maxima_count =
      lesser<uint32_t>(arguments.grid.blocks(), lesser(resident, Quantize::kTensorMaxima));
  return true;
}

template <class Arch>
const char* start_first_pass(const CastArguments& arguments, const Context& context) {
  const auto start = [&]<Type kType>() {
    return launch<AmaxKernel<Arch, kType>>(arguments, arguments.maxima_count, context,
                                           arguments.grid.groups.threads());
  };
  if (!is_vectorizable(arguments.job, arguments.grid)) return start.template operator()<kAnyType>();
  return with_wide_type(arguments.job.in.type, start);
}

template <class Arch>
const char* start_tensor_quantize(CastArguments arguments, const Context& context) {
  if (!plan_first_pass<Arch>(arguments, context)) return kTooManyElements;
  const Quantize& job = arguments.job;
  if constexpr (kHasGridBarrier) {
    if (is_vectorizable(job, arguments.grid) && !job.seed && job.out.type == Arch::kE4m3) {
      return with_wide_type(job.in.type, [&]<Type kFrom>() {
        return launch<TensorKernel<Arch, kFrom>>(arguments, arguments.maxima_count, context,
                                                 arguments.grid.groups.threads());
      });
    }
  }
  if (auto error = start_first_pass<Arch>(arguments, context)) return error;
  return start_conversion<Arch>(arguments, context);
}

template <class Arch>
const char* start_transposing_quantize(CastArguments arguments, const Context& context) {
  if (arguments.job.scaling == Scaling::tensor) {
    // A maximum does not depend on the order, so this pass reads the input in memory order.
    CastArguments along = arguments;
    std::swap(along.job.rows, along.job.columns);
    along.job.in = along.job.in.transposed();
    if (!plan_first_pass<Arch>(along, context)) return kTooManyElements;
    if (auto error = start_first_pass<Arch>(along, context)) return error;
    arguments.maxima_count = along.maxima_count;
  } else if (arguments.job.workspace_bytes()) {
    arguments.source = ScaleSource::maxima;
    if (auto error = start_transposing<Arch>(arguments, true, context)) return error;
  }
  return start_transposing<Arch>(arguments, false, context);
}

template <class Arch>
const char* start_quantize(const Quantize& job, const Context& context) {
  CastArguments arguments = {
      .job = job, .source = ScaleSource::tile, .maxima = static_cast<uint32_t*>(context.workspace)};
  if (needs_transpose(job)) return start_transposing_quantize<Arch>(arguments, context);
  const bool one_tile = job.rows * job.batch.count() == 1 &&
                        job.columns <= kMaxGroupSize * kVectorsPerThread * kVectorWidth;
  if (job.scaling == Scaling::tensor && !one_tile) {
    return start_tensor_quantize<Arch>(arguments, context);
  }
  const bool fits = arguments.grid.cover(job, job.block_rows(), job.block_columns(), Arch::kWave);
  return fits ? start_conversion<Arch>(arguments, context) : kTooManyElements;
}

inline bool has_aligned_vectors(const NormQuantize& job) {
  for (const Matrix* matrix :
       {&job.in, &job.out, &job.weight, &job.bias, &job.residual, &job.new_residual}) {
    if (matrix->data && !has_aligned_vectors(*matrix)) return false;
  }
  return job.columns % kVectorWidth == 0;
}

// Each pair of types costs compile time, so only the usual ones have a NormKernel.
inline bool has_usual_types(const NormQuantize& job) {
  return (job.weight.type == job.in.type || job.weight.type == Type::fp32) &&
         (!job.bias.data || job.bias.type == job.weight.type);
}

// The number of rows never changes a row's thread group, and so never changes the row's bits.
template <class Arch>
const char* start_norm_quantize(const NormQuantize& job, const Context& context) {
  // A larger block would round its group up to more idle waves.
  constexpr int kBlockSize = 128;
  // This is about what a compute unit reads during one memory latency. A residual already keeps
  // enough loads in flight.
  constexpr int64_t kPrefetchBytesPerUnit = 24 << 10;
  const int64_t prefetch_bytes =
      job.residual.data ? 0 : kPrefetchBytesPerUnit * context.compute_units;
  NormArguments arguments = {
      .job = job,
      .columns = Divisor(job.columns),
      .prefetch_rows = int(prefetch_bytes / (job.columns * size_of(job.in.type))),
      .aligned = has_aligned_vectors(job)};

  // A group has whole scale blocks, so that shuffles within a block stay within the group.
  const int64_t lanes = ceil_div(job.columns, kScaleBlock) * kBlockLanes;
  const bool in_registers = arguments.aligned && has_usual_types(job) && lanes <= kMaxGroupSize;
  const int threads =
      std::clamp<int64_t>(lanes, in_registers ? 1 : kScaleBlock / kVectorWidth, kMaxGroupSize);
  CastGrid& grid = arguments.grid;
  if (!grid.cover(job, 1, job.columns, Arch::kWave)) return kTooManyElements;
  grid.groups = ThreadGroups::of(threads, kBlockSize, Arch::kWave);
  if (grid.blocks() > max_blocks(grid.groups.threads())) return kTooManyElements;

  const auto start = [&]<class K>() {
    return launch<K>(arguments, grid.blocks(), context, grid.groups.threads());
  };
  if (!in_registers) return start.template operator()<MultiPassNormKernel<Arch>>();
  return with_wide_type(job.in.type, [&]<Type kFrom>() {
    return job.weight.type == kFrom
               ? start.template operator()<NormKernel<Arch, kFrom, kFrom>>()
               : start.template operator()<NormKernel<Arch, kFrom, Type::fp32>>();
  });
}

}  // namespace fp8
