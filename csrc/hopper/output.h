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
    if (!L::kSwapped && lane_ == 0) wait_for_stores<0>();
    wave_barrier();
    if (!arguments_.plain_output || tile_.is_filler) return store_general(sums);
    if constexpr (L::kSwapped) {
      store_transposed(sums);
    } else if (first_row + 16 <= tile_.row_end || tile_.row_end == problem.m) {
      store_boxes(sums);  // The copy engine clips at the matrix's edges, but not at a group's.
    } else {
      store_general(sums);
    }
  }

 private:
  FP8_DEVICE char* staging() const { return L::shared().staging[warp_]; }

  // Scales, biases and rounds one square.
  FP8_DEVICE Chunk finish(Sums& sums, int square) const {
    const auto& factors = L::shared().factors;
    const bool is_bf16 = arguments_.problem.out.type == Type::bf16;
    Chunk halves;
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      const int x = warp_ * 16 + lane_ / 4 + w % 2 * 8, y = square * 16 + w / 2 * 8 + lane_ % 4 * 2;
      float value[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int row = L::kSwapped ? y + i : x, column = L::kSwapped ? x : y + i;
        value[i] = sums[square * 8 + w * 2 + i] * (factors.row[row] * factors.column[column]) +
                   factors.bias[column];
      }
      halves.word[w] = is_bf16 ? pack_bf16(value[0], value[1]) : pack_fp16(value[0], value[1]);
    }
    return halves;
  }

  // The copy engine drains the last boxes while the next tile's main loop runs.
  FP8_DEVICE void store_boxes(Sums& sums) const {
    constexpr int kRowBytes = 2 * kBoxColumns, kBoxBytes = 16 * kRowBytes, kBoxSquares = kBoxColumns / 16;
    constexpr int kBuffers = L::kStagingBytes / kBoxBytes;
    const int row = lane_ % 16, swizzle = row * kRowBytes / 128 % (kRowBytes / 16);
    Corner corner = corner_of(arguments_.problem.out, tile_.batch, tile_.row + warp_ * 16, tile_.column);
#pragma unroll
    for (int box = 0; box < L::kTileN / kBoxColumns; ++box, corner.column += kBoxColumns) {
      Chunk halves[kBoxSquares];
#pragma unroll
      for (int i = 0; i < kBoxSquares; ++i) halves[i] = finish(sums, box * kBoxSquares + i);
      if (box >= kBuffers) {
        if (lane_ == 0) wait_for_stores<kBuffers - 1>();
        wave_barrier();
      }
      const uint32_t buffer = shared_address(staging()) + box % kBuffers * kBoxBytes;
#pragma unroll
      for (int i = 0; i < kBoxSquares; ++i) {
        store_matrices<false>(buffer + row * kRowBytes + ((2 * i + lane_ / 16) ^ swizzle) * 16, halves[i]);
      }
      publish_to_copy_engine();
      wave_barrier();
      if (lane_ == 0) store_box(arguments_.out, corner, buffer);
    }
  }

  // Each lane ends with eight consecutive columns of one row of each square.
  FP8_DEVICE void store_transposed(Sums& sums) const {
    constexpr int kSquareBytes = 512, kBatch = lesser(kSquares, L::kStagingBytes / kSquareBytes);
    static_assert(kSquares % kBatch == 0);
    const Problem& problem = arguments_.problem;
    const int row = tile_.row + lane_ / 16 * 8 + lane_ % 8;
    const int column = tile_.column + warp_ * 16 + lane_ / 8 % 2 * 8;
    char* slot = staging() + lane_ * sizeof(Chunk);
    char* out = problem.out.address(tile_.batch, row, column);
#pragma unroll
    for (int first = 0; first < kSquares; first += kBatch) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        store_matrices<true>(shared_address(slot) + i * kSquareBytes, finish(sums, first + i));
      }
      wave_barrier();
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (row + (first + i) * 16 >= tile_.row_end || column >= problem.n) continue;
        store_chunk(out + (first + i) * 32 * problem.out.row_stride, load_chunk(slot + i * kSquareBytes));
      }
      wave_barrier();
    }
  }

  // Any output, through the epilogue of the shared kernels.
  FP8_DEVICE void store_general(Sums& sums) const {
    constexpr int kStride = 20;
    static_assert(16 * kStride * sizeof(float) <= L::kStagingBytes);
    const auto& factors = L::shared().factors;
    float* rows = reinterpret_cast<float*>(staging());
#pragma unroll 1
    for (int square = 0; square < kSquares; ++square) {
#pragma unroll
      for (int candidate = 0; candidate < kSquares; ++candidate) {
        if (candidate != square) continue;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const int x = lane_ / 4 + i / 2 % 2 * 8, y = i / 4 * 8 + lane_ % 4 * 2 + i % 2;
          rows[L::kSwapped ? y * kStride + x : x * kStride + y] = sums[candidate * 8 + i];
        }
      }
      wave_barrier();
      const int top = 16 * (L::kSwapped ? square : warp_);
      const int column = 16 * (L::kSwapped ? warp_ : square) + lane_ % 4 * 4;
      const Columns columns = {bit_cast<Float4>(load_chunk(factors.column + column)),
                               bit_cast<Float4>(load_chunk(factors.bias + column))};
#pragma unroll 1
      for (int row = lane_ / 4; row < 16; row += 8) {
        if (tile_.row + top + row >= tile_.row_end || tile_.column + column >= arguments_.problem.n) continue;
        store_outputs(arguments_.problem, tile_, tile_.row + top + row, tile_.column + column,
                      bit_cast<Float4>(load_chunk(rows + row * kStride + lane_ % 4 * 4)),
                      factors.row[top + row], columns);
      }
      wave_barrier();
    }
  }

  const Arguments& arguments_;
  const Tile& tile_;
  int warp_, lane_;
};

}  // namespace fp8::hopper
