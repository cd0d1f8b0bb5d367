// Each warp's buffer in shared memory, through which its addend comes and its results go.
#pragma once

#include <bit>

#include "hopper/layout.h"

namespace fp8::hopper {

template <class L>
struct Staging {
  using Params = typename L::Params;

  static constexpr bool takes(Type type) {
    return is_half(type) || type == Type::e4m3fn || type == Type::e5m2;
  }

  // Of a row of a box of the output or the addend. It also sets the swizzle.
  static FP8_INLINE constexpr int box_bytes(int element_bytes) {
    const int bytes = L::kOutColumns * element_bytes;
    return lesser(bytes & -bytes, 128);
  }

  static FP8_DEVICE char* of(int warp) { return L::shared().staging[warp]; }

  // Where a warp's rows and columns start in the tile.
  static FP8_DEVICE int first_row(int warp) { return L::kSwapped ? 0 : 16 * warp; }
  static FP8_DEVICE int first_column(int warp) { return L::kSwapped ? 16 * warp : 0; }
  static FP8_DEVICE bool has_rows(const Tile& tile, int warp) {
    return tile.row + first_row(warp) < tile.row_end;
  }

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

  // A lane's share of the first kRows rows that a warp has of a matrix. It keeps to one column of
  // vectors, so that a round costs few instructions, and takes the rows before `end`.
  template <int kElementBytes, int kRows>
  struct Share {
    static constexpr uint32_t kElements = sizeof(Vec128) / kElementBytes;
    static constexpr uint32_t kRowVecs = L::kWarpColumns / kElements;
    static constexpr uint32_t kRowLanes = std::bit_ceil(kRowVecs), kRoundRows = 32 / kRowLanes;
    static constexpr int kRounds = ceil_div(kRows, kRoundRows);

    int row, vec, end;
    char *buffer, *address;
    int64_t round_bytes;

    FP8_DEVICE Share(const Matrix& matrix, const Tile& tile, int columns, int warp, uint32_t lane)
        : row(lane / kRowLanes), vec(lane % kRowLanes), buffer(of(warp)) {
      const int top = tile.row + first_row(warp);
      const int column =
          uint32_t(tile.column) / L::Epilogue::kParts + first_column(warp) + vec * kElements;
      end = vec < kRowVecs && column < columns ? lesser(tile.row_end - top, kRows) : 0;
      address = static_cast<char*>(matrix.data) +
                (matrix.batch_offset(tile.batch) + (top + row) * matrix.row_stride + column) *
                    kElementBytes;
      round_bytes = kRoundRows * kElementBytes * matrix.row_stride;
    }

    FP8_DEVICE char* staged(int round) const {
      return buffer + offset<kElementBytes>(round * kRoundRows + row, vec);
    }

    // Calls `body(round, in_memory)`.
    template <int kUnroll = 4, class Body>
    FP8_DEVICE void for_each(Body body) const {
      char* at = address;
#pragma unroll kUnroll
      for (int round = 0; round < kRounds; ++round, at += round_bytes) {
        if (int(round * kRoundRows + row) < end) body(round, at);
      }
    }
  };

  // Starts to copy as many rows of a swapped tile's addend as the buffer holds.
  static FP8_DEVICE void copy_addend(const Matrix& addend, const Tile& tile, int columns, int warp,
                                     uint32_t lane) {
    const Share<2, L::kAddendRows> share(addend, tile, columns, warp, lane);
    share.for_each([&](int round, const char* at) { copy128(share.staged(round), at); });
  }

  // A strip's results, where TMA does not store them.
  template <int kElementBytes>
  static FP8_DEVICE void store_strip(const Matrix& out, const Tile& strip, int columns, int warp,
                                     uint32_t lane) {
    using Own = Share<kElementBytes, L::kWarpRows>;
    const Own share(out, strip, columns, warp, lane);
    if constexpr (L::kSwapped) {
      // All loads come first, as a branch around each would cost more than the rest of the
      // epilogue.
      Vec128 staged[Own::kRounds];
#pragma unroll
      for (int i = 0; i < Own::kRounds; ++i) staged[i] = load128(share.staged(i));
      share.template for_each<Own::kRounds>([&](int i, char* at) { store128(at, staged[i]); });
    } else {
      share.template for_each<2>([&](int i, char* at) { store128(at, load128(share.staged(i))); });
    }
  }

  // Hands the boxes that `warp` staged to TMA. Starting a store can block, so a warp that does not
  // multiply does it, while the next tile's main loop runs.
  static FP8_DEVICE void store_boxes(const Params& params, const Maps<L>& maps, const Tile& tile,
                                     int warp) {
    if (!has_rows(tile, warp) || !stores_by_tma(params, tile, warp)) return;
    for_each_box(is_half(params.epilogue.out.type), params.mask_out, tile, warp,
                 [&](uint32_t box, Coordinates at) { tma_store(maps.out, at, box); });
  }

  // The other way, for the addend of a tile that is not swapped. It counts at `landed`.
  static FP8_DEVICE void load_boxes(const Params& params, const Maps<L>& maps, const Tile& tile,
                                    int warp, Mbarrier& landed) {
    if (!has_rows(tile, warp)) return;
    landed.expect(L::kWarpRows * L::kWarpColumns * 2);
    for_each_box(true, BatchMask::of(params.epilogue.addend), tile, warp,
                 [&](uint32_t box, Coordinates at) { tma_load(box, maps.addend, at, landed, {}); });
  }

 private:
  template <class Body>
  static FP8_DEVICE void for_each_box(bool is_wide, BatchMask mask, const Tile& tile, int warp,
                                      Body body) {
    const int bytes = is_wide ? box_bytes(2) : box_bytes(1), columns = is_wide ? bytes / 2 : bytes;
    const int left = uint32_t(tile.column) / L::Epilogue::kParts;
    Coordinates at = mask.coordinates(tile.batch, tile.row + first_row(warp), left);
#pragma unroll 1
    for (uint32_t box = shared_address(of(warp)); at.column < left + L::kOutColumns;
         at.column += columns, box += 16 * bytes) {
      body(box, at);
    }
  }
};

}  // namespace fp8::hopper
