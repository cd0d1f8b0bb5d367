// The shape of the Hopper attention kernel, and its shared memory.
#pragma once

#include "hip/attention/parts.h"
#include "hip/attention/sources.h"
#include "hopper/layout.h"

namespace fp8::hopper {

// Whether all keys of a head share their scales. Most steps then load none, and the values' scale
// waits for the end. That rounds otherwise, so batch invariance does without.
FP8_DEVICE bool has_head_scales(const Attention& job) {
  const auto varies = [&](const Matrix& scale) {
    return scale.row_stride || (job.block_table.data && scale.outer_stride);
  };
  return job.may_split_keys && !varies(job.k.scale) && !varies(job.v.scale);
}

// Heads of up to kHeadSize columns.
template <Type kQueryType, int kHeadSize>
struct AttentionLayout {
  static constexpr Type kTypeQ = kQueryType;
  static constexpr int kSize = kHeadSize, kWarpgroups = 2, kRows = 64 * kWarpgroups;
  static constexpr int kKeys = kSize > 128 ? 64 : 128, kStages = 2;
  static constexpr int kConsumerRegisters = 216;
  // Each warpgroup starts with 168.
  static constexpr int kProducerRegisters = 3 * 168 - kWarpgroups * kConsumerRegisters;

  using Queries = Boxes<kRows, kSize, 16>;
  using Keys = Boxes<kKeys, kSize, 16>;  // Values too, which wgmma transposes.

  // A key's factor includes the softmax's scale.
  struct Factors : KeyFactors<kKeys> {
    Vec128 unseen;  // A bit for each key.

    // Of 16 keys, the four that one lane has scores for lie together.
    static FP8_DEVICE uint32_t place_of(uint32_t key) {
      return key / 16 * 16 + key % 8 / 2 * 4 + key / 8 % 2 * 2 + key % 2;
    }
  };

  // As the workspace holds it.
  struct alignas(128) Step {
    Keys keys, values;
    Factors factors;
  };

  // All that the warps that multiply need to know of their work. After a block's last, a tile has
  // no rows.
  struct Item {
    AttentionWork work;
    struct Row {
      const char* query;
      char* out;
      float scale, out_scale, sink;
      KeyRange visible;
    } rows[kRows];
  };

  struct Stages {
    Mbarrier full[kStages], empty[kStages];
  };

  struct Shared {
    Queries queries;
    Keys keys[kStages], values[kStages];
    Factors factors[kStages + 1];  // They come with their keys, and are used for one step more.
    Item items[kStages];
    Stages of_keys, of_values, of_items;
    Mbarrier queries_full, queries_empty;
  };

  static FP8_DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory); }
};

}  // namespace fp8::hopper
