// Checks every load and store that a kernel makes.
//
// Kernels are compiled with -fsanitize=thread but not linked to its runtime. The calls that it adds
// before each access come here instead.
#pragma once

#include <cstddef>
#include <cstdint>

namespace simulator {

// The global memory that the next launches may touch.
void forget_allowed();
void allow(const void* begin, size_t bytes, bool writable);

void begin_block(size_t shared_bytes);
void pass_barrier();
void pass_wave_barrier();

// A direct-to-LDS load lands only when its lane waits for it.
void start_copy(void* shared, const void* global, size_t bytes);
void finish_copies();

// Looks at the LDS accesses that the running wave has made since the last call.
void count_bank_conflicts();

struct LdsCounts {
  uint64_t instructions;
  uint64_t conflict_cycles;
};
extern LdsCounts lds_counts;

}  // namespace simulator
