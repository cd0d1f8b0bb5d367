#include "torch/abi.h"

#include <dlfcn.h>

#include "dispatch/error.h"

namespace fp8::torch {
namespace {

template <class Function>
void find(const char* library, const char* name, Function& function) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  if (!handle) fail("torch_fp8: torch has not loaded ", library);
  function = reinterpret_cast<Function>(dlsym(handle, name));
  if (!function) fail("torch_fp8 needs torch 2.11 or later, and this ", library, " lacks ", name);
}

}  // namespace

#define FP8_FIND(name, ...) find(library, #name, name);
void find_functions(const char* library) { FP8_TORCH_FUNCTIONS(FP8_FIND) }
void find_gpu_functions(const char* library) { FP8_TORCH_GPU_FUNCTIONS(FP8_FIND) }

}  // namespace fp8::torch
