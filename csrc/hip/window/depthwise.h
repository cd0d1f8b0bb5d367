// Depthwise convolution. A filter has one channel, so there is nothing for a matrix unit to share,
// and each thread sums a few channels of a few outputs.
#pragma once

#include "hip/cast/grid.h"
#include "hip/epilogue/factors.h"
#include "hip/epilogue/linear.h"
#include "hip/tile/vector_tile.h"

namespace fp8 {

template <class Family>
struct DepthwiseKernel {
  using Arch = Family;
  static constexpr int kTileM = 64, kTileN = 64, kThreads = 256, kResident = 2;
  using Layout = RowLayout<Arch, 1, kTileM, kTileN, kThreads>;
  using Factors = TileFactors<kTileM, kTileN, LinearEpilogue>;
  static constexpr int kRows = Layout::kRows, kWidth = Layout::kWidth;
  static constexpr int kSharedBytes = sizeof(Factors);
  static_assert(kWidth == Depthwise::kChannelMultiple);

  struct Arguments : TileArguments<LinearEpilogue> {
    Matrix pixels, taps;
    Window window;
  };

  // FP8 fills only the first word.
  static FP8_DEVICE Vec64 load(const Matrix& matrix, uint32_t row, int column) {
    const char* address =
        static_cast<const char*>(matrix.data) +
        (uint64_t(row) * uint32_t(matrix.row_stride) + column) * size_of(matrix.type);
    return is_half(matrix.type) ? load64(address)
                                : Vec64{*reinterpret_cast<const uint32_t*>(address)};
  }

  // Only the first kWidth values count.
  static FP8_DEVICE FloatX8 widen(Vec64 codes, Type type) {
    if (!is_half(type)) return Fp8X8{codes}.template decode<Arch>(type).values();
    const Vec128 halves = {codes.word[0], codes.word[1]};
    return type == Type::bf16 ? WideX8<Type::bf16>{halves}.values()
                              : WideX8<Type::fp16>{halves}.values();
  }

  static FP8_DEVICE void run(const Arguments& arguments) {
    wait_for_previous_kernel();
    launch_dependents();
    Tile tile;
    if (!arguments.scheduler.find(blockIdx.x, tile)) return;
    VectorTile<Layout> acc = {{tile, arguments.scheduler.n, Layout::first_row(threadIdx.x),
                               Layout::first_column(threadIdx.x)}};
    typename Factors::template Loader<kThreads> loader;
    loader.load(arguments, tile, threadIdx.x);

    // Threads past an edge repeat the last row or column, and padding loads the first pixel.
    const Window& window = arguments.window;
    const int column = lesser(acc.out_column(0), arguments.scheduler.n - kWidth);
    Place corners[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      corners[i] = window.corner(lesser(acc.out_row(i * kWidth), tile.row_end - 1));
#pragma unroll 1
    for (int tap = 0; tap < window.taps(); ++tap) {
      const Vec64 filter = load(arguments.taps, tap, column);
      bool exists[kRows];
      Vec64 codes[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const Place place = corners[i] + window.offset(tap);
        exists[i] = window.is_inside(place);
        codes[i] = load(arguments.pixels, exists[i] ? place.pixel : 0, column);
      }
      const FloatX8 weights = widen(filter, arguments.taps.type);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const FloatX8 x = widen(exists[i] ? codes[i] : Vec64(), arguments.pixels.type);
#pragma unroll
        for (int j = 0; j < kWidth; ++j)
          acc.value[i * kWidth + j] = fmaf(x.value[j], weights.value[j], acc.value[i * kWidth + j]);
      }
    }

    Factors& factors = *reinterpret_cast<Factors*>(shared_memory);
    loader.store(factors, arguments.epilogue, threadIdx.x);
    barrier();
    factors.scale(arguments.epilogue, acc);
    factors.finish(arguments.epilogue, acc);
  }

  static const char* start(const Depthwise& job, const Context& context) {
    const Problem& product = job.product;
    const int64_t blocks = TileScheduler::count(product, kTileM, kTileN);
    if (blocks > max_blocks(kThreads)) return kTooManyElements;
    const Arguments arguments = {TileArguments<LinearEpilogue>::of(product, kTileM, kTileN, 1),
                                 product.a.values, product.b.values, job.window};
    return launch<DepthwiseKernel>(arguments, blocks, context);
  }
};

}  // namespace fp8
