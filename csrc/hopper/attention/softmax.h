// The online softmax of a lane's two rows, on wgmma's accumulators. Scores are in powers of two.
//
// Scores become weights in their own registers, so that can run while the last step's weights are
// multiplied. bf16 weights have fp32's range, and lose nothing if a row's shift lags behind its
// largest score. The shift therefore seldom rises, and the accumulators are seldom rescaled.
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
    float largest, total;
  } rows[2];

  // What each row's accumulators must be multiplied by, before this step's values are added.
  struct Decay {
    bool is_needed = false;
    float of_row[2] = {1, 1};
  };

  // A sink is the first of a row's scores.
  FP8_DEVICE LaneSoftmax(const Attention& job, const typename L::Item& item, int warp, int lane)
      : of_warp_(item.rows + 16 * warp),
        lane_(lane),
        seen_by_all_{uniform(of_warp_[15].visible.first), uniform(of_warp_[0].visible.end)},
        can_be_plain_(has_head_scales(job) && job.soft_cap == 0) {
#pragma unroll
    for (int h = 0; h < 2; ++h) rows[h] = {own(h).sink, float(lane % 4 == 0)};
  }

  // For the step that starts at `key`, before its scores are issued.
  FP8_DEVICE void prepare(const Factors& keys, int key) {
    is_masked_ = !sees_all(keys, key);
#pragma unroll
    for (int h = 0; h < 2; ++h) plain_scale_[h] = own(h).scale * keys.of_key[0];
  }

  // These turn the scores into weights times the values' scales.
  FP8_DEVICE void start(const Attention& job, Scores& x, const Factors& keys) {
    weigh(job, x, keys);
  }
  FP8_DEVICE Decay update(const Attention& job, Scores& x, const Factors& keys) {
    return is_plain() ? weigh_plainly(x) : weigh(job, x, keys);
  }

  static FP8_DEVICE void round(const Scores& x, Weights& weights) {
#pragma unroll
    for (int i = 0; i < L::kKeys / 4; ++i)
      weights[i / 4].word[i % 4] = opaque(pack_bf16(x[2 * i], x[2 * i + 1]));
  }

  FP8_DEVICE float total(int h) const {
    return over_row(rows[h].total, [](float a, float b) { return a + b; });
  }

 private:
  FP8_DEVICE const typename L::Item::Row& own(int h) const { return of_warp_[lane_ / 4 + 8 * h]; }

  // Calls `body(score, h, key)`, where `key` counts the lane's own.
  template <class Body>
  static FP8_DEVICE void for_each(Scores& x, Body body) {
    unrolled<L::kKeys / 2>([&](auto i) { body(x[i], i / 2 % 2, i / 4 * 2 + i % 2); });
  }

  template <class T>
  FP8_DEVICE T entry(const T* array, int key) const {
    return bit_cast<T>(
        load128(array + Factors::place_of(lane_ % 4 * 2) + key / 4 * 16).word[key % 4]);
  }

  FP8_DEVICE void hold(float (&held)[L::kKeys / 4], const float* factors) const {
#pragma unroll
    for (int key = 0; key < L::kKeys / 4; ++key) held[key] = entry(factors, key);
  }

  FP8_DEVICE bool is_plain() const { return can_be_plain_ & !is_masked_; }

  // A score is rounded before it is shifted. An FMA would leave the rounding error of the largest,
  // which could be too large an exponent.
  FP8_DEVICE float add_weight(float score, int h) {
    const float weight = FastMath::exp2(score - softmax_shift(rows[h].largest));
    rows[h].total += weight;
    return weight;
  }

  FP8_DEVICE Decay weigh_plainly(Scores& x) {
    for_each(x, [&](float& score, int h, int) { score = __fmul_rn(score, plain_scale_[h]); });
    const Decay decay = raise(x);
    for_each(x, [&](float& score, int h, int) { score = add_weight(score, h); });
    return decay;
  }

  FP8_DEVICE Decay weigh(const Attention& job, Scores& x, const Factors& keys) {
    float held[L::kKeys / 4];  // The scales of the lane's keys, and then those of their values.
    hold(held, keys.of_key);
    const float of_row[] = {own(0).scale, own(1).scale};
    for_each(
        x, [&](float& score, int h, int key) { score = __fmul_rn(score, of_row[h] * held[key]); });
    hold(held, keys.of_value);
    if (job.soft_cap != 0) {
#pragma unroll
      for (float& score : x) score = __fmul_rn(job.capped<FastMath>(score * (1 / kLog2E)), kLog2E);
    }
    if (is_masked_) mask(x, keys, -__builtin_inff());
    const Decay decay = raise(x);
    for_each(x, [&](float& score, int h, int key) { score = add_weight(score, h) * held[key]; });
    if (is_masked_) mask(x, keys, 0);  // The scale of a value may be NaN.
    return decay;
  }

  FP8_DEVICE void mask(Scores& x, const Factors& keys, float unseen) const {
    const KeyRange visible[] = {own(0).visible, own(1).visible};
    for_each(x, [&](float& score, int h, int key) {
      if (!visible[h].has(entry(keys.position, key))) score = unseen;
    });
  }

  // Each row decides for itself, so that its bits do not depend on the warp's other rows.
  FP8_DEVICE Decay raise(Scores& x) {
    constexpr float kMostLag = 8;
    const auto rises = [&](int h, float largest) {
      return largest > rows[h].largest + kMostLag || rows[h].largest == -__builtin_inff();
    };
    Decay decay;
    float most[2][2] = {{x[0], x[1]}, {x[2], x[3]}};
    for_each(
        x, [&](float score, int h, int key) { most[h][key % 2] = fmaxf(most[h][key % 2], score); });
    float largest[] = {fmaxf(most[0][0], most[0][1]), fmaxf(most[1][0], most[1][1])};
    decay.is_needed = __any_sync(~0u, rises(0, largest[0]) | rises(1, largest[1]));
    if (__builtin_expect(!decay.is_needed, true)) return decay;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      Row& row = rows[h];
      largest[h] =
          over_row(fmaxf(largest[h], row.largest), [](float a, float b) { return fmaxf(a, b); });
      if (!rises(h, largest[h])) continue;
      row.total *= decay.of_row[h] = FastMath::exp2(row.largest - softmax_shift(largest[h]));
      row.largest = largest[h];
    }
    return decay;
  }

  FP8_DEVICE bool sees_all(const Factors& keys, int key) const {
    const auto [a, b, c, d] = load128(&keys.unseen).word;
    return !(a | b | c | d) & (key >= seen_by_all_.first) & (key + L::kKeys <= seen_by_all_.end);
  }

  template <class Combine>
  static FP8_DEVICE float over_row(float x, Combine combine) {
    x = combine(x, float_from(shuffle_xor(bits_of(x), 1)));
    return combine(x, float_from(shuffle_xor(bits_of(x), 2)));
  }

  const typename L::Item::Row* of_warp_;
  uint32_t lane_;
  KeyRange seen_by_all_;  // No row stands earlier than the one before.
  bool can_be_plain_, is_masked_;
  float plain_scale_[2];  // Of each row's scores, if the keys share a scale.
};

}  // namespace fp8::hopper
