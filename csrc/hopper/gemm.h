// The Hopper GEMM: persistent blocks in which one warpgroup loads through the copy engine and the
// others multiply with wgmma. A cluster shares an operand by multicast, splits K, or both.
#pragma once

#include "hopper/consumer.h"
#include "hopper/output.h"
#include "hopper/producer.h"
#include "hopper/scale_loader.h"

namespace fp8::hopper {

template <class L>
struct Roles : L {
  // With one block on an SM, the loading warpgroup hands most of its registers to the others.
  static constexpr bool kMovesRegisters = L::kGroups == 2 && L::kResident == 1;

  // A block that leaves a quarter of the registers free starts while the kernel that quantises its
  // input runs, and lets the next such kernel in early. The launch bound is what limits them.
  static constexpr bool kLean =
      kMovesRegisters && L::kRowsY <= 128 && Consumer<L>::kSumRegisters <= 144;
  static constexpr int kThreads = kLean ? 512 : L::kThreads;

  // Warp w's rows belong to split w % splits, which adds the others' sums to its own in a fixed
  // order. A block that splits K has one tile, so after it the stages are free to receive them.
  struct Exchange {
    bool owner;
    uint32_t slot, landed;  // For the owner, its first slot. For the others, where to send.

    FP8_DEVICE Exchange(const Arguments& arguments, const typename L::Tiles& tiles, int warp,
                        int lane) {
      const int splits = arguments.splits, home = warp % splits;
      owner = home == tiles.split();
      const int index =
          warp / splits * (splits - 1) + (owner ? 0 : tiles.split() - (tiles.split() > home));
      slot = index * L::kSlotBytes + lane * sizeof(Float4);
      if (owner) return;
      const int rank = home * arguments.pair() + tiles.place();
      slot = in_block(shared_address(shared_memory) + slot, rank);
      landed = in_block(L::shared().sums_landed[warp].address(), rank);
    }

    FP8_DEVICE void run(int splits, typename L::Sums& sums, int warp, int lane) const {
      constexpr int kFours = L::kSums / 4, kFourBytes = 32 * sizeof(Float4);
      Barrier& barrier = L::shared().sums_landed[warp];
      if (owner && lane == 0) barrier.arrive_expecting((splits - 1) * L::kSlotBytes);
      cluster_barrier();
      if (!owner) {
#pragma unroll
        for (int i = 0; i < kFours; ++i) {
          send_four(slot + i * kFourBytes, sums[4 * i], sums[4 * i + 1], sums[4 * i + 2],
                    sums[4 * i + 3], landed);
        }
        return;
      }
      barrier.wait(0);
#pragma unroll 1
      for (int other = 0; other < splits - 1; ++other) {
#pragma unroll
        for (int i = 0; i < kFours; ++i) {
          const auto more = bit_cast<Float4>(
              load128(shared_memory + slot + other * L::kSlotBytes + i * kFourBytes));
#pragma unroll
          for (int j = 0; j < 4; ++j) sums[4 * i + j] += more.value[j];
        }
      }
    }
  };

  // These warps touch global memory only after their brief has come, which follows the previous
  // kernel.
  static FP8_DEVICE void consume(const Arguments& arguments, const Maps& maps, int warp, int lane) {
    auto& shared = L::shared();
    typename L::Tiles tiles(arguments);
    Consumer<L> consumer(warp, lane, arguments.pair(), tiles.rank());
    Tile first;
    const bool has_tiles = tiles.next(first);
    int steps = has_tiles ? tiles.steps(first).count() : -1;
    const Exchange exchange(arguments, tiles, warp, lane);
    for (uint32_t parity = 0; steps >= 0; parity ^= 1) {
      typename L::Sums sums;
      consumer.sum_tile(steps, sums);
      if (arguments.splits > 1) exchange.run(arguments.splits, sums, warp, lane);
      shared.brief.full.wait(parity);
      steps = uniform(shared.brief.next_steps);
      if (exchange.owner) Output<L>(arguments, shared.brief.tile, warp, lane).store(sums);
      wave_barrier();
      if (lane == 0) shared.brief.empty.arrive();
    }
    // With no tile left to overlap, each warp stores its own boxes.
    if (!L::kSwapped && has_tiles && exchange.owner && is_elected()) {
      Output<L>::store_boxes(arguments, maps, shared.brief.tile, warp);
      wait_for_stores();
    }
  }

  static FP8_DEVICE void produce(const Arguments& arguments, const Maps& maps, int warp, int lane) {
    if (warp == 0) {
      if (is_elected()) Producer<L>::load_operands(arguments, maps);
    } else if (warp == 1) {
      if constexpr (L::kPromotion == Promotion::scale) ScaleLoader<L>::run(arguments, lane);
    } else {
      Producer<L>::write_briefs(arguments, maps, (warp - 2) * 32 + lane);
    }
  }

  // A warp initialises its barriers one after another, whatever its lanes do, so all warps help.
  static FP8_DEVICE void init_barriers(const Arguments& arguments, int warp) {
    constexpr int kAllWarps = L::kThreads / 32;
    auto& shared = L::shared();
#pragma unroll
    for (int i = 0; i < L::kStages; i += kAllWarps) {
      if (const int stage = i + warp; stage < L::kStages) {
        shared.full[stage].init(1);
        shared.empty[stage].init(L::kWarps * arguments.pair());
      }
    }
    if (warp < L::kWarps) shared.sums_landed[warp].init(1);
    if (warp == kAllWarps - 1)
      shared.brief.full.init(Producer<L>::kBriefThreads), shared.brief.empty.init(L::kWarps);
    if constexpr (L::kPromotion == Promotion::scale) {
      if (const unsigned i = warp - (kAllWarps - 3); i < 2)
        shared.scales.full[i].init(32), shared.scales.empty[i].init(L::kWarps);
    }
    Barrier::publish_inits();
  }

  static FP8_DEVICE void play(const Arguments& arguments, const Maps& maps) {
    const int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
    if (is_elected()) {
      if (warp == L::kWarps) prefetch_map(maps.b), prefetch_map(maps.a);
      init_barriers(arguments, warp);
    }
    barrier();
    if (arguments.pair() > 1) cluster_barrier();

    if (warp >= L::kWarps) {
      if constexpr (kMovesRegisters) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
      produce(arguments, maps, warp - L::kWarps, lane);
    } else {
      if constexpr (kMovesRegisters)
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kLean ? 168 : 232));
      consume(arguments, maps, warp, lane);
    }
  }
};

template <class L>
struct Gemm : Roles<L> {
  struct Arguments {
    hopper::Arguments item;
    Maps maps;
  };

  static FP8_DEVICE void run(const Arguments& whole) { Roles<L>::play(whole.item, whole.maps); }
};

// Several problems in one launch. Each has its own run of blocks.
template <class L>
struct ListGemm : Roles<L> {
  struct Arguments {
    hopper::Arguments items[kMaxListLength];
    Maps maps[kMaxListLength];
  };
  static_assert(sizeof(Arguments) <= 32764);

  static FP8_DEVICE void run(const Arguments& list) {
    int index = 0;
    while (blockIdx.x >= list.items[index].first_block + list.items[index].clusters) ++index;
    index = uniform(index);
    Roles<L>::play(list.items[index], list.maps[index]);
  }
};

}  // namespace fp8::hopper
