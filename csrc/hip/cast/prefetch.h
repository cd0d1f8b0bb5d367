// Memory idles while a few rows are quantised, and while the product that waits for them starts. So
// some more blocks of that launch bring the start of the product's weight into L2.
#pragma once

#include "core/conversion.h"
#include "hip/arch/platform.h"

namespace fp8 {

class WeightPrefetch {
  // A block cannot end before it has issued its share, and each block delays the product's launch.
  // On an H100 these take as long as the rows do.
  static constexpr uint32_t kBlocks = 16, kRequestBytes = 4 << 10, kMostRequests = 96 * kBlocks;
  static constexpr uint32_t kMostCastBlocks = 64;

 public:
  WeightPrefetch() = default;
  WeightPrefetch(Bytes weight, uint32_t cast_blocks) : data_(weight.data) {
    const bool is_aligned = reinterpret_cast<uintptr_t>(data_) % sizeof(Vec128) == 0;
    if (kOverlapsLaunches && is_aligned && cast_blocks <= kMostCastBlocks)
      requests_ = lesser<int64_t>(weight.count / kRequestBytes, kMostRequests);
  }

  // They are the last of the grid.
  FP8_INLINE uint32_t blocks() const { return requests_ ? kBlocks : 0; }

  // False in a block that casts.
  template <class Arch>
  FP8_DEVICE bool run(uint32_t threads) const {
    if (!kOverlapsLaunches) return false;
    const uint32_t block = gridDim.x - 1 - blockIdx.x;
    if (block >= blocks()) return false;
    // A wave's lanes issue these one after another, so all waves help.
    const uint32_t turn =
        threadIdx.x % Arch::kWave * (threads / Arch::kWave) + threadIdx.x / Arch::kWave;
#pragma unroll 1
    for (uint32_t request = turn * kBlocks + block; request < requests_;
         request += threads * kBlocks)
      prefetch_to_cache(data_ + request * kRequestBytes, kRequestBytes);
    return true;
  }

 private:
  const char* data_ = nullptr;
  uint32_t requests_ = 0;
};

}  // namespace fp8
