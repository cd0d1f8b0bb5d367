// The shape of one Hopper kernel, and its shared memory.
#pragma once

#include <numeric>
#include <type_traits>

#include "hip/epilogue.h"
#include "hopper/schedule.h"

namespace fp8::hopper {

// wgmma keeps about 14 bits of an FP8 sum, so by default each step's sum is added to fp32 apart.
enum class Promotion { none, add, scale };

// Each of kGroups warpgroups multiplies 64 rows of x by kParts parts of kWidth rows of y. x is a,
// unless kSwapped: for small M, b takes the 64-row side and a the narrow one.
template <int kGroupCount, int kPartWidth, int kPartCount, bool kSwap, int kBlocks = 1>
struct Shape {
  static constexpr int kGroups = kGroupCount, kWidth = kPartWidth, kParts = kPartCount;
  static constexpr bool kSwapped = kSwap;
  static constexpr int kResident = kBlocks;
};

template <class Shape, Promotion kPromotionKind, Type kA, Type kB>
struct Layout : Shape {
  using Shape::kGroups, Shape::kWidth, Shape::kParts, Shape::kSwapped, Shape::kResident;
  static constexpr Promotion kPromotion = kPromotionKind;
  static constexpr Type kTypeA = kA, kTypeB = kB;
  static constexpr Type kTypeX = kSwapped ? kB : kA, kTypeY = kSwapped ? kA : kB;
  static_assert(size_of(kTypeX) == 1, "Only y may have 16 bits: x is then widened in registers.");

  static constexpr int kRowsX = 64 * kGroups, kRowsY = kWidth * kParts;
  static constexpr int kTileM = kSwapped ? kRowsY : kRowsX, kTileN = kSwapped ? kRowsX : kRowsY;
  static constexpr int kWarps = 4 * kGroups;  // That multiply. One more warpgroup loads.
  static constexpr int kThreads = 32 * (kWarps + 4);
  using Tiles = Schedule<kTileM, kTileN>;

  // A step of a 16-bit operand is two boxes of 128 bytes a row.
  struct Stage {
    char a[size_of(kA)][kTileM * 128];
    char b[size_of(kB)][kTileN * 128];
  };

  // Block scales come eight steps at a time, which is one sector of a row-major scale. A quad is
  // four steps, and its padding keeps the two of a buffer out of each other's banks.
  static constexpr int kScaleSteps = 8;
  static constexpr int kScaleColumns = std::gcd(kTileN, kScaleBlock);  // That share a scale of b.
  struct alignas(16) ScaleQuad {
    float a[kTileM][4];
    float b[round_up(kTileN / kScaleColumns, 8) + 4][4];
  };
  struct ScaleBuffers {
    ScaleQuad quads[2][kScaleSteps / 4];
    Barrier full[2], empty[2];
  };
  struct NoScales {};
  using Scales = std::conditional_t<kPromotion == Promotion::scale, ScaleBuffers, NoScales>;

  // All that the multiplying warps need to know of their tile, so that they compute no schedule.
  struct Brief {
    TileFactors<kTileM, kTileN> factors;
    Tile tile;
    int next_steps;  // Of the next tile, or -1 if there is none.
    Barrier full, empty;
  };

  // A warp's results in 16 bits, with room for the general epilogue.
  static constexpr int kStagingBytes = greater(round_up(16 * kRowsY * 2, 512), 2048);

  // An SM has 228 KiB, of which each block loses 1 KiB to the system.
  static constexpr int kBudget = 228 / kResident * 1024 - 1024;
  static constexpr int kStages =
      lesser<int>(16, (kBudget - kWarps * kStagingBytes - sizeof(Brief) - sizeof(Scales) - 128) /
                          (sizeof(Stage) + 2 * sizeof(Barrier)));
  static_assert(kStages >= 3);

  struct Shared {
    Stage stages[kStages];
    char staging[kWarps][kStagingBytes];
    Brief brief;
    Scales scales;
    Barrier full[kStages], empty[kStages];
    Barrier sums_landed[kWarps];
  };
  static constexpr int kSharedBytes = sizeof(Shared);

  static FP8_DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory); }

  // The same, from an address that the compiler keeps instead of deriving it anew, slowly, in a
  // loop.
  static FP8_DEVICE Shared& shared_once() {
    return *static_cast<Shared*>(__cvta_shared_to_generic(uniform(shared_address(shared_memory))));
  }

  // A thread's sums. Sum 4j + 2h + i of a part is at x row lane / 4 + 8h of the warp's 16, and at
  // y row 8j + 2 (lane % 4) + i of the part.
  struct Sums {
    float part[kParts][kWidth / 2];
    FP8_DEVICE float& operator[](int i) { return part[i / (kWidth / 2)][i % (kWidth / 2)]; }
  };
  static constexpr int kSums = kRowsY / 2;

  // With split-K, a block receives other blocks' sums in its stages, a slot for each sending warp.
  static constexpr int kSlotBytes = 32 * sizeof(Sums);
  static constexpr bool has_slots_for(int splits) {
    return ceil_div(kWarps, splits) * (splits - 1) * kSlotBytes <= sizeof(Shared::stages);
  }
};

}  // namespace fp8::hopper
