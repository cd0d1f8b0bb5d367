// What kernels need to know of a matrix instruction.
#pragma once

#include <concepts>

#include "hip/arch/platform.h"

namespace fp8 {

template <int kLaneRows, int kLaneVecs>
struct Fragment {
  Vec128 vec[kLaneRows][kLaneVecs];
};

// The vectors that a lane holds of a row of the operand that has this type.
template <class Mma, Type kType>
constexpr int kLaneVecsOf = Mma::kLaneVecs * width_of(kType) / width_of(Mma::kTypeA);

template <class Mma>
using FragmentA = Fragment<Mma::kLaneRowsA, Mma::kLaneVecs>;
template <class Mma>
using FragmentB = Fragment<Mma::kLaneRowsB, kLaneVecsOf<Mma, Mma::kTypeB>>;

namespace concepts {

// An Mma multiplies kM rows of a by kN rows of b. Its lanes form kGroups groups along K. For each
// of its rows of a, a lane holds kLaneVecs vectors, and as many elements of b. Vector v of group g
// is vector v * kGroups + g of that row. This is seldom the instruction's own K order, but any
// order that a and b share gives the same product.
//
// b is the instruction's first operand, so a lane's kResults results lie along N, which is
// contiguous in the output. Result r is in the same row as result r % kLaneRowsOut. Each row is
// dealt to kColumnLanes lanes, in runs of kColumnRun columns.
template <class T>
concept Mma = requires(const FragmentA<T>& a, const FragmentB<T>& b,
                       typename T::Accumulator (&acc)[T::kResults], int lane) {
  typename T::Arch;
  T::kTypeA, T::kTypeB, T::kM, T::kN, T::kGroups, T::kLaneRowsOut, T::kColumnLanes, T::kColumnRun;
  T::kMacsPerCycle;  // Of one compute unit.
  T::kInstructions;  // That one `multiply` issues.
  { T::group(lane) } -> std::same_as<int>;
  { T::a_row(lane, 0) } -> std::same_as<int>;
  { T::b_row(lane, 0) } -> std::same_as<int>;
  { T::out_row(lane, 0) } -> std::same_as<int>;
  T::multiply(a, b, acc);
};

}  // namespace concepts

// The elements of K that one `multiply` covers.
template <class Mma>
constexpr int kDepth = Mma::kGroups * Mma::kLaneVecs * sizeof(Vec128) * 8 / width_of(Mma::kTypeA);

// Which of the kColumnLanes lanes of its rows a lane is.
template <class Mma>
FP8_DEVICE int column_lane(int lane) {
  return uint32_t(lane) / (Mma::Arch::kWave / Mma::kColumnLanes);
}

// The column of the `index`-th result that such a lane has in a row.
template <class Mma>
FP8_DEVICE int dealt_column(uint32_t column_lane, uint32_t index) {
  constexpr uint32_t kRun = Mma::kColumnRun;
  return (index / kRun * Mma::kColumnLanes + column_lane) * kRun + index % kRun;
}

template <class Mma>
FP8_DEVICE int out_column(int lane, int r) {
  return dealt_column<Mma>(column_lane<Mma>(lane), r / Mma::kLaneRowsOut);
}

}  // namespace fp8
