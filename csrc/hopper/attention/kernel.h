// Attention on wgmma. One warpgroup brings keys and values, and each of the others has 64 of the
// block's queries. If the keys were widened beforehand, blocks are persistent. Otherwise each has
// one item of work, and widens for itself.
#pragma once

#include "hip/tile/packed.h"
#include "hopper/attention/consumer.h"
#include "hopper/attention/queries.h"
#include "hopper/attention/widened.h"

namespace fp8::hopper {

template <class Family, class L>
struct AttentionKernel : L {
  using Arch = Family;
  struct Arguments : AttentionArguments {
    WidenedSteps<L> widened;
  };
  using L::kKeys, L::kRows, L::kSize;
  using Softmax = LaneSoftmax<L>;
  using Acc = typename AttentionConsumer<L>::Acc;
  static constexpr int kThreads = 128 * (L::kWarpgroups + 1), kResident = 1;
  static constexpr int kSharedBytes = sizeof(typename L::Shared);

  static FP8_DEVICE void finish(const Arguments& arguments, const typename L::Item& item,
                                int first_row, int lane, const Softmax& softmax, const Acc& acc) {
    unrolled<2>([&](auto h) {
      const auto& row = item.rows[first_row + 8 * h];
      const RowDestination to(arguments, row.out, softmax.total(h));
      // The two factors' product could underflow. A row that saw no key may have any scale.
      const auto result = [&, scale = row.out_scale](int i) {
        return acc[i] == 0 ? 0 : acc[i] * to.factor * scale;
      };
      if (first_row + 8 * h >= item.work.tile.rows) return;
      if (lane % 4 == 0) to.store_more(softmax.rows[h].largest * (1 / kLog2E));
      const auto store = [&](auto round) {
        auto* pairs = reinterpret_cast<decltype(round(0, 0))*>(to.address) + lane % 4;
#pragma unroll
        for (int j = 0; j < kSize / 8; ++j) {
          if (8 * j < arguments.job.size)
            pairs[4 * j] = round(result(4 * j + 2 * h), result(4 * j + 2 * h + 1));
        }
      };
      if (to.type == Type::bf16) return store([](float x, float y) { return pack_bf16(x, y); });
      if (to.type == Type::fp16) return store([](float x, float y) { return pack_fp16(x, y); });
      store([](float x, float y) { return float2{x, y}; });
    });
  }

  static FP8_DEVICE void consume(const Arguments& arguments, int busy_warps, int warp, int lane) {
    auto& shared = L::shared();
    const bool is_persistent = arguments.widened.data;
    const int first_row = warp * 16 + lane / 4;
    AttentionConsumer<L> consumer(warp, lane, busy_warps > 4, is_persistent);
    Ring<L::kStages> items;
#pragma unroll 1
    do {
      const auto& item = shared.items[items.stage];
      shared.of_items.full[items.stage].wait(items.parity);
      if (uniform(item.work.tile.rows) == 0) break;
      Softmax softmax(arguments.job, item, warp, lane);
      Acc acc = {};
      consumer.accumulate(arguments.job, item.work, softmax, acc);
      finish(arguments, item, first_row, lane, softmax, acc);
      shared.of_items.empty[items.stage].arrive();
      items.advance();
    } while (is_persistent);
  }

  static FP8_DEVICE void produce(const Arguments& arguments, const AttentionWork& work, int warp,
                                 int lane) {
    if (!arguments.widened.data) {
      QueryLoader<L>(arguments, 32 * warp, 128, lane).load(work);
      if (work.range.first < work.range.end) produce_keys<L>(arguments.job, work, 32 * warp + lane);
      wait_for_copies();
    } else if (warp == 0) {
      QueryLoader<L>(arguments, 0, 32, lane).load_all(arguments.widened.items_taken);
    } else if (warp == 1 && is_elected()) {
      StepCopier<L>::run(arguments.job, arguments.widened);
    }
  }

  static FP8_DEVICE void init_barriers(int stage, bool is_persistent, int busy_warps) {
    auto& shared = L::shared();
    const int copiers = is_persistent ? 1 : 128, loaders = is_persistent ? 32 : 128;
    const auto init = [&](typename L::Stages& stages, int writers, int readers) {
      stages.full[stage].init(writers), stages.empty[stage].init(readers);
    };
    init(shared.of_keys, copiers, 32 * busy_warps);
    init(shared.of_values, copiers, busy_warps);
    init(shared.of_items, loaders, 32 * busy_warps + 1);
    if (stage == 0) shared.queries_full.init(loaders), shared.queries_empty.init(32 * busy_warps);
    Mbarrier::publish_inits();
  }

  static FP8_DEVICE void run(const Arguments& arguments) {
    constexpr int kWarps = 4 * L::kWarpgroups;
    const int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
    const bool is_persistent = arguments.widened.data;
    wait_for_previous_kernel();
    launch_dependents();
    AttentionWork work = {};
    if (!is_persistent && !arguments.template find<kRows, kKeys>(work)) return;
    const int busy_warps = is_persistent ? kWarps : 4 * ceil_div(work.tile.rows, 64);
    if (warp < L::kStages && is_elected()) init_barriers(warp, is_persistent, busy_warps);
    barrier();
    if (warp >= kWarps) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(L::kProducerRegisters));
      produce(arguments, work, warp - kWarps, lane);
    } else {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(L::kConsumerRegisters));
      if (warp < busy_warps) consume(arguments, busy_warps, warp, lane);
    }
  }
};

}  // namespace fp8::hopper
