// The arguments of the kernels in which a block computes one tile, or one split of its K.
#pragma once

#include <tuple>

#include "hip/epilogue/factors.h"
#include "hip/source/conversion.h"
#include "hip/tile/vector_tile.h"

namespace fp8 {

// The workspace of split-K: each split's accumulators, as [split][part][matrix][m][columns].
struct Partials {
  static constexpr int kPadding = 8;  // Rows hold whole vectors.

  Matrix first;  // Its data is null without split-K.
  int64_t part_stride;

  static int64_t part_elements(const Problem& problem) {
    return problem.batch.count() * problem.m * round_up(problem.out_columns(), kPadding);
  }

  static size_t bytes(const Problem& problem, int splits) {
    if (splits == 1) return 0;
    return sizeof(float) * splits * problem.epilogue.parts() * part_elements(problem);
  }

  static Partials in(void* workspace, const Problem& problem) {
    const int64_t columns = round_up(problem.out_columns(), kPadding);
    const int64_t matrix = problem.groups ? 0 : problem.m * columns;
    return {{workspace, columns, 1, problem.batch.inner * matrix, matrix}, part_elements(problem)};
  }

  template <int kParts>
  FP8_DEVICE Matrix of(int split, int part) const {
    Matrix matrix = first;
    matrix.data = static_cast<float*>(first.data) + (split * kParts + part) * part_stride;
    return matrix;
  }

  template <class Layout>
  FP8_DEVICE void store(const VectorTile<Layout>& tile, int split) const {
    static_assert(kPadding % Layout::kWidth == 0);
#pragma unroll
    for (int part = 0; part < Layout::kParts; ++part)
      tile.template store_as<Type::fp32>(of<Layout::kParts>(split, part), part);
  }
};

// One block's share of a product.
struct Work {
  Tile tile;
  int split;
  StepRange steps;
};

// Offsets are read with vector loads, and only this tells the compiler that all lanes agree.
FP8_DEVICE bool find_tile(const TileScheduler& scheduler, uint32_t index, Tile& tile) {
  if (!scheduler.find(index, tile)) return false;
  if (scheduler.groups) {
    tile = {{0, uniform(tile.batch.inner)},
            uniform(tile.row),
            uniform(tile.row_end),
            uniform(tile.column),
            bool(uniform(tile.is_padding))};
  }
  return true;
}

// For operands that have their gaps.
template <int kStepK>
FP8_DEVICE StepRange steps_of_group(const Offsets& offsets, int group) {
  const int start = uniform(offsets.start(group)), end = uniform(offsets.end(group));
  if (start >= end) return {0, 0};
  return {(start + group * kGroupGap) / kStepK, ceil_div(end + group * kGroupGap, kStepK)};
}

// The hardware deals blocks to chiplets in turn. This gives each chiplet, and so each L2, one
// contiguous run of tiles.
template <int kChiplets>
FP8_DEVICE uint32_t swizzle_for_xcds(uint32_t block, uint32_t blocks) {
  const uint32_t chiplet = block % kChiplets;
  return chiplet * (blocks / kChiplets) + lesser(chiplet, blocks % kChiplets) + block / kChiplets;
}

template <class Epilogue, class OperandA, class OperandB>
struct GemmArguments : TileArguments<Epilogue> {
  OperandA a;
  OperandB b;
  int k;
  KSplit k_split;
  FastDivisor split_blocks;
  Partials partials;
  Offsets k_offsets;

  // What a block of a single product needs for the addresses of its first loads.
  template <class Math, Scaling kScaling, bool kTakesKGroups = false>
  FP8_DEVICE void preload_for_first_load() const {
    const TileScheduler& s = this->scheduler;
    const auto& r = s.raster;
    const auto divisor = [](const FastDivisor& d) {
      return std::tuple(d.value, d.multiplier, d.shift);
    };
    const auto matrix = [](const Matrix& m) {
      return std::tuple(m.data, m.row_stride, m.outer_stride, m.inner_stride);
    };
    const auto scale = [&](const Matrix& m) {
      if constexpr (kScaling == Scaling::row)
        return std::tuple();
      else
        return std::tuple_cat(matrix(m), std::tuple(m.column_stride, m.row_shift, m.column_shift));
    };
    const auto types = [&] {
      if constexpr (Math::kTypeA != kAnyType && kScaling != Scaling::fine)
        return std::tuple();
      else
        return std::tuple(int(a.type), int(b.type), int(this->scale_a.type),
                          int(this->scale_b.type));
    };
    const auto group_scales = [&]<class Operand>(const Operand& operand) {
      if constexpr (!std::is_base_of_v<BlockScaledOperand, Operand>) {
        return std::tuple();
      } else {
        const Matrix& m = operand.group_scales;
        return std::tuple_cat(
            matrix(m), std::tuple(m.column_stride, m.row_shift, m.column_shift, int(operand.type)));
      }
    };
    const auto k_groups = [&] {
      if constexpr (kTakesKGroups)
        return std::tuple(k_offsets.data);
      else
        return std::tuple();
    };
    std::apply(
        [](auto... fields) { preload(fields...); },
        std::tuple_cat(std::tuple(s.m, s.n, s.groups, s.tile_n, s.tile_m.value,
                                  s.matrix_tiles.value, r.tiles, k, k_split.steps, k_split.longer),
                       divisor(r.band), divisor(r.band_tiles), divisor(r.last_band),
                       divisor(split_blocks), matrix(a), matrix(b), scale(this->scale_a),
                       scale(this->scale_b), types(), group_scales(a), group_scales(b), k_groups(),
                       this->addressing.fields()));
  }

  // False if the block has nothing to do. Reads memory only for a grouped problem.
  FP8_DEVICE bool find(uint32_t block, Work& work) const {
    work.split = split_blocks.divide(block);
    if (!find_tile(this->scheduler, block - work.split * split_blocks.value, work.tile))
      return false;
    work.steps = k_split.range(work.tile, work.split);
    return true;
  }
};

template <class Math, class Epilogue>
using ArgumentsFor = GemmArguments<Epilogue, typename Math::A::Operand, typename Math::B::Operand>;

}  // namespace fp8
