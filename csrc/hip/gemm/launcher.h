// The host side of the kernels in which a block computes one tile, or one split of its K.
#pragma once

#include <algorithm>
#include <cstdio>
#include <span>

#include "core/cost.h"
#include "hip/gemm/split_k.h"

namespace fp8 {

template <class K>
struct Launcher : K {
  using Entry = K;
  using K::kTileM, K::kTileN;
  using typename K::Arch, typename K::Epilogue, typename K::Math, typename K::Mma;
  using Reduce = SplitKReduce<Arch, Epilogue>;
  static_assert(Epilogue::kSumsIntegers == std::is_integral_v<typename Mma::Accumulator>);
  static constexpr int kBlockThreads = K::kThreads;
  static constexpr size_t kMaxWorkspaceBytes = 64 << 20;
  static constexpr Capabilities kCapabilities =
      K::kCapabilities | Math::kCapabilities | Epilogue::kCapabilities |
      TileScheduler::kCapabilities | Addressing<Epilogue::kParts>::kCapabilities;

  static void write_name(std::span<char> name, const char* kind) {
    snprintf(name.data(), name.size(), "%s_%dx%dx%d_w%d_%s_%s_%s_%s%s", kind, kTileM, kTileN,
             K::kTileK, K::kWaves, Mma::kName, Math::A::kName, Math::B::kName,
             loop_name(K::kScaling), Epilogue::kSuffix);
  }

  static void write_summation(std::span<char> name) {
    snprintf(name.data(), name.size(), "%s_k%dx%d_%s_%s_%s_%s", K::kOrder, K::kStepK, K::kWavesK,
             Mma::kName, name_of(Mma::kTypeA), name_of(Mma::kTypeB), loop_name(K::kScaling));
  }

  // Conversions, promotion and small wave tiles all take issue slots from the matrix unit. The
  // figures follow the H100's timings and `torch_fp8-kernels`.
  static constexpr float macs_per_cycle() {
    const float rows = K::Acc::kTilesM * Mma::kM, columns = K::Acc::kTilesN * Mma::kN;
    const float conversion = (Math::A::kInstructions / kTileN + Math::B::kInstructions / kTileM) *
                             Mma::kMacsPerCycle / Arch::kLanesPerCycle;
    // The skinny loop loads each output's scales for every 32 elements. A slow instruction hides
    // more of that.
    const float fine = K::kWavesK == 1
                           ? 1
                           : std::clamp(.25f * Mma::kMacsPerCycle / Arch::kLanesPerCycle, 1.f, 4.f);
    const float promotion = K::kScaling == Scaling::fine      ? fine
                            : K::kScaling == Scaling::fine128 ? .7f
                            : K::kScaling == Scaling::row     ? 0
                                                              : .3f;
    return Mma::kMacsPerCycle /
           (1 + conversion + K::kExposedShare * (8 / rows + 8 / columns + promotion));
  }

  static size_t workspace_bytes(const Kernel&, const Problem& problem, const Config& config, int) {
    return Partials::bytes(problem, config.split_k);
  }

  static bool supports(const Kernel&, const Problem& problem, const Config& config) {
    const int splits = config.split_k;
    return config.multicast == Multicast::none && K::reaches(problem) &&
           reaches_group_scales(Math::A::operand_of(problem.a, problem), problem.k, kTileM) &&
           reaches_group_scales(Math::B::operand_of(problem.b, problem), problem.k,
                                K::RowsB::largest_offset(problem.n)) &&
           splits <= (problem.k_offsets.data ? 1 : greater(problem.k / K::kTileK, 1)) &&
           Partials::bytes(problem, splits) <= kMaxWorkspaceBytes &&
           TileScheduler::count(problem, kTileM, kTileN) * splits <= max_blocks(K::kThreads) &&
           (splits == 1 || Reduce::blocks(problem) <= max_blocks(Reduce::kThreads));
  }

  static float estimate_us(const Kernel& kernel, const Problem& problem, const Config& config,
                           const Rates& rates, int units) {
    const bool waits_for_fnuz = K::kWavesK > 1 && is_fnuz(problem.b.values.type);
    return (waits_for_fnuz ? Arch::kFnuzSlowdown : 1) *
           model_us(kernel, problem, config, rates, units, units * kernel.resident_blocks,
                    K::kOverheads);
  }

  static const char* start(const Kernel&, const Problem& problem, const Config& config,
                           const Context& context) {
    const int splits = config.split_k;
    const uint32_t tiles = TileScheduler::count(problem, kTileM, kTileN);
    typename K::Arguments arguments = {
        TileArguments<Epilogue>::of(problem, kTileM, kTileN, config.tile_order),
        Math::A::operand_of(problem.a, problem),
        Math::B::operand_of(problem.b, problem),
        problem.k,
        KSplit::of(ceil_div(problem.k, K::kStepK), splits),
        FastDivisor(tiles),
        Partials::in(splits > 1 ? context.workspace : nullptr, problem),
        problem.k_offsets};
    arguments.epilogue.alpha *= Math::kCorrection;
    if (auto error = launch<K>(arguments, tiles * splits, context)) return error;
    return splits > 1 ? Reduce::start(problem, arguments, context) : nullptr;
  }
};

}  // namespace fp8
