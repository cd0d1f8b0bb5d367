// Checks each kernel of attention against the host, within the bound of its bf16 weights, and
// the appending to its cache.
#pragma once

#include <algorithm>
#include <optional>
#include <string>

#include "conformance/buffer.h"
#include "conformance/tally.h"

namespace conformance {

struct AttentionCase {
  Type type;
  int size, tokens, pages = 5;  // Of the first sequence.
  // An e5m2 cache with a scale for each token, a window, a cap and sinks.
  bool has_options = false;
  int split = 0;
  int sequences = 1, kv_heads = 1;
  bool is_paged = true;  // If so, the queries are packed and the pages lie in reverse order.
  bool is_causal = true;
};

// One job with its tensors. Each sequence has fewer keys than the one before, and fewer queries if
// they are packed.
class AttentionCheck {
 public:
  AttentionCheck(const Device& device, const AttentionCase& test)
      : device_(device),
        test_(test),
        job_(outline()),
        q_(job_.q.values, first_token_of(test.sequences), job_.heads() * test.size),
        out_(job_.out, first_token_of(test.sequences), job_.heads() * test.size),
        k_(job_.k.values, slots(), test.kv_heads * test.size),
        v_(job_.v.values, slots(), test.kv_heads * test.size) {
    for (Buffer* each : {&q_, &k_, &v_}) each->fill([] { return rand() % 7 - 3; });
    const auto for_each_sequence = [&](std::optional<Buffer>& buffer, Matrix& matrix, auto value) {
      matrix.type = Type::int32;
      buffer.emplace(matrix, 1, test.sequences).fill([&, i = 0]() mutable { return value(i++); });
    };
    for_each_sequence(lengths_, job_.key_lengths, [&](int i) { return keys_of(i).end; });
    if (test.sequences > 1)
      for_each_sequence(starts_, job_.key_starts, [&](int i) { return keys_of(i).first; });
    if (test.is_paged) {
      job_.page_size = FastDivisor(kPageSize), job_.pages = test.sequences * test.pages;
      job_.block_table.type = Type::int32;
      table_.emplace(job_.block_table, test.sequences, test.pages)
          .fill([page = job_.pages]() mutable { return --page; });
      Matrix ends;
      for_each_sequence(offsets_, ends, [&](int i) { return first_token_of(i + 1); });
      job_.tokens = first_token_of(test.sequences);
      job_.query_offsets = {ends.data, 1, job_.tokens};
    }
    if (test.has_options) {
      job_.soft_cap = 4, job_.window = keys_of(0).end / 2;
      const auto next = [] { return 1 << rand() % 2; };
      scale_k_.emplace(job_.k.scale, slots(), test.kv_heads).fill(next);
      scale_v_.emplace(job_.v.scale, slots(), test.kv_heads).fill(next);
      sinks_.emplace(job_.sinks, 1, job_.heads()).fill([sink = 2]() mutable { return ++sink; });
    }
    for (Matrix* each : {&job_.q.values, &job_.out}) divide(*each, test.tokens, test.size);
    const int rows = test.is_paged ? kPageSize : job_.keys;
    for (Operand* each : {&job_.k, &job_.v}) {
      divide(each->values, rows, test.size);
      if (test.has_options) divide(each->scale, rows, 1);
    }
  }

  void check(Tally& tally) {
    const AttentionPlan plan = device_.plan_attention(job_, device_.compute_units);
    Matrix scratch;
    Buffer workspace(scratch, 1, plan.workspace_bytes / 4 + 1);
    for (Buffer* each : {&out_, &workspace}) each->fill([] { return NAN; });
    const char* error =
        device_.attend(job_, {.compute_units = device_.compute_units, .workspace = scratch.data});
    out_.download();
    int64_t wrong = 0;
    for (int sequence = 0; sequence < test_.sequences; ++sequence) {
      for (int token = first_token_of(sequence); token < first_token_of(sequence + 1); ++token) {
        for (int head = 0; head < job_.heads(); ++head) wrong += wrong_in(sequence, token, head);
      }
    }
    using std::to_string;
    tally.report(
        "attention " + std::string(name_of(test_.type)) + " size=" + to_string(test_.size) +
            " tokens=" + to_string(test_.tokens) + " keys=" + to_string(keys_of(0).end) +
            " sequences=" + to_string(test_.sequences) + " split=" + to_string(plan.split) +
            (test_.is_paged ? " paged" : "") + (test_.has_options ? " with options" : ""),
        error, wrong);
  }

 private:
  static constexpr int kGroup = 2, kPageSize = 16;

  // Gives a matrix a head for every `columns` columns, and a sequence or page for every `rows`
  // rows.
  static void divide(Matrix& matrix, int rows, int columns) {
    matrix.outer_stride = rows * matrix.row_stride, matrix.inner_stride = columns;
  }

  Attention outline() const {
    const Type cached = test_.has_options ? Type::e5m2 : device_.native_type;
    return {.sequences = test_.sequences,
            .tokens = test_.tokens,
            .keys = test_.pages * kPageSize,
            .kv_heads = test_.kv_heads,
            .group = FastDivisor(kGroup),
            .size = test_.size,
            .q = {{.type = test_.type}},
            .k = {{.type = cached}},
            .v = {{.type = cached}},
            .softmax_scale = 1.f / 16,
            .causal = test_.is_causal,
            .split = test_.split};
  }

  int slots() const { return test_.sequences * job_.keys; }
  KeyRange keys_of(int sequence) const { return {7 * sequence, job_.keys - 3 - 19 * sequence}; }

  int first_token_of(int sequence) const {
    int token = 0;
    for (int i = 0; i < sequence; ++i) token += test_.tokens / (test_.is_paged ? i + 1 : 1);
    return token;
  }

  int slot_of(int sequence, int key) const {
    const int place = sequence * job_.keys + key;
    return test_.is_paged ? (job_.pages - 1 - place / kPageSize) * kPageSize + key % kPageSize
                          : place;
  }

  int wrong_in(int sequence, int token, int head) const {
    const int size = test_.size, kv_head = head / kGroup;
    auto [first, end] = keys_of(sequence);
    if (job_.causal) end -= first_token_of(sequence + 1) - 1 - token;
    if (job_.window) first = std::max(first, end - job_.window);
    std::vector<double> sums(size), magnitudes(size);
    double total = sinks_ ? std::exp(sinks_->value(0, head)) : 0;
    for (int key = first; key < end; ++key) {
      const int slot = slot_of(sequence, key);
      double score = 0;
      for (int i = 0; i < size; ++i)
        score += q_.value(token, head * size + i) * k_.value(slot, kv_head * size + i);
      score *= job_.softmax_scale * (scale_k_ ? scale_k_->value(slot, kv_head) : 1);
      const double weight =
          std::exp(job_.soft_cap ? job_.soft_cap * std::tanh(score / job_.soft_cap) : score);
      total += weight;
      const double factor = weight * (scale_v_ ? scale_v_->value(slot, kv_head) : 1);
      for (int i = 0; i < size; ++i) {
        const double term = factor * v_.value(slot, kv_head * size + i);
        sums[i] += term, magnitudes[i] += std::abs(term);
      }
    }
    int wrong = 0;
    for (int i = 0; i < size; ++i)
      wrong += !(std::abs(out_.value(token, head * size + i) * total - sums[i]) <=
                 (0x1p-8 + 0x1p-14) * magnitudes[i]);
    return wrong;
  }

  const Device& device_;
  const AttentionCase test_;
  Attention job_;
  Buffer q_, out_, k_, v_;
  std::optional<Buffer> lengths_, starts_, table_, offsets_, scale_k_, scale_v_, sinks_;
};

inline void check_attention(const Device& device, const AttentionCase& test, Tally& tally) {
  AttentionCheck(device, test).check(tally);
}

// The keys get a scale for each token, and the values have a static one. The last token has no
// slot.
inline void check_append(const Device& device, Type wide, Type cached, int size, Tally& tally) {
  constexpr int kTokens = 6, kSlots = 16, kPageSize = 8, kSpacing = 3;
  constexpr float kUntouched = 7, kStaticScale = 0.125;
  CacheAppend job = {.tokens = kTokens,
                     .heads = 1,
                     .size = size,
                     .slots = {.type = Type::int32},
                     .page_size = FastDivisor(kPageSize),
                     .capacity = kSlots};
  auto& [k, v] = job.parts;
  k = v = {.in = {.type = wide}, .cache = {.type = cached}};
  Buffer in[] = {{k.in, kTokens, size}, {v.in, kTokens, size}};
  Buffer cache[] = {{k.cache, kSlots, size}, {v.cache, kSlots, size}};
  Buffer scale_k(k.cache_scale, kSlots, 1), scale_v(v.scale, 1, 1, true),
      slots(job.slots, 1, kTokens);
  k.cache.outer_stride = v.cache.outer_stride = kPageSize * size;
  k.cache_scale.outer_stride = kPageSize;
  for (Buffer& each : in) each.fill([] { return std::ldexp(rand() % 2001 - 1000, -rand() % 12); });
  for (Buffer* each : {&cache[0], &cache[1], &scale_k}) each->fill([] { return kUntouched; });
  scale_v.fill([] { return kStaticScale; });
  slots.fill([token = 0]() mutable { return ++token < kTokens ? (token - 1) * kSpacing : -1; });

  const char* error = device.append(job, {});
  for (Buffer* each : {&cache[0], &cache[1], &scale_k}) each->download();
  const Format format = format_of(cached);
  int64_t wrong = 0;
  for (int slot = 0; slot < kSlots; ++slot) {
    const int token = slot / kSpacing;
    const bool is_written = slot % kSpacing == 0 && token < kTokens - 1;
    uint32_t amax = 0;
    for (int i = 0; i < size; ++i) amax = std::max(amax, bits_of(std::abs(in[0].value(token, i))));
    const float scales[] = {scale_for(amax, largest_value(cached), false), kStaticScale};
    wrong += scale_k.value(slot, 0) != (is_written ? scales[0] : kUntouched);
    for (int part = 0; part < 2; ++part) {
      for (int i = 0; i < size; ++i) {
        const float x = is_written ? in[part].value(token, i) / scales[part] : kUntouched;
        wrong += cache[part].value(slot, i) != decode(encode(x, format, true), format);
      }
    }
  }
  tally.report(std::string("append of ") + name_of(wide) + " to " + name_of(cached), error, wrong);
}

inline void check_all_attention(const Device& device, Tally& tally) {
  using enum Type;
  for (Type type : {fp16, bf16}) {
    for (int size : {64, 128, 256}) {
      for (int tokens : {9, 2}) check_attention(device, {type, size, tokens}, tally);
    }
  }
  for (int tokens : {9, 2}) check_attention(device, {bf16, 128, tokens, 5, true}, tally);
  AttentionCase several = {.type = bf16, .size = 64, .pages = 9, .sequences = 3, .kv_heads = 2};
  for (bool is_paged : {true, false}) {
    for (int tokens : {70, 4}) {
      for (int split : {1, 2}) {
        several.is_paged = is_paged, several.tokens = tokens, several.split = split;
        several.has_options = split == 1, several.is_causal = is_paged || several.has_options;
        check_attention(device, several, tally);
      }
    }
  }
  // These split the keys. The last has too many parts for one thread to join.
  for (int tokens : {9, 1}) check_attention(device, {bf16, 48, tokens, 33}, tally);
  check_attention(device, {.type = fp16, .size = 64, .tokens = 1, .pages = 37, .split = 9}, tally);
  check_append(device, bf16, device.native_type, 80, tally);
  check_append(device, fp16, e5m2, kMaxHeadSize, tally);
}

}  // namespace conformance
