// The warp that feeds the Hopper kernel its operands. Unless it gathers a, one lane does that.
#pragma once

#include "hopper/sources.h"

namespace fp8::hopper {

template <class L>
class Producer {
  using Params = typename L::Params;
  using Stage = typename L::Stage;
  static constexpr int kPrefetchSteps = (32 << 10) / sizeof(typename L::BoxesB);

 public:
  using SourceA = TmaSource<TileRows<L::kTileM>, typename L::BoxesA>;
  using SourceB = TmaSource<typename L::RowsB, typename L::BoxesB>;

  // At a stage's barrier. Each lane that gathers arrives too.
  static FP8_DEVICE int arrivals(const Params& params) { return params.gathers_a() ? 33 : 1; }

  static FP8_DEVICE void run(const Params& params, const Maps<L>& maps, int lane) {
    typename L::Cursor cursor(params);
    Producer producer(params, maps);
    bool first = true;
    for (Tile tile; cursor.next(tile); first = false) {
      const StepRange steps = cursor.steps(tile);
      if (params.gathers_a()) {
        if (first) launch_dependents();  // The cursor has waited, as a gathered a is in groups.
        producer.load_gathered(tile, steps, producer.source_of_b(tile, cursor, params.blocks_m > 1),
                               lane);
      } else if (is_elected()) {
        params.blocks_n > 1   ? producer.template load<Multicast::a>(tile, steps, cursor, first)
        : params.blocks_m > 1 ? producer.template load<Multicast::b>(tile, steps, cursor, first)
                              : producer.template load<Multicast::none>(tile, steps, cursor, first);
      }
      wave_barrier();
    }
    if (params.gathers_a()) wait_for_copies();
    // A block that leaves while an arrival is on its way to it faults. A cluster barrier would not
    // do, as it can overtake the arrival.
    if (params.cluster() > 1 && is_elected())
      producer.for_each_stage({0, L::kStages}, [](Stage&, int, Mbarrier&) {});
  }

 private:
  FP8_DEVICE Producer(const Params& params, const Maps<L>& maps)
      : params_(params), maps_(maps), shared_(L::shared_once()) {}

  FP8_DEVICE auto source_of_a(const Tile& tile, const typename L::Cursor& cursor,
                              bool is_multicast) const {
    const int m = params_.scheduler.m;
    if constexpr (L::kIm2col) {
      return Im2colSource<L>(maps_.a, params_, tile, is_multicast, cursor);
    } else if constexpr (L::Math::kTransposesA) {
      return TransposedSource<L, L::kTileM>(maps_.a, params_, params_.mask_a, tile.batch, tile.row,
                                            is_multicast, cursor);
    } else {
      return SourceA(maps_.a, params_.mask_a, tile.batch, {tile.row, m}, m, is_multicast, cursor,
                     /*is_read_once=*/false, params_.height());
    }
  }

  FP8_DEVICE auto source_of_b(const Tile& tile, const typename L::Cursor& cursor,
                              bool is_multicast) const {
    if constexpr (L::Math::kTransposesB) {
      return TransposedSource<L, L::kTileN>(maps_.b, params_, params_.mask_b, tile.batch,
                                            tile.column, is_multicast, cursor);
    } else {
      return SourceB(maps_.b, params_.mask_b, tile.batch,
                     params_.template rows_b<typename L::RowsB>(tile), params_.scheduler.n,
                     is_multicast, cursor, params_.reads_b_once);
    }
  }

  // Calls `fill(stage, step, full)` as each stage becomes free.
  template <class Fill>
  FP8_DEVICE void for_each_stage(StepRange steps, Fill fill) {
#pragma unroll 1
    for (int step = steps.first; step < steps.end; ++step, ring_.advance()) {
      shared_.empty[ring_.stage].wait(ring_.parity ^ 1);
      fill(shared_.stages[ring_.stage], step, shared_.full[ring_.stage]);
    }
  }

  // Nothing hides the latency of one lane's instructions, and each delays a stage's refill. So each
  // kind of multicast has a loop of its own, with no test for it.
  template <Multicast kMulticast>
  FP8_DEVICE void load(const Tile& tile, StepRange steps, const typename L::Cursor& cursor,
                       bool first) {
    const auto a = source_of_a(tile, cursor, kMulticast == Multicast::a);
    const auto b = source_of_b(tile, cursor, kMulticast == Multicast::b);
    if (first) {
      b.prefetch({steps.first, lesser(steps.end, steps.first + kPrefetchSteps)});
      wait_for_previous_kernel();
    }
    for_each_stage(steps, [&](Stage& stage, int step, Mbarrier& full) {
      full.arrive_expecting(params_.step_bytes);
      if constexpr (L::kIm2col) {
        b.load(stage.b, a.load(stage.a, step, full), full);
      } else {
        b.load(stage.b, step * L::kTileK, full);
        a.load(stage.a, step * L::kTileK, full);
      }
    });
    // Memory would idle between this load and the next kernel's first, so that kernel's prefetch
    // belongs here. Any earlier, and it would only delay this one.
    if (cursor.may_be_done()) launch_dependents();
  }

  FP8_DEVICE void load_gathered(const Tile& tile, StepRange steps, const auto& b, int lane) {
    if constexpr (L::kGathersA) {
      const GatherSource<L> a(params_, tile, lane);
      for_each_stage(steps, [&](Stage& stage, int step, Mbarrier& full) {
        if (is_elected()) {
          full.arrive_expecting(sizeof(stage.b));
          b.load(stage.b, step * L::kTileK, full);
        }
        a.load(stage.a, step);
        // As in CUTLASS, no proxy fence lies between this arrival and wgmma.
        full.arrive_after_copies();
      });
    }
  }

  const Params& params_;
  const Maps<L>& maps_;
  typename L::Shared& shared_;
  Ring<L::kStages> ring_;
};

}  // namespace fp8::hopper
