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
  static constexpr bool kIsFine = L::kPromotion == Promotion::fine;
  static constexpr int kColumnRounds =
      kIsFine ? 1 : ceil_div(L::kTileN / L::kScaleColumns, kRowsAtOnce);

 public:
  static constexpr int kArrivals = 32;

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
        rows_(tile.row_end - tile.row),
        rows_b_(params.template rows_b<typename L::RowsB>(tile)),
        by_x4_(params.copies_scales_x4 && steps.first % 4 == 0),
        a_(address(params_.scale_a, tile.batch,
                   by_x4_ && !params.gathers_a() ? tile.row + lane / 2 : 0)) {
#pragma unroll
    for (int i = 0; i < kColumnRounds; ++i) {
      const int column = (i * kRowsAtOnce + lane / L::kScaleSteps) * L::kScaleColumns;
      b_[i] = address(params_.scale_b, tile.batch,
                      kIsFine ? 0 : row_of_b(lesser(column, L::kTileN - 1)));
    }
  }

  static FP8_DEVICE const float* address(const Matrix& scale, BatchIndex batch, int row) {
    const float* first = static_cast<const float*>(scale.data) + scale.index(batch, row, 0);
    if (!scale.column_stride) first = &kUnitScale;
    asm volatile("" : "+l"(first));  // Or the compiler would put it off until its use.
    return first;
  }

  FP8_DEVICE int row_of_b(int position) const {
    return rows_b_.first + rows_b_.offset_at(position);
  }

  FP8_DEVICE void copy(ScalesX4* x4, StepRange steps) const {
    if constexpr (kIsFine) {
      copy_rows(x4, &ScalesX4::b, params_.scale_b, b_[0], L::kTileN, steps,
                params_.copies_scales_b_x4 && steps.first % 4 == 0,
                [&](int position) { return row_of_b(position); });
      if (L::Math::kWidens && !params_.scale_a.column_stride) return;
    } else {
      const int step = lesser(steps.first + lane_ % L::kScaleSteps, steps.end - 1);
#pragma unroll
      for (int i = 0; i < kColumnRounds; ++i) {
        copy32(&x4[lane_ / 4 % 2].b[i * kRowsAtOnce + lane_ / L::kScaleSteps][lane_ % 4],
               b_[i] + step * params_.scale_b.column_stride);
      }
    }
    if (by_x4_ && !params_.gathers_a()) return copy_usual_a(x4, steps);
    copy_rows(x4, &ScalesX4::a, params_.scale_a, a_, lesser(L::kTileM, rows_), steps, by_x4_,
              [&](int row) { return params_.addressing.row_of_a(first_row_ + row); });
  }

  // Where four steps are one aligned vector, two lanes take a row.
  template <class Rows, class RowAt>
  FP8_DEVICE void copy_rows(ScalesX4* x4, Rows ScalesX4::* rows, const Matrix& scale,
                            const float* origin, int count, StepRange steps, bool by_x4,
                            RowAt row_at) const {
    const int64_t stride = scale.column_stride ? scale.row_stride : 0;
    const auto offset = [&](int row) { return (row_at(row) >> scale.row_shift) * stride; };
    if (by_x4) {
      const int step = steps.first + lane_ % 2 * 4;
#pragma unroll 2
      for (int row = lane_ / 2; row < (step < steps.end ? count : 0); row += 16)
        copy128((x4[lane_ % 2].*rows)[row], origin + step + offset(row));
      return;
    }
    origin += lesser(steps.first + lane_ % L::kScaleSteps, steps.end - 1) * scale.column_stride;
#pragma unroll 2
    for (int row = lane_ / L::kScaleSteps; row < count; row += kRowsAtOnce)
      copy32(&(x4[lane_ / 4 % 2].*rows)[row][lane_ % 4], origin + offset(row));
  }

  // The same with no address to work out, as the first step's promotion waits for it.
  FP8_DEVICE void copy_usual_a(ScalesX4* x4, StepRange steps) const {
    const int step = steps.first + lane_ % 2 * 4, own = lane_ / 2;
    const int rows = opaque(step < steps.end ? rows_ - own : 0);
    const float* from = a_ + step;
#pragma unroll
    for (int i = 0; i < L::kTileM; i += 16, from += 16 * params_.scale_a.row_stride) {
      if (i < rows) copy128(x4[lane_ % 2].a[own + i], from);
    }
  }

  const Params& params_;
  int lane_, first_row_, rows_;
  typename L::RowsB rows_b_;
  bool by_x4_;
  const float *a_, *b_[kColumnRounds];
};

}  // namespace fp8::hopper
