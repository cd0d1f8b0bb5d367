// A family's table is a list of launchers. Naming one compiles nothing, so a translation unit can
// include the whole list and instantiate its own share.
#pragma once

#include <typeinfo>
#include <utility>

#include "hip/targets/registry.h"

namespace fp8 {

template <class Launcher>
Kernel table_entry() {
  Kernel kernel = {.symbol = typeid(typename Launcher::Entry).name(),
                   .tile_m = Launcher::kTileM,
                   .tile_n = Launcher::kTileN,
                   .tile_k = Launcher::kTileK,
                   .threads = Launcher::kBlockThreads,
                   .shared_bytes = Launcher::kSharedBytes,
                   .resident_blocks = Launcher::kResident,
                   .macs_per_cycle = Launcher::macs_per_cycle(),
                   .capabilities = Launcher::kCapabilities,
                   .splits_in_cluster = requires { requires Launcher::kSplitsInCluster; },
                   .supports = Launcher::supports,
                   .estimate_us = Launcher::estimate_us,
                   .workspace_bytes = Launcher::workspace_bytes};
  if constexpr (Launcher::kCapabilities.required.has(Feature::list)) {
    kernel.launch_list = Launcher::start_list;
  } else {
    kernel.launch = Launcher::start;
  }
  Launcher::write_name(kernel.name, Launcher::kName);
  Launcher::write_summation(kernel.summation);
  return kernel;
}

template <class... Launchers>
struct KernelList {
  template <class... More>
  constexpr KernelList<Launchers..., More...> operator+(KernelList<More...>) const {
    return {};
  }

  // Fills in every kUnits-th entry, from number kUnit on.
  template <int kUnit, int kUnits>
  static void add_to(FamilyTable& table) {
    table.kernels.resize(sizeof...(Launchers));
    add_each<kUnit, kUnits>(table, std::index_sequence_for<Launchers...>());
  }

 private:
  template <int kUnit, int kUnits, size_t... kIndex>
  static void add_each(FamilyTable& table, std::index_sequence<kIndex...>) {
    (add<Launchers, kIndex % kUnits == kUnit>(table.kernels[kIndex]), ...);
  }

  template <class Launcher, bool kIsOwn>
  static void add(Kernel& entry) {
    if constexpr (kIsOwn) entry = table_entry<Launcher>();
  }
};

}  // namespace fp8
