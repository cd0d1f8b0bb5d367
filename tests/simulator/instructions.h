// Models of the matrix and conversion instructions. They share no code with the kernels.
#pragma once

#include <cstdint>

namespace simulator {

enum class Element { e4m3fn, e5m2, e4m3fnuz, e5m2fnuz, fp16, bf16, int8, e2m1 };
enum class Layout { mfma, scaled_mfma, wmma_rdna3, wmma_rdna4 };

// What this family's instructions mean by fp8 and bf8.
#ifdef __gfx942__
constexpr Element kfp8 = Element::e4m3fnuz, kbf8 = Element::e5m2fnuz;
#else
constexpr Element kfp8 = Element::e4m3fn, kbf8 = Element::e5m2;
#endif

struct MatrixInstruction {
  Layout layout;
  int tile, depth;
  Element a, b;
};

// One lane's registers. `acc` is read and written, and holds int32 for int8 operands.
struct MatrixLane {
  MatrixInstruction instruction;
  const void *a, *b;
  float* acc;
  int scale_a = 127, scale_b = 127;
};

// A WaveOperation on MatrixLane.
void multiply_matrices(void* const* lanes);

float value_of(uint32_t code, Element element);
// Overflow gives NaN or infinity, as on a card. With `random`, rounding is stochastic.
uint32_t code_of(float value, Element element, const uint32_t* random = nullptr);

}  // namespace simulator
