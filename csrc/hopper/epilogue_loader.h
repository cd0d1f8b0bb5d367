// The two warps that serve the epilogue during the main loop, so that it waits for no global
// memory. They load each tile's metadata and addend, and store the tile before.
#pragma once

#include "hopper/factor_loader.h"
#include "hopper/staging.h"

namespace fp8::hopper {

template <class L>
class EpilogueLoader {
  using Params = typename L::Params;
  static constexpr int kOwnWarps = 2;

 public:
  static constexpr int kThreads = 32 * kOwnWarps;

  // Full metadata also says that the staging buffers are free again, or hold the addend.
  static FP8_DEVICE void run(const Params& params, const Maps<L>& maps, int warp, int lane) {
    auto& metadata = L::shared().metadata;
    const int thread = warp * 32 + lane;
    typename L::Cursor cursor(params);
    if constexpr (!L::kSwapped) {
      if (params.stages_out && is_elected()) prefetch_map(maps.out);
      if constexpr (L::kTakesAddend) {
        if (params.stages_addend && is_elected()) prefetch_map(maps.addend);
      }
    }
    // A tile's factors are on their way while the one before it is multiplied.
    FactorLoader<L, kThreads> loader(params, thread);
    Tile tile = {.row = params.scheduler.m, .row_end = params.scheduler.m};
#pragma unroll 1
    for (uint32_t round = 0;; ++round) {
      Tile next = {};
      const bool found = cursor.next(next);
      const int next_steps = found ? cursor.steps(next).count() : -1;
      if (round > 0) metadata.empty.wait(~round & 1);
      if constexpr (!L::kSwapped) {
        if (round > 1) store_staged(params, maps, metadata.tile, warp);
      }
      if (params.stages_addend) load_addend(params, maps, tile, cursor.split(), warp, lane);
      loader.store(metadata.factors);
      if (thread == 0) metadata.tile = tile, metadata.next_steps = next_steps;
      if (L::kIsFlexible && thread == 0) metadata.next_rows = next.row_end - next.row;
      if (L::kSwapped && params.stages_addend) wait_for_copies();
      metadata.full.arrive();
      if (params.k_split.splits > 1 && round > 0) cluster_barrier();  // Where the splits meet.
      if (!found) return;
      wait_for_previous_kernel();
      loader.load(tile = next);
    }
  }

 private:
  // Each instruction here waits behind the multiplying warps', so TMA does the work where it can.
  static FP8_DEVICE void load_addend(const Params& params, const Maps<L>& maps, const Tile& tile,
                                     int split, int own_warp, int lane) {
    const auto for_each_owner = [&](auto body) {
      const int splits = params.k_split.splits;
#pragma unroll 1
      for (int warp = own_warp; warp < L::kWarps; warp += kOwnWarps) {
        if (splits == 1 || warp % L::owners(splits) == split) body(warp);
      }
    };
    if constexpr (L::kTakesAddend && L::kSwapped) {
      for_each_owner([&](int warp) {
        // Or the compiler would hold the lane's offsets from tile to tile, and spill.
        const int own_lane = opaque(lane) % 32;
        Staging<L>::copy_addend(params.epilogue.addend, tile, params.scheduler.n, warp, own_lane);
      });
    } else if constexpr (L::kTakesAddend) {
      if (!is_elected()) return;
      fence_async_proxy();
      for_each_owner([&](int warp) {
        Staging<L>::load_boxes(params, maps, tile, warp, L::shared().metadata.full);
      });
    }
  }

  static FP8_DEVICE void store_staged(const Params& params, const Maps<L>& maps, const Tile& tile,
                                      int own_warp) {
    if (is_elected()) {
#pragma unroll 1
      for (int warp = own_warp; warp < L::kWarps; warp += kOwnWarps)
        Staging<L>::store_boxes(params, maps, tile, warp);
      wait_for_tma_stores();
    }
    // The buffers may now take an addend, and the metadata another tile.
    named_barrier<kLoaderBarrier, kThreads>();
  }
};

}  // namespace fp8::hopper
