// The HIP half of platform.h.
#pragma once

namespace fp8 {

// The compiler's own vector types, which its builtins take.
template <class T, int kCount>
using Vector __attribute__((vector_size(kCount * sizeof(T)))) = T;

// These order shared memory only. On RDNA a full fence would also wait for the prefetches and
// invalidate the cache. Older compilers have no narrower one.
#if __clang_major__ >= 20
#define FP8_SHARED_FENCE(order) __builtin_amdgcn_fence(order, "workgroup", "local")
#else
#define FP8_SHARED_FENCE(order) __builtin_amdgcn_fence(order, "workgroup")
#endif

// A fence should do this. But LLVM drops a fence's wait at the head of a loop if nothing is in
// flight on the way in, whatever the loop itself leaves in flight. It keeps an explicit wait.
#if defined(__AMDGCN__) && defined(__GFX12__)
__device__ void wait_for_dscnt(uint16_t count) __asm("llvm.amdgcn.s.wait.dscnt");
FP8_DEVICE void wait_for_lds() { wait_for_dscnt(0); }
#elif defined(__GFX11__)
FP8_DEVICE void wait_for_lds() { __builtin_amdgcn_s_waitcnt(0xfc07); }  // lgkmcnt(0)
#else
FP8_DEVICE void wait_for_lds() { __builtin_amdgcn_s_waitcnt(0xc07f); }  // lgkmcnt(0)
#endif

FP8_DEVICE void barrier() {
  FP8_SHARED_FENCE(__ATOMIC_RELEASE);
  wait_for_lds();
  __builtin_amdgcn_s_barrier();
  FP8_SHARED_FENCE(__ATOMIC_ACQUIRE);
  // Or the conversion of a prefetch moves up, and waits for it before the multiplies that hide it.
  __builtin_amdgcn_sched_barrier(0);
}

FP8_DEVICE void wave_barrier() {
  FP8_SHARED_FENCE(__ATOMIC_RELEASE);
  __builtin_amdgcn_wave_barrier();
  FP8_SHARED_FENCE(__ATOMIC_ACQUIRE);
}

FP8_DEVICE uint32_t shuffle(uint32_t value, int lane) {
  return __builtin_amdgcn_ds_bpermute(4 * lane, value);
}
FP8_DEVICE uint32_t shuffle_xor(uint32_t value, int mask) { return __shfl_xor(value, mask); }

// Bit i is lane i's condition.
FP8_DEVICE uint64_t ballot(bool condition) { return __ballot(condition); }

// Tells the compiler that all lanes agree, so that the value can live in a scalar register.
FP8_DEVICE int uniform(int value) { return __builtin_amdgcn_readfirstlane(value); }

// Hides where a value came from. The compiler must then hold the value itself, and can neither
// work it out again nor move what follows from it to an earlier place.
FP8_DEVICE uint32_t opaque(uint32_t value) {
  asm volatile("" : "+v"(value));
  return value;
}

// For an offset that a loop adds to a scalar address. Widened before the loop, it would take two
// registers and an addition. Unlike `opaque`, this leaves the scheduler free.
FP8_DEVICE uint32_t kept_narrow(uint32_t offset) {
  asm("" : "+v"(offset));
  return offset;
}

// Loads these kernel arguments now, together. Left alone, the compiler loads each in the branch
// that first needs it, and every such load is a round trip to memory.
template <class... Fields>
FP8_DEVICE void preload([[maybe_unused]] Fields... fields) {
#ifdef __AMDGCN__
  __builtin_amdgcn_sched_barrier(0);
  ([](auto field) { asm volatile("" ::"s"(field)); }(fields), ...);
#endif
}

// A load that only some lanes make needs a branch round it.
constexpr bool kPredicatesLoads = false;

FP8_DEVICE void scheduling_barrier() { __builtin_amdgcn_sched_barrier(0); }

FP8_DEVICE Vec128 load128(const void* address) {
  return bit_cast<Vec128>(*static_cast<const Vector<uint32_t, 4>*>(address));
}

// Volatile, or the compiler reads half of it a second time for an instruction that takes halves.
FP8_DEVICE Vec128 load128_shared(const void* address) {
  using InLds = const volatile __attribute__((address_space(3))) Vector<uint32_t, 4>;
  const Vector<uint32_t, 4> vector = *(InLds*)address;
  return bit_cast<Vec128>(vector);
}

// For data that is read once.
FP8_DEVICE Vec128 load128_nontemporal(const void* address) {
  return bit_cast<Vec128>(
      __builtin_nontemporal_load(static_cast<const Vector<uint32_t, 4>*>(address)));
}

FP8_DEVICE Vec64 load64(const void* address) {
  return bit_cast<Vec64>(*static_cast<const Vector<uint32_t, 2>*>(address));
}

FP8_DEVICE void store64(void* address, Vec64 vec) {
  *static_cast<Vector<uint32_t, 2>*>(address) = bit_cast<Vector<uint32_t, 2>>(vec);
}

FP8_DEVICE void store128(void* address, Vec128 vec) {
  *static_cast<Vector<uint32_t, 4>*>(address) = bit_cast<Vector<uint32_t, 4>>(vec);
}

// Byte i of the result is byte `selector` nibble i of (high, low).
template <uint32_t kSelector>
FP8_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high) {
  constexpr uint32_t kBytes = (kSelector & 0xf) | (kSelector & 0xf0) << 4 |
                              (kSelector & 0xf00) << 8 | (kSelector & 0xf000) << 12;
  return __builtin_amdgcn_perm(high, low, kBytes);
}

// Four of a table's eight bytes, by the low three bits of four indices. Those are given both ways:
// one in each of the low four nibbles, and one in each byte.
FP8_DEVICE uint32_t look_up_bytes(Vec64 table, uint32_t, uint32_t in_bytes) {
  return __builtin_amdgcn_perm(table.word[1], table.word[0], in_bytes & 0x07070707);
}

FP8_DEVICE Float2 unpack_fp16(uint32_t pair) {
  const auto halves = bit_cast<Vector<_Float16, 2>>(pair);
  return {float(halves[0]), float(halves[1])};
}

FP8_DEVICE uint32_t pack_fp16(float x, float y) {
  return bit_cast<uint32_t>(Vector<_Float16, 2>{_Float16(x), _Float16(y)});
}

// Cheaper than pack_fp16, for values that need no rounding.
FP8_DEVICE uint32_t pack_exact_fp16(float x, float y) {
  return bit_cast<uint32_t>(__builtin_amdgcn_cvt_pkrtz(x, y));
}

// The greater of each half, as unsigned integers.
FP8_DEVICE uint32_t max_of_halves(uint32_t x, uint32_t y) {
  const auto left = bit_cast<Vector<uint16_t, 2>>(x), right = bit_cast<Vector<uint16_t, 2>>(y);
  return bit_cast<uint32_t>(left > right ? left : right);
}

// For results of arithmetic, whose NaNs are quiet and so show in the high half.
FP8_DEVICE uint32_t pack_bf16(float x, float y) {
#ifdef __gfx950__
  using Pair = Vector<__bf16, 2>;
  return bit_cast<uint32_t>(__builtin_convertvector((Vector<float, 2>{x, y}), Pair));
#else
  using Unsigned = Vector<uint16_t, 2>;
  using Signed = Vector<int16_t, 2>;
  const uint32_t high = permute_bytes<0x7632>(bits_of(x), bits_of(y));
  const uint32_t low = permute_bytes<0x5410>(bits_of(x), bits_of(y));
  // This is above 0x8000 where the value rounds up, to nearest with ties to even.
  const auto rest = bit_cast<Unsigned>(low | (high & 0x00010001));
  const Unsigned up = __builtin_elementwise_sub_sat(rest, (Unsigned{1, 1})) >> 15;
  // Saturation keeps the NaN 0x7fff from wrapping round, and the maximum keeps 0xffff.
  const Signed sum = __builtin_elementwise_add_sat(bit_cast<Signed>(high), bit_cast<Signed>(up));
  return max_of_halves(bit_cast<uint32_t>(sum), high);
#endif
}

FP8_DEVICE uint32_t multiply_fp16(uint32_t x, uint32_t y) {
  using Pair = Vector<_Float16, 2>;
  return bit_cast<uint32_t>(bit_cast<Pair>(x) * bit_cast<Pair>(y));
}

// Raises a running maximum of magnitudes, in which NaN ranks above infinity.
FP8_DEVICE uint32_t max_magnitude(uint32_t amax_bits, float x) {
  return greater(amax_bits, bits_of(x) & kMagnitudeMask);
}

// Never fused with a product that gave x, so that every path through an epilogue rounds alike.
FP8_DEVICE float add_unfused(float x, float y) {
#pragma clang fp contract(off)
  return x + y;
}

// One instruction each, for the activations.
struct FastMath {
  static FP8_DEVICE float exp2(float x) { return __builtin_amdgcn_exp2f(x); }
  static FP8_DEVICE float reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
};

FP8_DEVICE float rounded_reciprocal(float x) { return 1 / x; }
FP8_DEVICE float reciprocal_sqrt(float x) { return 1 / sqrtf(x); }

// HIP starts a kernel only when the one before it has ended.
constexpr bool kOverlapsLaunches = false;
FP8_DEVICE void wait_for_previous_kernel() {}
FP8_DEVICE void launch_dependents() {}
FP8_DEVICE void prefetch_to_cache(const void*, int) {}

template <class K>
__global__ void __launch_bounds__(K::kThreads, K::Arch::waves_per_simd(K::kThreads, K::kResident))
    entry(const typename K::Arguments) {
  // Read in place. A copy would load every field on entry, and spill the epilogue's.
  K::run(*(const typename K::Arguments*)__builtin_amdgcn_kernarg_segment_ptr());
}

// The null stream cannot be asked while another is captured, so an error counts as yes.
inline bool is_capturing(const Context& context) {
  hipStreamCaptureStatus status;
  if (hipStreamIsCapturing(hipStream_t(context.stream), &status) == hipSuccess) {
    return status != hipStreamCaptureStatusNone;
  }
  (void)hipGetLastError();
  return true;
}

template <class K>
const char* launch(const typename K::Arguments& arguments, uint32_t blocks, const Context& context,
                   int threads = K::kThreads) {
  static_assert(K::kSharedBytes <= K::Arch::kMaxSharedBytes);
  void* pointers[] = {const_cast<typename K::Arguments*>(&arguments)};
  const hipError_t error =
      hipLaunchKernel(reinterpret_cast<const void*>(&entry<K>), dim3(blocks), dim3(threads),
                      pointers, K::kSharedBytes, hipStream_t(context.stream));
  if (error == hipSuccess) return nullptr;
  (void)hipGetLastError();  // The runtime is torch's, which would report the error again.
  return hipGetErrorString(error);
}

}  // namespace fp8
