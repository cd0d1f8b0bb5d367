// The online softmax of a lane's two rows, on wgmma's accumulators. Scores are in powers of two.
//
// bf16 weights have fp32's range, so they lose nothing if a row's shift lags behind its largest
// score. A step therefore keeps the shift, and looks for a maximum only if its weights come out
// large.
#pragma once

#include "hip/tile/packed.h"
#include "hopper/attention/layout.h"

namespace fp8::hopper {

template <class L>
class LaneSoftmax {
  using Factors = typename L::Factors;

 public:
  // Number 4j + 2h + i is of row h, and of key 8j + 2 (lane % 4) + i.
  using Scores = float[L::kKeys / 2];
  using Weights = Vec128[L::kKeys / 16];

  // A row's weights are 2^(score - largest). Each of its lanes has a part of their total.
  struct Row {
    float scale, largest, total;
    KeyRange visible;
  } rows[2];

  // A sink is the first of a row's scores.
  FP8_DEVICE LaneSoftmax(const Attention& job, const AttentionWork& work, int first_row, int lane)
      : first_(Factors::place_of(lane % 4 * 2)) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int row = first_row + 8 * h;
      const BatchIndex batch = job.batch_of(work.tile, row);
      rows[h] = {.scale = job.q.scale.factor(batch, job.matrix_row(work.tile, row), 0, 1),
                 .largest = work.part == 0 ? job.sink(batch.inner) * kLog2E : -__builtin_inff(),
                 .total = float(first_ == 0),
                 .visible = job.visible(work.tile, row)};
    }
    any_is_huge_ = __any_sync(~0u, is_huge(0) | is_huge(1));
  }

  // Turns the scores of the step that starts at `key` into weights times the values' scales. If a
  // shift rises, `decay(factors)` must multiply what each row has summed before.
  template <class Decay>
  FP8_DEVICE void update(const Attention& job, Scores& x, const Factors& keys, int key,
                         Weights& weights, Decay decay) {
    constexpr float kMostTotal = 1 << 10;
    const bool is_masked = !sees_all(keys, key);
    const float* of_key = keys.of_key;
    if (job.q.scale.data || job.soft_cap != 0) scale(job, x, of_key);
    bool rises[2], has_risen[2] = {};
    float totals[2];
    for (int h = 0; h < 2; ++h) rises[h] = rows[h].largest == -__builtin_inff();
    bool is_rare = __any_sync(~0u, rises[0] | rises[1]);
#pragma unroll 1
    do {
      if (__builtin_expect(is_rare, false)) {
        raise(x, keys, of_key, rises, decay);
        for (int h = 0; h < 2; ++h) has_risen[h] |= rises[h];
      }
      is_masked || any_is_huge_ ? weigh<true>(x, keys, of_key, weights, totals)
                                : weigh<false>(x, keys, of_key, weights, totals);
      for (int h = 0; h < 2; ++h) rises[h] = !has_risen[h] && totals[h] > kMostTotal;
      is_rare = __any_sync(~0u, rises[0] | rises[1]);
    } while (__builtin_expect(is_rare, false));
    for (int h = 0; h < 2; ++h) rows[h].total += totals[h];
  }

  FP8_DEVICE float total(int h) const {
    return over_row(rows[h].total, [](float a, float b) { return a + b; });
  }

 private:
  // Calls `body(score, h, of)`, where `of(array)` is the key's entry in an array of factors.
  template <class Body>
  FP8_DEVICE void for_each(Scores& x, Body body) const {
    unrolled<L::kKeys / 2>([&](auto i) {
      const auto of = [&]<class T>(const T* array) {
        return bit_cast<T>(load128(array + first_ + i / 8 * 16).word[i % 8 / 4 * 2 + i % 2]);
      };
      body(x[i], i / 2 % 2, of);
    });
  }

  // Applies all that a score's one FMA cannot, and then stands ones in for the keys' factors.
  FP8_DEVICE void scale(const Attention& job, Scores& x, const float*& of_key) const {
    for_each(x, [&](float& score, int h, auto of) {
      score = apply_scales(score, rows[h].scale, of(of_key));
    });
    if (job.soft_cap != 0) {
#pragma unroll
      for (float& score : x) score = job.capped<FastMath>(score * (1 / kLog2E)) * kLog2E;
    }
    of_key = L::shared().ones;
  }

  // Each row decides for itself, so that its bits do not depend on the warp's other rows.
  template <class Decay>
  FP8_DEVICE void raise(Scores& x, const Factors& keys, const float* of_key, bool (&rises)[2],
                        Decay decay) {
    float largest[2] = {rows[0].largest, rows[1].largest}, factors[2];
    for_each(x, [&](float score, int h, auto of) {
      if (rows[h].visible.has(of(keys.position)))
        largest[h] = fmaxf(largest[h], score * of(of_key));
    });
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      Row& row = rows[h];
      rises[h] = over_row(rises[h], [](float a, float b) { return a + b; });
      largest[h] = over_row(largest[h], [](float a, float b) { return fmaxf(a, b); });
      factors[h] = rises[h] ? FastMath::exp2(row.largest - softmax_shift(largest[h])) : 1;
      if (rises[h]) row.largest = largest[h];
      row.total *= factors[h];
    }
    decay(factors);
    any_is_huge_ = __any_sync(~0u, is_huge(0) | is_huge(1));
  }

  // An FMA leaves the rounding error of the largest score, which could then be too large an
  // exponent. Such a row's scores are rounded before they are shifted.
  FP8_DEVICE bool is_huge(int h) const { return fabsf(softmax_shift(rows[h].largest)) > 1 << 20; }

  template <bool kIsGeneral>
  FP8_DEVICE void weigh(Scores& x, const Factors& keys, const float* of_key, Weights& weights,
                        float (&totals)[2]) const {
    const float shifts[] = {softmax_shift(rows[0].largest), softmax_shift(rows[1].largest)};
    float before;
    int i = 0;
    totals[0] = totals[1] = 0;
    for_each(x, [&](float score, int h, auto of) {
      const bool is_seen = !kIsGeneral || rows[h].visible.has(of(keys.position));
      const float weight =
          FastMath::exp2(kIsGeneral && is_huge(h) ? __fmul_rn(score, of(of_key)) - shifts[h]
                                                  : fmaf(score, of(of_key), -shifts[h]));
      const float scaled = is_seen ? weight * of(keys.of_value) : 0;
      totals[h] += is_seen ? weight : 0;
      if (i % 2) weights[i / 8].word[i / 2 % 4] = pack_bf16(before, scaled);
      before = scaled, ++i;
    });
  }

  // The second row stands no earlier than the first.
  FP8_DEVICE bool sees_all(const Factors& keys, int key) const {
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
  bool any_is_huge_;  // Of the warp's rows.
};

}  // namespace fp8::hopper
