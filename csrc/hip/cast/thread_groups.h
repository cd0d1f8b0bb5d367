// Splits a block into groups of threads, and reduces a value over each group.
#pragma once

#include <bit>
#include <type_traits>

#include "hip/arch/platform.h"

namespace fp8 {

constexpr int kMaxGroupSize = 512;

struct ThreadGroups {
  int size, per_block;
  int shift;

  // A group is a power of two or the whole block, so that a thread finds its group by a shift.
  static ThreadGroups of(int threads, int block_size, int wave) {
    const int size =
        threads > block_size / 2 ? round_up(threads, wave) : std::bit_ceil(unsigned(threads));
    return {size, greater(block_size / size, 1), int(std::bit_width(unsigned(size - 1)))};
  }

  FP8_INLINE int threads() const { return size * per_block; }
  FP8_INLINE uint32_t blocks_for(int64_t groups) const { return ceil_div(groups, per_block); }
  // These are the thread's place in its group, and the group's place in the grid.
  FP8_DEVICE int rank() const { return threadIdx.x & ((1 << shift) - 1); }
  FP8_DEVICE uint32_t index() const { return blockIdx.x * per_block + (threadIdx.x >> shift); }
};

template <class Arch>
constexpr int kMaxGroupWaves = kMaxGroupSize / Arch::kWave;

// A reduction takes this much shared memory. Two with no barrier between them need a `slot` each.
template <class Arch>
constexpr int kReductionBytes = kMaxGroupWaves<Arch> * sizeof(uint32_t);

struct MaxOf {
  FP8_DEVICE uint32_t operator()(uint32_t x, uint32_t y) const { return greater(x, y); }
};

// Combines the values of `lanes` neighbouring lanes, which are a power of two or a whole wave.
// It recurses, because older compilers do not unroll a loop of shuffles that can end early.
template <class Arch, int kMask = 1, class Value, class Combine>
FP8_DEVICE Value butterfly(Value value, int lanes, Combine combine) {
  if constexpr (kMask < Arch::kWave) {
    if (kMask < lanes) {
      const Value other = bit_cast<Value>(shuffle_xor(bit_cast<uint32_t>(value), kMask));
      return butterfly<Arch, 2 * kMask>(combine(value, other), lanes, combine);
    }
  }
  return value;
}

// Combines the values of a group of `size` threads, where 0 must change nothing. The order is
// fixed, so every thread gets the same bits on every run.
template <class Arch, class Value, class Combine>
FP8_DEVICE Value group_reduce(Value value, int size, int slot, Combine combine) {
  if (size < Arch::kWave) return butterfly<Arch>(value, size, combine);
  // The values repeat every `lanes` lanes, so the whole wave has the same maximum.
  const auto reduce_wave = [&](Value own, int lanes) {
    if constexpr (Arch::kHasWaveMax && std::is_same_v<Combine, MaxOf>) {
      return Arch::wave_max(own);
    } else {
      return butterfly<Arch>(own, lanes, combine);
    }
  };
  value = reduce_wave(value, Arch::kWave);
  if (size == Arch::kWave) return value;
  Value* of_wave = reinterpret_cast<Value*>(shared_memory + slot * kReductionBytes<Arch>);
  if (threadIdx.x % Arch::kWave == 0) of_wave[threadIdx.x / Arch::kWave] = value;
  barrier();
  if (threadIdx.x >= size) of_wave += (threadIdx.x & -size) / Arch::kWave;
  const int wave = threadIdx.x % kMaxGroupWaves<Arch>;
  return reduce_wave(wave * Arch::kWave < size ? of_wave[wave] : 0, kMaxGroupWaves<Arch>);
}

template <class Arch>
FP8_DEVICE uint32_t group_max(uint32_t value, int size, int slot = 0) {
  return group_reduce<Arch>(value, size, slot, MaxOf{});
}

template <class Arch>
FP8_DEVICE float group_sum(float value, int size, int slot = 0) {
  return group_reduce<Arch>(value, size, slot, [](float x, float y) { return x + y; });
}

}  // namespace fp8
