// Attention with an online softmax, all in fp32, and appending to its cache.
#include <algorithm>
#include <atomic>
#include <cmath>

#include "cpu/conversion.h"
#include "cpu/kernels.h"
#include "cpu/microkernel.h"
#include "cpu/parallel.h"
#include "cpu/vector_math.h"

namespace fp8::cpu {
namespace {

constexpr int kQueryRows = 24, kStepKeys = 32;
constexpr int kStride =
    kMaxHeadSize + 16;  // The padding keeps rows out of each other's cache sets.

class TileWorker {
 public:
  TileWorker(const Attention& job, const QueryTile& tile) : job_(job), tile_(tile) {}

  void run() {
    for (int i = 0; i < tile_.rows; ++i) start_row(i);
    const KeyRange range = job_.visible(tile_);
    for (int first = range.first / kStepKeys * kStepKeys; first < range.end; first += kStepKeys) {
      for (int j = 0; j < kStepKeys; ++j) read_key(j, range.has(first + j) ? first + j : -1);
      find_scores();
      for (int i = 0; i < tile_.rows; ++i) update_row(i);
    }
    for (int i = 0; i < tile_.rows; ++i) finish_row(i);
  }

 private:
  struct Row {
    float scale, largest, total;
    KeyRange visible;
  };

  static float exp(float x) { return VectorMath::exp2(x * kLog2E); }

  void start_row(int i) {
    const BatchIndex batch = job_.batch_of(tile_, i);
    const int row = job_.matrix_row(tile_, i);
    read_row(job_.q.values, batch, row, 0, job_.size, queries_[i]);
    std::fill_n(sums_[i], kMaxHeadSize, 0.f);
    rows_[i] = {job_.softmax_scale * job_.q.scale.factor(batch, row, 0, 1), job_.sink(batch.inner),
                1, job_.visible(tile_, i)};
  }

  // A key of -1 is one that no row sees.
  void read_key(int j, int key) {
    const KeySlot slot = key < 0 ? KeySlot() : job_.locate(tile_.sequence, key);
    positions_[j] = slot.exists() ? key : -1;
    if (!slot.exists()) {
      std::fill_n(keys_[j], job_.size, 0.f);
      key_scales_[j] = value_scales_[j] = 0;
      return;
    }
    const BatchIndex batch = {slot.page, tile_.kv_head};
    read_row(job_.k.values, batch, slot.row, 0, job_.size, keys_[j]);
    read_row(job_.v.values, batch, slot.row, 0, job_.size, values_[j]);
    key_scales_[j] = job_.k.scale.factor(batch, slot.row, 0, 1);
    value_scales_[j] = job_.v.scale.factor(batch, slot.row, 0, 1);
  }

  void find_scores() {
    std::fill_n(scores_[0], tile_.rows * kStepKeys, 0.f);
    for (int j = 0; j < kStepKeys; j += kTileColumns) {
      for (int i = 0; i < tile_.rows; i += kTileRows) {
        with_rows<kTileRows>(tile_.rows - i, [&]<int kRows>() {
          multiply_tile<kRows>(queries_[i], keys_[j], kStride, job_.size, &scores_[i][j],
                               kStepKeys);
        });
      }
    }
  }

  void update_row(int i) {
    Row& row = rows_[i];
    float* weights = scores_[i];
    for (int j = 0; j < kStepKeys; ++j)
      weights[j] = apply_scales(weights[j], row.scale, key_scales_[j]);
    for (int j = 0; j < (job_.soft_cap ? kStepKeys : 0); ++j)
      weights[j] = job_.capped<VectorMath>(weights[j]);
    for (int j = 0; j < kStepKeys; ++j)
      weights[j] = row.visible.has(positions_[j]) ? weights[j] : -INFINITY;
    float largest = row.largest;
    for (int j = 0; j < kStepKeys; ++j) largest = greater(largest, weights[j]);
    const float shift = softmax_shift(largest), decay = exp(row.largest - shift);
    for (int j = 0; j < kStepKeys; ++j) weights[j] = exp(weights[j] - shift);
    row.largest = largest, row.total *= decay;

    int seen[kStepKeys], count = 0;
    for (int j = 0; j < kStepKeys; ++j) {
      if (!row.visible.has(positions_[j])) continue;
      row.total += weights[j], weights[j] *= value_scales_[j];
      seen[count++] = j;
    }
    int column = 0;
    for (; column + 4 * kLanes <= job_.size; column += 4 * kLanes)
      add_values<4>(sums_[i], column, decay, weights, {seen, size_t(count)});
    for (; column < job_.size; column += kLanes)
      add_values<1>(sums_[i], column, decay, weights, {seen, size_t(count)});
  }

  template <int kVectors>
  void add_values(float* sums, int column, float decay, const float* weights,
                  std::span<const int> seen) const {
    Floats total[kVectors];
    for (int c = 0; c < kVectors; ++c) total[c] = load<Floats>(sums + column + c * kLanes) * decay;
    for (const int j : seen) {
      for (int c = 0; c < kVectors; ++c)
        total[c] += load<Floats>(values_[j] + column + c * kLanes) * weights[j];
    }
    for (int c = 0; c < kVectors; ++c) store(sums + column + c * kLanes, total[c]);
  }

  void finish_row(int i) {
    const float factor = rows_[i].total == 0 ? 0 : 1 / rows_[i].total;
    for (int column = 0; column < job_.size; ++column) sums_[i][column] *= factor;
    write_row(job_.out, job_.batch_of(tile_, i), job_.matrix_row(tile_, i), 0, job_.size, sums_[i],
              false);
  }

  const Attention& job_;
  const QueryTile& tile_;
  Row rows_[kQueryRows];
  int positions_[kStepKeys];
  float key_scales_[kStepKeys], value_scales_[kStepKeys];
  alignas(Floats) float queries_[kQueryRows][kStride], keys_[kStepKeys][kStride],
      values_[kStepKeys][kStride], sums_[kQueryRows][kMaxHeadSize], scores_[kQueryRows][kStepKeys];
};

}  // namespace

const char* attend(const Attention& job, const Context& context) {
  // Causal tiles differ in length, so each thread takes the next that is left.
  const int64_t count = job.tiles_for_each_head(kQueryRows) * job.kv_heads;
  std::atomic<int64_t> next = 0;
  return parallel_for(
      context, lesser<int64_t>(context.compute_units, count), 1, [&](int64_t, int64_t) {
        for (int64_t i = next++; i < count; i = next++) {
          const QueryTile tile = job.tile(i / job.kv_heads, i % job.kv_heads, kQueryRows);
          if (tile.rows) TileWorker(job, tile).run();
        }
      });
}

const char* append(const CacheAppend& job, const Context& context) {
  const int64_t grain = ceil_div(kGrainElements, int64_t(job.heads) * job.size);
  return parallel_for(context, job.tokens, grain, [&](int64_t begin, int64_t end) {
    alignas(Floats) float values[kMaxHeadSize];
    for (int64_t i = begin * job.heads; i < end * job.heads; ++i) {
      const int token = i / job.heads, head = i % job.heads;
      const KeySlot slot = job.locate(token);
      if (!slot.exists()) continue;
      const BatchIndex batch = {slot.page, head};
      for (const auto& [in, cache, static_scale, cache_scale] : job.parts) {
        read_row(in, {0, head}, token, 0, job.size, values);
        float scale = static_scale.factor(batch, slot.row, 0, 1);
        if (cache_scale.data) {
          scale = scale_for(amax_bits(values, job.size), largest_value(cache.type), false);
          store_scale(cache_scale.address(batch, slot.row, 0), Type::fp32, scale);
        }
        for (int column = 0; column < job.size; ++column) values[column] /= scale;
        write_row(cache, batch, slot.row, 0, job.size, values, true);
      }
    }
  });
}

}  // namespace fp8::cpu
