// The interface of a kernel library: one exported function that fills in plain structs.
// Functions that can fail return a message, or null. None throws or waits for the device.
#pragma once

#include "core/attention.h"
#include "core/conversion.h"
#include "core/dequantize.h"
#include "core/features.h"
#include "core/routing.h"

namespace fp8 {

// Which operand's tile two neighbouring blocks load together.
enum class Multicast : uint8_t { none, a, b };

constexpr int kMaxSplit = 64;

// The choices that the tuner makes for a problem.
struct Config {
  int kernel = 0;  // An index into Device::kernels.
  int split_k = 1;
  int tile_order = 8;  // Tiles are visited in bands of this many along M.
  Multicast multicast = Multicast::none;
};

using ParallelBody = void (*)(int64_t begin, int64_t end, void* context);

// Where a call runs.
struct Context {
  int device_index = 0;
  int compute_units = 1;  // On the CPU, threads.
  void* stream = nullptr;
  void* workspace = nullptr;
  int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, ParallelBody, void*) = nullptr;
};

// Round figures for the cost model. They rank kernels and are never reported as timings.
struct Rates {
  float cycles_per_us;
  float memory_bytes_per_us;
  float cache_bytes_per_cycle;  // From L2, for one compute unit.
};

constexpr int kMaxListLength = 32;

struct Kernel {
  char name[80];
  // Names the order of a sum. Two kernels that have the same give the same bits, without split-K or
  // if both split K at the same places in a cluster.
  char summation[64];
  const char* symbol;  // The mangled type of a GPU kernel, which finds it in a disassembly.
  int tile_m, tile_n, tile_k;
  int threads;
  int shared_bytes;
  int resident_blocks;   // On one compute unit.
  float macs_per_cycle;  // Of one compute unit, in this kernel's main loop.
  Capabilities capabilities;
  bool splits_in_cluster;  // Split-K then needs no workspace, so it works for any M.

  // The functions see only problems that the capabilities admit. This one checks sizes and strides.
  bool (*supports)(const Kernel&, const Problem&, const Config&);
  float (*estimate_us)(const Kernel&, const Problem&, const Config&, const Rates&, int units);
  size_t (*workspace_bytes)(const Kernel&, const Problem&, const Config&, int units);
  // For problems without and with Feature::list.
  const char* (*launch)(const Kernel&, const Problem&, const Config&, const Context&);
  const char* (*launch_list)(const Kernel&, const Problem*, int count, const Context&);
};

// Such kernels take an operand as it lies, where others need it packed.
inline bool reads_row_major_b(const Kernel& kernel) {
  const Features required = kernel.capabilities.required;
  return required.has(Feature::row_major_b) || required.has(Feature::transposed_b);
}
inline bool reads_column_major_a(const Kernel& kernel) {
  return kernel.capabilities.required.has(Feature::transposed_a);
}

inline bool gathers_a(const Kernel& kernel) {
  return kernel.capabilities.supported.has(Feature::gathered_a);
}

// Packing widens a 4-bit a for a kernel that does not take it.
inline Type type_of_a_for(const Kernel& kernel, Type a) {
  return a == Type::e2m1 && !kernel.capabilities.a.has(a) ? Type::e4m3fn : a;
}

struct Device {
  char target[32];    // Names the tuning file: gfx942, sm_90, avx2.
  int compute_units;  // 0 for the CPU, where the thread count decides.
  Type native_type;
  Rates rates;
  const Kernel* kernels;
  int kernel_count;

  const char* (*cast)(const Cast&, const Context&);
  const char* (*quantize)(const Quantize&, const Context&);
  const char* (*norm_quantize)(const NormQuantize&, const Context&);
  const char* (*dequantize)(const Dequantize&, const Context&);
  const char* (*route)(const Routing&, const Context&);
  const char* (*combine)(const Combine&, const Context&);
  AttentionPlan (*plan_attention)(const Attention&, int units);
  const char* (*attend)(const Attention&, const Context&);
  const char* (*append)(const CacheAppend&, const Context&);
  const char* (*pool)(const Pool&, const Context&);
  const char* (*depthwise)(const Depthwise&, const Context&);
  // If not null, kernels need operands with 16-byte aligned rows, a K that is a multiple of kKPack
  // and, for blocks of 128 or int4, 32-bit scales. Groups along K need their gaps. This function
  // makes them so.
  const char* (*pack)(const Pack&, const Context&);
  // Whether the context's stream is being captured in a graph. Null on the CPU.
  bool (*is_capturing)(const Context&);
};

// What fp8_open_device returns, with `target` filled in, for a card that the build left out.
constexpr const char* kNotBuilt = "this build has no kernels for it";

}  // namespace fp8

// Describes the device with this index or, if `target` is not null, any card of that kind.
extern "C" __attribute__((visibility("default"))) const char* fp8_open_device(int index,
                                                                              const char* target,
                                                                              fp8::Device* device);
