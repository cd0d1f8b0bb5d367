#include "simulator/builtins.h"

#include <string_view>

namespace simulator {

uint32_t shuffle(uint32_t value, int lane) {
  struct Exchange {
    uint32_t sent;
    int from;
    uint32_t received;
  } own = {value, lane % kWave};
  wave_operation(
      [](void* const* lanes) {
        for (int l = 0; l < kWave; ++l) {
          auto* to = static_cast<Exchange*>(lanes[l]);
          if (to && !lanes[to->from]) fault("a shuffle reads a lane that has left");
          if (to) to->received = static_cast<Exchange*>(lanes[to->from])->sent;
        }
      },
      &own);
  return own.received;
}

uint64_t ballot(bool condition) {
  uint64_t own = condition;
  wave_operation(
      [](void* const* lanes) {
        uint64_t all = 0;
        for (int l = 0; l < kWave; ++l)
          all |= lanes[l] ? *static_cast<uint64_t*>(lanes[l]) << l : 0;
        for (int l = 0; l < kWave; ++l) {
          if (lanes[l]) *static_cast<uint64_t*>(lanes[l]) = all;
        }
      },
      &own);
  return own;
}

int read_first_lane(int value) {
  if (int(shuffle(value, 0)) != value)
    fault("a value that is taken as uniform differs between lanes");
  return value;
}

void wave_barrier() {
  int present;
  wave_operation([](void* const*) { pass_wave_barrier(); }, &present);
}

uint32_t permute(uint32_t high, uint32_t low, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) {
    const uint32_t pick = selector >> 8 * i & 255;
    if (pick > 7) fault("only v_perm_b32's plain byte selectors are modelled");
    result = with_byte(result, i, (uint64_t(high) << 32 | low) >> 8 * pick & 255);
  }
  return result;
}

uint32_t pack_fp16_toward_zero(float x, float y) {
  const auto narrow = [](float value) {
    const uint16_t nearest = std::bit_cast<uint16_t>(_Float16(value));
    return uint32_t(nearest - (std::abs(value_of(nearest, Element::fp16)) > std::abs(value)));
  };
  return narrow(x) | narrow(y) << 16;
}

uint32_t round_to_bf16(float x, float y) {
  const auto narrow = [](float value) {
    const double step = std::ldexp(1, std::max(std::ilogb(value), -126) - 7);
    if (std::isfinite(value)) value = std::nearbyint(value / step) * step;
    return std::bit_cast<uint32_t>(std::isnan(value) ? NAN : value) >> 16;
  };
  return narrow(x) | narrow(y) << 16;
}

}  // namespace simulator

#undef SIMULATOR_MATRIX
#undef SIMULATOR_SCALED_MATRIX
#define SIMULATOR_MATRIX(builtin, layout, ...) \
  if (name == "__builtin_amdgcn_" #builtin) instruction = {Layout::layout, __VA_ARGS__};
#define SIMULATOR_SCALED_MATRIX(tile, depth)                                                    \
  SIMULATOR_MATRIX(mfma_scale_f32_##tile##x##tile##x##depth##_f8f6f4, scaled_mfma, tile, depth, \
                   Element(formats[0]), Element(formats[1]))

// Runs one matrix builtin on given registers, lane after lane in each array.
extern "C" __attribute__((visibility("default"))) bool simulator_multiply(
    const char* builtin, const char* a, const char* b, int lane_bytes, float* acc,
    const int* formats, const int* scale_a, const int* scale_b) {
  using namespace simulator;
  using enum Element;
  const std::string_view name = builtin;
  MatrixInstruction instruction = {};
  SIMULATOR_INSTRUCTIONS
  if (!instruction.tile) return false;
  MatrixLane lanes[kWave];
  void* data[kWave];
  for (int l = 0; l < kWave; ++l) {
    lanes[l] = {instruction,        a + l * lane_bytes,
                b + l * lane_bytes, acc + l * instruction.tile * instruction.tile / kWave,
                scale_a[l],         scale_b[l]};
    data[l] = lanes + l;
  }
  multiply_matrices(data);
  return true;
}
