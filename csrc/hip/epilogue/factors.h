// The scales and the bias of one tile, in shared memory, and the passes that apply them.
#pragma once

#include "hip/epilogue/epilogue.h"
#include "hip/source/addressing.h"
#include "hip/tile/register_tile.h"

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

// A factor for each of kLength rows or columns, on its way through registers. The threads from
// kFirstThread on take turns, and hold theirs in their values from kFirst on.
template <int kLength, int kThreads, int kFirst, int kFirstThread>
struct FactorLine {
  static constexpr int kCount = ceil_div(kLength, kThreads), kEnd = kFirst + kCount;

  // `index_at(position)` must be within the matrix for any position below kLength.
  template <class IndexAt>
  static FP8_DEVICE void load(float* values, const Matrix& matrix, bool is_used, float otherwise,
                              uint32_t thread, IndexAt index_at) {
    thread -= kFirstThread;
    if (kLength < kThreads && thread >= kLength) return;
    float loaded[kCount];
    for (float& value : loaded) value = otherwise;
    if (is_used && matrix.data) {
      int64_t index[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        index[i] = index_at(lesser<uint32_t>(i * kThreads + thread, kLength - 1));
      if (__builtin_expect(matrix.type != Type::e8m0, true)) {
        load_floats(matrix, index, loaded);
      } else {
#pragma unroll
        for (int i = 0; i < kCount; ++i) loaded[i] = load_factor(matrix.data, index[i], Type::e8m0);
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[kFirst + i] = loaded[i];
  }

  static FP8_DEVICE void store(const float* values, float (&line)[kLength], uint32_t thread,
                               float factor = 1) {
    thread -= kFirstThread;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if ((i + 1) * kThreads <= kLength || i * kThreads + thread < kLength)
        line[i * kThreads + thread] = factor * values[kFirst + i];
    }
  }
};

template <int kTileM, int kTileN, class Epilogue>
struct alignas(16) TileFactors {
  static constexpr bool kHasBias = supports<Epilogue>(Feature::bias);

  float column[kTileN];
  float bias[kTileN];
  float row[kTileM];
  float constant;  // The epilogue's own.

  // One of kThreads threads' share. `load` is apart from `store` so that a kernel can do other
  // work while the loads are in flight.
  template <int kThreads>
  struct Loader {
    // Where there are threads enough, each holds just one value.
    static constexpr bool kIsSpread = 2 * kTileN + kTileM < kThreads;
    template <int kLength, int kFirst, int kFirstThread>
    using Line =
        FactorLine<kLength, kThreads, kIsSpread ? 0 : kFirst, kIsSpread ? kFirstThread : 0>;
    using Columns = Line<kTileN, 0, 0>;
    using Rows = Line<kTileM, Columns::kEnd, kTileN>;
    using Biases = Line<kTileN, Rows::kEnd, kTileN + kTileM>;
    static constexpr int kLast = kIsSpread ? 0 : Biases::kEnd;

    float values[kLast + 1] = {};

    // Zeros make a padding tile's results zero, as every activation keeps zero.
    FP8_DEVICE void load(const TileArguments<Epilogue>& arguments, const Tile& tile,
                         uint32_t thread) {
      const auto of_b = arguments.template rows_b<TileRows<kTileN, Epilogue::kParts>>(tile);
      const auto column_at = [&](uint32_t position) {
        return of_b.first + of_b.offset_at(position);
      };
      // The main loop applies a scale that changes along K.
      const auto load_scales = [&](auto line, const Matrix& scale, auto row_at) {
        line.load(values, scale, !tile.is_padding && !scale.column_stride, !tile.is_padding, thread,
                  [&](uint32_t position) { return scale.index(tile.batch, row_at(position), 0); });
      };
      load_scales(Columns(), arguments.scale_b, column_at);
      load_scales(Rows(), arguments.scale_a, [&](uint32_t position) {
        return arguments.addressing.row_of_a(
            lesser<int>(tile.row + position, arguments.scheduler.m - 1));
      });
      if constexpr (kHasBias) {
        const Matrix& bias = arguments.epilogue.bias;
        Biases::load(values, bias, !tile.is_padding, 0, thread, [&](uint32_t position) {
          return bias.index(tile.batch, 0, column_at(position));
        });
      }
      if (thread == kThreads - 1) values[kLast] = arguments.epilogue.load_constant();
    }

    FP8_DEVICE void store(TileFactors& factors, const Epilogue& epilogue, uint32_t thread) const {
      Columns::store(values, factors.column, thread, epilogue.alpha);
      Rows::store(values, factors.row, thread);
      if constexpr (kHasBias) Biases::store(values, factors.bias, thread);
      if (thread == kThreads - 1) factors.constant = values[kLast];
    }
  };

  // Whether the main loop has applied every scale, and there is no bias.
  static FP8_DEVICE bool are_ones(const TileArguments<Epilogue>& arguments) {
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
};

}  // namespace fp8
