// A register tile in which each lane has runs of consecutive columns, so that it can load and store
// them as vectors with no help from shared memory.
#pragma once

#include "hip/tile/packed.h"
#include "hip/tile/register_tile.h"

namespace fp8 {

// In each row, kLanes lanes take turns with vectors of kVectorWidth columns.
template <class Family, int kPartCount, int kRowCount, int kVectors, int kVectorWidth, int kLanes>
struct VectorLayout {
  using Arch = Family;
  static constexpr int kParts = kPartCount, kRows = kRowCount, kWidth = kVectorWidth;
  static constexpr int kRowLanes = kLanes, kOutputs = kRows * kVectors * kWidth;

  static FP8_INLINE constexpr int row_index(uint32_t i) { return i / (kVectors * kWidth); }
  static FP8_INLINE constexpr int column_offset(uint32_t i) {
    return i / kWidth % kVectors * (kWidth * kRowLanes) + i % kWidth;
  }
};

// kThreads threads take a tile row by row, four columns each.
template <class Arch, int kParts, int kTileRows, int kColumns, int kThreads>
struct RowLayout
    : VectorLayout<Arch, kParts, ceil_div(kTileRows* kColumns / 4, kThreads), 1, 4, kColumns / 4> {
  static constexpr int kLaneStride = 1, kPassRows = kThreads / (kColumns / 4);

  static FP8_INLINE constexpr int row_offset(int r) { return r * kPassRows; }
  static FP8_DEVICE int first_row(uint32_t thread) { return thread / (kColumns / 4); }
  static FP8_DEVICE int first_column(uint32_t thread) { return thread % (kColumns / 4) * 4; }
};

template <class Layout>
struct VectorTile : RegisterTile<Layout> {
  using Base = RegisterTile<Layout>;
  using Arch = typename Layout::Arch;
  using Base::kOutputs, Base::tile, Base::value, Base::out_columns;
  static constexpr int kWidth = Layout::kWidth;

  FP8_DEVICE void add(const Matrix& addend, float beta) {
    if (!has_whole_vectors(addend)) return add_general(addend, beta);
    if (addend.type == Type::bf16) return add_as<Type::bf16>(addend, beta);
    if (addend.type == Type::fp16) return add_as<Type::fp16>(addend, beta);
    add_as<Type::fp32>(addend, beta);
  }

  FP8_DEVICE void store(const Matrix& out) const {
    if (has_whole_vectors(out)) {
      if (out.type == Type::bf16) return store_as<Type::bf16>(out);
      if (out.type == Type::fp16) return store_as<Type::fp16>(out);
      if (out.type == Type::fp32) return store_as<Type::fp32>(out);
      if (out.type == kNativeFp8<Arch>) return store_as<kNativeFp8<Arch>>(out);
    }
    store_general(out);
  }

  // `out` has room for whole vectors, aligned. With kInside, no value lies past an edge.
  template <Type kType, bool kInside = false>
  FP8_DEVICE void store_as(const Matrix& out, int part = 0) const {
    char* first = static_cast<char*>(out.data) + offset_in(out) * size_of(kType);
#pragma unroll
    for (int i = 0; i < kOutputs; i += kWidth) {
      const int64_t offset =
          Layout::row_offset(Layout::row_index(i)) * out.row_stride + Layout::column_offset(i);
      const auto packed = Packed<kType, kWidth>::template round<Arch>(value + part * kOutputs + i);
      if (kInside || this->is_in_output(i)) packed.store(first + offset * size_of(kType));
    }
  }

  // Its rows are already whole in neighbouring lanes.
  FP8_DEVICE VectorTile& by_rows() { return *this; }

  FP8_DEVICE bool has_whole_vectors(const Matrix& matrix) const {
    return out_columns % kWidth == 0 &&
           matrix.rows_aligned(lesser<int>(kWidth * size_of(matrix.type), sizeof(Vec128)));
  }

 private:
  FP8_DEVICE int64_t offset_in(const Matrix& matrix) const {
    return matrix.batch_offset(tile.batch) + this->out_row(0) * matrix.row_stride +
           this->out_column(0);
  }

  // Lanes past an edge read the last vector, so that no load needs a branch.
  template <Type kType>
  FP8_DEVICE void add_as(const Matrix& addend, float beta) {
#pragma unroll
    for (int i = 0; i < kOutputs; i += kWidth) {
      const int64_t index = addend.batch_offset(tile.batch) +
                            lesser(this->out_row(i), tile.row_end - 1) * addend.row_stride +
                            lesser(this->out_column(i), out_columns - kWidth);
      const auto packed =
          Packed<kType, kWidth>::load(static_cast<char*>(addend.data) + index * size_of(kType));
#pragma unroll
      for (int j = 0; j < kWidth; ++j) value[i + j] += beta * packed[j];
    }
  }

  FP8_DEVICE void add_general(const Matrix& addend, float beta) {
    constexpr int kAtOnce = std::gcd(kOutputs, 8);
#pragma unroll 1
    for (int round = 0; round < kOutputs / kAtOnce; ++round) {
      float loaded[kAtOnce];
      this->load_strided(addend, round * kAtOnce, loaded);
      with_constant<kOutputs / kAtOnce>(round, [&](int constant) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          float& own = value[constant * kAtOnce + i];
          own = opaque_float(own + beta * loaded[i]);
        }
      });
    }
  }

  FP8_DEVICE void store_general(const Matrix& out) const {
    constexpr int kAtOnce = lesser(kWidth, 4);
#pragma unroll 1
    for (int round = 0; round < kOutputs / kAtOnce; ++round) {
      float x[kAtOnce] = {};
      with_constant<kOutputs / kAtOnce>(round, [&](int constant) {
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j) x[j] = opaque_float(value[constant * kAtOnce + j]);
      });
      const int i = round * kAtOnce, column = this->out_column(i);
      if (!this->is_in_output(i)) continue;
      store_any<Arch>(out, out.address(tile.batch, this->out_row(i), column), out_columns - column,
                      x);
    }
  }
};

}  // namespace fp8
