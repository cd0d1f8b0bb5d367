// One thread's work on one tile of the output.
#pragma once

#include "core/library.h"

namespace fp8::cpu {

struct Tile {
  const Problem* problem;
  BatchIndex batch;
  int row, rows;
  int column, columns;
  bool is_filler;  // The rows are in no group, and get zeros.
};

// The most rows for which b is widened in registers rather than into the cache.
int streaming_rows();

size_t scratch_floats(const Kernel& kernel);
void compute_tile(const Kernel& kernel, const Tile& tile, float* scratch);

}  // namespace fp8::cpu
