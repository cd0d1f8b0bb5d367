#include "torch/vendor.h"

#include <array>
#include <atomic>
#include <map>

namespace fp8::torch {
namespace {

std::atomic<VendorUse> use = VendorUse::if_faster;

enum class Answer { none, accepted, refused };

// The library's handles belong to a thread and a device.
thread_local std::map<std::pair<DeviceIndex, ProblemKey>, Answer> answers;

Answer last_answer(const ProblemKey& key, const Call& call) {
  const auto found = answers.find({call.index, key});
  return found == answers.end() ? Answer::none : found->second;
}

Tensor view(const Tensor& tensor, int64_t rows, int64_t columns, int64_t row_stride,
            int64_t column_stride) {
  return tensor.restrided(std::array{rows, columns}, std::array{row_stride, column_stride});
}

// A scale in fp32, as `rows` by `columns` with the stride `column_stride` and contiguous columns.
// It is copied only if it is not that already.
Tensor by_columns(const Tensor& tensor, const Matrix& scale, int64_t rows, int64_t columns,
                  int64_t column_stride, DeviceIndex device) {
  const bool fits = tensor && scale.type == Type::fp32 && (rows == 1 || scale.row_stride == 1) &&
                    (columns == 1 || scale.column_stride == column_stride);
  if (fits) return view(tensor, rows, columns, 1, column_stride);
  const Tensor storage = Tensor::empty(std::array{columns, column_stride}, Type::fp32, device);
  Tensor copy = view(storage, rows, columns, 1, column_stride);
  if (tensor) {
    copy.copy_from(view(tensor, rows, columns, scale.row_stride, scale.column_stride));
  } else {
    copy.fill(1);
  }
  return copy;
}

std::pair<Tensor, Tensor> scales_of(const Problem& p, Scaling kind, const GemmTensors& tensors,
                                    DeviceIndex device) {
  const bool blocks = kind == Scaling::block, whole = kind == Scaling::tensor;
  const int64_t rows = whole ? 1 : p.m, depth = blocks ? ceil_div(p.k, kScaleBlock) : 1;
  const int64_t columns = whole ? 1 : blocks ? ceil_div(p.n, kScaleBlock) : p.n;
  return {by_columns(tensors.scale_a, p.scale_a, rows, depth, rows, device),
          by_columns(tensors.scale_b, p.scale_b.transposed(), depth, columns,
                     blocks ? round_up(depth, 4) : 1, device)};
}

Value boxed(Tensor tensor) { return reinterpret_cast<Value>(tensor.release()); }
Value optional(Value value) { return reinterpret_cast<Value>(new Value(value)); }

}  // namespace

void set_vendor_use(VendorUse wanted) { use = wanted; }
VendorUse vendor_use() { return use; }

bool vendor_takes(const Problem& p, const ProblemKey& key, const Call& call) {
  const bool plain = p.batch.count() == 1 && !p.groups && p.alpha == 1 && !p.has_extras() &&
                     is_fp8(p.a.type) && is_fp8(p.b.type) && is_wide(p.out.type) &&
                     (!p.bias.data || (is_half(p.out.type) && p.bias.type == p.out.type &&
                                       p.bias.rows_aligned(16)));
  const bool aligned = p.k > 0 && p.k % 16 == 0 && p.n % 16 == 0 && p.a.rows_aligned(16) &&
                       p.b.rows_aligned(16) && p.out.rows_aligned(16) &&
                       (p.m == 1 || (p.a.row_stride == p.k && p.out.row_stride == p.n)) &&
                       p.b.row_stride == p.k;
  const bool in_blocks = key.scaling == Scaling::block && call.index != kCpu && p.m % 4 == 0 &&
                         (p.scale_b.row_shift || !p.scale_b.row_stride);
  const bool in_rows = key.scaling <= Scaling::row && !p.scale_b.row_shift;
  return plain && aligned && !p.scale_a.row_shift && (in_blocks || in_rows) &&
         last_answer(key, call) != Answer::refused;
}

bool vendor_is_ready(const ProblemKey& key, const Call& call) {
  return last_answer(key, call) == Answer::accepted || !call.device.is_capturing ||
         !call.device.is_capturing(call.context);
}

bool run_vendor(const Problem& p, const ProblemKey& key, const GemmTensors& tensors,
                const Call& call) {
  auto [scale_a, scale_b] = scales_of(p, key.scaling, tensors, call.index);
  const std::array<int64_t, 1> bias_size = {p.n}, unit = {1};
  // _scaled_mm.out(self, mat2, scale_a, scale_b, bias, scale_result, out_dtype, use_fast_accum,
  // out)
  Value stack[] = {boxed(view(tensors.a, p.m, p.k, p.k, 1)),
                   boxed(view(tensors.b, p.k, p.n, 1, p.k)),
                   boxed(std::move(scale_a)),
                   boxed(std::move(scale_b)),
                   tensors.bias ? optional(boxed(tensors.bias.restrided(bias_size, unit))) : 0,
                   0,
                   optional(Dtype::of(p.out.type).code),
                   p.fast_accum,
                   boxed(view(tensors.out, p.m, p.n, p.n, 1))};
  const bool accepted = !torch_call_dispatcher("aten::_scaled_mm", "out", stack, kAbiVersion);
  if (accepted) aoti_torch_delete_tensor_object(reinterpret_cast<AtenTensorOpaque*>(stack[0]));
  answers[{call.index, key}] = accepted ? Answer::accepted : Answer::refused;
  return accepted;
}

}  // namespace fp8::torch
