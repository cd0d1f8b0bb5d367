// What kernels need to know of a matrix instruction.
//
// An `Mma` multiplies kM rows of a by kN rows of b. Its lanes form kGroups groups along K. For each
// of its rows a lane holds kLaneVecs vecs, and vec c of group g is vec c * kGroups + g of
// that row. This is seldom the instruction's own K order, but any order that a and b share gives
// the same product.
//
// b is the instruction's first operand. So a lane's results lie along N, which is contiguous in the
// output, and result r is in the same row as result r % kLaneRowsOut.
//
//   kTypeA, kTypeB          the element types
//   kLaneRowsA, kLaneRowsB  how many rows a lane holds; a_row(lane, i) and b_row(lane, i) name them
//   group(lane)
//   kResults                a lane's results; result r is at out_row(lane, r), out_column(lane, r)
//   kMacsPerCycle           of one compute unit
//   multiply(a, b, sums)    issues kInstructions matrix instructions
#pragma once

#include "hip/arch/platform.h"

namespace fp8 {

template <int kLaneRows, int kLaneVecs>
struct Fragment {
  Vec128 vec[kLaneRows][kLaneVecs];
};

template <class Mma>
using FragmentA = Fragment<Mma::kLaneRowsA, Mma::kLaneVecs>;
template <class Mma>
using FragmentB = Fragment<Mma::kLaneRowsB, Mma::kLaneVecs>;

// The elements of K that one `multiply` covers.
template <class Mma>
constexpr int kDepth = Mma::kGroups * Mma::kLaneVecs * sizeof(Vec128) / size_of(Mma::kTypeA);

}  // namespace fp8
