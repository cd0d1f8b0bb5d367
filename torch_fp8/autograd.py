"""Gradients. They reach 16-bit operands, `bias` and `addend`, and pass through a norm's new
residual. Asking for another one raises."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_fp8.autograd_kernels import Formula, register_formula, register_out
from torch_fp8.formats import FP8_DTYPES, HALF_DTYPES
from torch_fp8.input_gradient import group_of_rows, input_gradient
from torch_fp8.reference import ACTIVATIONS, dequantize, expand_scale

_ops = torch.ops.fp8
_Gradients = dict[str, Any]

# Each takes the gradient and the activation's input. torch.func refuses to run under the hooks that
# offload saved tensors.
_BACKWARDS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "none": lambda grad, _: grad,
    "relu": lambda grad, x: torch.ops.aten.threshold_backward(grad, x, 0),
    "gelu": torch.ops.aten.gelu_backward,
    "gelu_tanh": lambda grad, x: torch.ops.aten.gelu_backward(grad, x, approximate="tanh"),
    "silu": lambda grad, x: grad * x.sigmoid() * (1 + x * (-x).sigmoid()),
    "gelu_sigmoid": lambda grad, x: _BACKWARDS["silu"](grad, 1.702 * x),
}


def _refuse(operator: str, what: str) -> RuntimeError:
    layers = {"gated_gemm": "GatedMLP", "norm_quantize": "GatedMLP", "moe": "Experts"}
    layer = layers.get(operator, "Linear")
    return RuntimeError(
        f"fp8::{operator} offers no gradient for {what}. Detach it, or use torch_fp8.nn.{layer}, "
        "which passes gradients through quantisation."
    )


def _wants(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad


def _require_offered(operator: str, a: Tensor, b: Tensor, **scales: Tensor | None) -> None:
    narrow = {name: x for name, x in (("a", a), ("b", b)) if x.dtype not in HALF_DTYPES}
    for name, tensor in {**narrow, **scales}.items():
        if _wants(tensor):
            raise _refuse(operator, name)


def _before_activation(
    operator: str, grad: Tensor, activation: str, inputs: Callable[[], Tensor]
) -> Tensor:
    """The activation's input is computed again, as the forward pass never stores it."""
    if grad.dtype in FP8_DTYPES:
        raise _refuse(operator, "an FP8 output")
    if activation == "none":
        return grad.float()
    return _BACKWARDS[activation](grad.float(), inputs())


def _reduced_like(grad: Tensor, tensor: Tensor) -> Tensor:
    return grad.sum_to_size(tensor.shape).to(tensor.dtype)


def _transposed(scale: Tensor | None, vector_dim: int = -1) -> Tensor | None:
    """A 1-D scale runs along `vector_dim` before it is transposed."""
    if scale is None or scale.numel() == 1:
        return scale
    return scale.mT if scale.dim() > 1 else scale.unsqueeze(vector_dim)


def _times_transpose(
    grad: Tensor,
    b: Tensor,
    scale_b: Tensor | None,
    wanted: torch.dtype,
    outer: Tensor | None = None,
) -> Tensor:
    """grad @ (b * scale_b).mT, in fp32, for a gradient that will be rounded to `wanted`."""
    if b.dtype in HALF_DTYPES:
        return grad @ dequantize(b, scale_b).mT
    grad = grad.to(wanted) if wanted == torch.bfloat16 else grad
    return input_gradient(grad, b.mT, _transposed(scale_b), None, torch.float32, _transposed(outer))


def _operand_gradients(
    grad: Tensor,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    outer: Tensor | None = None,
) -> _Gradients:
    """`outer` is a 4-bit b's global scale."""
    grad_a = grad_b = None
    if _wants(a):
        grad_a = _times_transpose(grad, b, scale_b, a.dtype, outer) * expand_scale(scale_a, a, -2)
        grad_a = _reduced_like(grad_a, a)
    if _wants(b):
        grad_b = _times_transpose(grad.mT, a.mT, _transposed(scale_a, -2), b.dtype).mT
        grad_b = _reduced_like(grad_b * expand_scale(scale_b, b), b)
    return {"a": grad_a, "b": grad_b}


def _gemm(results: Sequence[Tensor], *arguments: Any) -> _Gradients:
    a, b, scale_a, scale_b, bias, _, activation, addend, alpha, beta, *rest = arguments
    scale_out, fast, outer = rest
    _require_offered(
        "gemm", a, b, scale_a=scale_a, scale_b=scale_b, scale_out=scale_out, global_scale_b=outer
    )
    linear = (a, b, scale_a, scale_b, bias, torch.float32, "none", addend, alpha, beta, None, fast)
    grad = _before_activation(
        "gemm", results[0], activation, lambda: _ops.gemm.default(*linear, outer)
    )
    grad = grad / expand_scale(scale_out, grad)
    return _operand_gradients(alpha * grad, a, b, scale_a, scale_b, outer) | {
        "bias": _reduced_like(grad, bias) if _wants(bias) else None,
        "addend": _reduced_like(beta * grad, addend) if _wants(addend) else None,
    }


def _gated_gemm(results: Sequence[Tensor], *arguments: Any) -> _Gradients:
    a, b, scale_a, scale_b, bias, activation, _, _, fast, offsets, outer = arguments
    _require_offered("gated_gemm", a, b, scale_a=scale_a, scale_b=scale_b, global_scale_b=outer)
    if results[0].dtype in FP8_DTYPES:
        raise _refuse("gated_gemm", "an FP8 output")
    if offsets is not None:
        operands = (a, b, offsets, scale_a, scale_b, bias)
        both = _ops.grouped_gemm.default(*operands, torch.float32, "none", fast, outer)
        grad = gate_gradient(results[0], both, activation)
        return _grouped_gradients(grad, results[0].dtype, *operands, outer)
    both = _ops.gemm.default(
        a, b, scale_a, scale_b, bias, torch.float32, fast_accum=fast, global_scale_b=outer
    )
    grad = gate_gradient(results[0], both, activation)
    return _operand_gradients(grad, a, b, scale_a, scale_b, outer) | {
        "bias": _reduced_like(grad, bias) if _wants(bias) else None
    }


def gate_gradient(grad: Tensor, both: Tensor, activation: str) -> Tensor:
    """From the gradient of activation(gate) * up, that of `both`, which is [gate, up] in fp32."""
    gate, up = both.tensor_split(2, -1)
    of_gate = _BACKWARDS[activation](grad * up, gate)
    return torch.cat([of_gate, grad * ACTIVATIONS[activation](gate)], -1)


def _norm_quantize(results: Sequence[Tensor | None], *_: Any) -> _Gradients:
    if results[0] is not None or results[1] is not None:
        raise _refuse("norm_quantize", "its FP8 data or their scale")
    return {"x": results[-1], "residual": results[-1]}


def sum_by_group(x: Tensor, offsets: Tensor) -> Tensor:
    totals = x.new_zeros(len(offsets) + 1, x.shape[1], dtype=torch.float32)
    return totals.index_add(0, group_of_rows(len(x), offsets), x.float())[:-1]


def _grouped_gradients(
    grad: Tensor,
    out_dtype: torch.dtype,
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    bias: Tensor | None,
    outer: Tensor | None,
) -> _Gradients:
    """Each is one more grouped product, so a NaN stays in its own group. They run in bf16, unless
    all is fp16 and no scale could take a value beyond that."""
    is_fp16 = out_dtype == torch.float16 and torch.bfloat16 not in (a.dtype, b.dtype)
    is_scaled = scale_a is not None or (scale_b is not None and b.dim() == 2)
    half = torch.float16 if is_fp16 and not is_scaled else torch.bfloat16
    narrowed, grouped = grad.to(half), _ops.grouped_gemm.default

    def wide(x: Tensor, scale: Tensor | None, vector_dim: int) -> Tensor:
        return (x if scale is None else dequantize(x, scale, vector_dim)).to(half)

    def result_type(x: Tensor, scale: Tensor | None) -> torch.dtype:
        return x.dtype if scale is None else torch.float32

    grads: _Gradients = {}
    if _wants(a):
        dtype = result_type(a, scale_a)
        if b.dim() == 2:
            back = grouped(wide(b, scale_b, -1), narrowed.mT, offsets, None, None, None, dtype).mT
        else:
            weight = b.mT if b.itemsize == 1 else b.mT.to(half)
            back = input_gradient(
                narrowed, weight, _transposed(scale_b), offsets, dtype, _transposed(outer)
            )
        if scale_a is not None:  # The scale of a row that is in no group may be NaN.
            back = (back * expand_scale(scale_a, a, -2)).where(back != 0, 0)
        grads["a"] = back.to(a.dtype)
    if _wants(b):
        inputs = wide(a, scale_a, -2).mT
        back = grouped(inputs, narrowed, offsets, None, None, None, result_type(b, scale_b))
        grads["b"] = back if scale_b is None else (back * expand_scale(scale_b, b)).to(b.dtype)
    if bias is not None and _wants(bias):
        grads["bias"] = sum_by_group(grad, offsets).to(bias.dtype)
    return grads


def _grouped_gemm(results: Sequence[Tensor], *arguments: Any) -> _Gradients:
    *operands, _, activation, fast, outer = arguments
    a, b, offsets, scale_a, scale_b, bias = operands
    _require_offered("grouped_gemm", a, b, scale_a=scale_a, scale_b=scale_b, global_scale_b=outer)
    grad, linear = results[0], (*operands, torch.float32, "none", fast, outer)
    if activation != "none" or grad.dtype in FP8_DTYPES:
        grad = _before_activation(
            "grouped_gemm", grad, activation, lambda: _ops.grouped_gemm.default(*linear)
        )
    return _grouped_gradients(grad, results[0].dtype, a, b, offsets, scale_a, scale_b, bias, outer)


def _gemm_list(results: Sequence[Tensor], *arguments: Any) -> _Gradients:
    each = []
    for grad, a, b, scale_a, scale_b in zip(results, *arguments[:4], strict=True):
        _require_offered("gemm_list", a, b, scale_a=scale_a, scale_b=scale_b)
        grad = _before_activation("gemm_list", grad, "none", Tensor)
        each.append(_operand_gradients(grad, a, b, scale_a, scale_b))
    return {name: [grads[name] for grads in each] for name in ("a", "b")}


_FOR_INFERENCE = ("attention", "paged_attention", "conv", "max_pool", "avg_pool", "dequantize")


def _refusing(operator: str) -> Formula:
    def formula(*_: Any) -> _Gradients:
        if operator in _FOR_INFERENCE:
            raise RuntimeError(f"fp8::{operator} is for inference, and offers no gradients.")
        raise _refuse(operator, "any argument" if operator == "moe" else "x")

    return formula


def register() -> None:
    for formula in (_gemm, _gated_gemm, _grouped_gemm, _gemm_list):
        register_formula(formula.__name__[1:], formula)
    register_formula("norm_quantize", _norm_quantize, saves_arguments=False)
    for operator in ("cast", "quantize", "moe", *_FOR_INFERENCE):
        register_formula(operator, _refusing(operator), saves_arguments=False)
    for operator in ("gemm", "grouped_gemm", "gemm_list", "attention", "paged_attention"):
        register_out(operator)
