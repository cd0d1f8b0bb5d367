// One problem of a list, for the tiled kernel. It is compact, so that 32 fit in HIP's 4 KiB of
// kernel arguments.
#pragma once

#include <tuple>

#include "hip/gemm/arguments.h"

namespace fp8 {

template <class K>
struct TiledItem {
  static constexpr size_t kMaxArgumentBytes = 4096;

  struct Scale {
    void* data;
    int64_t row_stride, column_stride;
  };
  struct ScaleFormat {
    Type type;
    uint8_t row_shift : 4, column_shift : 4;
  };

  void *a, *b, *out;
  int64_t a_stride, b_stride, out_stride;
  Scale scales[2];
  int m, n, k;
  uint32_t first_block;
  Type a_type, b_type, out_type;
  ScaleFormat formats[2];

  const char* prepare(const Problem& problem, const Context&, int64_t& blocks) {
    const auto keep = [](const Matrix& matrix) {
      return std::tuple(matrix.data, matrix.row_stride, matrix.type);
    };
    std::tie(a, a_stride, a_type) = keep(problem.a.values);
    std::tie(b, b_stride, b_type) = keep(problem.b.values);
    std::tie(out, out_stride, out_type) = keep(problem.epilogue.out);
    for (int i = 0; i < 2; ++i) {
      const Matrix& scale = (i == 0 ? problem.a : problem.b).scale;
      scales[i] = {scale.data, scale.row_stride, scale.column_stride};
      formats[i] = {scale.type, uint8_t(scale.row_shift), uint8_t(scale.column_shift)};
    }
    m = problem.m, n = problem.n, k = problem.k;
    blocks += TileScheduler::count(problem, K::kTileM, K::kTileN);
    return nullptr;
  }

  FP8_DEVICE void run() const {
    wait_for_previous_kernel();
    launch_dependents();
    typename K::Arguments arguments = {};
    arguments.scheduler.m = m, arguments.scheduler.n = n, arguments.k = k;
    arguments.a = rows(a, a_stride, a_type), arguments.scale_a = scale(0);
    arguments.b = rows(b, b_stride, b_type), arguments.scale_b = scale(1);
    arguments.epilogue.out = rows(out, out_stride, out_type);
    arguments.epilogue.alpha = K::Math::kCorrection;

    const TilePosition at = Raster<PlainDivisor>::cover(ceil_div(m, K::kTileM),
                                                        ceil_div(n, K::kTileN), Config().tile_order)
                                .position(blockIdx.x - first_block);
    const Tile tile = {.row = int(at.m * K::kTileM), .row_end = m, .column = int(at.n * K::kTileN)};
    K::template compute<K>(arguments, {tile, 0, {0, ceil_div(k, K::kStepK)}});
  }

 private:
  static FP8_DEVICE Matrix rows(void* data, int64_t stride, Type type) {
    return {.data = data, .row_stride = stride, .column_stride = 1, .type = type};
  }

  FP8_DEVICE Matrix scale(int i) const {
    return {.data = scales[i].data,
            .row_stride = scales[i].row_stride,
            .column_stride = scales[i].column_stride,
            .type = formats[i].type,
            .row_shift = formats[i].row_shift,
            .column_shift = formats[i].column_shift};
  }
};

}  // namespace fp8
