// The arguments of the Hopper kernel.
#pragma once

#include "hip/epilogue/factors.h"
#include "hopper/async.h"

namespace fp8::hopper {

// Of a widened x. So much of K is a box of the 16-bit y.
constexpr int kSliceShift = 6, kSliceK = 1 << kSliceShift;

struct OperandMaps {
  TensorMap a, b;
};
struct OperandAndOutputMaps : OperandMaps {
  TensorMap out;
};
struct AllMaps : OperandAndOutputMaps {
  TensorMap addend;
};
// TMA moves neither the results nor the addend of a swapped tile.
template <class L>
using Maps = std::conditional_t<L::kSwapped, OperandMaps,
                                std::conditional_t<L::kTakesAddend, AllMaps, OperandAndOutputMaps>>;

// A tensor map has size 1 along a batch level that broadcasts, so that coordinate must be 0.
struct BatchMask {
  int inner, outer;

  static FP8_INLINE BatchMask of(const Matrix& matrix) {
    return {matrix.inner_stride ? ~0 : 0, matrix.outer_stride ? ~0 : 0};
  }

  FP8_DEVICE Coordinates coordinates(BatchIndex batch, int row, int column) const {
    return {column, row, batch.inner & inner, batch.outer & outer};
  }
};

// What the scales of b's groups do to it as it is widened. mx_or_fp32 is only a copy of the main
// loop, which tests for either.
enum class Decoding { unscaled, mx, fp32_blocks, mx_or_fp32, mxfp4, nvfp4, int4, int4_by_kpack };

// The usual ways through the epilogue, which have code of their own with few branches. Those that
// name their output leave out the scales if the main loop applies them.
enum class Shortcut : uint8_t {
  none,
  rounds,        // Scales, a bias, and a staged 16-bit output.
  bf16,          // The same with no bias.
  swiglu,        // Scales and the usual gate.
  swiglu_1x128,  // The same with a staged e4m3fn output, in whole blocks.
};

// Of a b that is widened by a type known only at run time.
struct WideningArguments {
  Type type;
  Decoding decoding;
  uint32_t groups;
  Matrix group_scales;  // If one serves all of K, its column shift says so.

  // It also sees scales that packing has yet to make, which have no data.
  static WideningArguments of(Type type, Matrix scales, int k) {
    using enum Decoding;
    if (!scales.column_stride) scales.column_shift = 31;
    const bool is_e8m0 = scales.type == Type::e8m0;
    const Decoding decoding = type == Type::e2m1 ? (is_e8m0 ? mxfp4 : nvfp4)
                              : type == Type::int4
                                  ? (scales.column_shift >= kSliceShift ? int4 : int4_by_kpack)
                              : !scales.column_stride ? unscaled
                              : is_e8m0               ? mx
                                                      : fp32_blocks;
    return {type, decoding, uint32_t(ceil_div(int64_t(k), int64_t(1) << scales.column_shift)),
            scales};
  }
};

// Of an a that TMA cannot load, as its rows are gathered.
struct GatherArguments {
  const char* data;
  uint32_t row_bytes, k_bytes;
};

// Each tap has whole steps of its own.
struct Im2colArguments {
  Window window;
  FastDivisor image_outputs, tap_steps;
  int channels;
};

template <class>
struct Absent {};
template <bool kIsPresent, class T>
using Optional = std::conditional_t<kIsPresent, T, Absent<T>>;

// The scheduler's tiles are those of a multicast group: one block, or two that share an operand.
template <class L>
struct Arguments : TileArguments<typename L::Epilogue> {
  uint32_t first_block, clusters;  // That work on this problem.
  KSplit k_split;
  int step_bytes;          // Less than a stage holds if a has fewer rows than a tile.
  int tile_m;              // Less than L::kTileM only if the shape is Flexible.
  int blocks_m, blocks_n;  // Of a multicast group.
  int rows_before;         // The offsets of groups count from so many rows before the first of a.
  BatchMask mask_a, mask_b, mask_out;
  bool reads_b_once;
  bool copies_scales_x4;    // Four steps of scale_a can be copied at once.
  bool copies_scales_b_x4;  // Likewise.
  bool stages_out;          // It is made of aligned vectors, of a type that Staging takes.
  bool stages_addend;       // Likewise.
  Shortcut shortcut;
  Optional<L::kTakesKGroups, Offsets> k_offsets;
  Optional<L::kWidensAny, WideningArguments> widening;
  Optional<L::kGathersA, GatherArguments> gather;
  Optional<L::kIm2col, Im2colArguments> im2col;

  FP8_INLINE int height() const { return L::kIsFlexible ? tile_m : L::kTileM; }
  FP8_INLINE int multicast() const { return blocks_m * blocks_n; }
  FP8_INLINE int cluster() const { return multicast() * k_split.splits; }

  FP8_INLINE bool gathers_a() const {
    if constexpr (L::kGathersA) return this->addressing.row_map;
    return false;
  }
};

}  // namespace fp8::hopper
