// The shape of one Hopper kernel, and its shared memory.
#pragma once

#include "hopper/schedule.h"

namespace fp8::hopper {

// wgmma keeps about 14 bits of an FP8 sum, so by default each step's sum is added to fp32 apart.
enum class Promotion { none, add, scale };

// Each of kGroups warpgroups multiplies 64 rows of x by kParts parts of kWidth rows of y. x is a,
// unless kSwapped: for small M, b takes the 64-row side and a the narrow one.
template <int kGroupCount, int kPartWidth, int kPartCount, bool kSwap, int kBlocks = 1,
          int kWarpStaging = 4096, bool kRs = false>
struct Shape {
  static constexpr int kGroups = kGroupCount, kWidth = kPartWidth, kParts = kPartCount;
  static constexpr bool kSwapped = kSwap;
  static constexpr int kResident = kBlocks, kStagingBytes = kWarpStaging;
  static constexpr bool kRegisters = kRs;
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

  static constexpr int kScaleColumns = 16;  // Tiles start at multiples of this.
  struct alignas(8) StageScales {
    float a[kTileM];
    float b[kTileN / kScaleColumns];
  };

  // What the epilogue multiplies by and adds.
  struct alignas(16) Factors {
    float row[kTileM];
    float column[kTileN];
    float bias[kTileN];
  };

  // An SM has 228 KiB, of which each block loses 1 KiB to the system.
  static constexpr int kBudget = 228 * 1024 / kResident / 1024 * 1024 - 1024;
  static constexpr int kScaleBytes = kPromotion == Promotion::scale ? sizeof(StageScales) : 0;
  static constexpr int kStages = lesser<int>(
      16, (kBudget - kWarps * Shape::kStagingBytes - sizeof(Factors) - sizeof(StageScales) * !kScaleBytes - 2 * sizeof(Barrier)) /
              (sizeof(Stage) + kScaleBytes + 2 * sizeof(Barrier)));
  static_assert(kStages >= 3);

  struct Shared {
    Stage stages[kStages];
    char staging[kWarps][Shape::kStagingBytes];
    Factors factors;
    StageScales scales[kScaleBytes ? kStages : 1];
    Barrier full[kStages], empty[kStages];
    Barrier factors_full, factors_empty;
  };
  static constexpr int kSharedBytes = sizeof(Shared);

  static FP8_DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory); }

  // A thread's sums. Sum 4j + 2h + i of a part is at x row lane / 4 + 8h of the warp's 16, and at
  // y row 8j + 2 (lane % 4) + i of the part.
  struct Sums {
    float part[kParts][kWidth / 2];
    FP8_DEVICE float& operator[](int i) { return part[i / (kWidth / 2)][i % (kWidth / 2)]; }
  };
  static constexpr int kSums = kRowsY / 2;
};

}  // namespace fp8::hopper
