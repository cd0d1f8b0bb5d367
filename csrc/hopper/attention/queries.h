// Prepares a block's items of work, and copies their queries. The scalar code for that would keep
// the matrix unit idle for several steps, if the warps that multiply ran it.
#pragma once

#include "hopper/attention/layout.h"

namespace fp8::hopper {

// A warp takes runs of 32 rows: `first_row`, and every `row_stride` after it.
template <class L>
class QueryLoader {
  using Item = typename L::Item;

 public:
  FP8_DEVICE QueryLoader(const AttentionArguments& arguments, int first_row, int row_stride,
                         int lane)
      : arguments_(arguments), first_row_(first_row), row_stride_(row_stride), lane_(lane) {}

  FP8_DEVICE void load(const AttentionWork& work) {
    auto& shared = L::shared();
    Item& item = shared.items[items_.stage];
    shared.of_items.empty[items_.stage].wait(items_.parity ^ 1);
    if (first_row_ == 0 && lane_ == 0) item.work = work;
    if (work.tile.rows) describe_rows(work, item);
    shared.of_items.full[items_.stage].arrive();
    items_.advance();
    if (work.tile.rows == 0) return wait_for_copies();
    wave_barrier();
    shared.queries_empty.wait(queries_parity_ ^= 1);
    copy_queries(item);
    shared.queries_full.arrive_after_copies();
  }

  // For the one warp of a persistent block. It takes an item while the one before runs, so all
  // blocks take their second at once. Those go in reverse, to pair the longest with the shortest.
  FP8_DEVICE void load_all(uint32_t* items_taken) {
    const uint32_t items = arguments_.tiles * arguments_.job.kv_heads;
#pragma unroll 1
    for (uint32_t item = blockIdx.x;;) {
      AttentionWork work = {};
      if (item >= items || arguments_.find<L::kRows, L::kKeys>(work, item)) load(work);
      if (item >= items) break;
      if (lane_ == 0)
        item =
            item < gridDim.x ? 2 * gridDim.x - 1 - item : 2 * gridDim.x + atomicAdd(items_taken, 1);
      item = shuffle(item, 0);
    }
  }

 private:
  FP8_DEVICE void describe_rows(const AttentionWork& work, Item& item) const {
    const Attention& job = arguments_.job;
#pragma unroll 1
    for (int row = first_row_ + lane_; row < L::kRows; row += row_stride_) {
      const BatchIndex batch = job.batch_of(work.tile, row);
      const int token = job.matrix_row(work.tile, row);
      const BatchIndex of_keys = {work.tile.sequence, work.tile.kv_head};
      item.rows[row] = {
          .query = row_address(job.q.values, batch, token, 2),
          .out = RowDestination::address_of(arguments_, work, row),
          .scale = job.q.scale.factor(batch, token, 0, 1),
          .out_scale = has_head_scales(job) ? job.v.scale.factor(of_keys, 0, 0, 1) : 1,
          .sink = work.part == 0 ? job.sink(batch.inner) * kLog2E : -__builtin_inff(),
          .visible = job.visible(work.tile, row)};
    }
  }

  // Eight lanes take a row.
  FP8_DEVICE void copy_queries(const Item& item) const {
    using Queries = typename L::Queries;
#pragma unroll 1
    for (int first = first_row_; first < L::kRows; first += row_stride_) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int row = first + 4 * i + lane_ / 8;
        const char* from = item.rows[row].query;
#pragma unroll
        for (int box = 0; box < Queries::kCount; ++box) {
          const int column = box * Queries::kDepth + lane_ % 8 * 8;
          const bool exists = column < arguments_.job.size;
          copy128_or_less(L::shared().queries.box[box] + Queries::offset(row, lane_ % 8),
                          from + (exists ? 2 * column : 0), exists ? sizeof(Vec128) : 0);
        }
      }
    }
  }

  const AttentionArguments& arguments_;
  int first_row_, row_stride_;
  uint32_t lane_;
  Ring<L::kStages> items_;
  uint32_t queries_parity_ = 0;
};

}  // namespace fp8::hopper
