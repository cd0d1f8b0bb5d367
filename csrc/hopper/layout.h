// The shape of one Hopper kernel, and its shared memory.
#pragma once

#include <numeric>
#include <type_traits>

#include "hip/epilogue/gated.h"
#include "hopper/cost.h"
#include "hopper/math.h"
#include "hopper/tile_cursor.h"

namespace fp8::hopper {

// One wgmma multiplies 64 rows of x by kWidth rows of y. x is a, unless kSwapped: for small M, b
// takes the 64-row side and a the narrow one. The warpgroups lie along x. Each issues kParts wgmma
// for each slice of K, and those lie along N.
template <int kWarpgroupCount, int kPartWidth, int kPartCount, bool kSwap, int kBlocks = 1,
          int kStepK = kScaleBlock>
struct Shape {
  static constexpr int kWarpgroups = kWarpgroupCount, kWidth = kPartWidth, kParts = kPartCount;
  static constexpr bool kSwapped = kSwap;
  static constexpr int kResident = kBlocks, kTileK = kStepK;
  static constexpr int kLeastWidth = kWidth, kWidthStep = kWidth;
};

// A swapped tile that may have fewer rows of a, for which it issues narrower wgmma. Then tiles can
// share M evenly, and fill the last wave.
template <class Shape, int kStep = 32>
struct Flexible : Shape {
  static_assert(Shape::kSwapped);
  static constexpr int kWidthStep = kStep, kLeastWidth = Shape::kWidth - (kHeights - 1) * kStep;
  static_assert(kLeastWidth > 0 && (kLeastWidth | kStep) % 16 == 0,
                "Multicast halves it in runs of 8 rows.");
};

// One step of an operand, in TMA's boxes. Their rows are swizzled over their own length.
template <int kRows, int kTileK, int kElementBits>
struct Boxes {
  static constexpr int kBits = kElementBits, kRowBytes = lesser(kTileK * kBits / 8, 128);
  static constexpr int kDepth = kRowBytes * 8 / kBits, kCount = kTileK / kDepth;

  char box[kCount][kRows * kRowBytes];

  // Of 16 bytes of a row, in a box.
  static FP8_DEVICE uint32_t offset(uint32_t row, uint32_t vec) {
    constexpr uint32_t kVecs = kRowBytes / sizeof(Vec128);
    return row * kRowBytes + (vec ^ row * kRowBytes / 128 % kVecs) * sizeof(Vec128);
  }
};

template <class Shape, Promotion kPromotionKind, class MathType, concepts::Epilogue EpilogueType,
          bool kIsConvolution = false>
struct Layout : Shape {
  using Shape::kTileK;
  using Shape::kWarpgroups, Shape::kWidth, Shape::kParts, Shape::kSwapped, Shape::kResident;
  using Math = MathType;
  using Epilogue = EpilogueType;
  static constexpr Promotion kPromotion = kPromotionKind;
  static constexpr bool kScales = kPromotion >= Promotion::scale;
  static constexpr Type kTypeA = Math::kTypeA, kTypeB = Math::kTypeB;
  static constexpr Type kTypeX = kSwapped ? kTypeB : kTypeA, kTypeY = kSwapped ? kTypeA : kTypeB;
  static_assert(kSwapped || !Math::kWidens, "Only x can come from registers.");
  static_assert(!kSwapped || !Math::kTransposesB);
  static_assert(kSwapped || kPromotion != Promotion::fine);
  static_assert(kTileK == kScaleBlock || kPromotion == Promotion::none);
  static_assert(Epilogue::kParts == 1 || Epilogue::kParts == kParts,
                "A lane must hold each gate and its up projection.");

  static constexpr int kTileM = kSwapped ? kWidth : 64 * kWarpgroups;
  static constexpr bool kIsFlexible = Shape::kLeastWidth < kWidth;
  static_assert(!kIsFlexible || kPromotion == (Math::kWidens ? Promotion::none : Promotion::add),
                "No other loop has a choice of widths.");
  static constexpr int kSlices = kTileK / kSliceK;
  static constexpr int kPartN = kSwapped ? 64 * kWarpgroups : kWidth, kTileN = kParts * kPartN;
  static constexpr int kOutColumns = kTileN / Epilogue::kParts;
  static constexpr int kWarps = 4 * kWarpgroups;  // That multiply. One more warpgroup loads.
  static constexpr int kBlockThreads = 32 * (kWarps + 4);
  static constexpr bool kIm2col = kIsConvolution, kGathersA = Epilogue::kParts > 1;
  static constexpr bool kTakesAddend = supports<Epilogue>(Feature::addend);
  static constexpr bool kTakesKGroups =
      kTakesAddend && !kIm2col && !Math::kWidens && Math::kTransposesA == Math::kTransposesB;
  static constexpr bool kWidensAny = requires { requires Math::kFrom == kAnyType; };
  static constexpr bool kIsSkinny = Math::kIsSkinny;
  // So many warps take turns with the slices of their rows of b.
  static constexpr int kSharers = kIsSkinny && kParts == 1 ? 2 : 1;
  // A warp multiplies so many runs of 16 rows of b.
  static constexpr int kRowRuns = kParts * kSharers;
  static FP8_INLINE int first_row_of(int run, int warp) {
    return kSharers > 1 ? (warp ^ run) * 16 : run * kPartN + warp * 16;
  }
  // A 16-bit a seldom has scales along K, so only the kernels that widen it have room for them.
  static constexpr bool kScalesA =
      kPromotion == Promotion::scale || (kScales && (!Math::kWidens || kWidensAny));
  using Params = Arguments<Layout>;
  using Cursor = TileCursor<Layout>;
  using RowsB = TileRows<kTileN, Epilogue::kParts>;

  // A warp's share of the output. The tallest pass through their staging buffers in strips.
  static constexpr int kWarpRows = !kSwapped ? 16 : kWidth > 128 ? std::gcd(kWidth, 64) : kWidth;
  static constexpr int kStrips = kSwapped ? kWidth / kWarpRows : 1;
  static constexpr int kWarpColumns = kSwapped ? 16 : kOutColumns;
  static_assert(!kSwapped || kOutColumns == kPartN);
  // Then a row lies across the warps, which must pass it through shared memory to reduce it.
  static constexpr bool kGathersRows = kSwapped && ReducesRows<Epilogue>;
  // With two blocks on an SM, only the stages have room for that. A block then has just one tile.
  static constexpr bool kGathersInStages = kGathersRows && kResident > 1;

  using BoxesA = Boxes<kTileM, kTileK, width_of(kTypeA)>;
  using BoxesB = Boxes<kTileN, kTileK, Math::kBitsB>;
  static_assert(BoxesA::kRowBytes == 128 && (BoxesB::kCount == 1 || !Math::kWidens));
  // A transposed operand has as many bytes, in boxes of 64 columns with a row for each k.
  struct Stage {
    BoxesA a;
    BoxesB b;
  };

  // Block scales come eight steps at a time, which is one sector of a row-major scale. They lie in
  // runs of four steps, whose padding keeps the two of a buffer out of each other's banks.
  static constexpr int kScaleSteps = 8;
  // So many share a scale of b.
  static constexpr int kScaleColumns =
      kPromotion == Promotion::fine ? 1 : std::gcd(kOutColumns, kScaleBlock);
  static_assert(kScaleColumns > 1 || !kGathersInStages);
  struct alignas(16) ScalesX4 {
    float a[kTileM][4];
    float b[kGathersInStages ? 4 : round_up(kTileN / kScaleColumns, 8) + 4][4];
  };
  struct ScaleBuffers {
    ScalesX4 x4[2][kScaleSteps / 4];
    Mbarrier full[2], empty[2];
  };
  // A row's scales begin at its `start`, which keeps their alignment in memory.
  struct GroupScaleBuffers {
    // Half as many leave a tall tile room for a fifth stage.
    static constexpr int kRowBytes = Math::kBitsB == 8 && kTileK < kScaleBlock ? 16 : 32;
    struct alignas(16) {
      char row[kTileN][kRowBytes + sizeof(Vec128)];
      uint8_t start[kTileN];
    } buffer[2];
    Mbarrier full[2], empty[2];
  };
  static_assert(!kScales || !Math::kHasGroupScales, "One warp loads either kind.");
  using Scales =
      std::conditional_t<kScales, ScaleBuffers, Optional<Math::kHasGroupScales, GroupScaleBuffers>>;

  // All that the multiplying warps need to know of their tile, so that they run no scheduler.
  using Factors = TileFactors<kTileM, kTileN, Epilogue>;
  struct Metadata {
    Factors factors;
    Tile tile;
    int next_steps;  // Of the next tile, or -1 if there is none.
    int next_rows;
    Mbarrier full, empty;
  };

  // The padding staggers the rows over the banks.
  using GatheredRows = float[kTileM][kOutColumns + 4];
  // A warp's results in 16 bits, with room for the general store.
  static constexpr int kStagingBytes =
      kGathersInStages ? 16
      : kGathersRows   ? sizeof(GatheredRows) / kWarps
                       : greater(round_up(kWarpRows * kWarpColumns * 2, 512), 2048);
  // It holds so many rows of an addend.
  static constexpr int kAddendRows = kStrips > 1 ? kStagingBytes / (kWarpColumns * 2) : kWarpRows;
  static_assert(kAddendRows % 16 == 0, "ldmatrix reads whole fragments.");

  // An SM has 228 KiB, of which each block loses 1 KiB to the system.
  static constexpr int kBudget = 228 / kResident * 1024 - 1024;
  static constexpr int kStages =
      lesser<int>(16, (kBudget - kWarps * kStagingBytes - sizeof(Metadata) - sizeof(Scales) - 128) /
                          (sizeof(Stage) + 2 * sizeof(Mbarrier)));
  static_assert(kStages >= 3, "A widening loop waits for one stage while it holds two.");

  struct Shared {
    Stage stages[kStages];
    char staging[kWarps][kStagingBytes];
    Metadata metadata;
    Scales scales;
    Mbarrier full[kStages], empty[kStages];
    Mbarrier partials_landed[kWarps];
  };
  static constexpr int kSharedBytes = sizeof(Shared);

  static FP8_DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory); }

  // The same, from an address that the compiler keeps instead of deriving it anew, slowly, in a
  // loop.
  static FP8_DEVICE Shared& shared_once() {
    return *static_cast<Shared*>(__cvta_shared_to_generic(uniform(shared_address(shared_memory))));
  }

  // A thread's accumulators. Number 4j + 2h + i of a part is at x row lane / 4 + 8h of the warp's
  // 16, and at y row 8j + 2 (lane % 4) + i.
  static constexpr int kPartAcc = kWidth / 2, kAcc = kParts * kPartAcc;
  using Accumulator = typename Math::Accumulator;
  static_assert(Epilogue::kSumsIntegers == std::is_integral_v<Accumulator>);
  struct Accumulators {
    Accumulator part[kParts][kPartAcc];
    FP8_DEVICE Accumulator& operator[](int i) { return part[i / kPartAcc][i % kPartAcc]; }
  };

  // With split-K, each warp's results belong to one split, its owner. Owners take turns, unless the
  // warps must meet in one block.
  static FP8_INLINE constexpr int owners(int splits) { return kGathersRows ? 1 : splits; }

  // A block receives other blocks' accumulators in its stages, a slot for each sending warp.
  static constexpr int kSlotBytes = 32 * sizeof(Accumulators);
  static constexpr bool has_slots_for(int splits) {
    return ceil_div(kWarps, owners(splits)) * (splits - 1) * kSlotBytes <= sizeof(Shared::stages);
  }
};

}  // namespace fp8::hopper
