// Turns kernel types into the entries of a Device's table.
#pragma once

#include <cstdio>
#include <typeinfo>
#include <vector>

#include "core/cost.h"
#include "hip/cast/table.h"
#include "hip/list_gemm.h"
#include "hip/skinny_gemm.h"
#include "hip/tiled_gemm.h"

namespace fp8 {

template <class K>
struct TableEntry {
  using Math = typename K::Math;
  using Mma = typename K::Mma;
  static constexpr size_t kMaxWorkspaceBytes = 64 << 20;
  static constexpr bool kIsList = requires { &K::start; };

  static bool accepts(const Problem& problem) {
    return Math::A::accepts(problem.a.type) && Math::B::accepts(problem.b.type) &&
           covers(K::kScaling, problem.scaling());
  }

  static TileGrid grid_of(const Problem& problem, const Config& config) {
    return TileGrid::cover(problem, K::kTileM, K::kTileN, config.split_k, config.tile_order);
  }

  static bool supports(const Kernel& kernel, const Problem& problem, const Config& config) {
    return config.multicast == Multicast::none && K::reaches(problem) &&
           config.split_k <= (kIsList ? 1 : greater(problem.k / K::kTileK, 1)) &&
           split_k_workspace_bytes(kernel, problem, config, 0) <= kMaxWorkspaceBytes &&
           grid_of(problem, config).blocks(problem) <= max_blocks(K::kThreads);
  }

  static float estimate_us(const Kernel& kernel, const Problem& problem, const Config& config,
                           const Rates& rates, int units) {
    return model_us(kernel, problem, config, rates, units, units * kernel.resident_blocks,
                    K::kOverheads);
  }

  static const char* start(const Kernel&, const Problem& problem, const Config& config,
                           const Context& context) {
    GemmArguments arguments = {
        problem, grid_of(problem, config),
        static_cast<Float4*>(config.split_k > 1 ? context.workspace : nullptr)};
    arguments.problem.alpha *= Math::A::kCorrection * Math::B::kCorrection;
    if (auto error = launch<K>(arguments, arguments.grid.blocks(problem), context)) return error;
    return config.split_k > 1 ? SplitKReduce<typename K::Arch>::start(arguments, context) : nullptr;
  }

  // Conversions, promotion and small wave tiles all take issue slots from the matrix unit.
  static constexpr float macs_per_cycle() {
    using Sums = typename K::Sums;
    const float rows = Sums::kTilesM * Mma::kM, columns = Sums::kTilesN * Mma::kN;
    const float conversion =
        Math::A::kConversionCost / K::kTileN + Math::B::kConversionCost / K::kTileM;
    const float promotion = K::kScaling == Scaling::fine  ? 1.f
                            : K::kScaling == Scaling::row ? 0
                                                          : .3f;
    return Mma::kMacsPerCycle / (1 + 8 / rows + 8 / columns + conversion + promotion);
  }

  static Kernel make() {
    Kernel kernel = {.symbol = typeid(K).name(),
                     .tile_m = K::kTileM,
                     .tile_n = K::kTileN,
                     .tile_k = K::kTileK,
                     .threads = K::kThreads,
                     .shared_bytes = K::kSharedBytes,
                     .resident_blocks = K::kResident,
                     .macs_per_cycle = macs_per_cycle(),
                     .reads_row_major_b = requires { K::kReadsRowMajorB; },
                     .accepts = accepts,
                     .supports = supports,
                     .estimate_us = estimate_us,
                     .workspace_bytes = split_k_workspace_bytes};
    if constexpr (kIsList) {
      kernel.launch_list = K::start;
    } else {
      kernel.launch = start;
    }
    const auto operand = [](Type from, Type to) {
      return from != kAnyType ? name_of(from) : to == Type::fp16 ? "anyfp16" : "anybf16";
    };
    snprintf(kernel.name, sizeof(kernel.name), "%s_%dx%dx%d_w%d_%s_%s_%s_%s", K::kName, K::kTileM,
             K::kTileN, K::kTileK, K::kWaves, Mma::kName, operand(Math::kTypeA, Mma::kTypeA),
             operand(Math::kTypeB, Mma::kTypeB), name_of(K::kScaling));
    return kernel;
  }
};

// A family lists its kernels by calling these. Every call costs compile time, so the rarer types
// get few shapes.
class KernelTable {
 public:
  template <class K>
  void add() {
    kernels_.push_back(TableEntry<K>::make());
  }

  template <class Math, Scaling kScaling, class... Shapes>
  void tiled() {
    (add<TiledGemm<Math, Shapes, kScaling>>(), ...);
  }

  template <class Math, Scaling kScaling, class... Shapes>
  void skinny() {
    (add<SkinnyGemm<Math, Shapes, kScaling>>(), ...);
  }

  template <class Math, Scaling kScaling, class... Shapes>
  void list() {
    (add<ListGemm<TiledGemm<Math, Shapes, kScaling>>>(), ...);
  }

  // The pairs of a card's own types that have e5m2 in them.
  template <class Tiled, class Skinny, class... Mmas>
  void e5m2_pairs() {
    (tiled<Math<Mmas>, Scaling::block, Tiled>(), ...);
    (skinny<Math<Mmas>, Scaling::block, Skinny>(), ...);
  }

  // The kernels on a 16-bit instruction: for kWeights against that type, and for any two types that
  // widen to it, with every scaling.
  template <class Mma, Type kWeights, class Shapes, class SkinnyMma = Mma>
  void sixteen_bit() {
    using enum Scaling;
    tiled<Math<Mma, Mma::kTypeA, kWeights>, block, typename Shapes::Large,
          typename Shapes::Small>();
    skinny<Math<SkinnyMma, Mma::kTypeA, kWeights>, block, typename Shapes::Skinny>();

    using Any = Math<Mma, kAnyType, kAnyType>;
    tiled<Any, block, typename Shapes::Medium>();
    tiled<Any, fine, typename Shapes::Small>();
    skinny<Math<SkinnyMma, kAnyType, kAnyType>, block, typename Shapes::SkinnyAny>();
    skinny<Math<SkinnyMma, kAnyType, kAnyType>, fine, typename Shapes::SkinnyAny>();
    list<Any, fine, typename Shapes::Small>();
    add<TransposingGemm<Any, typename Shapes::Transposing, fine>>();
  }

  // The table must outlive the device.
  template <class Arch>
  void fill(Device& device) const {
    device.kernels = kernels_.data();
    device.kernel_count = kernels_.size();
    add_conversions<Arch>(device);
    device.is_capturing = is_capturing;
  }

 private:
  std::vector<Kernel> kernels_;
};

}  // namespace fp8
