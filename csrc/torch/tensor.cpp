#include "torch/tensor.h"

#include <functional>
#include <numeric>

namespace fp8::torch {
namespace {

// torch does not dispatch on the items of a `Tensor?[]`, so they can be on any device.
constexpr DeviceIndex kMeta = -2, kOtherDevice = -3;

struct KnownDtype {
  int32_t code;
  Type type;
  const char* name;
};

// In the order of Type, and then those that only errors name.
std::span<const KnownDtype> known_dtypes() {
  using enum Type;
  static const KnownDtype kKnown[] = {
      {aoti_torch_dtype_float8_e4m3fn(), e4m3fn, "float8_e4m3fn"},
      {aoti_torch_dtype_float8_e5m2(), e5m2, "float8_e5m2"},
      {aoti_torch_dtype_float8_e4m3fnuz(), e4m3fnuz, "float8_e4m3fnuz"},
      {aoti_torch_dtype_float8_e5m2fnuz(), e5m2fnuz, "float8_e5m2fnuz"},
      {aoti_torch_dtype_int8(), int8, "int8"},
      {aoti_torch_dtype_float16(), fp16, "float16"},
      {aoti_torch_dtype_bfloat16(), bf16, "bfloat16"},
      {aoti_torch_dtype_float32(), fp32, "float32"},
      {torch_dtype_float8_e8m0fnu(), e8m0, "float8_e8m0fnu"},
      {aoti_torch_dtype_int32(), int32, "int32"},
      {aoti_torch_dtype_int64(), int64, "int64"},
      {torch_dtype_float4_e2m1fn_x2(), e2m1, "float4_e2m1fn_x2"},
      {aoti_torch_dtype_uint8(), int4, "uint8"},
      {aoti_torch_dtype_float64(), other, "float64"},
      {aoti_torch_dtype_int16(), other, "int16"},
      {aoti_torch_dtype_bool(), other, "bool"},
  };
  return kKnown;
}

int32_t device_type_of(DeviceIndex device) {
  return device == kCpu ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda();
}

}  // namespace

Dtype Dtype::from_code(int32_t code) {
  for (const KnownDtype& known : known_dtypes()) {
    if (known.code == code) return {code, known.type};
  }
  return {code};
}

Dtype Dtype::of(Type type) { return {known_dtypes()[int(type)].code, type}; }

const char* Dtype::name() const {
  for (const KnownDtype& known : known_dtypes()) {
    if (known.code == code) return known.name;
  }
  return "of an unsupported dtype";
}

Tensor::Tensor(AtenTensorOpaque* owned) : handle_(owned) {
  int64_t dims, *sizes, *strides;
  int32_t dtype, device_type;
  if (aoti_torch_get_dim(owned, &dims) || aoti_torch_get_sizes(owned, &sizes) ||
      aoti_torch_get_strides(owned, &strides) || aoti_torch_get_dtype(owned, &dtype) ||
      aoti_torch_get_device_type(owned, &device_type)) {
    fail("only plain strided tensors are supported");
  }
  sizes_ = {sizes, size_t(dims)};
  strides_ = {strides, size_t(dims)};
  dtype_ = Dtype::from_code(dtype);
  if (device_type == aoti_torch_device_type_cuda()) {
    aoti_torch_get_device_index(owned, &device_);
  } else if (device_type != aoti_torch_device_type_cpu()) {
    device_ = device_type == aoti_torch_device_type_meta() ? kMeta : kOtherDevice;
  }
}

BorrowedMatrix::BorrowedMatrix(void* data, Dtype dtype, DeviceIndex device, Pair sizes,
                               Pair strides)
    : own_sizes_(sizes), own_strides_(strides) {
  sizes_ = own_sizes_, strides_ = own_strides_;
  dtype_ = dtype, device_ = device;
  is_borrowed_ = true, borrowed_data_ = data;
}

AtenTensorOpaque* Tensor::get() const {
  if (is_borrowed_ && !handle_) {
    AtenTensorOpaque* handle;
    if (aoti_torch_create_tensor_from_blob(borrowed_data_, dim(), sizes_.data(), strides_.data(), 0,
                                           dtype_.code, device_type_of(device_), device_, &handle))
      fail("torch could not view memory as a tensor of shape ", sizes_);
    handle_.reset(handle);
  }
  return handle_.get();
}

std::string Tensor::device_name() const {
  if (device_ >= 0) return "cuda:" + text(device_);
  return device_ == kCpu ? "cpu" : device_ == kMeta ? "meta" : "an unsupported device";
}

Tensor Tensor::empty(Sizes sizes, Type type, DeviceIndex device) {
  constexpr size_t kMaxDims = 64;
  if (sizes.size() > kMaxDims) fail("tensors may have at most ", kMaxDims, " dimensions");
  int64_t strides[kMaxDims], stride = 1;
  for (int i = int(sizes.size()) - 1; i >= 0; --i) {
    strides[i] = stride;
    if (__builtin_mul_overflow(stride, greater<int64_t>(sizes[i], 1), &stride)) {
      fail("a result of shape ", sizes, " is too large");
    }
  }
  AtenTensorOpaque* handle;
  if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides, Dtype::of(type).code,
                               device_type_of(device), device, &handle)) {
    // The ABI drops the allocator's message. Libraries that retry look for torch's words in it.
    fail(device == kCpu ? "CPU out of memory. DefaultCPUAllocator: can't allocate memory."
                        : "CUDA out of memory.",
         " Tried to allocate a ", Dtype::of(type).name(), " tensor of shape ", sizes, ".");
  }
  return Tensor(handle);
}

int64_t Tensor::numel() const {
  return std::accumulate(sizes_.begin(), sizes_.end(), int64_t(1), std::multiplies());
}

void* Tensor::data() const {
  if (is_borrowed_) return borrowed_data_;
  const void* address;
  if (torch_get_const_data_ptr(get(), &address) || (!address && numel()))
    fail("a tensor has no storage");
  return const_cast<void*>(address);
}

void* Tensor::mutable_data() const {
  void* address;
  if (torch_get_mutable_data_ptr(get(), &address)) fail("a tensor has no storage");
  return address;
}

Matrix Tensor::matrix() const {
  if (!*this) return {};
  return {.data = data(), .row_stride = stride(2), .column_stride = stride(1), .type = type()};
}

Tensor Tensor::contiguous_copy() const {
  Tensor copy = empty(sizes(), type(), device());
  copy.copy_from(*this);
  return copy;
}

Tensor Tensor::restrided(Sizes sizes, Sizes strides) const {
  AtenTensorOpaque* view;
  if (aoti_torch__reinterpret_tensor(get(), sizes.size(), sizes.data(), strides.data(), 0, &view))
    fail("torch could not view a tensor as ", sizes);
  return Tensor(view);
}

void Tensor::copy_from(const Tensor& source) const {
  if (aoti_torch_copy_(get(), source.get(), 0))
    fail("torch could not copy a tensor of shape ", sizes());
}

void Tensor::fill(double value) const {
  if (aoti_torch_aten_fill__Scalar(get(), value)) fail("torch could not fill a tensor");
}

// The ABI has no function for this, but a copy onto itself does nothing else.
bool Tensor::bump_version() const { return !aoti_torch_copy_(get(), get(), 0); }

}  // namespace fp8::torch
