// Runs a tiled kernel over several problems in one launch. They travel in the kernel's arguments.
#pragma once

#include "hip/split_k.h"

namespace fp8 {

// The parts of a Problem that differ within a list, small enough that 32 fit in 4 KiB.
struct ListItem {
  void *a, *b, *out, *scale[2];
  int64_t a_stride, b_stride, out_stride, scale_row_stride[2], scale_column_stride[2];
  int m, n, k;
  uint32_t end_block;
  Type a_type, b_type, scale_type[2];
  uint8_t scale_row_shift[2], scale_column_shift[2];

  static ListItem from(const Problem& p, uint32_t end_block) {
    const Matrix &of_a = p.scale_a, &of_b = p.scale_b;
    return {.a = p.a.data,
            .b = p.b.data,
            .out = p.out.data,
            .scale = {of_a.data, of_b.data},
            .a_stride = p.a.row_stride,
            .b_stride = p.b.row_stride,
            .out_stride = p.out.row_stride,
            .scale_row_stride = {of_a.row_stride, of_b.row_stride},
            .scale_column_stride = {of_a.column_stride, of_b.column_stride},
            .m = p.m,
            .n = p.n,
            .k = p.k,
            .end_block = end_block,
            .a_type = p.a.type,
            .b_type = p.b.type,
            .scale_type = {of_a.type, of_b.type},
            .scale_row_shift = {uint8_t(of_a.row_shift), uint8_t(of_b.row_shift)},
            .scale_column_shift = {uint8_t(of_a.column_shift), uint8_t(of_b.column_shift)}};
  }

  FP8_DEVICE Problem problem(Type out_type) const {
    Problem p = {.m = m, .n = n, .k = k};
    p.a = {.data = a, .row_stride = a_stride, .column_stride = 1, .type = a_type};
    p.b = {.data = b, .row_stride = b_stride, .column_stride = 1, .type = b_type};
    p.out = {.data = out, .row_stride = out_stride, .column_stride = 1, .type = out_type};
    p.scale_a = scale_matrix(0);
    p.scale_b = scale_matrix(1);
    return p;
  }

  FP8_DEVICE Matrix scale_matrix(int i) const {
    return {.data = scale[i],
            .row_stride = scale_row_stride[i],
            .column_stride = scale_column_stride[i],
            .type = scale_type[i],
            .row_shift = scale_row_shift[i],
            .column_shift = scale_column_shift[i]};
  }
};

template <class Tiled>
struct ListGemm : Tiled {
  static constexpr const char* kName = "list";

  struct Arguments {
    ListItem items[kMaxListLength];
    Type out_type;
  };
  static_assert(sizeof(Arguments) <= 4096);

  static FP8_INLINE TileGrid grid_of(const Problem& problem) {
    return TileGrid::cover(problem, Tiled::kTileM, Tiled::kTileN, 1, Config().tile_order);
  }

  static FP8_DEVICE void run(const Arguments& list) {
    wait_for_previous_kernel();
    launch_dependents();
    int index = 0;
    uint32_t first_block = 0;
    while (blockIdx.x >= list.items[index].end_block) first_block = list.items[index++].end_block;
    GemmArguments arguments = {list.items[index].problem(list.out_type)};
    arguments.problem.alpha = Tiled::Math::A::kCorrection * Tiled::Math::B::kCorrection;
    arguments.grid = grid_of(arguments.problem);
    Tiled::compute(arguments, blockIdx.x - first_block);
  }

  static const char* start(const Kernel&, const Problem* problems, int count,
                           const Context& context) {
    Arguments list = {.out_type = problems[0].out.type};
    int64_t blocks = 0;
    for (int i = 0; i < count; ++i) {
      blocks += grid_of(problems[i]).blocks(problems[i]);
      list.items[i] = ListItem::from(problems[i], blocks);
    }
    if (blocks > max_blocks(Tiled::kThreads)) return "the outputs are too large for one launch";
    return launch<ListGemm>(list, blocks, context);
  }
};

}  // namespace fp8
