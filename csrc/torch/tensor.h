// An owned torch tensor, with its metadata read once.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "core/matrix.h"
#include "dispatch/error.h"
#include "dispatch/executor.h"
#include "torch/abi.h"

namespace fp8::torch {

// A torch dtype, which need not be one that the kernels know.
struct Dtype {
  int32_t code = -1;
  Type type = Type::other;

  static Dtype from_code(int32_t code);
  static Dtype of(Type type);
  const char* name() const;
};

class Tensor {
 public:
  Tensor() = default;  // Stands for None.
  explicit Tensor(AtenTensorOpaque* owned);
  static Tensor empty(Sizes sizes, Type type, DeviceIndex device);
  static Tensor empty_bytes(int64_t bytes, DeviceIndex device) {
    return empty({&bytes, 1}, Type::int8, device);
  }

  explicit operator bool() const { return handle_ || is_borrowed_; }
  AtenTensorOpaque* get() const;
  AtenTensorOpaque* release() { return handle_.release(); }

  Dtype dtype() const { return dtype_; }
  Type type() const { return dtype_.type; }
  const char* type_name() const { return dtype_.name(); }
  DeviceIndex device() const { return device_; }
  std::string device_name() const;

  int dim() const { return sizes_.size(); }
  Sizes sizes() const { return sizes_; }
  // Dimensions count from the end, as in broadcasting: 1 is the last. Missing ones have size 1.
  int64_t size(int from_end) const { return from_end <= dim() ? sizes_[dim() - from_end] : 1; }
  // 0 wherever the size is 1.
  int64_t stride(int from_end) const {
    return size(from_end) == 1 ? 0 : strides_[dim() - from_end];
  }
  int64_t numel() const;
  // The dimensions before the last two.
  Sizes leading() const { return sizes_.first(dim() > 2 ? dim() - 2 : 0); }

  void* data() const;
  void* mutable_data() const;
  // The last two dimensions. An absent tensor gives an absent matrix.
  Matrix matrix() const;

  Tensor contiguous_copy() const;
  // A view that starts at the same element.
  Tensor restrided(Sizes sizes, Sizes strides) const;
  void copy_from(const Tensor& source) const;
  void fill(double value) const;
  // As an in-place operation of torch's would. It fails where torch would refuse one.
  bool bump_version() const;

 private:
  friend class BorrowedMatrix;

  struct Deleter {
    void operator()(AtenTensorOpaque* handle) const { aoti_torch_delete_tensor_object(handle); }
  };

  mutable std::unique_ptr<AtenTensorOpaque, Deleter> handle_;
  Sizes sizes_, strides_;
  Dtype dtype_;
  DeviceIndex device_ = kCpu;
  bool is_borrowed_ = false;
  void* borrowed_data_ = nullptr;
};

// A matrix in memory that something else owns. It is much cheaper than a view, because torch hears
// of it only if `get` is called. It must not be returned to torch.
class BorrowedMatrix : public Tensor {
 public:
  using Pair = std::array<int64_t, 2>;

  BorrowedMatrix(void* data, Dtype dtype, DeviceIndex device, Pair sizes, Pair strides);
  BorrowedMatrix(void* data, Dtype dtype, DeviceIndex device, Pair sizes)
      : BorrowedMatrix(data, dtype, device, sizes, {sizes[1], 1}) {}
  BorrowedMatrix(const BorrowedMatrix&) = delete;

 private:
  Pair own_sizes_, own_strides_;
};

// An argument with the name that errors call it by.
struct Named {
  std::string_view name;
  const Tensor& tensor;

  const Tensor* operator->() const { return &tensor; }
};

}  // namespace fp8::torch
