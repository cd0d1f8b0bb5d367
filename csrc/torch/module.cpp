// The Python module: start-up, the kernel list, the tuning table, steering and recording.
// Problems and configurations cross as tuples, in the field order of their Python classes.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "dispatch/attention.h"
#include "dispatch/dispatch.h"
#include "dispatch/recording.h"
#include "torch/devices.h"
#include "torch/linkage.h"
#include "torch/operators.h"

namespace fp8::torch {
namespace {

namespace py = pybind11;
using namespace py::literals;

constexpr const char* kMulticasts[] = {"none", "a", "b"};
constexpr const char* kOrigins[] = {"user", "shipped", "estimated"};
constexpr const char* kVendorUses[] = {"never", "if_faster", "always"};
constexpr const char* kSources[] = {"measured", "nearest", "estimated", "default", "forced"};
constexpr const char* kCopyCauses[] = {"ragged_k", "layout",   "alignment", "scale_type",
                                       "gather",   "k_groups", "four_bit"};

// `table` is in the order of the enum.
template <class Enum, class Table, class NameOf = std::identity>
Enum parse(const Table& table, std::string_view name, NameOf name_of = {}) {
  const auto* found = std::ranges::find(table, name, name_of);
  if (found == std::end(table)) throw py::value_error("unknown name '" + text(name) + "'");
  return Enum(found - table);
}

using Text = std::string_view;
using ProblemTuple = std::tuple<int, int, int, Text, Text, Text, Text, bool, int, int, bool, bool,
                                bool, Text, int, int, int, int, int, bool>;
using ConfigTuple = std::tuple<Text, int, int, Text>;
using EntryTuple = std::tuple<Text, Text, int, float, bool, ProblemTuple, ConfigTuple>;

ProblemKey key_from(const ProblemTuple& tuple) {
  const auto& [m, n, k, a, b, out, scaling, fast_accum, batch, groups, row_major_b, listed, gated,
               out_scaling, taps, heads, kv_heads, queries, page_size, causal] = tuple;
  return {n,
          k,
          batch,
          groups,
          parse<Type>(kTypes, a, &TypeInfo::name),
          parse<Type>(kTypes, b, &TypeInfo::name),
          parse<Type>(kTypes, out, &TypeInfo::name),
          parse<Scaling>(kScaleLayouts, scaling, &ScaleLayout::name),
          fast_accum,
          row_major_b,
          listed,
          gated,
          out_scaling == "none"
              ? Scaling::tensor
              : parse<Scaling>(kScaleLayouts, out_scaling, &ScaleLayout::block_name),
          taps,
          heads,
          kv_heads,
          queries,
          page_size,
          causal,
          m};
}

ProblemTuple tuple_of(const ProblemKey& key) {
  return {key.m,
          key.n,
          key.k,
          name_of(key.a),
          name_of(key.b),
          name_of(key.out),
          layout_of(key.scaling).name,
          key.fast_accum,
          key.batch,
          key.groups,
          key.row_major_b,
          key.listed,
          key.gated,
          key.out_scaling == Scaling::tensor ? "none" : layout_of(key.out_scaling).block_name,
          key.taps,
          key.heads,
          key.kv_heads,
          key.queries,
          key.page_size,
          key.causal};
}

Config config_from(const ConfigTuple& tuple) {
  const auto& [kernel, split_k, tile_order, multicast] = tuple;
  return {.split_k = split_k,
          .tile_order = tile_order,
          .multicast = parse<Multicast>(kMulticasts, multicast)};
}

ConfigTuple tuple_of(const Config& config, Text kernel) {
  return {kernel, config.split_k, config.tile_order, kMulticasts[int(config.multicast)]};
}

ConfigTuple tuple_of(const Config& config, const Device& device) {
  return tuple_of(config, device.kernels[config.kernel].name);
}

std::vector<Text> names_of(Features features) {
  std::vector<Text> names;
  for (size_t i = 0; i < std::size(kFeatureNames); ++i) {
    if (features.has(Feature(i))) names.push_back(kFeatureNames[i]);
  }
  return names;
}

py::dict describe(const Device& device, int compute_units) {
  py::list kernels;
  for (const Kernel& kernel : std::span(device.kernels, device.kernel_count)) {
    kernels.append(py::dict("name"_a = Text(kernel.name), "summation"_a = Text(kernel.summation),
                            "symbol"_a = kernel.symbol ? kernel.symbol : "",
                            "tile"_a = py::make_tuple(kernel.tile_m, kernel.tile_n, kernel.tile_k),
                            "threads"_a = kernel.threads, "shared_bytes"_a = kernel.shared_bytes,
                            "features"_a = names_of(kernel.capabilities.accepted()),
                            "required"_a = names_of(kernel.capabilities.required)));
  }
  return py::dict("target"_a = Text(device.target), "compute_units"_a = compute_units,
                  "native_type"_a = name_of(device.native_type), "kernels"_a = kernels,
                  "memory_bytes_per_us"_a = device.rates.memory_bytes_per_us);
}

void set_entries(const std::vector<EntryTuple>& tuples) {
  std::vector<Entry> entries;
  entries.reserve(tuples.size());
  for (const auto& [target, origin, units, time_us, vendor_wins, problem, config] : tuples) {
    entries.push_back({text(target), key_from(problem), parse<Origin>(kOrigins, origin), units,
                       time_us, vendor_wins, text(std::get<0>(config)), config_from(config)});
  }
  set_tuning_entries(std::move(entries));
}

// Each configuration that can run the request, with its modelled time.
py::list candidates_of(const Request& request) {
  py::list candidates;
  for (const Config& config : request.candidates()) {
    candidates.append(
        py::make_tuple(tuple_of(config, request.device), request.estimate_us(config)));
  }
  return candidates;
}

// The same for a problem with no tensors.
py::list device_candidates(DeviceIndex index, const ProblemTuple& problem) {
  const Call call(index);
  const ProblemKey key = key_from(problem);
  return candidates_of({call.device, call.context.compute_units, key.example(), key});
}

// The same for a card that is not present, given what each kernel's machine code shows: the blocks
// that fit on a unit, and its multiply-adds in a cycle, or 0 where that is unknown.
py::list model_candidates(const std::string& library, const std::string& target,
                          const ProblemTuple& problem,
                          const std::vector<std::pair<int, float>>& compiled) {
  Device device = describe_target(library, target);
  std::vector<Kernel> kernels(device.kernels, device.kernels + device.kernel_count);
  for (size_t i = 0; i < kernels.size(); ++i) {
    const auto [resident_blocks, macs_per_cycle] = compiled.at(i);
    kernels[i].resident_blocks = resident_blocks;
    if (macs_per_cycle)
      kernels[i].macs_per_cycle = std::min(kernels[i].macs_per_cycle, macs_per_cycle);
  }
  device.kernels = kernels.data();
  const ProblemKey key = key_from(problem);
  return candidates_of({device, device.compute_units, key.example(), key});
}

// Calls `action`, in which GEMMs and attention start no kernel, and returns what each would have
// done.
py::list observe(const py::function& action) {
  py::list reports;
  Steering::Observers observers;
  observers.product = [&](const Request& request, const Choice& choice,
                          const std::vector<CopyReport>& copies) {
    const py::gil_scoped_acquire lock;
    py::dict causes;
    for (const auto& [tensor, cause] : copies) causes[tensor] = kCopyCauses[int(cause)];
    reports.append(py::make_tuple(tuple_of(request.key), tuple_of(choice.config, request.device),
                                  kSources[int(choice.source)], choice.vendor,
                                  candidates_of(request), causes));
  };
  // Attention has no cost model, so its times are 0.
  observers.attention = [&](const ProblemKey& key, const Choice& choice,
                            const std::vector<int>& splits) {
    const py::gil_scoped_acquire lock;
    py::list candidates;
    for (int split : splits)
      candidates.append(py::make_tuple(tuple_of({.split_k = split}, kAttentionKernel), 0.));
    reports.append(py::make_tuple(tuple_of(key), tuple_of(choice.config, kAttentionKernel),
                                  kSources[int(choice.source)], false, candidates, py::dict()));
  };
  // Swapping again puts back the observers of an enclosing call, even if `action` throws.
  const auto swap = [&](Steering* state) { std::swap(state->observers, observers); };
  swap(&steering());
  const std::unique_ptr<Steering, decltype(swap)> restore(&steering(), swap);
  action();
  return reports;
}

void force(const std::optional<ConfigTuple>& config) {
  steering().forced_config = config ? config_from(*config) : Config();
  steering().forced_kernel = config ? std::get<0>(*config) : "";
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.def("register_operators", [](bool with_kernels) {
    find_functions("libtorch_cpu.so");
    register_operators(with_kernels);
  });
  module.def("use_cpu_library", use_cpu_library);
  module.def("use_gpu_library", [](const std::string& path, bool is_rocm) {
    find_gpu_functions(is_rocm ? "libtorch_hip.so" : "libtorch_cuda.so");
    set_vendor_handle_per_stream(is_rocm);
    use_gpu_library(path);
  });
  module.def("provider_of", provider_of);
  module.def("set_missing_gpu_message", set_missing_gpu_message);
  module.def("describe_device", [](DeviceIndex index) {
    const Call call(index);
    return describe(call.device, call.context.compute_units);
  });
  module.def("describe_target", [](const std::string& library, const std::string& target) {
    const Device device = describe_target(library, target);
    return describe(device, device.compute_units);
  });
  module.def("set_tuning_entries", set_entries);
  module.def("device_candidates", device_candidates);
  module.def("model_candidates", model_candidates);
  module.def("observe", observe);
  module.def("force", force);
  module.def("set_vendor_use",
             [](Text use) { set_vendor_use(parse<VendorUse>(kVendorUses, use)); });
  module.def("set_batch_invariant", set_batch_invariant);
  module.def("is_batch_invariant", is_batch_invariant);
  module.def("start_counting", start_counting);
  module.def("stop_counting", stop_counting);
  module.def("counted_calls", [] {
    std::vector<std::pair<ProblemTuple, int64_t>> calls;
    for (const auto& [key, count] : counted_calls()) calls.emplace_back(tuple_of(key), count);
    return calls;
  });
}

}  // namespace fp8::torch
