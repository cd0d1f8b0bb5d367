// What the norm shares with the casts.
#pragma once

#include "core/conversion.h"

namespace fp8::cpu {

// Rows are converted this many elements at a time, so that the fp32 values stay in L1.
constexpr int kSegment = 256;
// Less work than this does not repay waking a thread.
constexpr int64_t kGrainElements = 1 << 15;

// Quantises one row on the calling thread. No scale may span two rows.
void quantize_row(const Quantize& job, BatchIndex batch, int64_t row);

}  // namespace fp8::cpu
