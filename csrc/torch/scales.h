// Reads from a scale's shape what it covers.
#pragma once

#include "torch/tensor.h"

namespace fp8::torch {

// Which of the covered tensor's last two dimensions is K. A cast has none.
enum class Depth { none, columns, rows };

// The scale as a matrix that is indexed like `covered`. Its leading dimensions must broadcast to
// `leading`.
Matrix scale_matrix(Named scale, Named covered, Depth depth, Sizes leading);

}  // namespace fp8::torch
