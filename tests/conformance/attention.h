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
  int size, tokens, pages = 5;  // Of each sequence.
  // An e5m2 cache with a scale for each token, a window, a cap and sinks.
  bool has_options = false;
  int split = 0;
  int sequences = 1;
  // Then the queries are packed and causal, and the pages lie in reverse order.
  bool is_paged = true;
};

// Each sequence has two heads of queries, and fewer keys than the one before.
inline void check_attention(const Device& device, const AttentionCase& test, Tally& tally) {
  constexpr int kHeads = 2, kPageSize = 16;
  const int size = test.size, tokens = test.tokens, sequences = test.sequences;
  const Type cached = test.has_options ? Type::e5m2 : device.native_type;
  const int most_keys = test.pages * kPageSize, pages = sequences * test.pages,
            slots = pages * kPageSize;
  const auto keys_of = [=](int sequence) { return most_keys - 3 - 19 * sequence; };
  Attention job = {.sequences = sequences,
                   .tokens = tokens,
                   .keys = most_keys,
                   .kv_heads = 1,
                   .group = FastDivisor(kHeads),
                   .size = size,
                   .q = {{.type = test.type}},
                   .k = {{.type = cached}},
                   .v = {{.type = cached}},
                   .key_lengths = {.type = Type::int32},
                   .block_table = {.type = Type::int32},
                   .softmax_scale = 1.f / 16,
                   .causal = test.is_paged,
                   .split = test.split};
  Matrix ends = {.type = Type::int32}, scratch;
  Buffer q(job.q.values, sequences * tokens, kHeads * size),
      out(job.out, sequences * tokens, kHeads * size);
  Buffer k(job.k.values, slots, size), v(job.v.values, slots, size);
  Buffer lengths(job.key_lengths, 1, sequences);
  job.q.values.inner_stride = job.out.inner_stride = size;
  const int outer_rows = test.is_paged ? kPageSize : most_keys;
  job.k.values.outer_stride = job.v.values.outer_stride = outer_rows * size;
  std::optional<Buffer> table, offsets;
  if (test.is_paged) {
    table.emplace(job.block_table, sequences, test.pages).fill([page = pages]() mutable {
      return --page;
    });
    offsets.emplace(ends, 1, sequences).fill([=, end = 0]() mutable { return end += tokens; });
    job.tokens *= sequences, job.query_offsets = {ends.data, 1, job.tokens};
    job.page_size = FastDivisor(kPageSize), job.pages = pages;
  } else {
    job.q.values.outer_stride = job.out.outer_stride = tokens * kHeads * size;
  }
  std::optional<Buffer> scale_k, scale_v, sinks;
  if (test.has_options) {
    job.soft_cap = 4, job.window = keys_of(0) / 2;
    const auto next = [] { return 1 << rand() % 2; };
    scale_k.emplace(job.k.scale, slots, 1).fill(next),
        scale_v.emplace(job.v.scale, slots, 1).fill(next);
    job.k.scale.outer_stride = job.v.scale.outer_stride = outer_rows;
    sinks.emplace(job.sinks, 1, kHeads).fill([sink = 2]() mutable { return ++sink; });
  }
  Buffer workspace(scratch, 1,
                   device.plan_attention(job, device.compute_units).workspace_bytes / 4 + 1);
  for (Buffer* each : {&q, &k, &v}) each->fill([] { return rand() % 7 - 3; });
  for (Buffer* each : {&out, &workspace}) each->fill([] { return NAN; });
  lengths.fill([&, sequence = 0]() mutable { return keys_of(sequence++); });

  const char* error =
      device.attend(job, {.compute_units = device.compute_units, .workspace = scratch.data});
  out.download();
  int64_t wrong = 0;
  for (int row = 0; row < sequences * tokens * kHeads; ++row) {
    const int token = row / kHeads, sequence = token / tokens, first = row % kHeads * size;
    const auto slot = [&](int key) {
      const int place = sequence * most_keys + key;
      return test.is_paged ? (pages - 1 - place / kPageSize) * kPageSize + key % kPageSize : place;
    };
    std::vector<double> sums(size), magnitudes(size);
    double total = sinks ? std::exp(sinks->value(0, row % kHeads)) : 0;
    const int end = keys_of(sequence) - (job.causal ? tokens - 1 - token % tokens : 0);
    for (int key = job.window ? std::max(end - job.window, 0) : 0; key < end; ++key) {
      double score = 0;
      for (int i = 0; i < size; ++i) score += q.value(token, first + i) * k.value(slot(key), i);
      score *= job.softmax_scale * (scale_k ? scale_k->value(slot(key), 0) : 1);
      const double weight =
          std::exp(job.soft_cap ? job.soft_cap * std::tanh(score / job.soft_cap) : score);
      total += weight;
      for (int i = 0; i < size; ++i) {
        const double term =
            weight * v.value(slot(key), i) * (scale_v ? scale_v->value(slot(key), 0) : 1);
        sums[i] += term, magnitudes[i] += std::abs(term);
      }
    }
    for (int i = 0; i < size; ++i)
      wrong += !(std::abs(out.value(token, first + i) * total - sums[i]) <=
                 (0x1p-8 + 0x1p-14) * magnitudes[i]);
  }
  tally.report("attention " + std::string(name_of(test.type)) + " size=" + std::to_string(size) +
                   " tokens=" + std::to_string(tokens) + " keys=" + std::to_string(keys_of(0)) +
                   " sequences=" + std::to_string(sequences) + (test.is_paged ? " paged" : "") +
                   (test.has_options ? " with options" : ""),
               error, wrong);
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
  for (bool is_paged : {true, false}) {
    for (int tokens : {9, 2})
      check_attention(
          device,
          {.type = bf16, .size = 64, .tokens = tokens, .sequences = 3, .is_paged = is_paged},
          tally);
  }
  // These split the keys. The last has too many parts for one thread to join.
  for (int tokens : {9, 1}) check_attention(device, {bf16, 48, tokens, 33}, tally);
  check_attention(device, {.type = fp16, .size = 64, .tokens = 1, .pages = 37, .split = 9}, tally);
  check_append(device, bf16, device.native_type, 80, tally);
  check_append(device, fp16, e5m2, kMaxHeadSize, tally);
}

}  // namespace conformance
