// Hopper's asynchronous copies, barriers and clusters. Shared memory is named by 32-bit addresses.
#pragma once

#include <cuda.h>

#include "hip/arch/platform.h"

namespace fp8::hopper {

FP8_DEVICE uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// True in one lane of a converged warp. Unlike a test of the lane, it tells the compiler that
// TMA's instructions have one caller, which saves a loop around each.
FP8_DEVICE bool is_elected() {
  uint32_t elected;
  asm volatile("{.reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one;}"
               : "=r"(elected));
  return elected;
}

// ptxas would read a special register again at each use of what was made from it, which stalls. It
// cannot see through a shuffle.
FP8_DEVICE uint32_t kept_in_register(uint32_t value) { return shuffle_xor(value, 0); }

// The same place in the shared memory of block `rank` of the cluster.
FP8_DEVICE uint32_t in_block(uint32_t address, uint32_t rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Orders no ordinary reads or writes, which would cost a memory fence. Threads that have left the
// kernel are not waited for.
FP8_DEVICE void cluster_barrier() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// For kThreads threads of a block. Number 0 is the whole block's.
constexpr int kConsumerBarrier = 1, kLoaderBarrier = 2, kTurnBarriers = 3;
template <int kNumber, int kThreads>
FP8_DEVICE void named_barrier() {
  asm volatile("bar.sync %0, %1;" ::"n"(kNumber), "n"(kThreads) : "memory");
}

class Mbarrier {
 public:
  FP8_DEVICE uint32_t address() const { return shared_address(&state_); }

  FP8_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }
  static FP8_DEVICE void publish_inits() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  FP8_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  static FP8_DEVICE void arrive_in_cluster(uint32_t address) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address) : "memory");
  }
  FP8_DEVICE void expect(uint32_t bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }
  FP8_DEVICE void arrive_expecting(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }
  // Arrives once this thread's copies have landed.
  FP8_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  // Returns once the phase of this parity has ended. Parity 1 has ended on a new barrier.
  FP8_DEVICE void wait(uint32_t parity) {
    asm volatile(
        "{.reg .pred done; retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "@!done bra retry;}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  FP8_DEVICE bool has_ended(uint32_t parity) {
    uint32_t done;
    asm volatile(
        "{.reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2; selp.u32 %0, "
        "1, 0, done;}"
        : "=r"(done)
        : "r"(address()), "r"(parity)
        : "memory");
    return done;
  }

 private:
  uint64_t state_;
};

// Writes to another block's shared memory, and counts the bytes at a barrier there.
FP8_DEVICE void send128(uint32_t address, float x, float y, float z, float w, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(address),
      "f"(x), "f"(y), "f"(z), "f"(w), "r"(barrier)
      : "memory");
}

// A position in a ring of pipeline stages.
template <int kStages>
struct Ring {
  int stage = 0;
  uint32_t parity = 0;

  FP8_DEVICE void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

FP8_DEVICE void copy32(void* shared, const void* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(shared)), "l"(global)
               : "memory");
}
FP8_DEVICE void copy128(void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)),
               "l"(global)
               : "memory");
}
// Zeros follow the first `bytes`.
FP8_DEVICE void copy128_or_less(void* shared, const void* global, int bytes) {
  asm volatile(
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
      "l"(global), "r"(bytes)
      : "memory");
}
// The same through L1, for bytes that many lanes and blocks want, which would queue at L2.
FP8_DEVICE void copy128_or_less_cached(void* shared, const void* global, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(bytes)
               : "memory");
}
FP8_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A CUtensorMap, with the alignment that the hardware needs. The toolkit's type asks for twice
// that, and 32 problems would then not fit in a kernel's arguments.
struct alignas(64) TensorMap {
  char bytes[sizeof(CUtensorMap)];
};

// Where a box starts in a tensor map.
struct Coordinates {
  int column, row, inner, outer;
};

FP8_DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

FP8_DEVICE void tma_prefetch(const TensorMap& map, Coordinates at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(at.column), "r"(at.row), "r"(at.inner), "r"(at.outer));
}

// Copies an object by TMA, with no tensor map.
template <class T>
FP8_DEVICE void bulk_load(T& shared, const T& global, Mbarrier& landed) {
  static_assert(sizeof(T) % sizeof(Vec128) == 0);
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(&shared)),
      "l"(&global), "n"(sizeof(T)), "r"(landed.address())
      : "memory");
}

// With multicast, a box lands in each block of a mask of cluster ranks, and signals each barrier.
struct Receivers {
  bool is_multicast = false;
  uint16_t ranks = 0;
};

FP8_DEVICE void tma_load(uint32_t shared, const TensorMap& map, Coordinates at, Mbarrier& landed,
                         Receivers receivers, uint64_t policy = eviction_policy(false)) {
#define FP8_TMA_LOAD(multicast, mask)                                                              \
  asm volatile(                                                                                    \
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes" multicast      \
      ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6]" mask ", %8;" ::"r"(shared),             \
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.inner), "r"(at.outer), "r"(landed.address()), \
      "h"(receivers.ranks), "l"(policy)                                                            \
      : "memory")
  if (receivers.is_multicast) {
    FP8_TMA_LOAD(".multicast::cluster", ", %7");
  } else {
    FP8_TMA_LOAD("", "");
  }
#undef FP8_TMA_LOAD
}

// Where the first window of a box starts, in the map of a convolution's images.
struct PixelCoordinates {
  int channel, x, y, z, image;
};

// Each row of the box is the pixel at `tap` of one more window. That counts z, y and x.
FP8_DEVICE void tma_load_im2col(uint32_t shared, const TensorMap& map, PixelCoordinates at,
                                const uint32_t (&tap)[3], Mbarrier& landed, Receivers receivers) {
#define FP8_TMA_LOAD(multicast, mask)                                                             \
  asm volatile(                                                                                   \
      "cp.async.bulk.tensor.5d.shared::cluster.global.im2col.mbarrier::complete_tx::"             \
      "bytes" multicast " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], {%8, %9, %10}" mask             \
      ";" ::"r"(shared),                                                                          \
      "l"(&map), "r"(at.channel), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.image),                 \
      "r"(landed.address()), "h"(uint16_t(tap[2])), "h"(uint16_t(tap[1])), "h"(uint16_t(tap[0])), \
      "h"(receivers.ranks)                                                                        \
      : "memory")
  if (receivers.is_multicast) {
    FP8_TMA_LOAD(".multicast::cluster", ", %11");
  } else {
    FP8_TMA_LOAD("", "");
  }
#undef FP8_TMA_LOAD
}

// Makes the writes to shared memory that this thread has made or waited for visible to TMA and
// wgmma.
FP8_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

FP8_DEVICE void tma_store(const TensorMap& map, Coordinates at, uint32_t shared) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(
          &map),
      "r"(at.column), "r"(at.row), "r"(at.inner), "r"(at.outer), "r"(shared)
      : "memory");
}

// Returns once this thread's stores have read their shared memory.
FP8_DEVICE void wait_for_tma_stores() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Four 8x8 matrices of 16-bit values. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool kTransposed>
FP8_DEVICE void store_matrices(uint32_t address, const Vec128& x) {
#define FP8_STORE_MATRICES(transposed)                                        \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" transposed                     \
               ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),          \
               "r"(x.word[0]), "r"(x.word[1]), "r"(x.word[2]), "r"(x.word[3]) \
               : "memory")
  if constexpr (kTransposed) {
    FP8_STORE_MATRICES(".trans");
  } else {
    FP8_STORE_MATRICES("");
  }
#undef FP8_STORE_MATRICES
}

template <bool kTransposed>
FP8_DEVICE Vec128 load_matrices(uint32_t address) {
  Vec128 x;
#define FP8_LOAD_MATRICES(transposed)                                                           \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" transposed ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(x.word[0]), "=r"(x.word[1]), "=r"(x.word[2]), "=r"(x.word[3])             \
               : "r"(address)                                                                   \
               : "memory")
  if constexpr (kTransposed) {
    FP8_LOAD_MATRICES(".trans");
  } else {
    FP8_LOAD_MATRICES("");
  }
#undef FP8_LOAD_MATRICES
  return x;
}

}  // namespace fp8::hopper
