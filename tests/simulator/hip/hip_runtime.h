// Stands in for HIP's header, so that the AMD kernels' own source compiles for the host.
#pragma once

#include <cmath>

#include "simulator/builtins.h"

#define __device__
#define __global__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)

#define threadIdx (simulator::Index{simulator::thread_index()})
#define blockIdx (simulator::Index{simulator::block_index()})
#define gridDim (simulator::Index{simulator::block_count()})

struct dim3 {
  explicit dim3(uint32_t x) : x(x) {}
  uint32_t x;
};

using hipStream_t = void*;
using hipError_t = const char*;
constexpr hipError_t hipSuccess = nullptr;
inline hipError_t hipGetLastError() { return hipSuccess; }
inline const char* hipGetErrorString(hipError_t error) { return error; }

enum hipStreamCaptureStatus { hipStreamCaptureStatusNone };
inline hipError_t hipStreamIsCapturing(hipStream_t, hipStreamCaptureStatus* status) {
  *status = hipStreamCaptureStatusNone;
  return hipSuccess;
}

struct hipDeviceProp_t {
  char gcnArchName[256];
  int multiProcessorCount;
};
hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int index);

// A kernel reads its arguments in place, so the copy that its signature asks for can be anything.
inline hipError_t hipLaunchKernel(const void* kernel, dim3 blocks, dim3 threads, void** arguments,
                                  size_t shared_bytes, hipStream_t) {
  return simulator::launch(kernel, blocks.x, threads.x, arguments[0], shared_bytes);
}
