// Folds any number of leading dimensions into the two batch levels that kernels have.
#pragma once

#include <algorithm>
#include <array>

#include "torch/tensor.h"

namespace fp8::torch {

// The most along one dimension of a matrix or a batch, so that kernels can count them in 32 bits.
constexpr int64_t kMaxExtent = 2'000'000'000;

// Whether the leading dimensions of `tensor` broadcast to `leading`.
inline bool broadcasts_to(Sizes from, Sizes to) {
  for (size_t i = 1; i <= from.size(); ++i) {
    const int64_t size = from[from.size() - i];
    if (size != 1 && (i > to.size() || size != to[to.size() - i])) return false;
  }
  return true;
}

template <size_t kCount>
class Batching {
 public:
  struct Member {
    const Tensor* tensor;
    Matrix* matrix;
    bool follows_rows;  // Its rows are those of the result.
  };

  Batching(Sizes leading, const std::array<Member, kCount>& members) : members_(members) {
    for (size_t i = 0; i < leading.size(); ++i) {
      if (leading[i] == 1) continue;
      Level level = {leading[i]};
      for (size_t m = 0; m < kCount; ++m)
        level.strides[m] = members[m].tensor->stride(leading.size() - i + 2);
      if (!levels_.empty() && continues(levels_.back(), level)) {
        level.size *= levels_.back().size;
        levels_.pop_back();
      }
      levels_.push_back(level);
    }
  }

  // Where the matrices of the innermost level follow each other like rows, makes them one.
  int64_t fold_into_rows(int64_t rows, int64_t most) {
    if (levels_.empty() || rows * levels_.back().size > most) return rows;
    const Level& level = levels_.back();
    for (size_t m = 0; m < kCount; ++m) {
      const Matrix& matrix = *members_[m].matrix;
      const bool follows =
          members_[m].follows_rows
              ? !matrix.row_shift && (rows == 1 || level.strides[m] == rows * matrix.row_stride)
              : level.strides[m] == 0;
      if (!follows) return rows;
    }
    for (size_t m = 0; m < kCount && rows == 1; ++m) {
      if (members_[m].follows_rows) members_[m].matrix->row_stride = level.strides[m];
    }
    rows *= level.size;
    levels_.pop_back();
    return rows;
  }

  // Whether `for_each` makes one call.
  bool is_one_batch() const { return levels_.size() <= 2; }

  // Points the matrices at each two-level batch in turn, and calls `body`.
  template <class Body>
  void for_each(Batch& batch, Body body) {
    const Level inner = take_level(), outer = take_level();
    if (inner.size * outer.size > kMaxExtent)
      fail("a batch may have at most ", kMaxExtent, " matrices");
    batch = {int(outer.size), int(inner.size)};
    for (size_t m = 0; m < kCount; ++m) {
      members_[m].matrix->outer_stride = outer.strides[m];
      members_[m].matrix->inner_stride = inner.strides[m];
    }
    walk(0, body);
  }

 private:
  struct Level {
    int64_t size = 1;
    std::array<int64_t, kCount> strides = {};
  };

  static bool continues(const Level& outer, const Level& inner) {
    return std::ranges::equal(outer.strides, inner.strides,
                              [&](int64_t x, int64_t y) { return x == y * inner.size; });
  }

  Level take_level() {
    if (levels_.empty()) return {};
    const Level level = levels_.back();
    levels_.pop_back();
    return level;
  }

  void move(const Level& level, int64_t steps) {
    for (size_t m = 0; m < kCount; ++m) {
      Matrix& matrix = *members_[m].matrix;
      if (!matrix.data) continue;
      matrix.data =
          static_cast<char*>(matrix.data) + steps * level.strides[m] * size_of(matrix.type);
    }
  }

  template <class Body>
  void walk(size_t depth, Body& body) {
    if (depth == levels_.size()) return body();
    const Level& level = levels_[depth];
    for (int64_t i = 0; i < level.size; ++i) {
      if (i > 0) move(level, 1);
      walk(depth + 1, body);
    }
    move(level, 1 - level.size);
  }

  std::array<Member, kCount> members_;
  std::vector<Level> levels_;
};

}  // namespace fp8::torch
