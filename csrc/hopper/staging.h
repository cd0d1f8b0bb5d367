// Each warp's buffer in shared memory, through which its addend comes and its results go.
#pragma once

#include "hopper/layout.h"

namespace fp8::hopper {

template <class L>
struct Staging {
  using Params = typename L::Params;

  static constexpr bool takes(Type type) {
    return is_half(type) || type == Type::e4m3fn || type == Type::e5m2;
  }

  // Of a row of a box of the output's tensor map. It also sets the swizzle.
  static FP8_INLINE constexpr int box_bytes(int element_bytes) {
    const int bytes = L::kOutColumns * element_bytes;
    return lesser(bytes & -bytes, 128);
  }

  static FP8_DEVICE char* of(int warp) { return L::shared().staging[warp]; }

  // Where a warp's rows and columns start in the tile.
  static FP8_DEVICE int first_row(int warp) { return L::kSwapped ? 0 : 16 * warp; }
  static FP8_DEVICE int first_column(int warp) { return L::kSwapped ? 16 * warp : 0; }

  // Of 16 bytes of a row. They lie in TMA's swizzled boxes or, if swapped, in stmatrix's order.
  template <int kElementBytes>
  static FP8_DEVICE uint32_t offset(uint32_t row, uint32_t vec) {
    if constexpr (L::kSwapped) {
      return ((row / 8 * kElementBytes + vec) * 8 + row % 8) * sizeof(Vec128);
    } else {
      constexpr uint32_t kBytes = box_bytes(kElementBytes), kVecs = kBytes / sizeof(Vec128);
      const uint32_t swizzle = row * kBytes / 128 % kVecs;
      return (vec / kVecs * 16 + row) * kBytes + (vec % kVecs ^ swizzle) * sizeof(Vec128);
    }
  }

  // A swapped tile's rows are too short to be worth TMA's latency. TMA clips at the matrix's edges,
  // but not at a group's.
  static FP8_DEVICE bool stores_by_tma(const Params& params, const Tile& tile, int warp) {
    return !L::kSwapped && params.stages_out &&
           (tile.row + first_row(warp) + 16 <= tile.row_end || tile.row_end == params.scheduler.m);
  }

  // Calls `body(staged, in_memory)` for the lane's share of the vectors that lie within `matrix`.
  template <int kElementBytes, int kUnroll, class Body>
  static FP8_DEVICE void for_each_vec(const Matrix& matrix, const Tile& tile, int columns, int warp,
                                      uint32_t lane, Body body) {
    constexpr uint32_t kElements = sizeof(Vec128) / kElementBytes;
    constexpr uint32_t kRowVecs = L::kWarpColumns / kElements, kVecs = L::kWarpRows * kRowVecs;
    const int top = tile.row + first_row(warp);
    const int left = uint32_t(tile.column) / L::Epilogue::kParts + first_column(warp);
    char* origin =
        static_cast<char*>(matrix.data) +
        (matrix.batch_offset(tile.batch) + top * matrix.row_stride + left) * kElementBytes;
#pragma unroll kUnroll
    for (uint32_t first = 0; first < kVecs; first += 32) {
      const uint32_t row = (first + lane) / kRowVecs, vec = (first + lane) % kRowVecs;
      if (row >= L::kWarpRows || top + row >= tile.row_end || left + vec * kElements >= columns)
        continue;
      body(of(warp) + offset<kElementBytes>(row, vec),
           origin + row * matrix.row_stride * kElementBytes + vec * sizeof(Vec128));
    }
  }

  // A strip of a swapped tile. All its loads come first, as a branch around each would cost more
  // than the rest of the epilogue.
  template <int kElementBytes>
  static FP8_DEVICE void store_strip(const Matrix& out, const Tile& strip, int columns, int warp,
                                     uint32_t lane) {
    constexpr uint32_t kRoundRows = 32 / kElementBytes,
                       kRounds = ceil_div(L::kWarpRows, kRoundRows);
    const int row = lane / kElementBytes, vec = lane % kElementBytes;
    const int column = uint32_t(strip.column) / L::Epilogue::kParts + first_column(warp) +
                       vec * sizeof(Vec128) / kElementBytes;
    const int rows = column < columns ? lesser(strip.row_end - strip.row, L::kWarpRows) : 0;
    char* address = static_cast<char*>(out.data) +
                    (out.batch_offset(strip.batch) + (strip.row + row) * out.row_stride + column) *
                        kElementBytes;
    Vec128 staged[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; ++i)
      staged[i] = load128(of(warp) + offset<kElementBytes>(i * kRoundRows + row, vec));
#pragma unroll
    for (int i = 0; i < kRounds; ++i, address += kRoundRows * kElementBytes * out.row_stride) {
      if (int(i * kRoundRows + row) < rows) store128(address, staged[i]);
    }
  }

  // Hands the boxes that `warp` staged to TMA. Starting a store can block, so a warp that does not
  // multiply does it, while the next tile's main loop runs.
  static FP8_DEVICE void store_boxes(const Params& params, const Maps<L>& maps, const Tile& tile,
                                     int warp) {
    const int row = tile.row + first_row(warp);
    if (row >= tile.row_end || !stores_by_tma(params, tile, warp)) return;
    const bool is_wide = is_half(params.epilogue.out.type);
    const int bytes = is_wide ? box_bytes(2) : box_bytes(1), columns = is_wide ? bytes / 2 : bytes;
    const int left = uint32_t(tile.column) / L::Epilogue::kParts;
    Coordinates at = params.mask_out.coordinates(tile.batch, row, left);
#pragma unroll 1
    for (uint32_t box = shared_address(of(warp)); at.column < left + L::kOutColumns;
         at.column += columns, box += 16 * bytes) {
      tma_store(maps.out, at, box);
    }
  }
};

}  // namespace fp8::hopper
