// Runs a kernel on the host: blocks one at a time, and a fiber for each lane.
#pragma once

#include <cstddef>
#include <cstdint>

namespace simulator {

#if defined(__gfx908__) || defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)
constexpr int kWave = 64;
#else
constexpr int kWave = 32;
#endif

#ifdef __gfx950__
constexpr size_t kLdsBytes = 160 << 10;
#else
constexpr size_t kLdsBytes = 64 << 10;
#endif

constexpr int kMaxThreads = 1024;

struct Index {
  uint32_t x;
};

uint32_t thread_index();
uint32_t block_index();
uint32_t block_count();
const void* kernel_arguments();

// Returns a message if the kernel did anything that a card would punish.
const char* launch(const void* kernel, uint32_t blocks, uint32_t threads, const void* arguments,
                   size_t shared_bytes);
[[noreturn]] void fault(const char* what);

// The running lane's stack, or all memory while no lane runs. Every access of a kernel asks.
struct PrivateMemory {
  uintptr_t begin = 0, bytes = UINTPTR_MAX;

  bool holds(const void* address) const { return uintptr_t(address) - begin < bytes; }
};
inline PrivateMemory private_memory;

void block_barrier();

// An instruction that involves the whole wave. It gets each lane's `data`, or null if the lane has
// left the kernel.
using WaveOperation = void (*)(void* const* data);
void wave_operation(WaveOperation operation, void* data);

}  // namespace simulator
