// The CUDA half of platform.h.
#pragma once

#include <atomic>

namespace fp8 {

FP8_DEVICE void barrier() { __syncthreads(); }
FP8_DEVICE void wave_barrier() { __syncwarp(); }
FP8_DEVICE uint32_t shuffle(uint32_t value, int lane) { return __shfl_sync(~0u, value, lane); }
FP8_DEVICE uint32_t shuffle_xor(uint32_t value, int mask) {
  return __shfl_xor_sync(~0u, value, mask);
}
FP8_DEVICE uint64_t ballot(bool condition) { return __ballot_sync(~0u, condition); }
FP8_DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

FP8_DEVICE uint32_t opaque(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Instructions read kernel arguments from the constant cache.
template <class... Fields>
FP8_DEVICE void preload(Fields...) {}

constexpr bool kPredicatesLoads = true;

FP8_DEVICE uint32_t kept_narrow(uint32_t offset) { return opaque(offset); }

// The compiler moves no instruction across this. PTX has no way to say so, but ptxas treats a
// profiler's event, which costs one cycle, in that way.
FP8_DEVICE void scheduling_barrier() { asm volatile("pmevent 0;" ::: "memory"); }

FP8_DEVICE Vec128 load128(const void* address) {
  const uint4 words = *static_cast<const uint4*>(address);
  return {{words.x, words.y, words.z, words.w}};
}

// What is read once should be the first to leave L2. Otherwise a layer's weights push out the code
// of every kernel in the model, and each starts by fetching it from memory.
FP8_DEVICE uint64_t eviction_policy(bool is_read_once) {
  uint64_t first, unchanged;  // A plain load's policy is the second, and not evict_normal.
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_unchanged.b64 %0;" : "=l"(unchanged));
  return is_read_once ? first : unchanged;
}

FP8_DEVICE Vec128 load128_nontemporal(const void* address) {
  Vec128 vec;
  asm volatile(
      "ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
      : "=r"(vec.word[0]), "=r"(vec.word[1]), "=r"(vec.word[2]), "=r"(vec.word[3])
      : "l"(address), "l"(eviction_policy(true)));
  return vec;
}

FP8_DEVICE Vec128 load128_shared(const void* address) { return load128(address); }

FP8_DEVICE Vec64 load64(const void* address) {
  const uint2 words = *static_cast<const uint2*>(address);
  return {{words.x, words.y}};
}

FP8_DEVICE void store64(void* address, Vec64 vec) {
  *static_cast<uint2*>(address) = {vec.word[0], vec.word[1]};
}

FP8_DEVICE void store128(void* address, Vec128 vec) {
  *static_cast<uint4*>(address) = {vec.word[0], vec.word[1], vec.word[2], vec.word[3]};
}

template <uint32_t kSelector>
FP8_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high) {
  return __byte_perm(low, high, kSelector);
}

FP8_DEVICE uint32_t look_up_bytes(Vec64 table, uint32_t in_nibbles, uint32_t) {
  return __byte_perm(table.word[0], table.word[1], in_nibbles & 0x7777);
}

FP8_DEVICE Float2 unpack_fp16(uint32_t pair) {
  Float2 values;
  asm("{.reg .f16 x, y; mov.b32 {x, y}, %2; cvt.f32.f16 %0, x; cvt.f32.f16 %1, y;}"
      : "=f"(values.x), "=f"(values.y)
      : "r"(pair));
  return values;
}

FP8_DEVICE uint32_t pack_fp16(float x, float y) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(x), "f"(y));
  return pair;
}

FP8_DEVICE uint32_t pack_exact_fp16(float x, float y) { return pack_fp16(x, y); }

FP8_DEVICE uint32_t pack_bf16(float x, float y) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(x), "f"(y));
  return pair;
}

FP8_DEVICE uint32_t multiply_fp16(uint32_t x, uint32_t y) {
  asm("mul.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  return x;
}

FP8_DEVICE uint32_t max_of_halves(uint32_t x, uint32_t y) { return __vmaxu2(x, y); }

// Raises a running maximum of magnitudes, in which NaN ranks above infinity.
FP8_DEVICE uint32_t max_magnitude(uint32_t amax_bits, float x) {
  float amax;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(amax) : "f"(float_from(amax_bits)), "f"(fabsf(x)));
  return bits_of(amax);
}

FP8_DEVICE float add_unfused(float x, float y) { return __fadd_rn(x, y); }

// One instruction each, for the activations.
struct FastMath {
  static FP8_DEVICE float exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
  static FP8_DEVICE float reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
};

// 1 / x for 2^-100 < x < 2^100. Division's branch for other numbers would keep several of these
// from overlapping.
FP8_DEVICE float rounded_reciprocal(float x) {
  const float estimate = FastMath::reciprocal(x);
  return __fmaf_rn(estimate, __fmaf_rn(-x, estimate, 1), estimate);
}

// Within two units in the last place.
FP8_DEVICE float reciprocal_sqrt(float x) { return rsqrtf(x); }

// From sm_90 on, a kernel may start while the one before it runs. Until this call returns it must
// not read or write global memory, though it may prefetch: L2 is coherent.
constexpr bool kOverlapsLaunches = true;
FP8_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once one thread of every block has called this, the next kernel may start.
FP8_DEVICE void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The address and the size are multiples of 16.
FP8_DEVICE void prefetch_to_cache(const void* address, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

template <class K>
__global__ void __launch_bounds__(K::kThreads, K::kResident)
    entry(const __grid_constant__ typename K::Arguments arguments) {
  K::run(arguments);
}

inline const char* describe(cudaError_t error) {
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

// The null stream cannot be asked while another is captured, so an error counts as yes.
inline bool is_capturing(const Context& context) {
  cudaStreamCaptureStatus status;
  return cudaStreamIsCapturing(cudaStream_t(context.stream), &status) != cudaSuccess ||
         status != cudaStreamCaptureStatusNone;
}

constexpr int kMaxDevices = 64;

template <class K>
const char* launch(const typename K::Arguments& arguments, uint32_t blocks, const Context& context,
                   int threads = K::kThreads, uint32_t cluster = 1) {
  // The PTX version that the kernel was built for. It is 0 until the first launch on a device.
  static std::atomic<int> versions[kMaxDevices];
  std::atomic<int>& version = versions[context.device_index];
  if (version == 0) {
    cudaFuncAttributes built;
    if (auto error = describe(cudaFuncGetAttributes(&built, entry<K>))) return error;
    if (auto error = describe(cudaFuncSetAttribute(
            entry<K>, cudaFuncAttributeMaxDynamicSharedMemorySize, K::kSharedBytes)))
      return error;
    version = built.ptxVersion;
  }

  cudaLaunchAttribute attributes[3];
  unsigned count = 0;
  const auto add = [&](cudaLaunchAttributeID id) -> cudaLaunchAttributeValue& {
    attributes[count].id = id;
    return attributes[count++].val;
  };
  if (version >= 90)
    add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed =
        1;
  if (cluster > 1) add(cudaLaunchAttributeClusterDimension).clusterDim = {cluster, 1, 1};
  if constexpr (requires { K::kCooperates; }) add(cudaLaunchAttributeCooperative).cooperative = 1;
  const cudaLaunchConfig_t config = {.gridDim = dim3(blocks),
                                     .blockDim = dim3(threads),
                                     .dynamicSmemBytes = K::kSharedBytes,
                                     .stream = cudaStream_t(context.stream),
                                     .attrs = attributes,
                                     .numAttrs = count};
  void* pointers[] = {const_cast<typename K::Arguments*>(&arguments)};
  return describe(cudaLaunchKernelExC(&config, reinterpret_cast<void*>(entry<K>), pointers));
}

}  // namespace fp8
