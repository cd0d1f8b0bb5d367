// The warp that copies block scales into shared memory, eight steps at a time.
#pragma once

#include "hopper/layout.h"

namespace fp8::hopper {

// Copied in place of a scale that does not change along K.
static __device__ const float kUnitScale = 1;

// One tile's scales. No sum can be promoted before the first have come, so their addresses are
// worked out while the previous kernel ends. Those past an edge are left as they were.
template <class L>
class ScaleLoader {
  using Quad = typename L::ScaleQuad;
  // Eight lanes take the steps of one row, four bytes each, so that scales may have any strides.
  static constexpr int kRowsAtOnce = 32 / L::kScaleSteps;
  static constexpr int kColumnRounds = ceil_div(L::kTileN / L::kScaleColumns, kRowsAtOnce);

 public:
  static FP8_DEVICE void run(const Arguments& arguments, int lane) {
    auto& buffers = L::shared().scales;
    typename L::Tiles tiles(arguments);
    Ring<2> ring;
    for (Tile tile; tiles.next(tile);) {
      const StepRange steps = tiles.steps(tile);
      const ScaleLoader loader(arguments, tile, steps, lane);
      wait_for_previous_kernel();
#pragma unroll 1
      for (int first = steps.first; first < steps.end; first += L::kScaleSteps, ring.advance()) {
        buffers.empty[ring.stage].wait(ring.parity ^ 1);
        loader.copy(buffers.quads[ring.stage], {first, steps.end});
        buffers.full[ring.stage].arrive_after_copies();
      }
    }
    wait_for_copies();
  }

 private:
  FP8_DEVICE ScaleLoader(const Arguments& arguments, const Tile& tile, StepRange steps, int lane)
      : problem_(arguments.problem),
        lane_(lane),
        first_row_(tile.row),
        by_quads_(arguments.has_scale_quads && steps.first % 4 == 0),
        a_(address(problem_.scale_a, tile.batch, by_quads_ ? tile.row + lane / 2 : 0)) {
#pragma unroll
    for (int i = 0; i < kColumnRounds; ++i) {
      const int column = tile.column + (i * kRowsAtOnce + lane / L::kScaleSteps) * L::kScaleColumns;
      b_[i] = address(problem_.scale_b, tile.batch, lesser(column, problem_.n - 1));
    }
  }

  static FP8_DEVICE const float* address(const Matrix& scale, BatchIndex batch, int row) {
    const float* first = static_cast<const float*>(scale.data) + scale.index(batch, row, 0);
    if (!scale.column_stride) first = &kUnitScale;
    asm volatile("" : "+l"(first));  // Or the compiler would put it off until its use.
    return first;
  }

  FP8_DEVICE void copy(Quad* quads, StepRange steps) const {
    const int step = lesser(steps.first + lane_ % L::kScaleSteps, steps.end - 1);
    const int own = lane_ / L::kScaleSteps;
    Quad& quad = quads[lane_ / 4 % 2];
#pragma unroll
    for (int i = 0; i < kColumnRounds; ++i) {
      copy_float(&quad.b[i * kRowsAtOnce + own][lane_ % 4],
                 b_[i] + step * problem_.scale_b.column_stride);
    }
    if (by_quads_) return copy_quads(quads, steps);
    const Matrix& scale = problem_.scale_a;
    const int64_t stride = scale.column_stride ? scale.row_stride : 0;
    const float* from = a_ + step * scale.column_stride;
#pragma unroll 2
    for (int row = own; row < lesser(L::kTileM, problem_.m - first_row_); row += kRowsAtOnce)
      copy_float(&quad.a[row][lane_ % 4], from + ((first_row_ + row) >> scale.row_shift) * stride);
  }

  // The usual scale of a, whose quads are aligned in memory. Two lanes take a row.
  FP8_DEVICE void copy_quads(Quad* quads, StepRange steps) const {
    const int step = steps.first + lane_ % 2 * 4, own = lane_ / 2;
    const int rows = opaque(step < steps.end ? problem_.m - first_row_ - own : 0);
    const float* from = a_ + step;
#pragma unroll
    for (int i = 0; i < L::kTileM; i += 16, from += 16 * problem_.scale_a.row_stride) {
      if (i < rows) copy_four_floats(quads[lane_ % 2].a[own + i], from);
    }
  }

  const Problem& problem_;
  int lane_, first_row_;
  bool by_quads_;
  const float *a_, *b_[kColumnRounds];
};

}  // namespace fp8::hopper
