// Groups of rows or of K, whose bounds only the device reads.
#pragma once

#include "core/scaling.h"

namespace fp8 {

struct Offsets {
  const void* data = nullptr;  // The end of each group.
  int64_t stride = 0;
  int limit = 0;  // Offsets are forced into [0, limit], so that bad ones reach no other memory.
  Type type = Type::int32;

  FP8_INLINE int end(int group) const {
    return int(
        lesser<int64_t>(greater<int64_t>(load_integer(data, group * stride, type), 0), limit));
  }
  FP8_INLINE int start(int group) const { return group ? end(group - 1) : 0; }
};

// For a GPU kernel, groups along K are packed with this many zeros between them. No step of up to
// that length then holds two groups, and every element keeps its place in its scale's block.
constexpr int kGroupGap = kScaleBlock;

// Columns that packing moves by `shift`. Those around them become zeros.
struct ColumnSpan {
  int first, end, shift = 0;

  FP8_INLINE bool has(int column) const { return column >= first && column < end; }
};

// The group that a packed column belongs to or lies beside. Columns count blocks of 2^shift
// elements.
FP8_INLINE ColumnSpan span_among_gaps(const Offsets& offsets, int groups, int column, int shift) {
  const int block = (column << shift) / kGroupGap;
  int group = 0;
  for (int last = groups - 1; group < last;) {
    const int middle = (group + last + 1) / 2;
    if (offsets.start(middle) / kGroupGap + middle <= block) {
      group = middle;
    } else {
      last = middle - 1;
    }
  }
  return {offsets.start(group) >> shift, ceil_div(offsets.end(group), 1 << shift),
          group * (kGroupGap >> shift)};
}

}  // namespace fp8
