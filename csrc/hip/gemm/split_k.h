// The second kernel of split-K. It adds the splits in a fixed order and runs the epilogue.
#pragma once

#include "hip/gemm/arguments.h"

namespace fp8 {

template <class Family, class Epilogue>
struct SplitKReduce {
  using Arch = Family;
  static constexpr int kParts = Epilogue::kParts, kThreads = 256, kResident = 2;
  static constexpr int kTileN = 256, kTileM = kThreads * 4 * kParts / kTileN;
  using Layout = RowLayout<Arch, kParts, kTileM, kTileN / kParts, kThreads>;
  using Factors = TileFactors<kTileM, kTileN, Epilogue>;
  static constexpr int kSharedBytes = sizeof(Factors);

  struct Arguments : TileArguments<Epilogue> {
    Partials partials;
    int splits;
  };

  static FP8_DEVICE void run(const Arguments& arguments) {
    wait_for_previous_kernel();
    launch_dependents();
    Tile tile;
    if (!find_tile(arguments.scheduler, blockIdx.x, tile)) return;
    VectorTile<Layout> total = {{tile, arguments.scheduler.n / kParts,
                                 Layout::first_row(threadIdx.x),
                                 Layout::first_column(threadIdx.x)}};
    typename Factors::template Loader<kThreads> loader;
    loader.load(arguments, tile, threadIdx.x);

    const int64_t offset =
        arguments.partials.first.index(tile.batch, total.out_row(0), total.out_column(0));
#pragma unroll 4
    for (int split = 0; split < (total.is_in_output(0) ? arguments.splits : 0); ++split) {
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const void* partial = arguments.partials.template of<kParts>(split, part).data;
        const auto more = Packed<Type::fp32, 4>::load(static_cast<const float*>(partial) + offset);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          total.value[4 * part + i] = Epilogue::add(total.value[4 * part + i], more[i]);
      }
    }

    Factors& factors = *reinterpret_cast<Factors*>(shared_memory);
    loader.store(factors, arguments.epilogue, threadIdx.x);
    barrier();
    factors.scale(arguments.epilogue, total);
    factors.finish(arguments.epilogue, total);
  }

  static int64_t blocks(const Problem& problem) {
    return TileScheduler::count(problem, kTileM, kTileN);
  }

  template <class A, class B>
  static const char* start(const Problem& problem, const GemmArguments<Epilogue, A, B>& gemm,
                           const Context& context) {
    Arguments arguments = {gemm, gemm.partials, gemm.k_split.splits};
    arguments.scheduler = TileScheduler::cover(problem, kTileM, kTileN, 1);
    return launch<SplitKReduce>(arguments, blocks(problem), context);
  }
};

}  // namespace fp8
