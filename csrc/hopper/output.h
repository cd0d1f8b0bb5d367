// The Hopper epilogue. Each warp stores its own 16 rows of x, and waits for no other warp.
#pragma once

#include "hip/epilogue.h"
#include "hopper/layout.h"

namespace fp8::hopper {

template <class L>
class Output {
  using Sums = typename L::Sums;
  static constexpr int kSquares = L::kRowsY / 16;  // A square is 16x16: eight sums of each lane.

 public:
  // The columns of a box of the output's tensor map, which also set its swizzle.
  static constexpr int kBoxColumns = L::kTileN % 64 == 0 ? 64 : L::kTileN % 32 == 0 ? 32 : 16;

  FP8_DEVICE Output(const Arguments& arguments, const Tile& tile, int warp, int lane)
      : arguments_(arguments), tile_(tile), warp_(warp), lane_(lane) {}

  FP8_DEVICE void store(Sums& sums) const {
    const Problem& problem = arguments_.problem;
    const int first_row = tile_.row + (L::kSwapped ? 0 : warp_ * 16);
    if (first_row >= tile_.row_end) return;
    scale_and_bias(sums);
    if (!is_plain(arguments_, tile_, first_row)) return store_general(sums);
    if (problem.out.type == Type::bf16) {
      stage<Type::bf16>(sums);
    } else {
      stage<Type::fp16>(sums);
    }
    L::kSwapped ? store_squares() : publish_to_copy_engine();
  }

  // Hands the boxes that `warp` staged to the copy engine. Starting a store can block, so a warp
  // that does not multiply does it, while the next tile's main loop runs.
  static FP8_DEVICE void store_boxes(const Arguments& arguments, const Maps& maps, const Tile& tile,
                                     int warp) {
    const int first_row = tile.row + warp * 16;
    if (first_row >= tile.row_end || !is_plain(arguments, tile, first_row)) return;
    Corner corner = corner_of(arguments.problem.out, tile.batch, first_row, tile.column);
#pragma unroll 1
    for (int box = 0; box < L::kTileN / kBoxColumns; ++box, corner.column += kBoxColumns) {
      store_box(maps.out, corner, shared_address(L::shared().staging[warp]) + box * kBoxBytes);
    }
  }

 private:
  static FP8_DEVICE bool is_plain(const Arguments& arguments, const Tile& tile, int first_row) {
    // The copy engine clips at the matrix's edges, but not at a group's.
    const bool clipped =
        L::kSwapped || first_row + 16 <= tile.row_end || tile.row_end == arguments.problem.m;
    return arguments.plain_output && !tile.is_filler && clipped;
  }

  FP8_DEVICE char* staging() const { return L::shared().staging[warp_]; }

  // Where sum i lies in the tile.
  FP8_DEVICE int x_of(int i) const { return warp_ * 16 + lane_ / 4 + i / 2 % 2 * 8; }
  FP8_DEVICE int y_of(int i) const { return i / 4 * 8 + lane_ % 4 * 2 + i % 2; }
  FP8_DEVICE int row_of(int i) const { return L::kSwapped ? y_of(i) : x_of(i); }
  FP8_DEVICE int column_of(int i) const { return L::kSwapped ? x_of(i) : y_of(i); }

  // Reading a value for each column takes longer than the arithmetic, so it is done only if needed.
  FP8_DEVICE void scale_and_bias(Sums& sums) const {
    const auto& factors = L::shared().brief.factors;
    const Matrix& scale_b = arguments_.problem.scale_b;
    const bool per_column = L::kSwapped || (scale_b.row_stride && !scale_b.column_stride);
    if (per_column) {
#pragma unroll
      for (int i = 0; i < L::kSums; ++i)
        sums[i] *= factors.row[row_of(i)] * factors.column[column_of(i)];
    }
    if constexpr (!L::kSwapped) {
      // Not an else: the compiler would merge the two, and hold a factor for every sum.
      const float whole = factors.column[0];
      const float of_row[] = {per_column ? 1 : factors.row[row_of(0)] * whole,
                              per_column ? 1 : factors.row[row_of(2)] * whole};
      if (of_row[0] != 1 || of_row[1] != 1) {
#pragma unroll
        for (int i = 0; i < L::kSums; ++i) sums[i] *= of_row[i / 2 % 2];
      }
    }
    if (!arguments_.problem.bias.data) return;
#pragma unroll
    for (int i = 0; i < L::kSums; ++i) sums[i] += factors.bias[column_of(i)];
  }

  static constexpr int kRowBytes = 2 * kBoxColumns, kBoxBytes = 16 * kRowBytes;
  static constexpr int kSquareBytes = 32 * sizeof(Vec128);

  // Rounds the sums into shared memory: as swizzled boxes, or as transposed squares in lane order.
  template <Type kOut>
  FP8_DEVICE void stage(Sums& sums) const {
    constexpr int kBoxSquares = kBoxColumns / 16;
    const int row = lane_ % 16, swizzle = row * kRowBytes / 128 % (kRowBytes / 16);
    const uint32_t base = shared_address(staging());
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      Vec128 halves;
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        const float low = sums[square * 8 + w * 2], high = sums[square * 8 + w * 2 + 1];
        halves.word[w] = kOut == Type::bf16 ? pack_bf16(low, high) : pack_fp16(low, high);
      }
      const int vec = (square % kBoxSquares * 2 + lane_ / 16) ^ swizzle;
      const int offset =
          L::kSwapped ? square * kSquareBytes + lane_ * sizeof(Vec128)
                      : square / kBoxSquares * kBoxBytes + row * kRowBytes + vec * sizeof(Vec128);
      store_matrices<L::kSwapped>(base + offset, halves);
    }
  }

  // Each lane finds eight consecutive columns of one row in each square.
  FP8_DEVICE void store_squares() const {
    const Problem& problem = arguments_.problem;
    const int row = tile_.row + lane_ / 16 * 8 + lane_ % 8;
    const int column = tile_.column + warp_ * 16 + lane_ / 8 % 2 * 8;
    char* out =
        static_cast<char*>(problem.out.data) + 2 * problem.out.index(tile_.batch, row, column);
    wave_barrier();
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      if (row + square * 16 >= tile_.row_end || column >= problem.n) continue;
      store128(out + square * 32 * problem.out.row_stride,
               load128(staging() + square * kSquareBytes + lane_ * sizeof(Vec128)));
    }
  }

  // Any output, through the epilogue of the shared kernels.
  FP8_DEVICE void store_general(Sums& sums) const {
    constexpr int kStride = 20;
    static_assert(16 * kStride * sizeof(float) <= L::kStagingBytes);
    float* rows = reinterpret_cast<float*>(staging());
#pragma unroll 1
    for (int square = 0; square < kSquares; ++square) {
#pragma unroll
      for (int candidate = 0; candidate < kSquares; ++candidate) {
        if (candidate != square) continue;
#pragma unroll
        for (int i = 0; i < 8; ++i)
          rows[row_of(i) % 16 * kStride + column_of(i) % 16] = sums[candidate * 8 + i];
      }
      wave_barrier();
      const int top = tile_.row + 16 * (L::kSwapped ? square : warp_);
      const int column = tile_.column + 16 * (L::kSwapped ? warp_ : square) + lane_ % 4 * 4;
#pragma unroll 1
      for (int row = lane_ / 4; row < 16; row += 8) {
        if (top + row >= tile_.row_end || column >= arguments_.problem.n) continue;
        store_outputs(arguments_.problem, tile_, top + row, column,
                      bit_cast<Float4>(load128(rows + row * kStride + lane_ % 4 * 4)));
      }
      wave_barrier();
    }
  }

  const Arguments& arguments_;
  const Tile tile_;
  int warp_, lane_;
};

}  // namespace fp8::hopper
