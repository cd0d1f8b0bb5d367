// Checks each kernel of attention against the host, within the bound of its bf16 weights.
#pragma once

#include <string>

#include "conformance/buffer.h"
#include "conformance/tally.h"

namespace conformance {

// One causal sequence with two heads of queries, whose keys lie in pages in reverse order.
inline void check_attention(const Device& device, Type type, int size, int tokens, int pages,
                            Tally& tally) {
  constexpr int kHeads = 2, kPageSize = 16;
  const int slots = pages * kPageSize, keys = slots - 3;
  Attention job = {.sequences = 1,
                   .tokens = tokens,
                   .keys = slots,
                   .kv_heads = 1,
                   .group = FastDivisor(kHeads),
                   .size = size,
                   .q = {{.type = type}},
                   .k = {{.type = device.native_type}},
                   .v = {{.type = device.native_type}},
                   .key_lengths = {.type = Type::int32},
                   .block_table = {.type = Type::int32},
                   .page_size = FastDivisor(kPageSize),
                   .pages = pages,
                   .softmax_scale = 1.f / 16,
                   .causal = true};
  Matrix ends = {.type = Type::int32}, scratch;
  Buffer q(job.q.values, tokens, kHeads * size), out(job.out, tokens, kHeads * size);
  Buffer k(job.k.values, slots, size), v(job.v.values, slots, size);
  Buffer table(job.block_table, 1, pages), lengths(job.key_lengths, 1, 1), offsets(ends, 1, 1);
  job.q.values.inner_stride = job.out.inner_stride = size;
  job.k.values.outer_stride = job.v.values.outer_stride = kPageSize * size;
  job.query_offsets = {ends.data, 1, tokens};
  Buffer workspace(scratch, 1,
                   device.plan_attention(job, device.compute_units).workspace_bytes / 4 + 1);
  for (Buffer* each : {&q, &k, &v}) each->fill([] { return rand() % 7 - 3; });
  for (Buffer* each : {&out, &workspace}) each->fill([] { return NAN; });
  table.fill([page = pages]() mutable { return --page; });
  lengths.fill([=] { return keys; }), offsets.fill([=] { return tokens; });

  const char* error =
      device.attend(job, {.compute_units = device.compute_units, .workspace = scratch.data});
  out.download();
  const auto slot = [=](int key) {
    return (pages - 1 - key / kPageSize) * kPageSize + key % kPageSize;
  };
  int64_t wrong = 0;
  for (int row = 0; row < tokens * kHeads; ++row) {
    const int token = row / kHeads, first = row % kHeads * size;
    std::vector<double> sums(size), magnitudes(size);
    double total = 0;
    for (int key = 0; key <= keys - tokens + token; ++key) {
      double score = 0;
      for (int i = 0; i < size; ++i) score += q.value(token, first + i) * k.value(slot(key), i);
      const double weight = std::exp(score * job.softmax_scale);
      total += weight;
      for (int i = 0; i < size; ++i) {
        const double term = weight * v.value(slot(key), i);
        sums[i] += term, magnitudes[i] += std::abs(term);
      }
    }
    for (int i = 0; i < size; ++i)
      wrong += !(std::abs(out.value(token, first + i) * total - sums[i]) <=
                 (0x1p-8 + 0x1p-14) * magnitudes[i]);
  }
  tally.report("attention " + std::string(name_of(type)) + " size=" + std::to_string(size) +
                   " tokens=" + std::to_string(tokens) + " keys=" + std::to_string(keys),
               error, wrong);
}

inline void check_all_attention(const Device& device, Tally& tally) {
  for (Type type : {Type::fp16, Type::bf16}) {
    for (int size : {64, 128, 256}) {
      for (int tokens : {9, 2}) check_attention(device, type, size, tokens, 5, tally);
    }
  }
  // These split the keys.
  for (int tokens : {9, 1}) check_attention(device, Type::bf16, 48, tokens, 33, tally);
}

}  // namespace conformance
