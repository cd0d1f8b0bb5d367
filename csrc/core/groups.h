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

// Where packing takes a column from, or -1 for a zero. Columns count blocks of 2^shift elements.
FP8_INLINE int column_before_gaps(const Offsets& offsets, int groups, int column, int shift) {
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
  column -= group * (kGroupGap >> shift);
  return column >= offsets.start(group) >> shift && column << shift < offsets.end(group) ? column
                                                                                         : -1;
}

}  // namespace fp8
