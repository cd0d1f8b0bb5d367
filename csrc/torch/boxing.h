// Passes arguments and results across the stable ABI's stack, which hands over ownership.
#pragma once

#include <optional>
#include <tuple>

#include "torch/arguments.h"

namespace fp8::torch {

// Marks a `Tensor?`, for which None unboxes to an absent Tensor.
struct OptionalTensor : Tensor {};

template <class T>
struct Unbox {
  static T from(Value value) {
    static_assert(std::is_same_v<T, bool> || std::is_same_v<T, int64_t> ||
                  std::is_same_v<T, double>);
    if constexpr (std::is_same_v<T, bool>) {
      return uint8_t(value);
    } else {
      return bit_cast<T>(value);
    }
  }
};

template <>
struct Unbox<Tensor> {
  static Tensor from(Value value) { return Tensor(reinterpret_cast<AtenTensorOpaque*>(value)); }
};

template <>
struct Unbox<Dtype> {
  static Dtype from(Value value) { return Dtype::from_code(int32_t(value)); }
};

template <>
struct Unbox<std::string> {
  static std::string from(Value value) {
    auto* handle = reinterpret_cast<StringOpaque*>(value);
    const char* characters = "";
    torch_string_c_str(handle, &characters);
    std::string copy = characters;
    torch_delete_string(handle);
    return copy;
  }
};

template <class T>
struct Unbox<std::optional<T>> {
  static std::optional<T> from(Value value) {
    const std::unique_ptr<Value> box(reinterpret_cast<Value*>(value));
    return box ? std::optional<T>(Unbox<T>::from(*box)) : std::nullopt;
  }
};

template <>
struct Unbox<OptionalTensor> {
  static OptionalTensor from(Value value) {
    return {Unbox<std::optional<Tensor>>::from(value).value_or(Tensor())};
  }
};

template <class T>
struct Unbox<std::vector<T>> {
  static std::vector<T> from(Value value) {
    auto* list = reinterpret_cast<StableListOpaque*>(value);
    size_t size = 0;
    torch_list_size(list, &size);
    std::vector<T> items;
    for (size_t i = 0; i < size; ++i) {
      torch_list_get_item(list, i, &value);
      items.push_back(Unbox<T>::from(value));
    }
    torch_delete_list(list);
    return items;
  }
};

inline void box(Value* stack, Tensor tensor) { *stack = reinterpret_cast<Value>(tensor.release()); }

inline void box(Value* stack, std::pair<Tensor, Tensor> pair) {
  box(stack, std::move(pair.first));
  box(stack + 1, std::move(pair.second));
}

inline void box(Value* stack, std::vector<Tensor> tensors) {
  StableListOpaque* list;
  torch_new_list_reserve_size(tensors.size(), &list);
  for (Tensor& tensor : tensors)
    torch_list_push_back(list, reinterpret_cast<Value>(tensor.release()));
  *stack = reinterpret_cast<Value>(list);
}

// Checks the stack's tensors and calls `function`. Errors gain the operator's name.
template <class Result, class... Parameters>
void call_boxed(const Signature& signature, Result (*function)(Parameters...), Value* stack) {
  try {
    const auto arguments = [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      return std::tuple<std::decay_t<Parameters>...>{
          Unbox<std::decay_t<Parameters>>::from(stack[kIndex])...};
    }(std::index_sequence_for<Parameters...>());
    std::apply([&](const auto&... each) { TensorArguments(signature, each...).check(); },
               arguments);
    if constexpr (std::is_void_v<Result>) {
      std::apply(function, arguments);
    } else {
      box(stack, std::apply(function, arguments));
    }
  } catch (const std::runtime_error& error) {
    fail("fp8::", signature.operator_name, ": ", error.what());
  }
}

}  // namespace fp8::torch
