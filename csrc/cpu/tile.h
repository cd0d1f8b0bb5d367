// One thread's work on one tile of the output.
#pragma once

#include "core/library.h"
#include "core/tile_scheduler.h"

namespace fp8::cpu {

// The most rows for which b is widened in registers rather than into the cache.
int streaming_rows();

size_t scratch_floats(const Kernel& kernel);
void compute_tile(const Kernel& kernel, const Problem& problem, const TileScheduler& scheduler,
                  const Tile& tile, float* scratch);

}  // namespace fp8::cpu
