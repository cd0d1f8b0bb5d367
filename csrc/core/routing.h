// What comes before and after the products of a layer of experts, as kernel libraries see it.
#pragma once

#include "core/fast_divisor.h"
#include "core/matrix.h"

namespace fp8 {

constexpr int kMaxExperts = 4096;

// Sorts a layer's slots by expert, stably. A slot is one of a token's `top_k` choices, and becomes
// one row of the products. Slots that have no local expert come last.
struct Routing {
  static constexpr int kMaxBlocks = 32;  // A GPU's blocks each leave their counts in the workspace.

  int slots = 0;
  FastDivisor top_k;
  int experts = 0;
  Matrix ids, weights;  // [tokens, top_k]
  Matrix expert_map;    // If given, [1, all_experts]: the local number of each.
  int64_t all_experts = 0;

  int32_t* offsets = nullptr;  // The end row of each expert.
  int32_t* token_of_row = nullptr;
  int32_t* row_of_slot = nullptr;  // -1 for a slot that has no local expert.
  float* weight_of_row = nullptr;  // May be left out. It is 0 for a slot that has no local expert.

  // One more than there are experts, for the slots that have none.
  FP8_INLINE int buckets() const { return experts + 1; }
  int64_t workspace_bytes() const { return sizeof(int32_t) * kMaxBlocks * buckets(); }

  FP8_INLINE int bucket_of(uint32_t slot) const {
    const uint32_t token = top_k.divide(slot);
    int64_t id = load_integer(ids.data, ids.index({}, token, slot - token * top_k.value), ids.type);
    if (id < 0 || id >= all_experts) return experts;
    if (expert_map.data)
      id = load_integer(expert_map.data, id * expert_map.column_stride, expert_map.type);
    return id < 0 || id >= experts ? experts : id;
  }

  FP8_INLINE void place(uint32_t slot, int bucket, int row) const {
    const uint32_t token = top_k.divide(slot);
    token_of_row[row] = token;
    row_of_slot[slot] = bucket < experts ? row : -1;
    if (weight_of_row)
      weight_of_row[row] =
          bucket < experts ? weights.factor({}, token, slot - token * top_k.value, 1) : 0;
  }
};

// Row i of `out` is the sum of weights[i, j] times row sources[i, j] of `in`, in fp32 and in the
// order of j. A term whose source is negative is left out.
struct Combine {
  int rows = 0;
  int terms = 0;
  int columns = 0;
  Matrix in;
  const int32_t* sources = nullptr;  // [rows, terms], contiguous.
  Matrix weights;                    // Ones, if it is left out.
  Matrix out;

  FP8_INLINE int source(int64_t row, int term) const { return sources[row * terms + term]; }
};

}  // namespace fp8
