// Quantisation in one pass: a team holds one scale's elements in registers while it finds their
// largest magnitude. A scale for a whole large tensor needs a pass of its own first.
#pragma once

#include "hip/cast.h"

namespace fp8 {

struct QuantizeArguments {
  Quantize job;
  PatchGrid grid;
  bool vectors;
  // With a scale for the whole tensor, the largest magnitude that each block of the first pass saw.
  uint32_t* maxima;
  int maxima_count;
};

template <class Family, Type kType>
struct PatchReader {
  using Arch = Family;
  using Arguments = QuantizeArguments;
  static constexpr int kThreads = kMaxTeam, kResident = 1;
  static constexpr int kSharedBytes = kThreads / Arch::kWave * sizeof(uint32_t);

  // The largest value among the threads of a team. Call it once.
  static FP8_DEVICE uint32_t team_max(uint32_t value, int team) {
#pragma unroll
    for (int mask = 1; mask < Arch::kWave; mask *= 2) {
      if (mask < team) value = greater(value, shuffle_xor(value, mask));
    }
    if (team <= Arch::kWave) return value;
    uint32_t* of_wave = reinterpret_cast<uint32_t*>(shared_memory);
    if (threadIdx.x % Arch::kWave == 0) of_wave[threadIdx.x / Arch::kWave] = value;
    barrier();
    of_wave += (threadIdx.x & -team) / Arch::kWave;
    for (int wave = 0; wave < team / Arch::kWave; ++wave) value = greater(value, of_wave[wave]);
    return value;
  }

  const Arguments& arguments;
  Patch patch;
  Octet<kType> octets[kThreadOctets];

  FP8_DEVICE int64_t round_octets() const { return arguments.grid.team() * kThreadOctets; }
  FP8_DEVICE Place place(int64_t first, int i) const {
    return patch.place(first + arguments.grid.member() + i * arguments.grid.team());
  }
  FP8_DEVICE bool is_vector(const Place& at) const {
    return arguments.vectors && at.count == kOctet;
  }

  // Loads the round of octets from `first` on, and returns which of them came as vectors.
  FP8_DEVICE uint32_t load(int64_t first) {
    const Matrix& in = arguments.job.in;
    const char* origin = static_cast<char*>(in.data) + in.index(patch.batch, 0, 0) * size_of(kType);
    uint32_t loaded = 0;
#pragma unroll
    for (int i = 0; i < kThreadOctets; ++i) {
      const Place at = place(first, i);
      octets[i] = {};
      if (!is_vector(at)) continue;
      octets[i] = Octet<kType>::load(origin + (at.row * in.row_stride + at.column) * size_of(kType));
      loaded |= 1 << i;
    }
    return loaded;
  }

  // The largest magnitude in a round that has been loaded.
  FP8_DEVICE uint32_t amax_bits(int64_t first, uint32_t loaded) const {
    uint32_t amax = 0;
#pragma unroll
    for (int i = 0; i < kThreadOctets; ++i) amax = greater(amax, octets[i].amax_bits());
    const Matrix& in = arguments.job.in;
#pragma unroll 1
    for (int i = 0; i < kThreadOctets && loaded != (1 << kThreadOctets) - 1; ++i) {
      if (loaded >> i & 1) continue;
      const Place at = place(first, i);
#pragma unroll 1
      for (int j = 0; j < at.count; ++j) {
        const float x = load_factor(in.data, in.index(patch.batch, at.row, at.column + j), kType);
        amax = greater(amax, bits_of(x) & kMagnitudeMask);
      }
    }
    return amax;
  }
};

template <class Arch, Type kType>
struct AmaxKernel : PatchReader<Arch, kType> {
  using Reader = PatchReader<Arch, kType>;

  static FP8_DEVICE void run(const QuantizeArguments& arguments) {
    await_previous_kernel();
    const PatchGrid& grid = arguments.grid;
    const uint32_t stride = gridDim.x * grid.threads >> grid.team_shift;
    uint32_t amax = 0;
    for (uint64_t index = grid.own_patch(); index < grid.count; index += stride) {
      Reader reader = {arguments, grid.locate(arguments.job, index)};
      amax = greater(amax, reader.amax_bits(0, reader.load(0)));
    }
    amax = Reader::team_max(amax, grid.threads);
    if (threadIdx.x == 0) arguments.maxima[blockIdx.x] = amax;
  }
};

template <class Arch, Type kType, bool kStochastic>
struct QuantizeKernel : PatchReader<Arch, kType> {
  using Reader = PatchReader<Arch, kType>;

  static FP8_DEVICE void run(const QuantizeArguments& arguments) {
    const Quantize& job = arguments.job;
    const PatchGrid& grid = arguments.grid;
    Reader reader = {arguments, grid.locate(job, grid.own_patch())};
    const Patch& patch = reader.patch;
    await_previous_kernel();

    // A row too long for the registers is read backwards, then again forwards from the cache.
    uint32_t amax = 0, loaded;
    int64_t first = (grid.octets - 1) & -reader.round_octets();
#pragma unroll 1
    for (; first >= 0; first -= reader.round_octets()) {
      loaded = reader.load(first);
      amax = greater(amax, reader.amax_bits(first, loaded));
    }
    for (int i = threadIdx.x; i < arguments.maxima_count; i += grid.threads) {
      amax = greater(amax, arguments.maxima[i]);
    }
    amax = Reader::team_max(amax, arguments.maxima ? grid.threads : grid.team());

    const float scale = job.scale_for(amax);
    if (grid.member() == 0 && (arguments.maxima ? grid.own_patch() == 0 : patch.row < patch.row_end)) {
      job.store_scale(patch.batch, patch.row, patch.column, scale);
    }
    const Divisor divisor(amax ? scale : 1);  // Rows of padding stay on the vector path.
    const bool exact = divisor.is_exact_up_to(amax);
    const int64_t origin = job.out.index(patch.batch, 0, 0);
#pragma unroll 1
    for (first = 0; first < grid.octets; first += reader.round_octets()) {
      if (first > 0) loaded = reader.load(first);
      if (!exact) loaded = 0;
#pragma unroll
      for (int i = 0; i < kThreadOctets; ++i) {
        if (!(loaded >> i & 1)) continue;
        const Place at = reader.place(first, i);
        store_narrowed<Arch, kStochastic>(job, origin + at.row * job.out.row_stride + at.column,
                                          reader.octets[i].values(), divisor);
      }
#pragma unroll 1
      for (int i = 0; i < kThreadOctets && loaded != (1 << kThreadOctets) - 1; ++i) {
        if (loaded >> i & 1) continue;
        const Place at = reader.place(first, i);
#pragma unroll 1
        for (int j = 0; j < at.count; ++j) job.convert(patch.batch, at.row, at.column + j, scale);
      }
    }
  }
};

template <class Arch>
const char* start_quantize(const Quantize& job, const Context& context) {
  QuantizeArguments arguments = {.job = job, .vectors = moves_octets(job)};
  PatchGrid& grid = arguments.grid;
  const bool two_passes =
      job.granularity == Granularity::tensor &&
      (job.rows * job.batch.count() > 1 || job.columns > kMaxTeam * kThreadOctets * kOctet);
  if (!(two_passes ? grid.cover_rows(job) : grid.cover(job, job.block_rows(), job.block_columns()))) {
    return kTooManyElements;
  }
  return with_wide_input(job, [&]<Type kType, bool kStochastic>() {
    if (two_passes) {
      arguments.maxima = static_cast<uint32_t*>(context.workspace);
      arguments.maxima_count = lesser<uint32_t>(
          grid.blocks(), lesser<uint32_t>(4 * context.compute_units, kQuantizeWorkspaceBytes / 4));
      if (auto error = launch<AmaxKernel<Arch, kType>>(arguments, arguments.maxima_count, context,
                                                       grid.threads))
        return error;
    }
    return launch<QuantizeKernel<Arch, kType, kStochastic>>(arguments, grid.blocks(), context,
                                                            grid.threads);
  });
}

}  // namespace fp8
