// When there are few queries, their keys are split among blocks. A second kernel joins the parts in
// their order.
#pragma once

#include "hip/arch/platform.h"

namespace fp8 {

// The workspace of a split. Each part has every row's accumulators, and after them its largest
// score and the total of its weights.
struct AttentionParts {
  static constexpr int kMore = 2;

  Matrix first;  // Like the output. Its data is null without a split.
  int64_t stride;
  int count;

  FP8_DEVICE float* row(BatchIndex batch, int token, int part) const {
    return reinterpret_cast<float*>(first.address(batch, token, 0)) + part * stride;
  }
};

// A block's queries, and its share of their keys.
struct AttentionWork {
  QueryTile tile;
  int part;
  int first_key;   // Of its first step.
  KeyRange range;  // That some query sees.
};

struct AttentionArguments {
  Attention job;
  AttentionParts parts;
  uint32_t tiles;

  // False if the block has no queries. Steps start on multiples of kKeys, so a row's sum does not
  // depend on the tile's other rows.
  template <int kRows, int kKeys>
  FP8_DEVICE bool find(AttentionWork& work, uint32_t item = blockIdx.x) const {
    // The last queries see the most keys, so they start first.
    const uint32_t index = item / parts.count;
    work.part = item % parts.count;
    work.tile = job.tile(tiles - 1 - index / job.kv_heads, index % job.kv_heads, kRows);
    if (work.tile.rows == 0) return false;
    const KeyRange all = job.visible(work.tile);
    const int first_step = all.first / kKeys, steps = ceil_div(all.end, kKeys) - first_step;
    const int share = ceil_div(steps, parts.count) * kKeys;
    work.first_key = first_step * kKeys + work.part * share;
    work.range = {greater(work.first_key, all.first), lesser(work.first_key + share, all.end)};
    return true;
  }
};

// Where a block puts a row's accumulators, and what it multiplies them by.
struct RowDestination {
  char* address;
  Type type;
  float factor;

  static FP8_DEVICE char* address_of(const AttentionArguments& arguments, const AttentionWork& work,
                                     int row) {
    const auto& [job, parts, tiles] = arguments;
    const BatchIndex batch = job.batch_of(work.tile, row);
    const int token = job.matrix_row(work.tile, row);
    return parts.first.data ? reinterpret_cast<char*>(parts.row(batch, token, work.part))
                            : job.out.address(batch, token, 0);
  }

  FP8_DEVICE RowDestination(const AttentionArguments& arguments, char* own, float total)
      : address(own), total_(total) {
    if (arguments.parts.first.data) {
      type = Type::fp32, factor = 1, more_ = reinterpret_cast<float*>(own) + arguments.job.size;
    } else {
      type = arguments.job.out.type, factor = total == 0 ? 0 : 1 / total;
    }
  }

  FP8_DEVICE RowDestination(const AttentionArguments& arguments, const AttentionWork& work, int row,
                            float total)
      : RowDestination(arguments, address_of(arguments, work, row), total) {}

  FP8_DEVICE void store(int column, float sum) const {
    const float x = sum * factor;
    if (type == Type::fp32) {
      reinterpret_cast<float*>(address)[column] = x;
    } else {
      reinterpret_cast<uint16_t*>(address)[column] =
          type == Type::bf16 ? pack_bf16(x, 0) : pack_fp16(x, 0);
    }
  }

  // For one of the row's lanes.
  FP8_DEVICE void store_more(float largest) const {
    if (more_) more_[0] = largest, more_[1] = total_;
  }

 private:
  float total_;
  float* more_ = nullptr;
};

// A block has a few columns of one row of the output. If there are many parts, its threads take
// turns with them, so all loads are in flight at once.
template <class Family, int kTurns>
struct JoinPartsKernel {
  using Arch = Family;
  using Arguments = AttentionArguments;
  static constexpr int kColumns = kTurns > 1 ? 32 : 128, kThreads = kColumns * kTurns,
                       kResident = 4;
  static constexpr int kThreadParts = 8, kMaxParts = kTurns * kThreadParts;

  struct Shared {
    float largest[kTurns], total[kTurns], sum[kTurns][kColumns];
  };
  static constexpr int kSharedBytes = sizeof(Shared);

  static int64_t blocks(const Attention& job, int64_t rows) {
    return rows * ceil_div(job.size, kColumns);
  }

  struct Sum {
    float largest = -__builtin_inff(), total = 0, sum = 0;
  };

  template <int kCount>
  static FP8_DEVICE Sum join(const Sum (&terms)[kCount]) {
    Sum all;
    for (const Sum& term : terms) all.largest = fmaxf(all.largest, term.largest);
    for (const Sum& term : terms) {
      const float weight = FastMath::exp2((term.largest - softmax_shift(all.largest)) * kLog2E);
      all.total += weight * term.total, all.sum += weight * term.sum;
    }
    return all;
  }

  static FP8_DEVICE void run(const Arguments& arguments) {
    const auto& [job, parts, tiles] = arguments;
    const uint32_t across = ceil_div(job.size, kColumns), row = blockIdx.x / across;
    const uint32_t heads = job.heads(), token = row / heads % job.tokens;
    const uint32_t own = threadIdx.x % kColumns, turn = threadIdx.x / kColumns;
    const int column = blockIdx.x % across * kColumns + own;
    const BatchIndex batch = {int(row / heads / job.tokens), int(row % heads)};
    const float* first = parts.row(batch, token, 0);
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
    wait_for_previous_kernel();
    launch_dependents();

    Sum terms[kThreadParts];
#pragma unroll
    for (int i = 0; i < kThreadParts; ++i) {
      const int part = i * kTurns + turn;
      const float* acc = first + lesser(part, parts.count - 1) * parts.stride;
      const Sum term = {acc[job.size], acc[job.size + 1], acc[lesser(column, job.size - 1)]};
      terms[i] = part < parts.count ? term : Sum();
    }
    Sum all = join(terms);
    if constexpr (kTurns > 1) {
      shared.sum[turn][own] = all.sum;
      if (own == 0) shared.largest[turn] = all.largest, shared.total[turn] = all.total;
      barrier();
      Sum of_turns[kTurns];
#pragma unroll
      for (int i = 0; i < kTurns; ++i)
        of_turns[i] = {shared.largest[i], shared.total[i], shared.sum[i][own]};
      all = join(of_turns);
    }
    if (turn > 0 || column >= job.size) return;
    store_value(job.out.data, job.out.index(batch, token, column), job.out.type,
                all.total == 0 ? 0 : all.sum / all.total, false);
  }
};

}  // namespace fp8
