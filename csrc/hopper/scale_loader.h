// The warp that copies block scales into shared memory, eight steps at a time.
#pragma once

#include "hopper/layout.h"

namespace fp8::hopper {

// Copied in place of a scale that does not change along K.
static __device__ const float kUnitScale = 1;

// One tile's scales. No accumulator can be promoted before the first have come, so their addresses
// are worked out while the previous kernel ends. Those past an edge are left as they were.
template <class L>
class ScaleLoader {
  using Params = typename L::Params;
  using ScalesX4 = typename L::ScalesX4;
  // Eight lanes take the steps of one row, four bytes each, so that scales may have any strides.
  static constexpr int kRowsAtOnce = 32 / L::kScaleSteps;
  static constexpr int kColumnRounds = ceil_div(L::kTileN / L::kScaleColumns, kRowsAtOnce);

 public:
  static FP8_DEVICE void run(const Params& params, int lane) {
    auto& buffers = L::shared().scales;
    typename L::Cursor cursor(params);
    Ring<2> ring;
    for (Tile tile; cursor.next(tile);) {
      const StepRange steps = cursor.steps(tile);
      const ScaleLoader loader(params, tile, steps, lane);
      wait_for_previous_kernel();
#pragma unroll 1
      for (int first = steps.first; first < steps.end; first += L::kScaleSteps, ring.advance()) {
        buffers.empty[ring.stage].wait(ring.parity ^ 1);
        loader.copy(buffers.x4[ring.stage], {first, steps.end});
        buffers.full[ring.stage].arrive_after_copies();
      }
    }
    wait_for_copies();
  }

 private:
  FP8_DEVICE ScaleLoader(const Params& params, const Tile& tile, StepRange steps, int lane)
      : params_(params),
        lane_(lane),
        first_row_(tile.row),
        by_x4_(params.copies_scales_x4 && steps.first % 4 == 0),
        a_(address(params_.scale_a, tile.batch, by_x4_ ? tile.row + lane / 2 : 0)) {
    const typename L::RowsB rows(tile.column, params.scheduler.n);
#pragma unroll
    for (int i = 0; i < kColumnRounds; ++i) {
      const int column = (i * kRowsAtOnce + lane / L::kScaleSteps) * L::kScaleColumns;
      b_[i] = address(params_.scale_b, tile.batch,
                      rows.first + rows.offset_at(lesser(column, L::kTileN - 1)));
    }
  }

  static FP8_DEVICE const float* address(const Matrix& scale, BatchIndex batch, int row) {
    const float* first = static_cast<const float*>(scale.data) + scale.index(batch, row, 0);
    if (!scale.column_stride) first = &kUnitScale;
    asm volatile("" : "+l"(first));  // Or the compiler would put it off until its use.
    return first;
  }

  FP8_DEVICE void copy(ScalesX4* x4, StepRange steps) const {
    const int step = lesser(steps.first + lane_ % L::kScaleSteps, steps.end - 1);
    const int own = lane_ / L::kScaleSteps;
    ScalesX4& scales = x4[lane_ / 4 % 2];
#pragma unroll
    for (int i = 0; i < kColumnRounds; ++i) {
      copy32(&scales.b[i * kRowsAtOnce + own][lane_ % 4],
             b_[i] + step * params_.scale_b.column_stride);
    }
    if (by_x4_) return copy_x4(x4, steps);
    const Matrix& scale = params_.scale_a;
    const int64_t stride = scale.column_stride ? scale.row_stride : 0;
    const float* from = a_ + step * scale.column_stride;
#pragma unroll 2
    for (int row = own; row < lesser(L::kTileM, params_.scheduler.m - first_row_);
         row += kRowsAtOnce)
      copy32(&scales.a[row][lane_ % 4], from + ((first_row_ + row) >> scale.row_shift) * stride);
  }

  // The usual scale of a, in which four steps are one aligned vector. Two lanes take a row.
  FP8_DEVICE void copy_x4(ScalesX4* x4, StepRange steps) const {
    const int step = steps.first + lane_ % 2 * 4, own = lane_ / 2;
    const int rows = opaque(step < steps.end ? params_.scheduler.m - first_row_ - own : 0);
    const float* from = a_ + step;
#pragma unroll
    for (int i = 0; i < L::kTileM; i += 16, from += 16 * params_.scale_a.row_stride) {
      if (i < rows) copy128(x4[lane_ % 2].a[own + i], from);
    }
  }

  const Params& params_;
  int lane_, first_row_;
  bool by_x4_;
  const float *a_, *b_[kColumnRounds];
};

}  // namespace fp8::hopper
