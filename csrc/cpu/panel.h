// Turns a few columns of a b that runs along N, so that the main loops can read them along K.
#pragma once

#include <vector>

#include "core/matrix.h"
#include "cpu/simd.h"

namespace fp8::cpu {

class Panel {
 public:
  static constexpr int kRows = 64;  // A cache line of FP8 at each k.

  static bool suits(const Matrix& b) {
    return b.row_stride == 1 && b.column_stride > 1 && !is_four_bit(b.type);
  }

  // Takes `depth` elements from column k on, of the rows `row_of(i)` for each i below `count`.
  template <class RowOf>
  void fill(const Matrix& b, BatchIndex batch, int count, RowOf row_of, int k, int depth) {
    const int bytes = size_of(b.type);
    type_ = b.type, pitch_ = round_up(depth * bytes, 128) + 64;  // Out of each other's cache sets.
    if (codes_.size() < size_t(kRows) * pitch_) codes_.resize(kRows * pitch_);
    const char* sources[kRows];
    for (int i = 0; i < count; ++i) sources[i] = b.address(batch, row_of(i), k);
    bytes == 1 ? turn<uint8_t>(sources, count, b.column_stride, depth)
               : turn<uint16_t>(sources, count, b.column_stride * bytes, depth);
  }

  Matrix row(int i) { return {.data = &codes_[i * pitch_], .column_stride = 1, .type = type_}; }

 private:
  static constexpr int kSide = 16;

  // Four perfect shuffles transpose a square, and compilers find the instructions for each.
  template <class Word>
  void turn_square(const char* source, int64_t stride, char* target) const {
    constexpr int kHalf = kSide * kSide / 2;
    Word squares[2][2 * kHalf];
    for (int i = 0; i < kSide; ++i)
      std::memcpy(squares[0] + i * kSide, source + i * stride, kSide * sizeof(Word));
#pragma GCC unroll 4
    for (int round = 0; round < 4; ++round) {
      const Word* from = squares[round % 2];
      Word* to = squares[1 - round % 2];
      for (int i = 0; i < kHalf; ++i) to[2 * i] = from[i], to[2 * i + 1] = from[kHalf + i];
    }
    for (int i = 0; i < kSide; ++i)
      std::memcpy(target + i * pitch_, squares[0] + i * kSide, kSide * sizeof(Word));
  }

  template <class Word>
  void turn(const char* const* sources, int count, int64_t stride, int depth) {
    bool is_square[kRows / kSide] = {};
    for (int first = 0; first + kSide <= count; first += kSide) {
      is_square[first / kSide] = true;
      for (int i = 1; i < kSide; ++i)
        is_square[first / kSide] &= sources[first + i] == sources[first] + i * sizeof(Word);
    }
    for (int k = 0; k < depth; k += kSide) {
      for (int ahead = k + 2 * kSide; ahead < lesser(k + 3 * kSide, depth); ++ahead)
        __builtin_prefetch(sources[0] + ahead * stride, 0, 2);
      for (int first = 0; first < count; first += kSide) {
        char* target = &codes_[first * pitch_ + k * sizeof(Word)];
        if (is_square[first / kSide] && k + kSide <= depth) {
          turn_square<Word>(sources[first] + k * stride, stride, target);
          continue;
        }
        for (int i = 0; i < lesser(kSide, count - first); ++i) {
          for (int at = 0; at < lesser(kSide, depth - k); ++at) {
            store(target + i * pitch_ + at * sizeof(Word),
                  load<Word>(sources[first + i] + (k + at) * stride));
          }
        }
      }
    }
  }

  std::vector<char> codes_;
  int pitch_;
  Type type_;
};

}  // namespace fp8::cpu
