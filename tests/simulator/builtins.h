// The AMD compiler's builtins, as functions on the simulated machine.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <type_traits>

#include "simulator/instructions.h"
#include "simulator/machine.h"
#include "simulator/memory.h"

#define __bf16 uint16_t

namespace simulator {

uint32_t shuffle(uint32_t value, int lane);
uint64_t ballot(bool condition);
int read_first_lane(int value);
void wave_barrier();
uint32_t permute(uint32_t high, uint32_t low, uint32_t selector);
uint32_t pack_fp16_toward_zero(float x, float y);
uint32_t round_to_bf16(float x, float y);

// The transcendental instructions have no subnormals.
inline float flushed(float x) { return std::abs(x) < 0x1p-126f ? std::copysign(0.f, x) : x; }

template <class A, class B, class Acc>
Acc multiply(MatrixInstruction instruction, A a, B b, Acc acc, int scale_a = 127,
             int scale_b = 127) {
  MatrixLane lane = {instruction, &a, &b, reinterpret_cast<float*>(&acc), scale_a, scale_b};
  wave_operation(multiply_matrices, &lane);
  return acc;
}

// gfx950 reads a scale that is a constant from bits 30 to 23, and a constant 0 means no scale.
// Scales that were loaded are unsigned, so a plain literal does not compile.
inline int scale_code(uint32_t in_register) { return in_register; }
int scale_code(int) = delete;
template <int kConstant>
int scale_code(std::integral_constant<int, kConstant>) {
  return kConstant == 0 ? 127 : kConstant >> 23 & 255;
}

// The scaled instructions' formats. The two of 6 bits are not modelled.
inline Element element_of(int format) {
  if (format != 0 && format != 1 && format != 4) fault("only FP8 and FP4 formats are modelled");
  return format == 4 ? Element::e2m1 : format == 1 ? Element::e5m2 : Element::e4m3fn;
}

template <class Halves>
Halves add_saturating(Halves x, Halves y, int sign) {
  using Limits = std::numeric_limits<std::remove_reference_t<decltype(x[0])>>;
  for (int i = 0; i < 2; ++i)
    x[i] = std::clamp<int>(x[i] + sign * y[i], Limits::min(), Limits::max());
  return x;
}

inline int dot_of_bytes(uint32_t x, uint32_t y, int sum) {
  for (int i = 0; i < 32; i += 8) sum += int8_t(x >> i) * int8_t(y >> i);
  return sum;
}

// Integer WMMA takes each operand's signedness before it, and then whether to saturate.
template <class A, class Acc>
Acc multiply_signed(Layout layout, bool a_is_signed, A a, bool b_is_signed, A b, Acc acc,
                    bool saturates) {
  if (!a_is_signed || !b_is_signed || saturates) fault("only signed, wrapping WMMA is modelled");
  return multiply({layout, 16, 16, Element::int8, Element::int8}, a, b, acc);
}

struct Pair {
  float x, y;
};

inline Pair unpack(uint32_t codes, bool high, Element element) {
  return {value_of(codes >> 16 * high & 255, element),
          value_of(codes >> 16 * high >> 8 & 255, element)};
}

inline uint32_t with_byte(uint32_t word, int index, uint32_t byte) {
  return (word & ~(255u << 8 * index)) | byte << 8 * index;
}

inline uint32_t pack(float x, float y, uint32_t old, bool high, Element element) {
  return with_byte(with_byte(old, 2 * high, code_of(x, element)), 2 * high + 1,
                   code_of(y, element));
}

inline uint32_t pack_stochastic(float x, uint32_t random, uint32_t old, int byte, Element element) {
  return with_byte(old, byte, code_of(x, element, &random));
}

}  // namespace simulator

// clang-format off
#define __shfl_xor(value, mask) simulator::shuffle(value, simulator::thread_index() ^ (mask))
#define __builtin_amdgcn_ds_bpermute(address, value) simulator::shuffle(value, (address) / 4)
#define __ballot(condition) simulator::ballot(condition)
#define __popcll(bits) std::popcount(uint64_t(bits))
#define __builtin_nontemporal_load(...) (*(__VA_ARGS__))
#define __builtin_elementwise_add_sat(...) simulator::add_saturating(__VA_ARGS__, 1)
#define __builtin_elementwise_sub_sat(...) simulator::add_saturating(__VA_ARGS__, -1)
#define __builtin_amdgcn_kernarg_segment_ptr() simulator::kernel_arguments()
#define __builtin_amdgcn_s_barrier() simulator::block_barrier()
#define __builtin_amdgcn_wave_barrier() simulator::wave_barrier()
#define __builtin_amdgcn_readfirstlane(value) simulator::read_first_lane(value)
#define __builtin_amdgcn_fence(...)
#define __builtin_amdgcn_sched_barrier(...)
#define __builtin_amdgcn_sched_group_barrier(...)
#define __builtin_amdgcn_s_setprio(...)
#define __builtin_amdgcn_perm(...) simulator::permute(__VA_ARGS__)
#define __builtin_amdgcn_sdot4(x, y, sum, saturates) simulator::dot_of_bytes(x, y, sum)
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(...) simulator::multiply_signed(simulator::Layout::wmma_rdna3, __VA_ARGS__)
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(...) simulator::multiply_signed(simulator::Layout::wmma_rdna4, __VA_ARGS__)
#define __builtin_amdgcn_fmed3f(x, high, low) std::fmin(std::fmax(x, low), high)
#define __builtin_amdgcn_exp2f(x) simulator::flushed(std::exp2(x))
#define __builtin_amdgcn_rcpf(x) simulator::flushed(1 / simulator::flushed(x))
#define __builtin_convertvector(pair, to_bf16) simulator::round_to_bf16(pair[0], pair[1])
#define __builtin_amdgcn_cvt_pkrtz(x, y) simulator::pack_fp16_toward_zero(x, y)
#define __builtin_amdgcn_cvt_pk_f32_fp8(...) simulator::unpack(__VA_ARGS__, simulator::kfp8)
#define __builtin_amdgcn_cvt_pk_f32_bf8(...) simulator::unpack(__VA_ARGS__, simulator::kbf8)
#define __builtin_amdgcn_cvt_pk_fp8_f32(...) simulator::pack(__VA_ARGS__, simulator::kfp8)
#define __builtin_amdgcn_cvt_pk_bf8_f32(...) simulator::pack(__VA_ARGS__, simulator::kbf8)
#define __builtin_amdgcn_cvt_sr_fp8_f32(...) simulator::pack_stochastic(__VA_ARGS__, simulator::kfp8)
#define __builtin_amdgcn_cvt_sr_bf8_f32(...) simulator::pack_stochastic(__VA_ARGS__, simulator::kbf8)

// vmcnt is in bits 0-3 and 14-15. Only a count of 0 is modelled.
#define __builtin_amdgcn_s_waitcnt(counts) ((counts) & 0xc00f ? void() : simulator::finish_copies())
#define __builtin_amdgcn_make_buffer_rsrc(base, ...) (base)
#define __builtin_amdgcn_raw_ptr_buffer_load_lds(base, lds, bytes, lane_offset, offset, ...) \
  simulator::start_copy(static_cast<char*>(lds) + simulator::thread_index() % 64 * bytes, base + lane_offset + offset, bytes)

#define SIMULATOR_MATRIX(name, layout, tile, depth, a_element, b_element) \
  template <class A, class Acc> \
  Acc __builtin_amdgcn_##name(A a, A b, Acc acc, int = 0, int = 0, int = 0) { \
    using namespace simulator; \
    using enum Element; \
    static_assert(sizeof(Acc) * kWave == tile * tile * sizeof(float)); \
    return multiply({Layout::layout, tile, depth, a_element, b_element}, a, b, acc); \
  }
#define SIMULATOR_FP8_MATRIX(prefix, suffix, ...) \
  SIMULATOR_MATRIX(prefix##fp8_fp8##suffix, __VA_ARGS__, kfp8, kfp8) \
  SIMULATOR_MATRIX(prefix##fp8_bf8##suffix, __VA_ARGS__, kfp8, kbf8) \
  SIMULATOR_MATRIX(prefix##bf8_fp8##suffix, __VA_ARGS__, kbf8, kfp8) \
  SIMULATOR_MATRIX(prefix##bf8_bf8##suffix, __VA_ARGS__, kbf8, kbf8)
// g++ mangles no name that starts with __builtin, so a second instance must leave no symbol.
#define SIMULATOR_SCALED_MATRIX(tile, depth) \
  template <class A, class Acc, class Scale> \
  [[gnu::__always_inline__]] inline Acc __builtin_amdgcn_mfma_scale_f32_##tile##x##tile##x##depth##_f8f6f4(A a, A b, Acc acc, int a_format, int b_format, int, Scale scale_a, int, Scale scale_b) { \
    using namespace simulator; \
    return multiply({Layout::scaled_mfma, tile, depth, element_of(a_format), element_of(b_format)}, a, b, acc, scale_code(scale_a), scale_code(scale_b)); \
  }

// Every matrix instruction that is modelled.
#define SIMULATOR_INSTRUCTIONS \
  SIMULATOR_MATRIX(mfma_f32_16x16x8bf16, mfma, 16, 8, bf16, bf16) \
  SIMULATOR_MATRIX(mfma_f32_16x16x16f16, mfma, 16, 16, fp16, fp16) \
  SIMULATOR_MATRIX(mfma_f32_16x16x16bf16_1k, mfma, 16, 16, bf16, bf16) \
  SIMULATOR_MATRIX(mfma_f32_32x32x8f16, mfma, 32, 8, fp16, fp16) \
  SIMULATOR_MATRIX(mfma_f32_32x32x8bf16_1k, mfma, 32, 8, bf16, bf16) \
  SIMULATOR_MATRIX(mfma_f32_16x16x32_f16, mfma, 16, 32, fp16, fp16) \
  SIMULATOR_MATRIX(mfma_f32_16x16x32_bf16, mfma, 16, 32, bf16, bf16) \
  SIMULATOR_MATRIX(mfma_i32_16x16x16i8, mfma, 16, 16, int8, int8) \
  SIMULATOR_MATRIX(mfma_i32_16x16x32_i8, mfma, 16, 32, int8, int8) \
  SIMULATOR_MATRIX(mfma_i32_16x16x64_i8, mfma, 16, 64, int8, int8) \
  SIMULATOR_FP8_MATRIX(mfma_f32_16x16x32_, , mfma, 16, 32) \
  SIMULATOR_FP8_MATRIX(mfma_f32_32x32x16_, , mfma, 32, 16) \
  SIMULATOR_SCALED_MATRIX(16, 128) \
  SIMULATOR_SCALED_MATRIX(32, 64) \
  SIMULATOR_MATRIX(wmma_f32_16x16x16_f16_w32, wmma_rdna3, 16, 16, fp16, fp16) \
  SIMULATOR_MATRIX(wmma_f32_16x16x16_bf16_w32, wmma_rdna3, 16, 16, bf16, bf16) \
  SIMULATOR_MATRIX(wmma_f32_16x16x16_f16_w32_gfx12, wmma_rdna4, 16, 16, fp16, fp16) \
  SIMULATOR_MATRIX(wmma_f32_16x16x16_bf16_w32_gfx12, wmma_rdna4, 16, 16, bf16, bf16) \
  SIMULATOR_FP8_MATRIX(wmma_f32_16x16x16_, _w32_gfx12, wmma_rdna4, 16, 16)
SIMULATOR_INSTRUCTIONS
// clang-format on
