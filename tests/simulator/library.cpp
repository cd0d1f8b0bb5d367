// The AMD library's device, with each launch told which memory belongs to its arguments.
#include "core/library.h"

#include <hip/hip_runtime.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <mutex>
#include <vector>

// amd_library.hip's fp8_open_device, renamed by the build.
extern "C" const char* open_amd_device(int index, const char* target, fp8::Device* device);

namespace simulator {
namespace {

using namespace fp8;

Device amd;
std::vector<Kernel> kernels;
std::mutex machine;

void allow(const Matrix& matrix, Batch batch, int64_t rows, int64_t columns,
           bool writable = false) {
  if (!matrix.data || rows == 0 || columns == 0) return;
  const int64_t last = matrix.index({batch.outer - 1, batch.inner - 1}, rows - 1, columns - 1);
  simulator::allow(matrix.data, (last + 1) * size_of(matrix.type), writable);
}

void allow(const Offsets& offsets, int groups) {
  allow({const_cast<void*>(offsets.data), 0, offsets.stride, 0, 0, offsets.type}, {}, 1, groups);
}

// Returns how many rows the indices reach.
int allow_indices(const int32_t* indices, int64_t count) {
  simulator::allow(indices, count * sizeof(int32_t), false);
  return 1 + *std::max_element(indices, indices + count);
}

void allow(const Problem& p) {
  const Batch batch = p.groups ? Batch{1, p.groups} : p.batch;
  const Epilogue& e = p.epilogue;
  const int rows = p.gather.rows ? allow_indices(p.gather.rows, p.m) : p.m;
  p.im2col ? allow(p.a.values, batch, p.im2col.window.pixels(), p.im2col.channels.value)
           : allow(p.a.values, batch, rows, p.k);
  allow(p.a.scale, batch, rows, greater(p.k, 1));
  allow(p.b.values, batch, p.n, p.k), allow(p.b.scale, batch, p.n, greater(p.k, 1));
  allow(p.group_scales, batch, p.n, p.k);
  allow(e.bias, batch, 1, p.n), allow(e.addend, batch, p.m, p.n), allow(e.scale_out, {}, 1, 1);
  allow(p.offsets, p.groups), allow(p.k_offsets, p.batch.inner);
  allow(e.out, batch, p.m, p.out_columns(), true);
  allow(e.out_scales, batch, p.m, p.out_columns(), true);
}

void allow(const Cast& job, bool writes_scale) {
  allow(job.in, job.batch, job.rows, job.columns);
  allow(job.out, job.batch, job.rows, job.columns, true);
  allow(job.scale, job.batch, job.rows, job.columns, writes_scale);
  if (job.seed) simulator::allow(job.seed, sizeof(*job.seed), false);
}

std::unique_lock<std::mutex> take_machine() {
  std::unique_lock lock(machine);
  forget_allowed();
  return lock;
}

const char* run_gemm(const Kernel& kernel, const Problem& problem, const Config& config,
                     const Context& context) {
  const auto lock = take_machine();
  allow(problem);
  simulator::allow(context.workspace,
                   kernel.workspace_bytes(kernel, problem, config, context.compute_units), true);
  return amd.kernels[config.kernel].launch(kernel, problem, config, context);
}

const char* run_list(const Kernel& kernel, const Problem* problems, int count,
                     const Context& context) {
  const auto lock = take_machine();
  for (int i = 0; i < count; ++i) allow(problems[i]);
  return amd.kernels[&kernel - kernels.data()].launch_list(kernel, problems, count, context);
}

const char* run_cast(const Cast& job, const Context& context) {
  const auto lock = take_machine();
  allow(job, false);
  return amd.cast(job, context);
}

const char* run_quantize(const Quantize& job, const Context& context) {
  const auto lock = take_machine();
  allow(job, true);
  if (context.workspace) simulator::allow(context.workspace, job.workspace_bytes(), true);
  return amd.quantize(job, context);
}

const char* run_norm_quantize(const NormQuantize& job, const Context& context) {
  const auto lock = take_machine();
  allow(job, true);
  allow(job.weight, {}, 1, job.columns), allow(job.bias, {}, 1, job.columns);
  allow(job.residual, job.batch, job.rows, job.columns);
  allow(job.new_residual, job.batch, job.rows, job.columns, true);
  return amd.norm_quantize(job, context);
}

const char* run_pack(const Pack& job, const Context& context) {
  const auto lock = take_machine();
  allow(job.in, job.batch, job.row_map ? allow_indices(job.row_map, job.rows) : job.rows,
        job.columns);
  allow(job.offsets, job.groups);
  allow(job.out, job.batch, job.rows, job.out.row_stride, true);
  return amd.pack(job, context);
}

const char* run_route(const Routing& job, const Context& context) {
  const auto lock = take_machine();
  for (const Matrix& matrix : {job.ids, job.weights})
    allow(matrix, {}, job.slots / job.top_k.value, job.top_k.value);
  allow(job.expert_map, {}, 1, job.all_experts);
  simulator::allow(job.offsets, job.experts * sizeof(int32_t), true);
  for (void* each : std::array<void*, 3>{job.token_of_row, job.row_of_slot, job.weight_of_row})
    simulator::allow(each, each ? job.slots * sizeof(int32_t) : 0, true);
  simulator::allow(context.workspace, job.workspace_bytes(), true);
  return amd.route(job, context);
}

const char* run_combine(const Combine& job, const Context& context) {
  const auto lock = take_machine();
  allow(job.in, {}, greater(allow_indices(job.sources, int64_t(job.rows) * job.terms), 1),
        job.columns);
  allow(job.weights, {}, job.rows, job.terms);
  allow(job.out, {}, job.rows, job.columns, true);
  return amd.combine(job, context);
}

const char* run_dequantize(const Dequantize& job, const Context& context) {
  const auto lock = take_machine();
  for (const Matrix& each : {job.codes, job.group_scales, job.global_scale})
    allow(each, job.batch, job.rows, job.first + job.columns);
  allow(job.out, job.batch, job.rows, job.columns, true);
  return amd.dequantize(job, context);
}

const char* run_pool(const Pool& job, const Context& context) {
  const auto lock = take_machine();
  allow(job.in, {}, job.window.pixels(), job.channels);
  allow(job.out, {}, job.window.outputs(), job.channels, true);
  return amd.pool(job, context);
}

const char* run_depthwise(const Depthwise& job, const Context& context) {
  const auto lock = take_machine();
  allow(job.product);
  allow(job.product.a.values, {}, job.window.pixels(), job.product.n);
  allow(job.product.b.values, {}, job.window.taps(), job.product.n);
  return amd.depthwise(job, context);
}

const char* run_attend(const Attention& job, const Context& context) {
  const auto lock = take_machine();
  const bool is_paged = job.block_table.data;
  const Batch of_q = {is_paged ? 1 : job.sequences, job.heads()};
  allow(job.q.values, of_q, job.tokens, job.size), allow(job.q.scale, of_q, job.tokens, 1);
  allow(job.out, of_q, job.tokens, job.size, true);
  for (const Operand& each : {job.k, job.v}) {
    const Batch batch = {is_paged ? job.pages : job.sequences, job.kv_heads};
    const int rows = is_paged ? job.page_size.value : job.keys;
    allow(each.values, batch, rows, job.size), allow(each.scale, batch, rows, 1);
  }
  allow(job.query_offsets, job.sequences), allow(job.sinks, {}, 1, job.heads());
  allow(job.key_starts, {}, 1, job.sequences), allow(job.key_lengths, {}, 1, job.sequences);
  allow(job.block_table, {}, job.sequences, job.keys / job.page_size.value);
  simulator::allow(context.workspace,
                   amd.plan_attention(job, context.compute_units).workspace_bytes, true);
  return amd.attend(job, context);
}

const char* run_append(const CacheAppend& job, const Context& context) {
  const auto lock = take_machine();
  const int rows = job.page_size.value;
  const Batch batch = {job.capacity / rows, job.heads};
  for (const auto& [in, cache, scale, cache_scale] : job.parts) {
    allow(in, {1, job.heads}, job.tokens, job.size), allow(cache, batch, rows, job.size, true);
    allow(scale, batch, rows, 1), allow(cache_scale, batch, rows, 1, true);
  }
  allow(job.slots, {}, 1, job.tokens);
  return amd.append(job, context);
}

}  // namespace
}  // namespace simulator

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int) {
  *properties = {SIMULATOR_TARGET ":sramecc+:xnack-"};
  return hipSuccess;
}

const char* fp8_open_device(int index, const char* target, fp8::Device* device) {
  using namespace simulator;
  if (auto error = open_amd_device(index, target, device)) return error;
  if (kernels.empty()) {
    amd = *device;
    kernels.assign(amd.kernels, amd.kernels + amd.kernel_count);
    for (Kernel& kernel : kernels) {
      if (kernel.launch) kernel.launch = run_gemm;
      if (kernel.launch_list) kernel.launch_list = run_list;
    }
  }
  device->kernels = kernels.data();
  device->cast = run_cast, device->quantize = run_quantize, device->pack = run_pack;
  device->norm_quantize = run_norm_quantize, device->dequantize = run_dequantize;
  device->route = run_route, device->combine = run_combine;
  device->attend = run_attend, device->append = run_append, device->pool = run_pool,
  device->depthwise = run_depthwise;
  return nullptr;
}

extern "C" __attribute__((visibility("default"))) simulator::LdsCounts* simulator_lds_counts() {
  return &simulator::lds_counts;
}
