#include "torch/scaled_mm.h"

#include <array>

namespace fp8::torch {
namespace {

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

std::pair<Tensor, Tensor> scales_of(const Problem& p, const ScaledMm::Tensors& tensors) {
  const Scaling kind = p.scaling();
  const DeviceIndex device = tensors.a.device();
  const bool blocks = kind == Scaling::block, whole = kind == Scaling::tensor;
  const int64_t rows = whole ? 1 : p.m, depth = blocks ? ceil_div(p.k, kScaleBlock) : 1;
  const int64_t columns = whole ? 1 : blocks ? ceil_div(p.n, kScaleBlock) : p.n;
  return {by_columns(tensors.scale_a, p.a.scale, rows, depth, rows, device),
          by_columns(tensors.scale_b, p.b.scale.transposed(), depth, columns,
                     blocks ? round_up(depth, 4) : 1, device)};
}

Value boxed(Tensor tensor) { return reinterpret_cast<Value>(tensor.release()); }
Value optional(Value value) { return reinterpret_cast<Value>(new Value(value)); }

}  // namespace

bool ScaledMm::run(const Problem& p) const {
  auto [scale_a, scale_b] = scales_of(p, tensors_);
  const std::array<int64_t, 1> bias_size = {p.n}, unit = {1};
  // _scaled_mm.out(self, mat2, scale_a, scale_b, bias, scale_result, out_dtype, use_fast_accum,
  // out)
  Value stack[] = {boxed(view(tensors_.a, p.m, p.k, p.k, 1)),
                   boxed(view(tensors_.b, p.k, p.n, 1, p.k)),
                   boxed(std::move(scale_a)),
                   boxed(std::move(scale_b)),
                   tensors_.bias ? optional(boxed(tensors_.bias.restrided(bias_size, unit))) : 0,
                   0,
                   optional(Dtype::of(p.epilogue.out.type).code),
                   p.fast_accum,
                   boxed(view(tensors_.out, p.m, p.n, p.n, 1))};
  const bool accepted = !torch_call_dispatcher("aten::_scaled_mm", "out", stack, kAbiVersion);
  if (accepted) aoti_torch_delete_tensor_object(reinterpret_cast<AtenTensorOpaque*>(stack[0]));
  return accepted;
}

}  // namespace fp8::torch
