// The checks that every operator's tensors pass: one device, and an `out` with memory of its own.
#pragma once

#include <optional>

#include "torch/tensor.h"

namespace fp8::torch {

// What the checks read from an operator's schema.
struct Signature {
  struct Parameter {
    std::string name;
    bool is_written;
  };

  explicit Signature(std::string_view schema);

  std::string operator_name;  // Without the overload's.
  std::vector<Parameter> parameters;
};

// The tensors of one call.
class TensorArguments {
 public:
  template <class... Arguments>
  TensorArguments(const Signature& signature, const Arguments&... arguments)
      : parameter_(signature.parameters.data()) {
    tensors_.reserve(sizeof...(arguments));
    ((add(arguments), ++parameter_), ...);
  }

  // Also tells autograd that the tensors to be written have changed.
  void check() const;

 private:
  struct Item {
    const Tensor& tensor;
    const Signature::Parameter& parameter;
    std::optional<size_t> index;  // In a list.

    std::string name() const;
  };

  template <class Argument>
  void add(const Argument& argument, std::optional<size_t> index = {}) {
    if constexpr (std::is_base_of_v<Tensor, Argument>) {
      if (argument) tensors_.push_back({argument, *parameter_, index});
    }
  }
  template <class Element>
  void add(const std::vector<Element>& list) {
    for (size_t i = 0; i < list.size(); ++i) add(list[i], i);
  }
  template <class Argument>
  void add(const std::optional<Argument>& argument) {
    if (argument) add(*argument);
  }

  void check_devices() const;
  void check_memory(const Tensor& first_written) const;

  const Signature::Parameter* parameter_;
  std::vector<Item> tensors_;
};

}  // namespace fp8::torch
