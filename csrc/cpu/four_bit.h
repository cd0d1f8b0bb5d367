// Widens 4-bit operands to fp32, into memory or straight into a product.
#pragma once

#include "core/gemm.h"
#include "cpu/simd.h"

namespace fp8::cpu {

// Dequantises a part of a row of b, which starts and ends on multiples of kLeastGroup.
void read_four_bit_row(const Problem& problem, BatchIndex batch, int row, int column, int count,
                       float* values);

// The same for the bare codes of a 4-bit a, whose scales are applied like those of FP8.
void read_e2m1_row(const Matrix& codes, BatchIndex batch, int row, int column, int count,
                   float* values);

// Contiguous rows of b, from element k on.
struct FourBitColumns {
  BatchIndex batch;
  int k;
  int rows[kTileColumns];
};

// As multiply_streaming, for a 4-bit b. `depth` is a multiple of kLeastGroup.
void multiply_streaming_four_bit(const Problem& problem, const FourBitColumns& b, const float* a,
                                 int rows, int stride, int depth, float* acc, int acc_stride);

}  // namespace fp8::cpu
