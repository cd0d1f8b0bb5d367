// Where the Hopper kernel's stages come from. Each source serves one tile.
#pragma once

#include "hopper/layout.h"

namespace fp8::hopper {

template <class Cursor>
FP8_DEVICE Receivers receivers_of(bool is_multicast, const Cursor& cursor) {
  return {is_multicast, uint16_t(3 << (cursor.rank() & ~1))};
}

// One operand's tiles, by TMA. A tile is one box, or two halves: each block of a multicast group
// loads one half for both, and the halves of a gated tile lie apart.
template <class Rows, class Boxes>
class TmaSource {
  static constexpr bool kIsInHalves = Rows::kPartRows < Rows::kCount;
  static constexpr int kHalfBytes = Rows::kCount / 2 * Boxes::kRowBytes;

 public:
  static constexpr int box_rows(bool is_multicast, int height = Rows::kCount) {
    return is_multicast || kIsInHalves ? height / 2 : height;
  }

  template <class Cursor>
  FP8_DEVICE TmaSource(const TensorMap& map, BatchMask mask, BatchIndex batch, Rows rows, int count,
                       bool is_multicast, const Cursor& cursor, bool is_read_once,
                       int height = Rows::kCount)
      : map_(map),
        receivers_(receivers_of(is_multicast, cursor)),
        policy_(eviction_policy(is_read_once)) {
    const int half = is_multicast * cursor.multicast_rank();
    half_rows_ = kIsInHalves ? rows.part_stride : height / 2;
    offset_ = half * (height / 2) * Boxes::kRowBytes;
    const int row = rows.first + half * half_rows_;
    // TMA is slow to fill in what lies past the edge, and those results are not stored.
    at_ = mask.coordinates(batch, row < count ? row : 0, 0);
  }

  FP8_DEVICE void load(Boxes& boxes, int k, Mbarrier& landed) const {
#pragma unroll
    for (int box = 0; box < Boxes::kCount; ++box) {
      const int own = k + box * Boxes::kDepth;
      const uint32_t shared = shared_address(boxes.box[box]);
      tma_load(shared + offset_, map_, at(0, own), landed, receivers_, policy_);
      if (kIsInHalves && !receivers_.is_multicast)
        tma_load(shared + kHalfBytes, map_, at(1, own), landed, {}, policy_);
    }
  }

  // Starts these steps on their way to L2. The tensor map asks for 256 bytes of a row at a time.
  FP8_DEVICE void prefetch(StepRange steps) const {
    constexpr int kStride = ceil_div(256, Boxes::kCount * Boxes::kRowBytes);
#pragma unroll 1
    for (int step = steps.first; step < steps.end; step += kStride) {
      const int k = step * Boxes::kCount * Boxes::kDepth;
      tma_prefetch(map_, at(0, k));
      if (kIsInHalves && !receivers_.is_multicast) tma_prefetch(map_, at(1, k));
    }
  }

 private:
  // The map of a 4-bit operand counts bytes.
  FP8_DEVICE Coordinates at(int half, int k) const {
    return {k >> (Boxes::kBits == 4), at_.row + half * half_rows_, at_.inner, at_.outer};
  }

  const TensorMap& map_;
  Receivers receivers_;
  uint64_t policy_;
  Coordinates at_;
  int half_rows_;
  uint32_t offset_;
};

// An operand that runs along M or N. Each block of a multicast group loads half of the boxes.
//
// With groups along K, the map has one dimension for a box's rows and another for where they start.
// A group's last box begins before row 0, which TMA fills with zeros, so it ends with the group.
template <class L, int kWidth>
class TransposedSource {
  static constexpr int kBoxWidth = 64, kBoxes = kWidth / kBoxWidth, kBoxBytes = L::kTileK * 128;
  static_assert(kBoxes % 2 == 0);

 public:
  FP8_DEVICE TransposedSource(const TensorMap& map, const typename L::Params& params,
                              BatchMask mask, BatchIndex batch, int first, bool is_multicast,
                              const typename L::Cursor& cursor)
      : map_(map),
        receivers_(receivers_of(is_multicast, cursor)),
        first_box_(is_multicast * cursor.multicast_rank() * kBoxes / 2),
        at_(mask.coordinates(batch, 0, first)) {
    if constexpr (L::kTakesKGroups) {
      if (const Offsets& offsets = params.k_offsets; offsets.data)
        group_ = {offsets.start(batch.inner), offsets.end(batch.inner)};
    }
  }

  template <class Boxes>
  FP8_DEVICE void load(Boxes& boxes, int k, Mbarrier& landed) const {
    Coordinates at = at_;
    at.row = k;
    if (group_.end > 0) {
      at.inner = group_.first + k;
      at.row = lesser(group_.end - at.inner - L::kTileK, 0);
    }
#pragma unroll 1
    for (int box = first_box_; box < first_box_ + (receivers_.is_multicast ? kBoxes / 2 : kBoxes);
         ++box) {
      at.column = at_.column + box * kBoxWidth;
      tma_load(shared_address(&boxes) + box * kBoxBytes, map_, at, landed, receivers_);
    }
  }

  FP8_DEVICE void prefetch(StepRange) const {}

 private:
  const TensorMap& map_;
  Receivers receivers_;
  int first_box_;
  Coordinates at_;
  ColumnSpan group_ = {0, 0};
};

// The patches of a convolution, by TMA's im2col mode. It fills in the padding, and the channels
// that a tap's last step lacks, with zeros.
template <class L>
class Im2colSource {
 public:
  FP8_DEVICE Im2colSource(const TensorMap& map, const typename L::Params& params, const Tile& tile,
                          bool is_multicast, const typename L::Cursor& cursor)
      : map_(map), im2col_(params.im2col), receivers_(receivers_of(is_multicast, cursor)) {
    const int down = is_multicast ? cursor.multicast_rank() * L::kTileM / 2 : 0;
    const int row = tile.row + down < params.scheduler.m ? tile.row + down : 0;
    const Place corner = im2col_.window.corner(row);
    offset_ = down * L::BoxesA::kRowBytes;
    at_ = {tile.batch.inner * im2col_.channels, int(corner.at[2]), int(corner.at[1]),
           int(corner.at[0]), int(im2col_.image_outputs.divide(row))};
  }

  // Returns where the step starts in the rows of b.
  FP8_DEVICE int load(typename L::BoxesA& boxes, int step, Mbarrier& landed) const {
    const int tap = im2col_.tap_steps.divide(step);
    const int channel = (step - tap * im2col_.tap_steps.value) * L::kTileK;
    const Place offset = im2col_.window.offset(tap);
    PixelCoordinates at = at_;
    at.channel += channel;
    tma_load_im2col(shared_address(boxes.box[0]) + offset_, map_, at, offset.at, landed,
                    receivers_);
    return tap * im2col_.channels + channel;
  }

 private:
  const TensorMap& map_;
  const Im2colArguments& im2col_;
  Receivers receivers_;
  PixelCoordinates at_;
  uint32_t offset_;
};

// The gathered rows of a, which a whole warp copies into TMA's layout. Eight lanes take a row, and
// each of them knows where one of their eight rows in a run of 32 lies. Runs past the tile's end
// keep what the stage held, and their results are not stored.
template <class L>
class GatherSource {
  using Boxes = typename L::BoxesA;
  static constexpr int kRuns = ceil_div(L::kTileM, 32), kRunRows = L::kTileM / kRuns;
  static_assert(kRuns * kRunRows == L::kTileM);

 public:
  FP8_DEVICE GatherSource(const typename L::Params& params, const Tile& tile, uint32_t lane)
      : gather_(params.gather),
        rows_(tile.row_end - tile.row),
        byte_(kept_in_register(lane % 8 * sizeof(Vec128))),
        in_box_(kept_in_register(Boxes::offset(lane / 8, lane % 8))) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int row = tile.row + run * 32 + lane % 8 * 4 + lane / 8;
      offsets_[run] = params.addressing.row_map[lesser(row, tile.row_end - 1)] * gather_.row_bytes;
    }
  }

  FP8_DEVICE void load(Boxes& boxes, int step) const {
#pragma unroll 1
    for (int box = 0; box < Boxes::kCount; ++box) {
      const uint32_t byte = (step * Boxes::kCount + box) * Boxes::kRowBytes + byte_;
      const bool exists = byte < gather_.k_bytes;
      const char* first = gather_.data + (exists ? byte : 0);
#pragma unroll
      for (int run = 0; run < kRuns && run * 32 < rows_; ++run) {
        uint32_t offsets[kRunRows / 4];
#pragma unroll
        for (int i = 0; i < kRunRows / 4; ++i) offsets[i] = __shfl_sync(~0u, offsets_[run], i, 8);
#pragma unroll
        for (int i = 0; i < kRunRows / 4; ++i) {
          char* row = boxes.box[box] + (run * 32 + i * 4) * Boxes::kRowBytes;
          copy128_or_less(row + (in_box_ ^ i % 2 * 4 * sizeof(Vec128)), first + offsets[i],
                          exists ? sizeof(Vec128) : 0);
        }
      }
    }
  }

 private:
  const GatherArguments& gather_;
  int rows_;
  uint32_t byte_, in_box_, offsets_[kRuns];
};

}  // namespace fp8::hopper
