// Reads 4-bit weights as fp32.
#pragma once

#include "core/gemm.h"

namespace fp8::cpu {

// Dequantises a part of a row of b, which starts and ends on multiples of kLeastGroup.
void read_four_bit_row(const Problem& problem, BatchIndex batch, int row, int column, int count,
                       float* values);

// The same for the bare codes of a 4-bit a, whose scales are applied like those of FP8.
void read_e2m1_row(const Matrix& codes, BatchIndex batch, int row, int column, int count,
                   float* values);

}  // namespace fp8::cpu
