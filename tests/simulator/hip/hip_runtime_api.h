// Stands in for HIP's memory functions, so that the conformance program can drive the simulator,
// whose device memory is the host's.
#pragma once

#include <cstdlib>
#include <cstring>

enum hipError_t { hipSuccess, hipErrorOutOfMemory };
enum hipMemcpyKind { hipMemcpyHostToDevice, hipMemcpyDeviceToHost };

inline const char* hipGetErrorString(hipError_t) { return "out of memory"; }

inline hipError_t hipMalloc(void** address, size_t bytes) {
  return (*address = malloc(bytes)) ? hipSuccess : hipErrorOutOfMemory;
}

inline hipError_t hipFree(void* address) { return free(address), hipSuccess; }

inline hipError_t hipMemcpy(void* to, const void* from, size_t bytes, hipMemcpyKind) {
  return memcpy(to, from, bytes), hipSuccess;
}
