#include "simulator/instructions.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "simulator/machine.h"

namespace simulator {
namespace {

bool is_fnuz(Element element) {
  return element == Element::e4m3fnuz || element == Element::e5m2fnuz;
}
int mantissa_bits(Element element) {
  return element == Element::e4m3fn || element == Element::e4m3fnuz ? 3 : 2;
}

float fp8_value(int code, Element element) {
  const int bits = mantissa_bits(element), bias = (bits == 3 ? 7 : 15) + is_fnuz(element);
  const int exponent = (code & 127) >> bits, mantissa = code & ((1 << bits) - 1);
  float value =
      std::ldexp(mantissa + (exponent ? 1 << bits : 0), std::max(exponent, 1) - bias - bits);
  if (is_fnuz(element) ? code == 128 : element == Element::e4m3fn && (code & 127) == 127)
    value = NAN;
  if (element == Element::e5m2 && exponent == 31) value = mantissa ? NAN : INFINITY;
  return code & 128 ? -value : value;
}

struct Tables {
  float fp8[4][256], fp16[65536];
  double e8m0[256];

  Tables() {
    for (int i = 0; i < 256; ++i) e8m0[i] = i == 255 ? NAN : std::ldexp(1., i - 127);
    for (int i = 0; i < 4 * 256; ++i) fp8[i / 256][i % 256] = fp8_value(i % 256, Element(i / 256));
    for (int i = 0; i < 65536; ++i) fp16[i] = std::bit_cast<_Float16>(uint16_t(i));
  }
} const tables;

float operand(const void* registers, int index, Element element) {
  if (element == Element::int8) return static_cast<const int8_t*>(registers)[index];
  if (element == Element::e2m1) {
    constexpr float kMagnitudes[] = {0, .5, 1, 1.5, 2, 3, 4, 6};
    const int code = static_cast<const uint8_t*>(registers)[index / 2] >> index % 2 * 4;
    return code & 8 ? -kMagnitudes[code & 7] : kMagnitudes[code & 7];
  }
  if (element < Element::fp16)
    return value_of(static_cast<const uint8_t*>(registers)[index], element);
  uint16_t code;
  std::memcpy(&code, static_cast<const char*>(registers) + 2 * index, 2);
#ifdef __gfx90a__
  // Its matrix unit flushes subnormal inputs.
  if (!(code & (element == Element::fp16 ? 0x7c00 : 0x7f80))) return 0;
#elif defined(__GFX11__)
  if (element == Element::bf16 && !(code & 0x7f80)) return 0;
#endif
  return value_of(code, element);
}

// Each operand's own type decides its order, also where the other has another width. The sources
// for e2m1 are AMD's rocjitsu emulator and the register maps in Composable Kernel's MFMA tests.
int k_of(const MatrixInstruction& instruction, Element element, int group, int j, int count) {
  if (element == Element::e2m1) return count * group + j;
  switch (instruction.layout) {
    case Layout::scaled_mfma:
      return 16 * group + j % 16 + instruction.depth / 2 * (j / 16);
    case Layout::wmma_rdna3:
      return j;
    default:
      return count * group + j;
  }
}

int result_row(Layout layout, int group, int r) {
  if (layout == Layout::wmma_rdna3) return 2 * r + group;
  return layout == Layout::wmma_rdna4 ? 8 * group + r : 4 * group + r % 4 + 8 * (r / 4);
}

// gfx11 adds two products at a time to the accumulator, on a grid of 24 bits below the largest. A
// term whose sign opposes the accumulator's is negated by flipping its bits, and so is one unit too
// large. The source is issue 12056 of ROCm/rocm-systems.
float add_as_gfx11(float acc, float x, float y) {
  const float largest = std::max({std::abs(acc), std::abs(x), std::abs(y)});
  const auto opposes = [&](float term) {
    return term != 0 && std::signbit(term) != std::signbit(acc);
  };
  const double sum = double(acc) + x + y;
  const int excess = opposes(x) + opposes(y);
  if (excess == 0 || !std::isfinite(sum)) return sum;
  return sum - std::copysign(std::ldexp(excess, std::ilogb(largest) - 24), acc);
}

bool wmma_is_exact = false;

}  // namespace

// Tests of a kernel's logic demand equality on signed integers, which needs an exact adder.
extern "C" __attribute__((visibility("default"))) void simulator_make_wmma_exact(bool exact) {
  wmma_is_exact = exact;
}

float value_of(uint32_t code, Element element) {
  if (element == Element::bf16) return std::bit_cast<float>(code << 16);
  return element == Element::fp16 ? tables.fp16[code] : tables.fp8[int(element)][code];
}

uint32_t code_of(float value, Element element, const uint32_t* random) {
  const int count = is_fnuz(element) ? 128 : element == Element::e5m2 ? 124 : 127;
  const uint32_t sign = std::signbit(value) << 7;
  if (std::isnan(value)) return is_fnuz(element) ? 128 : sign | 127;
  const float* values = tables.fp8[int(element)];
  const float magnitude = std::abs(value);
  int code = std::upper_bound(values, values + count, magnitude) - values - 1;
  const double gap =
      code + 1 < count ? values[code + 1] - values[code] : values[code] - values[code - 1];
  const double fraction = (double(magnitude) - values[code]) / gap;
  code +=
      random ? fraction + *random * 0x1p-32 >= 1 : fraction > 0.5 || (fraction == 0.5 && code % 2);
  return is_fnuz(element) && (code == 0 || code == count) ? code : sign | code;
}

template <int kTile>
static void multiply_tiles(void* const* data) {
  const auto lane = [&](int l) -> const MatrixLane& { return *static_cast<MatrixLane*>(data[l]); };
  const MatrixInstruction& instruction = lane(0).instruction;
  const int depth = instruction.depth;
  const bool repeats = instruction.layout == Layout::wmma_rdna3;
  const bool is_integer = instruction.a == Element::int8;
  const int count = repeats ? depth : kTile * depth / kWave;

  float a[128][kTile], b[128][kTile];
  for (int l = 0; l < kWave; ++l) {
    const int bytes = is_integer ? 16 : 32;
    if (repeats && (std::memcmp(lane(l).a, lane(l % 16).a, bytes) ||
                    std::memcmp(lane(l).b, lane(l % 16).b, bytes))) {
      fault("the halves of a wave give WMMA different operands");
    }
    for (int j = 0; j < count; ++j) {
      const auto k = [&](Element element) {
        return k_of(instruction, element, l / kTile, j, count);
      };
      a[k(instruction.a)][l % kTile] = operand(lane(l).a, j, instruction.a);
      b[k(instruction.b)][l % kTile] = operand(lane(l).b, j, instruction.b);
    }
  }

  if (repeats && !is_integer && !wmma_is_exact) {
    for (int i = 0; i < kTile * kTile; ++i) {
      const int l = i % kWave, r = i / kWave, row = result_row(instruction.layout, l / kTile, r);
      float& acc = lane(l).acc[r];
      for (int k = 0; k < depth; k += 2)
        acc = add_as_gfx11(acc, a[k][row] * b[k][l % kTile], a[k + 1][row] * b[k + 1][l % kTile]);
    }
    return;
  }

  const auto e8m0 = [](int code) { return tables.e8m0[code & 255]; };
  float product[kTile][kTile] = {};
  for (int first = 0; first < depth; first += 32) {
    double of_b[kTile];
    for (int column = 0; column < kTile; ++column)
      of_b[column] = e8m0(lane(first / 32 * kTile + column).scale_b);
    for (int row = 0; row < kTile; ++row) {
      float block[kTile] = {};
      for (int k = first; k < std::min(first + 32, depth); ++k) {
        for (int column = 0; column < kTile; ++column) block[column] += a[k][row] * b[k][column];
      }
      const double of_a = e8m0(lane(first / 32 * kTile + row).scale_a);
      for (int column = 0; column < kTile; ++column)
        product[row][column] += block[column] * of_a * of_b[column];
    }
  }
  for (int l = 0; l < kWave; ++l) {
    for (int r = 0; r < kTile * kTile / kWave; ++r) {
      // One instruction's sum of int8 products is exact in fp32.
      const float more = product[result_row(instruction.layout, l / kTile, r)][l % kTile];
      float& acc = lane(l).acc[r];
      acc =
          is_integer ? std::bit_cast<float>(std::bit_cast<uint32_t>(acc) + int(more)) : acc + more;
    }
  }
}

void multiply_matrices(void* const* data) {
  if (std::find(data, data + kWave, nullptr) != data + kWave)
    fault("a matrix instruction lacks some lanes");
  const bool is_large = static_cast<MatrixLane*>(data[0])->instruction.tile == 32;
  is_large ? multiply_tiles<32>(data) : multiply_tiles<16>(data);
}

}  // namespace simulator
