// Sorts the slots of a layer of experts: a counting sort, with no atomics.
//
// Each wave has a run of slots and a count for each bucket. It walks its run once to count, and
// once more to place, when a scan has turned the counts into rows. With several blocks, an earlier
// launch of the same kernel leaves each block's counts in the workspace.
#pragma once

#include <algorithm>
#include <bit>

#include "hip/arch/platform.h"

namespace fp8 {

template <class Family>
struct RoutingKernel {
  using Arch = Family;
  static constexpr int kWave = Arch::kWave, kThreads = 512, kResident = 1;
  // Each bucket's first row, and then the counts of as many waves as fit.
  static constexpr int kCounters = 2 * (kMaxExperts + 1),
                       kSharedBytes = kCounters * sizeof(int32_t);
  // Up to this many rounds of a wave take less time than a second launch.
  static constexpr int kRounds = 4;

  struct Arguments {
    Routing job;
    int waves;
    uint32_t wave_slots;
    int bucket_bits;
    int32_t* block_counts;  // [blocks, buckets]
    bool only_counts;
  };

  // Calls `visit(slot, bucket, count)` for each of the wave's slots, as if they raised their
  // buckets' counts one after another.
  template <class Visit>
  static FP8_DEVICE void walk(const Arguments& arguments, int32_t* counts, Visit visit) {
    const uint32_t lane = threadIdx.x % kWave;
    const uint32_t begin =
        (blockIdx.x * arguments.waves + threadIdx.x / kWave) * arguments.wave_slots;
    const uint32_t end = lesser<uint32_t>(begin + arguments.wave_slots, arguments.job.slots);
#pragma unroll 1
    for (uint32_t first = begin; first < end; first += kWave) {
      const uint32_t slot = first + lane;
      const int bucket = slot < end ? arguments.job.bucket_of(slot) : 0;
      uint64_t peers = ballot(slot < end);  // The lanes that have the same bucket.
#pragma unroll 1
      for (int bit = 0; bit < arguments.bucket_bits; ++bit) {
        const uint64_t ones = ballot(bucket >> bit & 1);
        peers &= bucket >> bit & 1 ? ones : ~ones;
      }
      const int count = counts[bucket], rank = __popcll(peers & ((uint64_t(1) << lane) - 1));
      wave_barrier();
      if (slot < end && rank == 0) counts[bucket] = count + __popcll(peers);
      wave_barrier();
      if (slot < end) visit(slot, bucket, count + rank);
    }
  }

  // Turns each wave's count of a bucket into that of all earlier waves, and returns the total.
  static FP8_DEVICE int scan_waves(const Arguments& arguments, int32_t* counts, int bucket) {
    const int buckets = arguments.job.buckets();
    int earlier = 0, later = 0;
    if (gridDim.x > 1 && !arguments.only_counts) {
#pragma unroll 8
      for (uint32_t block = 0; block < gridDim.x; ++block) {
        const int count = arguments.block_counts[block * buckets + bucket];
        earlier += block < blockIdx.x ? count : 0, later += block > blockIdx.x ? count : 0;
      }
    }
    for (int wave = 0; wave < arguments.waves; ++wave) {
      const int count = counts[wave * buckets + bucket];
      counts[wave * buckets + bucket] = earlier;
      earlier += count;
    }
    return earlier + later;
  }

  // One wave turns the buckets' totals into their first rows.
  static FP8_DEVICE void scan_buckets(const Routing& job, int32_t* starts) {
    for (int first = 0, rows = 0; first < job.buckets(); first += kWave) {
      const int bucket = first + threadIdx.x, own = bucket < job.buckets() ? starts[bucket] : 0;
      int start = rows, total = own;
#pragma unroll
      for (int mask = 1; mask < kWave; mask *= 2) {
        const int other = shuffle_xor(total, mask);
        start += threadIdx.x & mask ? other : 0, total += other;
      }
      if (bucket < job.buckets()) starts[bucket] = start;
      if (bucket < job.experts && blockIdx.x == 0) job.offsets[bucket] = start + own;
      rows += total;
    }
  }

  static FP8_DEVICE void run(const Arguments& arguments) {
    const Routing& job = arguments.job;
    const int buckets = job.buckets();
    int32_t* starts = reinterpret_cast<int32_t*>(shared_memory);
    int32_t* counts = starts + (1 + threadIdx.x / kWave) * buckets;
    for (int bucket = threadIdx.x % kWave; bucket < buckets; bucket += kWave) counts[bucket] = 0;
    wave_barrier();
    wait_for_previous_kernel();
    launch_dependents();

    walk(arguments, counts, [](uint32_t, int, int) {});
    barrier();
    int32_t* totals =
        arguments.only_counts ? arguments.block_counts + blockIdx.x * buckets : starts;
    for (int bucket = threadIdx.x; bucket < buckets; bucket += arguments.waves * kWave)
      totals[bucket] = scan_waves(arguments, starts + buckets, bucket);
    if (arguments.only_counts) return;
    barrier();
    if (threadIdx.x < kWave) scan_buckets(job, starts);
    barrier();
    walk(arguments, counts, [&](uint32_t slot, int bucket, int count) {
      job.place(slot, bucket, starts[bucket] + count);
    });
  }

  static const char* start(const Routing& job, const Context& context) {
    const int rounds = ceil_div(job.slots, kWave);
    const int waves = std::min({kThreads / kWave, kCounters / job.buckets() - 1, rounds});
    const int blocks =
        rounds <= waves * kRounds ? 1 : lesser(ceil_div(rounds, waves), Routing::kMaxBlocks);
    Arguments arguments = {.job = job,
                           .waves = waves,
                           .wave_slots = uint32_t(ceil_div(rounds, blocks * waves)) * kWave,
                           .bucket_bits = int(std::bit_width(unsigned(job.experts))),
                           .block_counts = static_cast<int32_t*>(context.workspace),
                           .only_counts = true};
    if (blocks > 1) {
      if (auto error = launch<RoutingKernel>(arguments, blocks, context, waves * kWave))
        return error;
    }
    arguments.only_counts = false;
    return launch<RoutingKernel>(arguments, blocks, context, waves * kWave);
  }
};

}  // namespace fp8
