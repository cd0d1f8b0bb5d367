// The arguments of the Hopper kernel, and the tiles that each of its persistent blocks computes.
#pragma once

#include "hip/epilogue/factors.h"
#include "hopper/async.h"

namespace fp8::hopper {

constexpr int kStepK = 128;

struct Maps {
  TensorMap a, b, out;
};

// A tensor map has size 1 along a batch level that broadcasts, so that coordinate must be 0.
struct BatchMask {
  int inner, outer;

  static BatchMask of(const Matrix& matrix) {
    return {matrix.inner_stride ? ~0 : 0, matrix.outer_stride ? ~0 : 0};
  }

  FP8_DEVICE Coordinates coordinates(BatchIndex batch, int row, int column) const {
    return {column, row, batch.inner & inner, batch.outer & outer};
  }
};

// The scheduler's tiles are those of a multicast group: one block, or two that share an operand.
template <class Epilogue>
struct Arguments : TileArguments<Epilogue> {
  uint32_t first_block, clusters;  // That work on this problem.
  KSplit k_split;
  int step_bytes;          // Less than a stage holds if a has fewer rows than a tile.
  int blocks_m, blocks_n;  // Of a multicast group.
  BatchMask mask_a, mask_b, mask_out;
  bool copies_scales_x4;  // Four steps of scale_a can be copied at once.
  bool stages_out;        // It is made of aligned vectors, of a type that Staging takes.
  bool stages_addend;     // Likewise.
  bool only_rounds;       // To 16 bits: no other pass follows the scales and the bias.

  FP8_INLINE int multicast() const { return blocks_m * blocks_n; }
  FP8_INLINE int cluster() const { return multicast() * k_split.splits; }
};

// Clusters take turns through the tiles. In a cluster, rank = split * multicast + multicast rank.
// Every warp role has its own cursor, so they need not pass tiles to each other.
template <int kTileM, int kTileN, class Epilogue>
class TileCursor {
 public:
  FP8_DEVICE explicit TileCursor(const Arguments<Epilogue>& arguments)
      : arguments_(arguments), index_(__clusterIdx().x - arguments.first_block) {}

  FP8_DEVICE int rank() const { return __clusterRelativeBlockRank(); }
  FP8_DEVICE int multicast_rank() const { return rank() & (arguments_.multicast() - 1); }
  FP8_DEVICE int split() const { return rank() >> (arguments_.multicast() - 1); }

  FP8_DEVICE StepRange steps(const Tile& tile) const {
    return arguments_.k_split.range(tile, split());
  }

  // One block of a multicast group may get a tile past the edge: it still loads for the other.
  FP8_DEVICE bool next(Tile& tile) {
    // The previous kernel may be writing the offsets.
    if (__builtin_expect(arguments_.scheduler.groups != 0, false)) wait_for_previous_kernel();
    if (!arguments_.scheduler.advance(group_, index_, tile)) return false;
    tile.row += (multicast_rank() & (arguments_.blocks_m - 1)) * kTileM;
    tile.column += (multicast_rank() & (arguments_.blocks_n - 1)) * kTileN;
    index_ += arguments_.clusters;
    return true;
  }

 private:
  const Arguments<Epilogue>& arguments_;
  uint32_t index_;
  TileScheduler::Group group_;
};

}  // namespace fp8::hopper
