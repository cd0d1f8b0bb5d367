// Chooses and starts the kernels for a cast or a quantisation.
#pragma once

#include "hip/cast_kernels.h"

namespace fp8 {

// Calls `body.operator()<type>()` for a wide type.
template <class Body>
const char* with_wide_type(Type type, Body body) {
  return type == Type::bf16   ? body.template operator()<Type::bf16>()
         : type == Type::fp16 ? body.template operator()<Type::fp16>()
                              : body.template operator()<Type::fp32>();
}

template <class Arch>
const char* start_conversion(const CastArguments& arguments, const Context& context) {
  const Cast& job = arguments.job;
  const auto start = [&]<class K>() {
    return launch<K>(arguments, arguments.grid.blocks(), context, arguments.grid.threads());
  };
  if (!moves_octets(job, arguments.grid) || (is_fp8(job.in.type) && job.seed)) {
    return start.template operator()<ElementKernel<Arch>>();
  }
  if (is_fp8(job.in.type)) return start.template operator()<WidenKernel<Arch>>();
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
const char* start_cast(const Cast& cast, const Context& context) {
  CastArguments arguments = {.job = {cast}, .source = ScaleSource::given};
  const bool blocked = cast.scale.column_stride && cast.scale.column_shift;
  const bool fits = blocked
                        ? arguments.grid.cover(cast, 1, 1 << cast.scale.column_shift, Arch::kWave)
                        : arguments.grid.cover_rows(cast, Arch::kWave);
  return fits ? start_conversion<Arch>(arguments, context) : kTooManyElements;
}

template <class Arch>
const char* start_first_pass(CastArguments& arguments, const Context& context) {
  const PatchGrid& grid = arguments.grid;
  arguments.source = ScaleSource::maxima;
  arguments.maxima = static_cast<uint32_t*>(context.workspace);
  arguments.maxima_count = lesser<uint32_t>(
      grid.blocks(), lesser(4 * context.compute_units, kQuantizeWorkspaceBytes / 4));
  const auto start = [&]<Type kType>() {
    return launch<AmaxKernel<Arch, kType>>(arguments, arguments.maxima_count, context,
                                           grid.threads());
  };
  if (!moves_octets(arguments.job, grid)) return start.template operator()<kAnyType>();
  return with_wide_type(arguments.job.in.type, start);
}

template <class Arch>
const char* start_quantize(const Quantize& job, const Context& context) {
  CastArguments arguments = {.job = job, .source = ScaleSource::patch};
  const bool one_patch =
      job.rows * job.batch.count() == 1 && job.columns <= kMaxTeam * kThreadOctets * kOctet;
  if (job.granularity == Granularity::tensor && !one_patch) {
    if (!arguments.grid.cover_rows(job, Arch::kWave)) return kTooManyElements;
    if (auto error = start_first_pass<Arch>(arguments, context)) return error;
  } else if (!arguments.grid.cover(job, job.block_rows(), job.block_columns(), Arch::kWave)) {
    return kTooManyElements;
  }
  return start_conversion<Arch>(arguments, context);
}

}  // namespace fp8
