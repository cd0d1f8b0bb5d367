// Runs a kernel over several problems in one launch. They travel in the kernel's arguments, and
// each has its own run of blocks.
#pragma once

#include "core/tile_scheduler.h"
#include "hip/arch/platform.h"

namespace fp8 {

// `Item` is what a launcher's kernel needs of one problem. It has a `first_block`, a `prepare` that
// fills it in and counts its blocks, and a `run`.
template <class Launcher, class Item>
struct ListGemm : Launcher {
  using Entry = ListGemm;
  static constexpr const char* kName = "list";
  static constexpr Capabilities kCapabilities = {
      Launcher::kCapabilities.a, Launcher::kCapabilities.b,
      Launcher::kCapabilities.supported - TileScheduler::kCapabilities.supported -
          Features{Feature::k_groups},
      Launcher::kCapabilities.required | Features{Feature::list}};

  struct Arguments {
    Item items[kMaxListLength];
    int count;
  };
  static_assert(sizeof(Arguments) <= Item::kMaxArgumentBytes);

  static FP8_DEVICE void run(const Arguments& list) {
    int index = 0;
    while (index + 1 < list.count && blockIdx.x >= list.items[index + 1].first_block) ++index;
    list.items[uniform(index)].run();
  }

  static bool supports(const Kernel& kernel, const Problem& problem, const Config& config) {
    return config.split_k == 1 && config.multicast == Multicast::none &&
           Launcher::supports(kernel, problem, config);
  }

  static const char* start_list(const Kernel&, const Problem* problems, int count,
                                const Context& context) {
    Arguments list;
    list.count = count;
    int64_t blocks = 0;
    for (int i = 0; i < count; ++i) {
      const uint32_t first_block = blocks;
      if (auto error = list.items[i].prepare(problems[i], context, blocks)) return error;
      list.items[i].first_block = first_block;
    }
    if (blocks > max_blocks(Launcher::kBlockThreads))
      return "the outputs are too large for one launch";
    return launch<ListGemm>(list, blocks, context, Launcher::kBlockThreads);
  }
};

}  // namespace fp8
