// The warps that feed the Hopper kernel its operands and the epilogue's factors.
#pragma once

#include "hopper/output.h"

namespace fp8::hopper {

template <class L>
struct Producer {
  // One operand's box, or this block's half of it when the pair shares it.
  struct Source {
    const TensorMap& map;
    Corner corner;
    uint32_t offset;
    uint16_t blocks;

    FP8_DEVICE Source(const TensorMap& map, const Matrix& matrix, BatchIndex batch, int row,
                      int rows, int tile_rows, bool shared, const typename L::Tiles& tiles)
        : map(map),
          corner(corner_of(matrix, batch, row + shared * tiles.place() * tile_rows / 2, 0)),
          offset(shared * tiles.place() * tile_rows / 2 * 128),
          blocks(shared ? 3 << (tiles.rank() & ~1) : 0) {
      // The copy engine is slow to fill in what lies past the edge, and those results are not
      // stored.
      if (corner.row >= rows) corner.row = 0;
    }

    template <int kBoxes, int kBytes>
    FP8_DEVICE void load(char (&boxes)[kBoxes][kBytes], int step, Barrier& landed) {
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        corner.column = step * kStepK + box * (kStepK / kBoxes);
        load_box(shared_address(boxes[box]) + offset, map, corner, landed, blocks);
      }
    }
  };

  // Starts the first of b on its way to L2 while the previous kernel is still running.
  static FP8_DEVICE void prefetch(Source b, StepRange steps) {
    const int end = lesser(steps.end, steps.first + ceil_div(kPrefetchBytes, L::kTileN * 128));
#pragma unroll 1
    for (int step = steps.first; step < end; ++step) {
      b.corner.column = step * kStepK;
      prefetch_box(b.map, b.corner);
    }
  }

  // Run by one thread.
  static FP8_DEVICE void load_operands(const Arguments& arguments, const Maps& maps) {
    auto& shared = L::shared();
    typename L::Tiles tiles(arguments);
    Ring<L::kStages> ring;
    bool first = true;
    for (Tile tile; tiles.next(tile); first = false) {
      Source a(maps.a, arguments.problem.a, tile.batch, tile.row, arguments.problem.m, L::kTileM,
               arguments.pair_n > 1, tiles);
      Source b(maps.b, arguments.problem.b, tile.batch, tile.column, arguments.problem.n, L::kTileN,
               arguments.pair_m > 1, tiles);
      const StepRange steps = tiles.steps(tile);
      if (first) {
        prefetch(b, steps);
        wait_for_previous_kernel();
        launch_dependents();
      }
#pragma unroll 1
      for (int step = steps.first; step < steps.end; ++step, ring.advance()) {
        Barrier& full = shared.full[ring.stage];
        shared.empty[ring.stage].wait(ring.parity ^ 1);
        full.arrive_expecting(arguments.step_bytes);
        b.load(shared.stages[ring.stage].b, step, full);
        a.load(shared.stages[ring.stage].a, step, full);
      }
    }
    // A block that leaves while an arrival is on its way to it faults. A cluster barrier would not
    // do, as it can overtake the arrival.
#pragma unroll 1
    for (int i = 0; i < L::kStages && arguments.cluster() > 1; ++i, ring.advance()) {
      shared.empty[ring.stage].wait(ring.parity ^ 1);
    }
  }

  static constexpr int kBriefThreads = 64;

  // Once the warps have let go of a brief, stores what they staged for its tile.
  static FP8_DEVICE void store_staged(const Arguments& arguments, const Maps& maps,
                                      const Tile& tile, int thread) {
    if (!is_elected()) return;
#pragma unroll 1
    for (int warp = thread / 32; warp < L::kWarps; warp += kBriefThreads / 32) {
      Output<L>::store_boxes(arguments, maps, tile, warp);
    }
    wait_for_stores();
  }

  // Runs during the main loop, so that the epilogue waits for no global load. A full brief also
  // says that the staging buffers are free again.
  static FP8_DEVICE void write_briefs(const Arguments& arguments, const Maps& maps,
                                      unsigned thread) {
    constexpr int kEach = ceil_div(TileFactors<L::kTileM, L::kTileN>::kEntries, kBriefThreads);
    thread %= kBriefThreads;  // Tells the compiler which factors each round fetches.
    auto& brief = L::shared().brief;
    typename L::Tiles tiles(arguments);
    Tile tile;
    bool found = tiles.next(tile);
    if (!L::kSwapped && arguments.plain_output && is_elected()) prefetch_map(maps.out);
    wait_for_previous_kernel();
    for (uint32_t parity = 0; found; parity ^= 1) {
      float values[kEach];
#pragma unroll
      for (int i = 0; i < kEach; ++i)
        values[i] = brief.factors.fetch(arguments.problem, tile, i * kBriefThreads + thread);
#pragma unroll
      for (int i = 0; i < kEach; ++i)
        brief.factors.put(arguments.problem, i * kBriefThreads + thread, values[i]);
      const Tile current = tile;
      found = tiles.next(tile);
      if (thread == 0)
        brief.tile = current, brief.next_steps = found ? tiles.steps(tile).count() : -1;
      brief.full.arrive();
      if (arguments.splits > 1) cluster_barrier();  // The one in which the splits meet.
      brief.empty.wait(parity);
      if (!L::kSwapped && found) store_staged(arguments, maps, current, thread);
    }
  }
};

}  // namespace fp8::hopper
