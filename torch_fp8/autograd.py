"""Gradients. They reach 16-bit operands, `bias` and `addend`, and pass through a norm's new
residual. Asking for another one raises."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_fp8.autograd_kernels import Formula, register_formula, register_out
from torch_fp8.formats import FP8_DTYPES, HALF_DTYPES
from torch_fp8.reference import ACTIVATIONS, dequantize, expand_scale, gate

_ops = torch.ops.fp8
_Gradients = dict[str, Any]


def _refuse(operator: str, what: str) -> RuntimeError:
    layer = "GatedMLP" if operator in ("gated_gemm", "norm_quantize") else "Linear"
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
    return torch.func.vjp(ACTIVATIONS[activation], inputs())[1](grad.float())[0]


def _reduced_like(grad: Tensor, tensor: Tensor) -> Tensor:
    return grad.sum_to_size(tensor.shape).to(tensor.dtype)


def _operand_gradients(
    grad: Tensor, a: Tensor, b: Tensor, scale_a: Tensor | None, scale_b: Tensor | None
) -> _Gradients:
    grad_a = grad_b = None
    if _wants(a):
        grad_a = _reduced_like(grad @ dequantize(b, scale_b).mT * expand_scale(scale_a, a, -2), a)
    if _wants(b):
        grad_b = _reduced_like(dequantize(a, scale_a, -2).mT @ grad * expand_scale(scale_b, b), b)
    return {"a": grad_a, "b": grad_b}


def _gemm(results: Sequence[Tensor], *arguments: Any) -> _Gradients:
    a, b, scale_a, scale_b, bias, _, activation, addend, alpha, beta, scale_out, fast = arguments
    _require_offered("gemm", a, b, scale_a=scale_a, scale_b=scale_b, scale_out=scale_out)
    linear = (a, b, scale_a, scale_b, bias, torch.float32, "none", addend, alpha, beta, None, fast)
    grad = _before_activation("gemm", results[0], activation, lambda: _ops.gemm.default(*linear))
    grad = grad / expand_scale(scale_out, grad)
    return _operand_gradients(alpha * grad, a, b, scale_a, scale_b) | {
        "bias": _reduced_like(grad, bias) if _wants(bias) else None,
        "addend": _reduced_like(beta * grad, addend) if _wants(addend) else None,
    }


def _gated_gemm(results: Sequence[Tensor], *arguments: Any) -> _Gradients:
    a, b, scale_a, scale_b, bias, activation, _, _, fast = arguments
    _require_offered("gated_gemm", a, b, scale_a=scale_a, scale_b=scale_b)
    if results[0].dtype in FP8_DTYPES:
        raise _refuse("gated_gemm", "an FP8 output")
    both = _ops.gemm.default(a, b, scale_a, scale_b, bias, torch.float32, fast_accum=fast)
    grad = gate_gradient(results[0], both, activation)
    return _operand_gradients(grad, a, b, scale_a, scale_b) | {
        "bias": _reduced_like(grad, bias) if _wants(bias) else None
    }


def gate_gradient(grad: Tensor, both: Tensor, activation: str) -> Tensor:
    """From the gradient of activation(gate) * up, that of `both`, which is [gate, up] in fp32."""
    return torch.func.vjp(lambda y: gate(y, activation), both)[1](grad.float())[0]


def _norm_quantize(results: Sequence[Tensor | None], *_: Any) -> _Gradients:
    if results[0] is not None or results[1] is not None:
        raise _refuse("norm_quantize", "its FP8 data or their scale")
    return {"x": results[-1], "residual": results[-1]}


def _group_of_rows(x: Tensor, offsets: Tensor) -> Tensor:
    return torch.searchsorted(offsets.long(), torch.arange(len(x), device=x.device), right=True)


def sum_by_group(x: Tensor, offsets: Tensor) -> Tensor:
    totals = x.new_zeros(len(offsets) + 1, x.shape[1], dtype=torch.float32)
    return totals.index_add(0, _group_of_rows(x, offsets), x.float())[:-1]


def _grouped_gemm(results: Sequence[Tensor], *arguments: Any) -> _Gradients:
    a, b, offsets, scale_a, scale_b, bias, _, activation, fast = arguments
    _require_offered("grouped_gemm", a, b, scale_a=scale_a, scale_b=scale_b)
    linear = (a, b, offsets, scale_a, scale_b, bias, torch.float32, "none", fast)
    grad = _before_activation(
        "grouped_gemm", results[0], activation, lambda: _ops.grouped_gemm.default(*linear)
    )

    # The host never reads the offsets, so rows are picked by masks. Every factor needs its mask,
    # because the other rows may hold NaN.
    grads: _Gradients = {}
    group, groups = _group_of_rows(a, offsets)[:, None], b.shape[0]
    if _wants(a):
        weights = dequantize(b, scale_b).mT.bfloat16()
        back = _ops.grouped_gemm.default(
            grad.bfloat16(), weights, offsets, None, None, None, torch.float32
        )
        grads["a"] = (back * expand_scale(scale_a, a, -2)).where(group < groups, 0).to(a.dtype)
    if _wants(b) and groups:
        inputs, masks = dequantize(a, scale_a, -2), (group == index for index in range(groups))
        each = [inputs.where(mask, 0).mT @ grad.where(mask, 0) for mask in masks]
        grads["b"] = _reduced_like(torch.stack(each) * expand_scale(scale_b, b), b)
    if _wants(bias):
        grads["bias"] = sum_by_group(grad, offsets).to(bias.dtype)
    return grads


def _gemm_list(results: Sequence[Tensor], *arguments: Any) -> _Gradients:
    each = []
    for grad, a, b, scale_a, scale_b in zip(results, *arguments[:4], strict=True):
        _require_offered("gemm_list", a, b, scale_a=scale_a, scale_b=scale_b)
        grad = _before_activation("gemm_list", grad, "none", Tensor)
        each.append(_operand_gradients(grad, a, b, scale_a, scale_b))
    return {name: [grads[name] for grads in each] for name in ("a", "b")}


def _refusing(operator: str) -> Formula:
    def formula(*_: Any) -> _Gradients:
        raise _refuse(operator, "x")

    return formula


def register() -> None:
    for formula in (_gemm, _gated_gemm, _grouped_gemm, _gemm_list):
        register_formula(formula.__name__[1:], formula)
    register_formula("norm_quantize", _norm_quantize, saves_arguments=False)
    for operator in ("cast", "quantize"):
        register_formula(operator, _refusing(operator), saves_arguments=False)
    for operator in ("gemm", "grouped_gemm", "gemm_list"):
        register_out(operator)
