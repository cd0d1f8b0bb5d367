// What the kernels share in which each wave accumulates its own part of a block's tile.
#pragma once

#include "core/cost.h"
#include "hip/gemm/arguments.h"
#include "hip/source/conversion.h"
#include "hip/tile/accumulators.h"
#include "hip/tile/wave_tile.h"

namespace fp8 {

// A block's tile, its waves, and how many blocks the registers must leave room for.
template <int kM, int kN, int kK, int kWavesAlongM, int kWavesAlongN, int kBlocks = 2>
struct TileShape {
  static constexpr int kTileM = kM, kTileN = kN, kTileK = kK;
  static constexpr int kWavesM = kWavesAlongM, kWavesN = kWavesAlongN, kResident = kBlocks;
};

template <class MathType, class Shape, Scaling kLoopScaling, concepts::Epilogue EpilogueType>
struct BlockTile {
  using Math = MathType;
  using Mma = typename Math::Mma;
  using Arch = typename Math::Arch;
  using Epilogue = EpilogueType;
  using Arguments = ArgumentsFor<Math, Epilogue>;
  static constexpr Scaling kScaling = kLoopScaling;
  static constexpr int kTileM = Shape::kTileM, kTileN = Shape::kTileN, kTileK = Shape::kTileK;
  static constexpr int kStepK = kTileK, kWavesK = 1, kParts = Epilogue::kParts;
  static constexpr int kWaves = Shape::kWavesM * Shape::kWavesN;
  static constexpr int kThreads = kWaves * Arch::kWave, kResident = Shape::kResident;
  static constexpr int kWaveM = kTileM / Shape::kWavesM, kWaveN = kTileN / Shape::kWavesN;
  static constexpr Overheads kOverheads = {
      .step = 1000, .tile = 3000, .per_output = .2f, .reduction = 3200};

  static constexpr float kExposedShare = Arch::kExposedShare;

  static constexpr bool kTakesKGroups =
      kParts == 1 && kStepK <= kGroupGap && Math::B::kColumnShift == 0;
  static constexpr Capabilities kCapabilities = {
      .supported = kTakesKGroups ? Features{Feature::k_groups} : Features()};

  using Acc = Accumulators<Mma, kWaveM, kWaveN, kParts, kScaling>;
  // The epilogue takes about 32 of a lane's values at a time. More would not leave room for a
  // second set in the passes that need one, and would only make the code longer.
  static constexpr int kStripRows = std::clamp(32 * Arch::kWave / kWaveN, Mma::kM, kWaveM);
  static constexpr int kStrips = kWaveM / kStripRows;
  static_assert(kWaveM % kStripRows == 0);
  using Registers = WaveTile<Mma, kTileM, kTileN, kStripRows, Shape::kWavesN, kParts>;
  using RowsA = typename Addressing<kParts>::template RowsA<kTileM>;
  using RowsB = TileRows<kTileN, kParts, typename Registers::Layout>;

  using Factors = TileFactors<kTileM, kTileN, Epilogue>;

  // It takes the place of the operands' tiles.
  struct EpilogueShared {
    Factors factors;
    typename Registers::Maxima maxima;
  };

  // Where a wave's accumulators start in the shared tiles.
  struct Wave {
    int lane, row, column;

    static FP8_DEVICE Wave own() {
      const int index = uniform(threadIdx.x / Arch::kWave);
      return {int(threadIdx.x % Arch::kWave), index / Shape::kWavesN * kWaveM,
              index % Shape::kWavesN * kWaveN};
    }
  };

  // Loop has `main_loop(arguments, work, wave, acc)`, for at least one step.
  template <class Loop>
  static FP8_DEVICE void compute(const Arguments& arguments, const Work& work) {
    const Wave wave = Wave::own();
    Acc acc;
    // Each copy of the loop loses its own tests of the type.
    if (Math::kHasLoopForE2m1 && arguments.b.type == Type::e2m1) {
      if (work.steps.count() > 0) Loop::main_loop(arguments, work, wave, acc);
    } else {
      if (work.steps.count() > 0) Loop::main_loop(arguments, work, wave, acc);
    }
    finish(arguments, work, wave, acc);
  }

  template <class Loop>
  static FP8_DEVICE void run(const Arguments& arguments) {
    arguments.template preload_for_first_load<Math, kScaling, kTakesKGroups>();
    wait_for_previous_kernel();
    launch_dependents();
    Work work;
    if (!arguments.find(swizzle_for_xcds<Arch::kChiplets>(blockIdx.x, gridDim.x), work)) return;
    if (kTakesKGroups && arguments.k_offsets.data)
      work.steps = steps_of_group<kStepK>(arguments.k_offsets, work.tile.batch.inner);
    compute<Loop>(arguments, work);
  }

  // No wave may still be using the operands' tiles.
  static FP8_DEVICE void finish(const Arguments& arguments, const Work& work, const Wave& wave,
                                const Acc& acc) {
    auto& shared = *reinterpret_cast<EpilogueShared*>(shared_memory);
    // Or the compiler would work out the epilogue's addresses early, and hold them through the
    // loop.
    const uint32_t thread = opaque(threadIdx.x);
    const auto strip_at = [&](int strip) {
      return Registers(work.tile, arguments.scheduler.n, wave.row + strip * kStripRows, wave.column,
                       thread % Arch::kWave, shared.maxima);
    };
    if (arguments.partials.first.data) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        Registers tile = strip_at(strip);
        tile.take(acc, strip);
        arguments.partials.store(tile, work.split);
      }
      return;
    }

    const Epilogue& epilogue = arguments.epilogue;
    // The fast path is straight-line code, with no test for edges or passes between its stores.
    constexpr bool kHasFastPath = kStrips > 1 && kParts == 1;
    const bool is_fast_path = kHasFastPath && epilogue.only_rounds() &&
                              strip_at(0).has_whole_vectors(epilogue.out) &&
                              work.tile.row_end - work.tile.row >= kTileM &&
                              arguments.scheduler.n - work.tile.column >= kTileN;
    const bool has_factors =
        kScaling == Scaling::row || !is_fast_path || !Factors::are_ones(arguments);
    if (has_factors) {
      typename Factors::template Loader<kThreads> loader;
      loader.load(arguments, work.tile, thread);
      loader.store(shared.factors, epilogue, thread);
      barrier();
    }
    if constexpr (kHasFastPath) {
      const auto store_strips = [&]<Type kType>() {
        unrolled<kStrips>([&](auto strip) {
          Registers tile = strip_at(strip);
          tile.take(acc, strip);
          if (has_factors)
            shared.factors.scale(epilogue, tile), shared.factors.add_bias(epilogue, tile);
          tile.template store_as<kType, true>(epilogue.out);
        });
      };
      if (is_fast_path) {
        return epilogue.out.type == Type::bf16 ? store_strips.template operator()<Type::bf16>()
                                               : store_strips.template operator()<Type::fp16>();
      }
    }
#pragma unroll 1
    for (int strip = 0; strip < kStrips; ++strip) {
      Registers tile = strip_at(strip);
      with_constant<kStrips>(strip, [&](int constant) {
        tile.take(acc, constant);
        shared.factors.scale(epilogue, tile);
#pragma unroll
        for (float& value : tile.value) value = opaque_float(value);
      });
      shared.factors.finish(epilogue, tile);
    }
  }
};

}  // namespace fp8
