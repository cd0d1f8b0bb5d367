#include "dispatch/vendor.h"

#include <atomic>
#include <map>
#include <set>

namespace fp8 {
namespace {

constexpr Capabilities kVendor = {.a = kEveryFp8,
                                  .b = kEveryFp8,
                                  .supported = {Feature::bias, Feature::block_scales,
                                                Feature::float_scaled_a, Feature::ragged_k}};

std::atomic<VendorUse> use = VendorUse::if_faster;
std::atomic<bool> handle_per_stream;

enum class Answer { none, accepted, refused };

// The library's handles belong to a thread, a device and perhaps a stream.
using Handle = std::pair<DeviceIndex, void*>;
thread_local std::set<Handle> handles;
thread_local std::map<std::pair<DeviceIndex, ProblemKey>, Answer> answers;

Handle handle_of(const Executor& executor) {
  return {executor.index, handle_per_stream ? executor.context.stream : nullptr};
}

Answer last_answer(const ProblemKey& key, const Executor& executor) {
  const auto found = answers.find({executor.index, key});
  return found == answers.end() ? Answer::none : found->second;
}

bool takes_layouts(const Problem& p) {
  const Matrix &a = p.a.values, &b = p.b.values, &out = p.epilogue.out, &bias = p.epilogue.bias;
  return !p.gather.rows && p.k > 0 && p.k % 16 == 0 && p.n % 16 == 0 && a.rows_aligned(16) &&
         b.rows_aligned(16) && out.rows_aligned(16) && is_wide(out.type) && b.row_stride == p.k &&
         (p.m == 1 || (a.row_stride == p.k && out.row_stride == p.n)) &&
         (!bias.data || (is_half(out.type) && bias.type == out.type && bias.rows_aligned(16)));
}

// With TunableOp on, torch writes nothing for one FNUZ and one OCP operand, and reports no error.
bool takes_types(const ProblemKey& key) { return is_fnuz(key.a) == is_fnuz(key.b); }

bool takes_scales(const Problem& p, DeviceIndex device) {
  if (p.a.scale.row_shift) return false;
  if (p.scaling() != Scaling::block) return !p.b.scale.row_shift;
  return device != kCpu && p.m % 4 == 0 && (p.b.scale.row_shift || !p.b.scale.row_stride);
}

}  // namespace

void set_vendor_use(VendorUse wanted) { use = wanted; }
VendorUse vendor_use() { return use; }
void set_vendor_handle_per_stream(bool per_stream) { handle_per_stream = per_stream; }

bool vendor_takes(const Problem& problem, const ProblemKey& key, const Executor& executor) {
  return kVendor.admit(key.a, key.b, features_of(problem)) && takes_types(key) &&
         takes_layouts(problem) && takes_scales(problem, executor.index) &&
         last_answer(key, executor) != Answer::refused;
}

bool vendor_is_ready(const ProblemKey& key, const Executor& executor) {
  const bool is_warm =
      last_answer(key, executor) == Answer::accepted && handles.contains(handle_of(executor));
  return is_warm || !executor.device.is_capturing ||
         !executor.device.is_capturing(executor.context);
}

bool run_vendor(const VendorCall& vendor, const Problem& problem, const ProblemKey& key,
                const Executor& executor) {
  const bool accepted = vendor.run(problem);
  answers[{executor.index, key}] = accepted ? Answer::accepted : Answer::refused;
  if (accepted) handles.insert(handle_of(executor));
  return accepted;
}

}  // namespace fp8
