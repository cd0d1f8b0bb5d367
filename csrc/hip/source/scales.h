// Reads block scales inside a main loop, straight into each lane's registers. Passing them through
// shared memory would leave room for one block on a compute unit where two fit now.
#pragma once

#include "core/tile_rows.h"
#include "hip/arch/mma.h"

namespace fp8 {

// The elements of K that share a scale.
template <Scaling kScaling>
constexpr int kScaleSpan = kScaling == Scaling::fine ? kMxBlock : kScaleBlock;

// One operand's scale. If it does not change along K it reads as 1, since the epilogue applies it.
// No epilogue applies the scales of a 4-bit b's groups, so kAlways reads those whatever their
// stride.
template <Scaling kScaling, class Rows, bool kAlways = false>
class ScaleReader {
 public:
  // Offsets between a tile's rows, and between the scales of one step, have 32 bits.
  static bool reaches(const Matrix& scale, int rows) {
    return !scale.column_stride ||
           Rows::largest_offset(rows) * scale.row_stride + scale.column_stride < INT32_MAX / 4;
  }

  FP8_DEVICE ScaleReader(const Matrix& scale, const Matrix& operand, BatchIndex batch,
                         const Rows& rows)
      : scale_(scale),
        rows_(rows),
        // Any readable address keeps a branch out of the loop.
        origin_(kAlways || scale.column_stride ? scale.address(batch, rows.first, 0)
                                               : static_cast<char*>(operand.data)),
        row_stride_(kAlways || scale.column_stride ? scale.row_stride : 0),
        column_bytes_(scale.column_stride * size_of(type())) {}

  // Where the tile's scales for element `k` start.
  FP8_DEVICE const char* column(int k) const {
    return origin_ + uint64_t(uint32_t(k) >> column_shift()) * column_bytes_;
  }

  // The bytes from the start of a block of 128 to the scale that is `ahead` elements into it.
  FP8_DEVICE uint32_t along(uint32_t ahead) const {
    return (ahead >> column_shift()) * column_bytes_;
  }

  // The bytes from a column's start to a row's scale.
  FP8_DEVICE uint32_t offset(int row) const {
    uint32_t position = Rows::Order::position(row);
    if (kScaling == Scaling::fine) position = opaque(position);  // Too many offsets to keep.
    const uint32_t down = ((rows_.first + rows_.offset_at(position)) >> scale_.row_shift) -
                          (rows_.first >> scale_.row_shift);
    return down * row_stride_ * size_of(type());
  }

  // The instruction takes an MX scale as its code, in which 127 stands for 1.
  template <class Value>
  FP8_DEVICE Value or_one(Value loaded) const {
    return kAlways || column_bytes_ ? loaded : kScaling == Scaling::mx ? 127 : 1;
  }

  FP8_DEVICE auto read(int row, int k) const {
    const char* address = column(k) + offset(row);
    if constexpr (kScaling == Scaling::mx) {
      return or_one(uint32_t(*reinterpret_cast<const uint8_t*>(address)));
    } else {
      return or_one(load_factor(address, 0, type()));
    }
  }

  // Calls `body<Stored>()` with an unsigned integer of a scale's size.
  template <class Body>
  FP8_DEVICE void with_storage(Body body) const {
    if (type() == Type::fp32) return body.template operator()<uint32_t>();
    type() == Type::e8m0 ? body.template operator()<uint8_t>()
                         : body.template operator()<uint16_t>();
  }

  FP8_DEVICE float decode(uint32_t code) const {
    return or_one(type() == Type::fp32   ? float_from(code)
                  : type() == Type::e8m0 ? decode_e8m0(code)
                  : type() == Type::bf16 ? decode_bf16(code)
                                         : unpack_fp16(code).x);
  }

 private:
  static constexpr bool kHasFp32Blocks = kScaling == Scaling::block || kScaling == Scaling::fine128;

  FP8_DEVICE int column_shift() const {
    return kHasFp32Blocks ? kScaleBlockShift : scale_.column_shift;
  }

  FP8_DEVICE Type type() const {
    return kHasFp32Blocks ? Type::fp32 : kScaling == Scaling::mx ? Type::e8m0 : scale_.type;
  }

  const Matrix& scale_;
  Rows rows_;
  const char* origin_;
  uint32_t row_stride_, column_bytes_;
};

// Both operands' scales, for the wave whose accumulators start at `row` and `column` of the tile.
template <class Mma, Scaling kScaling, class RowsA, class RowsB>
class LoopScales {
  static constexpr bool kIsMxfp4 = Mma::kTypeB == Type::e2m1;
  using ReaderA = ScaleReader<kScaling, RowsA>;
  using ReaderB = ScaleReader<kScaling, RowsB, kIsMxfp4>;

 public:
  static constexpr Capabilities kCapabilities =
      kIsMxfp4 ? Capabilities{.supported = {Feature::mx_scales}} : loop_capabilities(kScaling);

  static bool reaches(const Problem& problem) {
    return ReaderA::reaches(problem.a.scale, problem.m) &&
           ReaderB::reaches(problem.b.scale, problem.n);
  }

  template <class Arguments>
  FP8_DEVICE LoopScales(const Arguments& arguments, BatchIndex batch, const RowsA& rows_a,
                        const RowsB& rows_b, int row, int column)
      : a_(arguments.scale_a, arguments.a, batch, rows_a),
        b_(scale_of_b(arguments), arguments.b, batch, rows_b),
        row_(row),
        column_(column),
        last_k_(arguments.k - 1) {}

  // Fills the accumulators' `scales` for the span that starts at `k`.
  template <class Scales>
  FP8_DEVICE void read(Scales& scales, int k, int lane) const {
    if constexpr (kScaling != Scaling::row) {
      k = own_k(k, lane);
      scales.read(
          lane, [&](int i) { return a_.read(row_ + i, k); },
          [&](int j) { return b_.read(column_ + j, k); });
    }
  }

 protected:
  template <class Arguments>
  static FP8_DEVICE const Matrix& scale_of_b(const Arguments& arguments) {
    if constexpr (kIsMxfp4) {
      return arguments.b.group_scales;
    } else {
      return arguments.scale_b;
    }
  }

  // An MX instruction takes the scale of its g-th 32 elements from the lanes of group g.
  FP8_DEVICE int own_k(int k, int lane) const {
    return lesser(k + (kScaling == Scaling::mx ? Mma::group(lane) * kMxBlock : 0), last_k_);
  }

  ReaderA a_;
  ReaderB b_;
  int row_, column_, last_k_;
};

}  // namespace fp8
