// The epilogues of gated_gemm. A lane holds each gate beside its up projection.
#pragma once

#include "core/divisor.h"
#include "hip/epilogue/epilogue.h"

namespace fp8 {

struct GatedEpilogue : ActivatedEpilogue {
  static constexpr Capabilities kCapabilities =
      ActivatedEpilogue::kCapabilities |
      Capabilities{.supported = {Feature::gate_clamp}, .required = {Feature::gated}};
  static constexpr int kParts = 2;
  static constexpr const char* kSuffix = "_gated";

  GateClamp clamp;

  GatedEpilogue() = default;
  explicit GatedEpilogue(const Epilogue& from) : ActivatedEpilogue(from), clamp(from.clamp) {}

  // The usual gate, for which a kernel may have a shorter way of its own.
  FP8_INLINE bool is_swiglu() const {
    return activation == Activation::silu && !clamp.changes_values() && !bias.data;
  }

  template <class Tile>
  FP8_DEVICE void gate(Tile& tile) const {
    if (__builtin_expect(clamp.changes_values(), false)) {
#pragma unroll
      for (int i = 0; i < Tile::kOutputs; ++i) {
        tile.value[i] = clamp.gate(tile.value[i]);
        tile.value[Tile::kOutputs + i] = clamp.up(tile.value[Tile::kOutputs + i]);
      }
    }
    activate_and_multiply(activation, tile);
  }

  template <class Tile>
  static FP8_DEVICE void activate_and_multiply(Activation activation, Tile& tile) {
    apply_activation<FastMath>(activation, tile);
#pragma unroll
    for (int i = 0; i < Tile::kOutputs; ++i) tile.value[i] *= tile.value[Tile::kOutputs + i];
  }

  template <class Tile>
  FP8_DEVICE void store_gated(Tile& tile) const {
    tile.store(out);
  }

  template <class Tile>
  FP8_DEVICE void finish(Tile& tile, float) const {
    gate(tile);
    store_gated(tile);
  }
};

// Can also quantise the result, in blocks of up to kColumns columns. A tile has whole blocks.
template <int kColumns>
struct QuantizingEpilogue : GatedEpilogue {
  static_assert(kColumns == kMxBlock || kColumns == kScaleBlock);
  static constexpr Capabilities kCapabilities =
      GatedEpilogue::kCapabilities |
      Capabilities{.supported = {Feature::out_scales_mx, kColumns == kScaleBlock
                                                             ? Feature::out_scales_1x128
                                                             : Feature::out_scales_mx}};
  static constexpr int kBlockColumns = kColumns;
  static constexpr const char* kSuffix = "_quantizing";

  Matrix out_scales;
  Divisor max_value;

  QuantizingEpilogue() = default;
  explicit QuantizingEpilogue(const Epilogue& from)
      : GatedEpilogue(from), out_scales(from.out_scales), max_value(largest_value(from.out.type)) {}

  template <class Tile>
  FP8_DEVICE void finish(Tile& tile, float) const {
    gate(tile);
    store_gated(tile);
  }

  template <class Tile>
  FP8_DEVICE void store_gated(Tile& tile) const {
    auto&& rows = tile.by_rows();
    if (out_scales.data) {
      clear_past_edge(rows);
      if (kColumns == kMxBlock || out_scales.column_shift == kMxBlockShift) {
        quantize<kMxBlock>(rows);
      } else {
        quantize<kColumns>(rows);
      }
    }
    rows.store(out);
  }

  bool gives_whole_1x128(int n) const {
    return out_scales.data && out_scales.column_shift == kScaleBlockShift &&
           out.type == Type::e4m3fn && n % (kParts * kScaleBlock) == 0;
  }

  template <int kBlock, class Tile>
  FP8_DEVICE void quantize(Tile& tile) const {
    using Layout = typename Tile::Layout;
    constexpr bool kIsMx = kBlock == kMxBlock;
    constexpr int kRowBlocks = Layout::column_offset(Tile::kOutputs - 1) / kBlock + 1;
    constexpr int kBlocks = Layout::kRows * kRowBlocks;
    const auto block_of = [](int i) {
      return Layout::row_index(i) * kRowBlocks + Layout::column_offset(i) / kBlock;
    };
    uint32_t amax[kBlocks] = {};
#pragma unroll
    for (int i = 0; i < Tile::kOutputs; ++i)
      amax[block_of(i)] = max_magnitude(amax[block_of(i)], tile.value[i]);
    tile.template max_over_block<kBlock>(amax);

    float scales[kBlocks];
#pragma unroll
    for (int block = 0; block < kBlocks; ++block)
      scales[block] = scale_from_ratio(max_value.divide_tiny(float_from(amax[block])), kIsMx);
#pragma unroll
    for (int i = 0; i < Tile::kOutputs; ++i)
      tile.value[i] = divide<kIsMx>(tile.value[i], scales[block_of(i)]);

    constexpr Type kType = kIsMx ? Type::e8m0 : Type::fp32;
    const uint32_t first_column = tile.out_column(0);
    if (first_column % kBlock != 0) return;
    const int64_t first = out_scales.batch_offset(tile.tile.batch) +
                          tile.out_row(0) * out_scales.row_stride + first_column / kBlock;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const int down = Layout::row_offset(block / kRowBlocks), across = block % kRowBlocks;
      if (tile.out_row(0) + down >= tile.tile.row_end ||
          first_column + across * kBlock >= tile.out_columns)
        continue;
      const int64_t index = first + down * out_scales.row_stride + across;
      store_scale(static_cast<char*>(out_scales.data) + index * size_of(kType), kType,
                  scales[block]);
    }
  }

 private:
  // What lies past the last column must not count towards its block's scale.
  template <class Tile>
  static FP8_DEVICE void clear_past_edge(Tile& tile) {
    if (tile.out_column(Tile::kOutputs - 1) < tile.out_columns) return;
#pragma unroll
    for (int i = 0; i < Tile::kOutputs; ++i)
      tile.value[i] = tile.out_column(i) < tile.out_columns ? tile.value[i] : 0;
  }

  // What depends on the scale alone is worked out once for each block.
  template <bool kIsPowerOfTwo>
  static FP8_DEVICE float divide(float x, float scale) {
    if constexpr (kIsPowerOfTwo) {
      return x * (scale == scale ? float_from(2 * bits_of(1.f) - bits_of(scale)) : scale);
    } else {
      return ScaledDivisor(scale, [](float y) { return rounded_reciprocal(y); }).divide_finite(x);
    }
  }
};

// Whether an epilogue needs whole rows of a tile, and then how many columns of them.
template <class T>
concept ReducesRows = requires { T::kBlockColumns; };

}  // namespace fp8
