// The thread that feeds the Hopper kernel its operands.
#pragma once

#include "hopper/layout.h"

namespace fp8::hopper {

// One operand's tiles, by TMA. A tile is one box, or two halves: each block of a multicast group
// loads one half for both, and the halves of a gated tile lie apart.
template <class Rows>
class TmaSource {
  static constexpr bool kIsInHalves = Rows::kPartRows < Rows::kCount;
  static constexpr int kHalfRows = Rows::kCount / 2, kHalfBytes = kHalfRows * 128;

 public:
  static constexpr int box_rows(bool is_multicast) {
    return is_multicast || kIsInHalves ? kHalfRows : Rows::kCount;
  }

  template <class Cursor>
  FP8_DEVICE TmaSource(const TensorMap& map, BatchMask mask, BatchIndex batch, int row, int count,
                       bool is_multicast, const Cursor& cursor)
      : map_(map), blocks_(is_multicast ? 3 << (cursor.rank() & ~1) : 0) {
    const Rows rows(row, count);
    const int half = is_multicast * cursor.multicast_rank();
    half_rows_ = kIsInHalves ? rows.part_stride : kHalfRows;
    offset_ = half * kHalfBytes;
    row = rows.first + half * half_rows_;
    // TMA is slow to fill in what lies past the edge, and those results are not stored.
    at_ = mask.coordinates(batch, row < count ? row : 0, 0);
  }

  template <int kBoxes, int kBytes>
  FP8_DEVICE void load(char (&boxes)[kBoxes][kBytes], int step, Mbarrier& landed) const {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const int column = step * kStepK + box * (kStepK / kBoxes);
      const uint32_t shared = shared_address(boxes[box]);
      tma_load(shared + offset_, map_, at(0, column), landed, blocks_);
      if (kIsInHalves && !blocks_) tma_load(shared + kHalfBytes, map_, at(1, column), landed, 0);
    }
  }

  // Starts the first steps on their way to L2. For a wide tile, even one step costs more than it
  // saves.
  FP8_DEVICE void prefetch(StepRange steps) const {
    const int end = lesser(steps.end, steps.first + kPrefetchBytes / (Rows::kCount * 128));
#pragma unroll 1
    for (int step = steps.first; step < end; ++step) {
      tma_prefetch(map_, at(0, step * kStepK));
      if (kIsInHalves && !blocks_) tma_prefetch(map_, at(1, step * kStepK));
    }
  }

 private:
  FP8_DEVICE Coordinates at(int half, int column) const {
    return {column, at_.row + half * half_rows_, at_.inner, at_.outer};
  }

  const TensorMap& map_;
  uint16_t blocks_;
  Coordinates at_;
  int half_rows_;
  uint32_t offset_;
};

template <class L>
struct Producer {
  using SourceA = TmaSource<TileRows<L::kTileM>>;
  using SourceB = TmaSource<typename L::RowsB>;

  static FP8_DEVICE void run(const typename L::Params& params, const Maps& maps) {
    auto& shared = L::shared();
    typename L::Cursor cursor(params);
    Ring<L::kStages> ring;
    bool first = true;
    for (Tile tile; cursor.next(tile); first = false) {
      const SourceA a(maps.a, params.mask_a, tile.batch, tile.row, params.scheduler.m,
                      params.blocks_n > 1, cursor);
      const SourceB b(maps.b, params.mask_b, tile.batch, tile.column, params.scheduler.n,
                      params.blocks_m > 1, cursor);
      const StepRange steps = cursor.steps(tile);
      if (first) {
        b.prefetch(steps);
        wait_for_previous_kernel();
        launch_dependents();
      }
#pragma unroll 1
      for (int step = steps.first; step < steps.end; ++step, ring.advance()) {
        Mbarrier& full = shared.full[ring.stage];
        shared.empty[ring.stage].wait(ring.parity ^ 1);
        full.arrive_expecting(params.step_bytes);
        b.load(shared.stages[ring.stage].b, step, full);
        a.load(shared.stages[ring.stage].a, step, full);
      }
    }
    // A block that leaves while an arrival is on its way to it faults. A cluster barrier would not
    // do, as it can overtake the arrival.
#pragma unroll 1
    for (int i = 0; i < L::kStages && params.cluster() > 1; ++i, ring.advance()) {
      shared.empty[ring.stage].wait(ring.parity ^ 1);
    }
  }
};

}  // namespace fp8::hopper
