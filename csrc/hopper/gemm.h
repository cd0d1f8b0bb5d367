// The Hopper GEMM: persistent blocks in which one warpgroup loads through the copy engine and the
// others multiply with wgmma. A cluster shares an operand by multicast, splits K, or both.
#pragma once

#include "hopper/consumer.h"
#include "hopper/output.h"
#include "hopper/producer.h"

namespace fp8::hopper {

template <class L>
struct Gemm : L {
  using Arguments = hopper::Arguments;
  // With one block on an SM, the loading warpgroup hands most of its registers to the others.
  static constexpr bool kMovesRegisters = L::kGroups == 2 && L::kResident == 1;

  // Warp w's rows belong to split w % splits, which adds the others' sums to its own in a fixed
  // order. A block that splits K has one tile, so its stages are free to hold the sums.
  static FP8_DEVICE bool reduce(const Arguments& arguments, const typename L::Tiles& tiles,
                                typename L::Sums& sums, int warp, int lane) {
    static_assert(L::kRowsX * L::kRowsY * sizeof(float) <= sizeof(L::Shared::stages));
    constexpr int kFours = L::kSums / 4;
    Float4* own = reinterpret_cast<Float4*>(shared_memory) + warp * kFours * 32 + lane;
    const bool owner = warp % arguments.splits == tiles.split();
    partial_barrier<32 * L::kWarps>();
    if (!owner) {
#pragma unroll
      for (int i = 0; i < kFours; ++i) {
        own[32 * i] = {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
      }
    }
    cluster_arrive();
    cluster_wait();
#pragma unroll 1
    for (int split = 0; owner && split < arguments.splits; ++split) {
      if (split == tiles.split()) continue;
      const uint32_t theirs = in_block(shared_address(own), split * arguments.pair() + tiles.place());
#pragma unroll
      for (int i = 0; i < kFours; ++i) {
        const Float4 more = load_remote(theirs + 32 * i * sizeof(Float4));
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[4 * i + j] += more.value[j];
      }
    }
    return owner;
  }

  static FP8_DEVICE void consume(const Arguments& arguments, int warp, int lane) {
    auto& shared = L::shared();
    typename L::Tiles tiles(arguments);
    Consumer<L> consumer(warp, lane, arguments.pair(), tiles.rank());
    uint32_t parity = 0;
    for (Tile tile; tiles.next(tile); parity ^= 1) {
      typename L::Sums sums;
      consumer.sum_tile(tiles.steps(tile), sums);
      const bool stores = arguments.splits == 1 || reduce(arguments, tiles, sums, warp, lane);
      shared.factors_full.wait(parity);
      if (stores) Output<L>(arguments, tile, warp, lane).store(sums);
      wave_barrier();
      if (lane == 0) shared.factors_empty.arrive();
    }
    if (!L::kSwapped && lane == 0) wait_for_stores<0>();
    // Other blocks may still read this one's sums, or arrive at its barriers.
    if (arguments.cluster() > 1) {
      cluster_arrive_relaxed();
      cluster_wait();
    }
  }

  // These warps leave when done. A cluster barrier does not wait for threads that have left.
  static FP8_DEVICE void produce(const Arguments& arguments, int warp, int lane) {
    if (warp == 0) {
      if (lane == 0) Producer<L>::load_operands(arguments);
    } else if (warp == 1) {
      if constexpr (L::kPromotion == Promotion::scale) Producer<L>::load_scales(arguments, lane);
    } else {
      Producer<L>::load_factors(arguments, (warp - 2) * 32 + lane);
    }
  }

  static FP8_DEVICE void init_barriers(const Arguments& arguments, int lane) {
    auto& shared = L::shared();
    if (lane < L::kStages) {
      shared.full[lane].init(L::kPromotion == Promotion::scale ? 1 + 32 : 1);
      shared.empty[lane].init(L::kWarps * arguments.pair());
    } else if (lane == L::kStages) {
      shared.factors_full.init(Producer<L>::kFactorThreads);
      shared.factors_empty.init(L::kWarps);
    }
    Barrier::publish_inits();
  }

  static FP8_DEVICE void run(const Arguments& arguments) {
    const int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
    if (warp == 0) init_barriers(arguments, lane);
    if (warp == L::kWarps && lane == 0) Producer<L>::prefetch(arguments);
    barrier();
    if (arguments.pair() > 1) {
      cluster_arrive_relaxed();
      cluster_wait();
    }
    await_previous_kernel();

    if (warp >= L::kWarps) {
      if constexpr (kMovesRegisters) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
      produce(arguments, warp - L::kWarps, lane);
    } else {
      if constexpr (kMovesRegisters) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
      consume(arguments, warp, lane);
    }
  }
};

}  // namespace fp8::hopper
