// The scales and the bias of one tile, in shared memory, and the passes that apply them.
#pragma once

#include "hip/epilogue/epilogue.h"
#include "hip/source/addressing.h"

namespace fp8 {

// What every kernel needs to place a tile and to finish it.
template <concepts::Epilogue EpilogueType>
struct TileArguments {
  TileScheduler scheduler;
  Matrix scale_a, scale_b;
  EpilogueType epilogue;
  Addressing<EpilogueType::kParts> addressing;

  static TileArguments of(const Problem& problem, int tile_m, int tile_n, int band) {
    return {TileScheduler::cover(problem, tile_m, tile_n, band), problem.a.scale, problem.b.scale,
            EpilogueType(problem.epilogue), Addressing<EpilogueType::kParts>::of(problem)};
  }

  template <class Rows>
  FP8_DEVICE Rows rows_a(const Tile& tile) const {
    return addressing.template rows_a<Rows>(tile);
  }
  template <class Rows>
  FP8_DEVICE Rows rows_b(const Tile& tile) const {
    return addressing.template rows_b<Rows>(tile, scheduler.n);
  }
};

template <int kTileM, int kTileN, class Epilogue>
struct alignas(16) TileFactors {
  static constexpr bool kHasBias = supports<Epilogue>(Feature::bias);
  static constexpr int kEntries = 2 * kTileN + kTileM + 1;

  float column[kTileN];
  float bias[kTileN];
  float row[kTileM];
  float constant;  // The epilogue's own.

  // One of kThreads threads' entries. `load` is apart from `store` so that a kernel can do other
  // work while the loads are in flight.
  template <int kThreads>
  struct Loader {
    static constexpr int kCount = ceil_div(kEntries, kThreads);
    float values[kCount];

    FP8_DEVICE void load(const TileArguments<Epilogue>& arguments, const Tile& tile,
                         uint32_t thread) {
      // The remainder tells the compiler which array each round reads.
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        values[i] = load_entry(arguments, tile, i * kThreads + thread % kThreads);
    }

    FP8_DEVICE void store(TileFactors& factors, const Epilogue& epilogue, uint32_t thread) const {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int entry = i * kThreads + thread % kThreads;
        if (entry >= kEntries) continue;
        reinterpret_cast<float*>(&factors)[entry] =
            entry < kTileN ? epilogue.alpha * values[i] : values[i];
      }
    }
  };

  // Whether the main loop has applied every scale, and there is no bias.
  static FP8_INLINE bool are_ones(const TileArguments<Epilogue>& arguments) {
    if constexpr (kHasBias) {
      if (arguments.epilogue.bias.data) return false;
    }
    return arguments.scale_a.column_stride && arguments.scale_b.column_stride &&
           arguments.epilogue.alpha == 1;
  }

  template <class Registers>
  FP8_DEVICE void scale(const Epilogue& epilogue, Registers& tile) const {
    if constexpr (Epilogue::kSumsIntegers) {
      if (epilogue.stores_int32) return;
      // Or the compiler converts every strip ahead of the loop over them, and spills.
#pragma unroll
      for (float& value : tile.value) value = int32_t(opaque(bits_of(value)));
    }
    scale_floats(tile);
  }

  template <class Registers>
  FP8_DEVICE void scale_floats(Registers& tile) const {
#pragma unroll
    for (int i = 0; i < Registers::kSize; ++i) {
      tile.value[i] = apply_scales(tile.value[i], row[tile.row_of(i % Registers::kOutputs)],
                                   column[position(tile, i)]);
    }
  }

  template <class Registers>
  FP8_DEVICE void add_bias(const Epilogue& epilogue, Registers& tile) const {
    if constexpr (kHasBias) {
      if (epilogue.bias.data) {
#pragma unroll
        for (int i = 0; i < Registers::kSize; ++i)
          tile.value[i] = add_unfused(tile.value[i], bias[position(tile, i)]);
      }
    }
  }

  // Runs the epilogue on a tile that has its scales.
  template <class Registers>
  FP8_DEVICE void finish(const Epilogue& epilogue, Registers& tile) const {
    add_bias(epilogue, tile);
    epilogue.finish(tile, constant);
  }

 private:
  template <class Registers>
  static FP8_DEVICE int position(const Registers& tile, int i) {
    return i / Registers::kOutputs * (kTileN / Epilogue::kParts) +
           tile.column_of(i % Registers::kOutputs);
  }

  // Zeros make a padding tile's results zero, as every activation keeps zero.
  static FP8_DEVICE float load_entry(const TileArguments<Epilogue>& arguments, const Tile& tile,
                                     uint32_t entry) {
    if (entry == kEntries - 1) return arguments.epilogue.load_constant();
    if (tile.is_padding || entry >= kEntries) return 0;
    if (entry >= 2 * kTileN) {
      const int row = lesser<int>(tile.row + entry - 2 * kTileN, arguments.scheduler.m - 1);
      return epilogue_scale(arguments.scale_a, tile.batch, arguments.addressing.row_of_a(row));
    }
    const auto rows = arguments.template rows_b<TileRows<kTileN, Epilogue::kParts>>(tile);
    const int column = rows.first + rows.offset_at(entry % kTileN);
    if (entry < kTileN) return epilogue_scale(arguments.scale_b, tile.batch, column);
    if constexpr (kHasBias) return arguments.epilogue.bias.factor(tile.batch, 0, column, 0);
    return 0;
  }
};

}  // namespace fp8
