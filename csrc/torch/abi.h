// The part of LibTorch's stable C ABI that the binding uses, as of torch 2.11.
//
// The functions are looked up in the running torch. So the build needs no torch at all, and one
// binding serves the CPU, CUDA and ROCm builds of every later release. A test compiles these
// prototypes against torch's own headers.
#pragma once

#include <cstddef>
#include <cstdint>

struct AtenTensorOpaque;
struct DeviceGuardOpaque;
struct StableListOpaque;
struct StringOpaque;
struct TorchLibraryOpaque;

namespace fp8::torch {

using Value = uint64_t;  // A StableIValue.
using BoxedFunction = void (*)(Value* stack, uint64_t arguments, uint64_t results);
constexpr uint64_t kAbiVersion = uint64_t(2) << 56 | uint64_t(11) << 48;

// All but the constants return 0 on success.
// clang-format off
#define FP8_TORCH_FUNCTIONS(X) \
  X(aoti_torch__reinterpret_tensor, AtenTensorOpaque*, int64_t, const int64_t*, const int64_t*, int64_t, AtenTensorOpaque**) \
  X(aoti_torch_aten_fill__Scalar, AtenTensorOpaque*, double) \
  X(aoti_torch_copy_, AtenTensorOpaque*, AtenTensorOpaque*, int32_t) \
  X(aoti_torch_create_device_guard, int32_t, DeviceGuardOpaque**) \
  X(aoti_torch_create_tensor_from_blob, void*, int64_t, const int64_t*, const int64_t*, int64_t, int32_t, int32_t, int32_t, AtenTensorOpaque**) \
  X(aoti_torch_delete_device_guard, DeviceGuardOpaque*) \
  X(aoti_torch_delete_tensor_object, AtenTensorOpaque*) \
  X(aoti_torch_device_type_cpu) \
  X(aoti_torch_device_type_cuda) \
  X(aoti_torch_device_type_meta) \
  X(aoti_torch_dtype_bfloat16) \
  X(aoti_torch_dtype_float16) \
  X(aoti_torch_dtype_float32) \
  X(aoti_torch_dtype_float64) \
  X(aoti_torch_dtype_float8_e4m3fn) \
  X(aoti_torch_dtype_float8_e4m3fnuz) \
  X(aoti_torch_dtype_float8_e5m2) \
  X(aoti_torch_dtype_float8_e5m2fnuz) \
  X(aoti_torch_dtype_bool) \
  X(aoti_torch_dtype_int8) \
  X(aoti_torch_dtype_int16) \
  X(aoti_torch_dtype_int32) \
  X(aoti_torch_dtype_int64) \
  X(aoti_torch_dtype_uint8) \
  X(aoti_torch_empty_strided, int64_t, const int64_t*, const int64_t*, int32_t, int32_t, int32_t, AtenTensorOpaque**) \
  X(aoti_torch_get_device_index, AtenTensorOpaque*, int32_t*) \
  X(aoti_torch_get_device_type, AtenTensorOpaque*, int32_t*) \
  X(aoti_torch_get_dim, AtenTensorOpaque*, int64_t*) \
  X(aoti_torch_get_dtype, AtenTensorOpaque*, int32_t*) \
  X(aoti_torch_get_sizes, AtenTensorOpaque*, int64_t**) \
  X(aoti_torch_get_strides, AtenTensorOpaque*, int64_t**) \
  X(aoti_torch_library_def, TorchLibraryOpaque*, const char*) \
  X(aoti_torch_library_init_def, const char*, const char*, uint32_t, TorchLibraryOpaque**) \
  X(aoti_torch_library_init_impl, const char*, const char*, const char*, uint32_t, TorchLibraryOpaque**) \
  X(torch_call_dispatcher, const char*, const char*, Value*, uint64_t) \
  X(torch_delete_list, StableListOpaque*) \
  X(torch_delete_string, StringOpaque*) \
  X(torch_dtype_float4_e2m1fn_x2) \
  X(torch_dtype_float8_e8m0fnu) \
  X(torch_get_const_data_ptr, AtenTensorOpaque*, const void**) \
  X(torch_get_mutable_data_ptr, AtenTensorOpaque*, void**) \
  X(torch_get_num_threads, uint32_t*) \
  X(torch_library_impl, TorchLibraryOpaque*, const char*, BoxedFunction, uint64_t) \
  X(torch_list_get_item, StableListOpaque*, size_t, Value*) \
  X(torch_list_push_back, StableListOpaque*, Value) \
  X(torch_list_size, StableListOpaque*, size_t*) \
  X(torch_new_list_reserve_size, size_t, StableListOpaque**) \
  X(torch_parallel_for, int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*) \
  X(torch_string_c_str, StringOpaque*, const char**)

// These are in libtorch_cuda.so or libtorch_hip.so, under the same names.
#define FP8_TORCH_GPU_FUNCTIONS(X) \
  X(aoti_torch_get_current_cuda_stream, int32_t, void**)
// clang-format on

#define FP8_DECLARE(name, ...) inline int32_t (*name)(__VA_ARGS__);
FP8_TORCH_FUNCTIONS(FP8_DECLARE)
FP8_TORCH_GPU_FUNCTIONS(FP8_DECLARE)
#undef FP8_DECLARE

// Each takes the name of a library that torch has loaded.
void find_functions(const char* library);
void find_gpu_functions(const char* library);

}  // namespace fp8::torch
