// Where a library's translation units put their kernels as it is loaded.
#pragma once

#include <map>
#include <string_view>
#include <vector>

#include "core/library.h"

namespace fp8 {

struct FamilyTable {
  std::vector<Kernel> kernels;
  void (*add_conversions)(Device&) = nullptr;
  void (*add_attention)(Device&) = nullptr;

  void fill(Device& device) const {
    device.kernels = kernels.data();
    device.kernel_count = kernels.size();
    add_conversions(device), add_attention(device);
  }
};

// By the name of the family's header. One that the build left out is not here.
inline std::map<std::string_view, FamilyTable>& family_tables() {
  static std::map<std::string_view, FamilyTable> tables;
  return tables;
}

}  // namespace fp8
