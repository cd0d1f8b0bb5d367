// The Hopper GEMM: persistent blocks in which one warpgroup loads by TMA and the others multiply
// with wgmma. A cluster shares an operand by multicast, splits K, or both.
#pragma once

#include "hopper/consumer.h"
#include "hopper/epilogue_loader.h"
#include "hopper/producer.h"
#include "hopper/scale_loader.h"
#include "hopper/skinny_consumer.h"
#include "hopper/split_k.h"
#include "hopper/warp_tile.h"
#include "hopper/widening_consumer.h"

namespace fp8::hopper {

template <class L>
struct Gemm : L {
  using Params = typename L::Params;
  using MainLoop =
      std::conditional_t<L::kIsSkinny, SkinnyConsumer<L>,
                         std::conditional_t<L::Math::kWidens, WideningConsumer<L>, Consumer<L>>>;
  using Scales = std::conditional_t<L::Math::kHasGroupScales, GroupScaleLoader<L>, ScaleLoader<L>>;
  static constexpr bool kLoadsScales = L::kScales || L::Math::kHasGroupScales;

  struct Arguments {
    Params params;
    Maps<L> maps;
  };

  // With one block on an SM, the loading warpgroup hands most of its registers to the others.
  static constexpr bool kMovesRegisters = L::kWarpgroups > 1 && L::kResident == 1;

  // A block that leaves a quarter of the registers free starts while the kernel that quantises its
  // input runs, and lets the next such kernel in early. The launch bound is what limits them.
  static constexpr bool kLean =
      kMovesRegisters && L::kWarpgroups == 2 && L::kAcc <= 64 && MainLoop::kAccRegisters <= 144;
  static constexpr int kConsumerRegisters = L::kWarpgroups == 3 ? 152 : kLean ? 168 : 232;
  static constexpr int kThreads = kLean ? 512 : L::kBlockThreads;

  // These warps run no scheduler. Their first tile has no rows, and its metadata only announces the
  // next. They touch global memory only for a later one, which follows the previous kernel.
  static FP8_DEVICE void consume(const Params& params, const Maps<L>& maps, int warp, int lane) {
    auto& metadata = L::shared().metadata;
    const typename L::Cursor cursor(params);
    MainLoop consumer(params, warp, lane, cursor.rank(),
                      params.k_split.range({}, cursor.split()).first);
    const ClusterReduction<L> reduction(params, cursor, warp, lane);
    int steps = 0;
    for (uint32_t parity = 0; steps >= 0; parity ^= 1) {
      typename L::Accumulators acc;
      consumer.accumulate(steps, acc);
      // A block that splits K has no tile after its second.
      const bool meets_splits = params.k_split.splits > 1 && parity == 1;
      if (meets_splits) reduction.run(params.k_split.splits, acc, warp, lane);
      metadata.full.wait(parity);
      steps = uniform(metadata.next_steps);
      if constexpr (L::kIsFlexible) consumer.set_next_tile_rows(metadata.next_rows);
      // Or the compiler would hold the epilogue's addresses throughout the main loop.
      const int own_lane = opaque(lane) % 32;
      if (reduction.is_owner())
        WarpTile<L>(params, metadata.tile, acc, warp, own_lane).finish(metadata.factors);
      metadata.empty.arrive();
    }
    // With no tile left to overlap, each warp stores its own boxes.
    if constexpr (!L::kSwapped) {
      wave_barrier();
      if (reduction.is_owner() && is_elected()) {
        Staging<L>::store_boxes(params, maps, metadata.tile, warp);
        wait_for_tma_stores();
      }
    }
  }

  static FP8_DEVICE void produce(const Params& params, const Maps<L>& maps, int warp, int lane) {
    if (warp == 0) {
      Producer<L>::run(params, maps, lane);
    } else if (warp == 1) {
      if constexpr (kLoadsScales) Scales::run(params, lane);
    } else {
      EpilogueLoader<L>::run(params, maps, warp - 2, lane);
    }
  }

  // A warp initialises its barriers one after another, whatever its lanes do, so all warps help.
  static FP8_DEVICE void init_barriers(const Params& params, int warp) {
    constexpr int kAllWarps = L::kBlockThreads / 32;
    // Each lane arrives for its own reads, as racecheck does not let one stand for its warp.
    constexpr int kReaders = 32 * L::kWarps;
    auto& shared = L::shared();
#pragma unroll
    for (int i = 0; i < L::kStages; i += kAllWarps) {
      if (const int stage = i + warp; stage < L::kStages) {
        shared.full[stage].init(Producer<L>::arrivals(params));
        shared.empty[stage].init(L::kWarps * params.multicast());
      }
    }
    if (warp < L::kWarps) shared.partials_landed[warp].init(1);
    if (warp == kAllWarps - 1) {
      shared.metadata.full.init(EpilogueLoader<L>::kThreads);
      shared.metadata.empty.init(kReaders);
    }
    if constexpr (kLoadsScales) {
      if (const unsigned i = warp - (kAllWarps - 3); i < 2)
        shared.scales.full[i].init(Scales::kArrivals), shared.scales.empty[i].init(kReaders);
    }
    Mbarrier::publish_inits();
  }

  static FP8_DEVICE void run(const Params& params, const Maps<L>& maps) {
    const int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
    if (is_elected()) {
      if (warp == L::kWarps) prefetch_map(maps.b), prefetch_map(maps.a);
      init_barriers(params, warp);
    }
    barrier();
    if (params.multicast() > 1) cluster_barrier();

    if (warp >= L::kWarps) {
      if constexpr (kMovesRegisters) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
      produce(params, maps, warp - L::kWarps, lane);
    } else {
      if constexpr (kMovesRegisters)
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
      consume(params, maps, warp, lane);
    }
  }

  static FP8_DEVICE void run(const Arguments& arguments) { run(arguments.params, arguments.maps); }
};

}  // namespace fp8::hopper
