#include "torch/arguments.h"

#include <algorithm>

#include "torch/overlap.h"

namespace fp8::torch {
namespace {

// Whether `x`, once broadcast to `y`, has each element where `y` has it.
bool is_same_view(const Tensor& x, const Tensor& y) {
  for (int i = 1; i <= y.dim(); ++i) {
    if (x.stride(i) != y.stride(i)) return false;
  }
  return x.type() == y.type() && x.data() == y.data();
}

}  // namespace

// A schema is `name(type name=default, ...) -> results`, and no default of ours has a comma.
Signature::Signature(std::string_view schema)
    : operator_name(schema.substr(0, schema.find_first_of(".("))) {
  for (size_t begin = 0, end, last = schema.find(") ->"); begin < last; begin = end + 2) {
    end = std::min(schema.find(", ", begin), last);
    std::string_view declaration = schema.substr(begin, end - begin);
    declaration = declaration.substr(0, declaration.find('='));
    parameters.push_back({text(declaration.substr(declaration.rfind(' ') + 1)),
                          declaration.find('!') != declaration.npos});
  }
}

std::string TensorArguments::Item::name() const {
  return parameter.name + (index ? "[" + text(*index) + "]" : "");
}

void TensorArguments::check() const {
  check_devices();
  const auto is_written = [](const Item& item) { return item.parameter.is_written; };
  const auto written = std::ranges::find_if(tensors_, is_written);
  if (written == tensors_.end()) return;
  check_memory(written->tensor);
  for (const Item& item : tensors_) {
    if (is_written(item) && !item.tensor.bump_version())
      fail(item.name(), " is an inference tensor, which can be written only in inference mode.");
  }
}

void TensorArguments::check_devices() const {
  for (const Item& item : tensors_) {
    const Item& first = tensors_.front();
    if (item.tensor.device() == first.tensor.device()) continue;
    fail(item.name(), " is on ", item.tensor.device_name(), ", but ", first.name(), " is on ",
         first.tensor.device_name(), ". Move all tensors to one device.");
  }
}

void TensorArguments::check_memory(const Tensor& first_written) const {
  std::vector<Access> accesses;
  accesses.reserve(tensors_.size());
  for (const Item& item : tensors_) {
    accesses.push_back({&item.tensor, item.parameter.is_written});
    if (!item.parameter.is_written) continue;
    if (overlaps_itself(item.tensor))
      fail(item.name(), " is expanded or overlaps itself, so its elements share memory.");
    item.tensor.mutable_data();  // Ends any copy-on-write sharing, which is no overlap.
  }
  // A kernel reads an element of the addend before it writes that element of the result.
  for (size_t i = 0; i < tensors_.size(); ++i) {
    const Item& item = tensors_[i];
    if (item.parameter.name == "addend" && is_same_view(item.tensor, first_written))
      accesses[i].tensor = nullptr;
  }
  if (const auto found = find_overlap(accesses)) {
    fail(tensors_[found->first].name(), " overlaps ", tensors_[found->second].name(),
         " in memory. Pass a clone of one of them.");
  }
}

}  // namespace fp8::torch
