// The online softmax of a lane's two rows, on wgmma's accumulators. Scores are in powers of two.
#pragma once

#include "hopper/attention/layout.h"

namespace fp8::hopper {

template <class L>
class LaneSoftmax {
 public:
  // Number 4j + 2h + i is of row h, and of key 8j + 2 (lane % 4) + i.
  using Scores = float[L::kKeys / 2];

  // A row's weights are 2^(score - largest). Each of its lanes has a part of their total.
  struct Row {
    float scale, largest, total, decay;
    KeyRange visible;
  } rows[2];

  // A sink is the first of a row's scores.
  FP8_DEVICE LaneSoftmax(const Attention& job, const AttentionWork& work, int first_row, int lane)
      : first_(lane % 4 * 2) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int row = first_row + 8 * h;
      const BatchIndex batch = job.batch_of(work.tile, row);
      rows[h] = {.scale = job.q.scale.factor(batch, job.matrix_row(work.tile, row), 0, 1),
                 .largest = work.part == 0 ? job.sink(batch.inner) * kLog2E : -__builtin_inff(),
                 .total = float(first_ == 0),
                 .visible = job.visible(work.tile, row)};
    }
  }

  // Turns the scores of the step that starts at `key` into weights times the values' scales. What
  // was summed before must then be multiplied by each row's `decay`.
  FP8_DEVICE void update(const Attention& job, Scores& x, const typename L::Factors& keys,
                         int key) {
    if (job.q.scale.data) {
      map(x, [&](float score, int h, int own) {
        // Or the compiler would merge the two branches, and hold a factor for every score.
        return opaque_float(apply_scales(score, rows[h].scale, keys.of_key[own]));
      });
    } else {
      map(x, [&](float score, int, int own) { return score * keys.of_key[own]; });
    }
    if (job.soft_cap != 0)
      map(x, [&](float score, int, int) {
        return job.capped<FastMath>(score * (1 / kLog2E)) * kLog2E;
      });
    const bool is_masked = !sees_all(keys, key);
    if (is_masked) {
      map(x, [&](float score, int h, int own) {
        return rows[h].visible.has(keys.position[own]) ? score : -__builtin_inff();
      });
    }

    float largest[2] = {rows[0].largest, rows[1].largest}, shift[2];
    map(x, [&](float score, int h, int) { return largest[h] = fmaxf(largest[h], score), score; });
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      Row& row = rows[h];
      largest[h] = over_row(largest[h], [](float a, float b) { return fmaxf(a, b); });
      shift[h] = softmax_shift(largest[h]);
      row.decay = FastMath::exp2(row.largest - shift[h]), row.largest = largest[h];
      row.total *= row.decay;
    }
    const auto weigh = [&]<bool kIsMasked>() {
      map(x, [&](float score, int h, int own) {
        const float weight = FastMath::exp2(score - shift[h]);
        rows[h].total += weight;
        return kIsMasked && score == -__builtin_inff() ? 0 : weight * keys.of_value[own];
      });
    };
    is_masked ? weigh.template operator()<true>() : weigh.template operator()<false>();
  }

  FP8_DEVICE float total(int h) const {
    return over_row(rows[h].total, [](float a, float b) { return a + b; });
  }

 private:
  template <class Body>
  FP8_DEVICE void map(Scores& x, Body body) const {
    __builtin_assume(first_ % 2 == 0);  // So two factors are read at once.
#pragma unroll
    for (int i = 0; i < L::kKeys / 2; ++i) x[i] = body(x[i], i / 2 % 2, first_ + i / 4 * 8 + i % 2);
  }

  // The second row stands no earlier than the first.
  FP8_DEVICE bool sees_all(const typename L::Factors& keys, int key) const {
    const auto [a, b, c, d] = load128(&keys.unseen).word;
    return __all_sync(~0u, !(a | b | c | d) && key >= rows[1].visible.first &&
                               key + L::kKeys <= rows[0].visible.end);
  }

  template <class Combine>
  static FP8_DEVICE float over_row(float x, Combine combine) {
    x = combine(x, float_from(shuffle_xor(bits_of(x), 1)));
    return combine(x, float_from(shuffle_xor(bits_of(x), 2)));
  }

  uint32_t first_;
};

}  // namespace fp8::hopper
