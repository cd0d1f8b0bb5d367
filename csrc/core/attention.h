// Attention on FP8 keys and values, and the cache that holds them, as kernel libraries see them.
#pragma once

#include "core/fast_divisor.h"
#include "core/gemm.h"

namespace fp8 {

constexpr int kMaxHeadSize = 256;
constexpr int kPageRun = 8;  // A page holds whole runs of this many keys.

struct KeyRange {
  int first = 0, end = 0;

  FP8_INLINE bool has(int key) const { return uint32_t(key - first) < uint32_t(end - first); }
};

// Where a key lies: in a page of the cache, or else in its sequence's own matrix.
struct KeySlot {
  int page = -1, row = 0;

  FP8_INLINE bool exists() const { return page >= 0; }
};

// Some of the queries that share one head of keys. A sequence's rows run through the heads of that
// group for its first token, then for its second, and so on, so that decoding fills a tile too.
struct QueryTile {
  int sequence, kv_head;
  int first_token, tokens;  // Of the sequence.
  int first_row, rows;
  KeyRange keys;  // All of the sequence's.
};

// A matrix's outer batch index is the sequence or the page, its inner one the head, and its rows
// are tokens. The rows of q, k and v are contiguous and start on 16 bytes.
struct Attention {
  int sequences = 0;
  int tokens = 0;  // Of each sequence or, with `query_offsets`, of all.
  int keys = 0;    // The most that a sequence can have.
  int kv_heads = 0;
  FastDivisor group;  // The heads of queries for each of those.
  int size = 0;
  Operand q, k, v;  // q has 16 bits. A scale covers a row or more.
  Matrix out;

  Offsets query_offsets;           // If given, the sequences' tokens follow each other.
  Matrix key_starts, key_lengths;  // If given, [1, sequences].
  Matrix block_table;              // If given, [sequences, keys / page_size].
  FastDivisor page_size;
  int pages = 0;

  float softmax_scale = 1;
  float soft_cap = 0;  // 0 is none.
  bool causal = false;
  int window = 0;  // If not 0, a query sees so many keys, its own among them.
  Matrix sinks;    // If given, [1, heads]: a score that takes a share of the softmax.
  bool may_split_keys = true;
  int split = 0;  // The blocks that share a tile's keys, at most. 0 leaves that to the library.

  FP8_INLINE int heads() const { return kv_heads * group.value; }

  // Packed sequences may each end within a tile. The tokens past the last make one more sequence,
  // which has no keys.
  FP8_INLINE int64_t tiles_for_each_head(int tile_rows) const {
    const int64_t rows = int64_t(tokens) * group.value;
    return query_offsets.data ? rows / tile_rows + sequences + 1
                              : sequences * ceil_div(rows, tile_rows);
  }

  // All the queries of a sequence, for one head of keys.
  FP8_INLINE QueryTile whole(int sequence, int kv_head) const {
    QueryTile tile = {.sequence = sequence, .kv_head = kv_head, .tokens = tokens};
    if (query_offsets.data) {
      tile.first_token = query_offsets.start(sequence);
      const int end = sequence < sequences ? query_offsets.end(sequence) : tokens;
      tile.tokens = greater(end - tile.first_token, 0);
    }
    tile.rows = tile.tokens * group.value;
    if (sequence < sequences) {
      tile.keys.end = bound(key_lengths, sequence, keys);
      tile.keys.first = lesser(bound(key_starts, sequence, 0), tile.keys.end);
    }
    return tile;
  }

  // A tile may have no rows.
  FP8_INLINE QueryTile tile(int index, int kv_head, int tile_rows) const {
    int sequence = 0;
    if (query_offsets.data) {
      const auto first_tile = [&](int s) {
        return int(query_offsets.start(s) * group.value / tile_rows) + s;
      };
      for (int last = sequences; sequence < last;) {
        const int middle = (sequence + last + 1) / 2;
        first_tile(middle) <= index ? sequence = middle : last = middle - 1;
      }
      index -= first_tile(sequence);
    } else {
      const int each = ceil_div(tokens * group.value, tile_rows);
      sequence = index / each, index %= each;
    }
    QueryTile tile = whole(sequence, kv_head);
    tile.first_row = lesser<int64_t>(int64_t(index) * tile_rows, tile.rows);
    tile.rows = lesser(tile.rows - tile.first_row, tile_rows);
    return tile;
  }

  // These take a row of the tile. Those past its end repeat the last.
  FP8_INLINE int token_of(const QueryTile& tile, int row) const {
    return group.divide(tile.first_row + lesser(row, tile.rows - 1));
  }
  FP8_INLINE int head_of(const QueryTile& tile, int row) const {
    const int in_sequence = tile.first_row + lesser(row, tile.rows - 1);
    return (tile.kv_head - token_of(tile, row)) * int(group.value) + in_sequence;
  }
  FP8_INLINE BatchIndex batch_of(const QueryTile& tile, int row) const {
    return {query_offsets.data ? 0 : tile.sequence, head_of(tile, row)};
  }
  FP8_INLINE int matrix_row(const QueryTile& tile, int row) const {
    return tile.first_token + token_of(tile, row);
  }

  // The causal mask ends at the last key.
  FP8_INLINE KeyRange visible(const QueryTile& tile, int row) const {
    if (!causal) return tile.keys;
    const int end = greater(tile.keys.end - tile.tokens + token_of(tile, row) + 1, tile.keys.first);
    return {window ? greater(end - window, tile.keys.first) : tile.keys.first, end};
  }
  FP8_INLINE KeyRange visible(const QueryTile& tile) const {
    return {visible(tile, 0).first, visible(tile, tile.rows - 1).end};
  }

  // A page that the cache does not have is left out. `key` is below `keys`.
  FP8_INLINE KeySlot locate(int sequence, int key) const {
    if (!block_table.data) return {sequence, key};
    const uint32_t block = page_size.divide(key);
    const int64_t page =
        load_integer(block_table.data, block_table.index({}, sequence, block), block_table.type);
    return {page >= 0 && page < pages ? int(page) : -1, int(key - block * page_size.value)};
  }

  // soft_cap * tanh(score / soft_cap). A series keeps the small scores' bits, which the difference
  // would cancel.
  template <class Math>
  FP8_INLINE float capped(float score) const {
    const float x = score * Math::reciprocal(soft_cap), square = x * x;
    const float series = score * ((square * (2.f / 15) - 1.f / 3) * square + 1);
    const float tanh = 1 - 2 * Math::reciprocal(Math::exp2(2 * kLog2E * x) + 1);
    return square < 1.f / 64 ? series : soft_cap * tanh;
  }
  FP8_INLINE float sink(int head) const { return sinks.factor({}, 0, head, -__builtin_inff()); }

 private:
  FP8_INLINE int bound(const Matrix& bounds, int sequence, int absent) const {
    if (!bounds.data) return absent;
    const int64_t value = load_integer(bounds.data, sequence * bounds.column_stride, bounds.type);
    return lesser<int64_t>(greater<int64_t>(value, 0), keys);
  }
};

// How a library would run a job.
struct AttentionPlan {
  int split = 1;
  int max_split = 1;
  size_t workspace_bytes = 0;
};

// What a softmax subtracts. While every score is masked, that is not their maximum, or the
// differences would be NaN.
FP8_INLINE float softmax_shift(float largest) { return largest == -__builtin_inff() ? 0 : largest; }

// Quantises new keys and values into their slots of a paged cache.
struct CacheAppend {
  struct Part {
    Matrix in;           // Its inner batch index is the head, and its rows are tokens.
    Matrix cache;        // As for Attention.
    Matrix scale;        // A static one, or else:
    Matrix cache_scale;  // Receives the scale of each row.
  };

  int tokens = 0, heads = 0, size = 0;
  Part parts[2];
  Matrix slots;  // [1, tokens]: page * page_size + row.
  FastDivisor page_size;
  int capacity = 0;

  // A token whose slot is out of range is skipped.
  FP8_INLINE KeySlot locate(int token) const {
    const int64_t slot = load_integer(slots.data, token * slots.column_stride, slots.type);
    if (slot < 0 || slot >= capacity) return {};
    const uint32_t page = page_size.divide(slot);
    return {int(page), int(slot - page * page_size.value)};
  }
};

}  // namespace fp8
