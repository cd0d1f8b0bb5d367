"""Gradients. They reach 16-bit operands, `bias` and `addend`, and pass through a norm's new
residual. Asking for another one raises."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_fp8.formats import FP8_DTYPES, HALF_DTYPES
from torch_fp8.reference import ACTIVATIONS, dequantize, expand_scale, gate

_ops = torch.ops.fp8
_Gradients = tuple[Any, ...]


def _refuse(operator: str, what: str) -> RuntimeError:
    layer = "GatedMLP" if operator in ("gated_gemm", "norm_quantize") else "Linear"
    return RuntimeError(
        f"fp8::{operator} offers no gradient for {what}. Detach it, or use torch_fp8.nn.{layer}, "
        "which passes gradients through quantisation."
    )


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.others = [None if isinstance(value, Tensor) else value for value in inputs]
    ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs))


def _saved(ctx: Any) -> list[Any]:
    pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
    return [other if tensor is None else tensor for tensor, other in pairs]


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
) -> tuple[Tensor | None, Tensor | None]:
    grad_a = grad_b = None
    if _wants(a):
        grad_a = _reduced_like(grad @ dequantize(b, scale_b).mT * expand_scale(scale_a, a, -2), a)
    if _wants(b):
        grad_b = _reduced_like(dequantize(a, scale_a, -2).mT @ grad * expand_scale(scale_b, b), b)
    return grad_a, grad_b


def _gemm(ctx: Any, grad: Tensor) -> _Gradients:
    a, b, scale_a, scale_b, bias, _, activation, addend, alpha, beta, scale_out, fast = _saved(ctx)
    _require_offered("gemm", a, b, scale_a=scale_a, scale_b=scale_b, scale_out=scale_out)
    linear = (a, b, scale_a, scale_b, bias, torch.float32, "none", addend, alpha, beta, None, fast)
    grad = _before_activation("gemm", grad, activation, lambda: _ops.gemm.default(*linear))
    grad = grad / expand_scale(scale_out, grad)
    grads: list[Tensor | None] = [None] * 12
    grads[:2] = _operand_gradients(alpha * grad, a, b, scale_a, scale_b)
    grads[4] = _reduced_like(grad, bias) if _wants(bias) else None
    grads[7] = _reduced_like(beta * grad, addend) if _wants(addend) else None
    return tuple(grads[: len(ctx.needs_input_grad)])


def _gated_gemm(ctx: Any, results: list[Tensor]) -> _Gradients:
    a, b, scale_a, scale_b, bias, activation, _, _, fast = _saved(ctx)
    _require_offered("gated_gemm", a, b, scale_a=scale_a, scale_b=scale_b)
    if results[0].dtype in FP8_DTYPES:
        raise _refuse("gated_gemm", "an FP8 output")
    both = _ops.gemm.default(a, b, scale_a, scale_b, bias, torch.float32, fast_accum=fast)
    grad = gate_gradient(results[0], both, activation)
    grads: list[Tensor | None] = [None] * 9
    grads[:2] = _operand_gradients(grad, a, b, scale_a, scale_b)
    grads[4] = _reduced_like(grad, bias) if _wants(bias) else None
    return tuple(grads[: len(ctx.needs_input_grad)])


def gate_gradient(grad: Tensor, both: Tensor, activation: str) -> Tensor:
    """From the gradient of activation(gate) * up, that of `both`, which is [gate, up] in fp32."""
    return torch.func.vjp(lambda y: gate(y, activation), both)[1](grad.float())[0]


def _leave_unused_gradients_out(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.set_materialize_grads(False)


def _norm_quantize(ctx: Any, results: list[Tensor | None]) -> _Gradients:
    if results[0] is not None or results[1] is not None:
        raise _refuse("norm_quantize", "its FP8 data or their scale")
    grads: list[Tensor | None] = [None] * 8
    grads[0] = grads[3] = results[-1]  # x and residual
    return tuple(grads[: len(ctx.needs_input_grad)])


def _group_of_rows(x: Tensor, offsets: Tensor) -> Tensor:
    return torch.searchsorted(offsets.long(), torch.arange(len(x), device=x.device), right=True)


def sum_by_group(x: Tensor, offsets: Tensor) -> Tensor:
    totals = x.new_zeros(len(offsets) + 1, x.shape[1], dtype=torch.float32)
    return totals.index_add(0, _group_of_rows(x, offsets), x.float())[:-1]


def _grouped_gemm(ctx: Any, grad: Tensor) -> _Gradients:
    a, b, offsets, scale_a, scale_b, bias, _, activation, fast = _saved(ctx)
    _require_offered("grouped_gemm", a, b, scale_a=scale_a, scale_b=scale_b)
    linear = (a, b, offsets, scale_a, scale_b, bias, torch.float32, "none", fast)
    grad = _before_activation(
        "grouped_gemm", grad, activation, lambda: _ops.grouped_gemm.default(*linear)
    )

    grads: list[Tensor | None] = [None] * 9
    if _wants(a):
        weights = dequantize(b, scale_b).mT.bfloat16()
        back = _ops.grouped_gemm.default(
            grad.bfloat16(), weights, offsets, None, None, None, torch.float32
        )
        grads[0] = _reduced_like(back * expand_scale(scale_a, a, -2), a)
    if _wants(b):
        # The host never reads the offsets, so each group's rows are picked by a mask.
        inputs, group = dequantize(a, scale_a, -2).mT, _group_of_rows(a, offsets)[:, None]
        each = [inputs @ grad.where(group == index, 0) for index in range(b.shape[0])]
        grads[1] = _reduced_like(torch.stack(each) * expand_scale(scale_b, b), b)
    if _wants(bias):
        grads[5] = sum_by_group(grad, offsets).to(bias.dtype)
    return tuple(grads[: len(ctx.needs_input_grad)])


def _save_lists(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.save_for_backward(
        *(tensor for problem in zip(*inputs[:4], strict=True) for tensor in problem)
    )


def _gemm_list(ctx: Any, grads: list[Tensor]) -> _Gradients:
    saved, pairs = ctx.saved_tensors, []
    for index, grad in enumerate(grads):
        a, b, scale_a, scale_b = saved[4 * index : 4 * index + 4]
        _require_offered("gemm_list", a, b, scale_a=scale_a, scale_b=scale_b)
        grad = _before_activation("gemm_list", grad, "none", Tensor)
        pairs.append(_operand_gradients(grad, a, b, scale_a, scale_b))
    rest = [
        [None] * len(needs) if isinstance(needs, list) else None
        for needs in ctx.needs_input_grad[2:]
    ]
    return ([a for a, _ in pairs], [b for _, b in pairs], *rest)


def _refusing(operator: str) -> Callable[..., _Gradients]:
    def backward(ctx: Any, *grads: Tensor) -> _Gradients:
        raise _refuse(operator, "x")

    return backward


def _guard_out(operator: str) -> None:
    """Like torch's own `out` forms, these refuse gradients and mark `out` as changed."""
    overload = getattr(_ops, operator).out

    def guarded(*arguments: Any) -> None:
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            raise RuntimeError(
                f"fp8::{operator}: out offers no gradients, but an argument requires one."
            )
        with torch._C._AutoDispatchBelowAutograd():
            overload(*arguments)
        torch.autograd.graph.increment_version(arguments[-1])

    torch.library.impl(f"fp8::{operator}.out", "Autograd", guarded)


def register() -> None:
    torch.library.register_autograd("fp8::gemm", _gemm, setup_context=_save)
    torch.library.register_autograd("fp8::grouped_gemm", _grouped_gemm, setup_context=_save)
    torch.library.register_autograd("fp8::gemm_list", _gemm_list, setup_context=_save_lists)
    torch.library.register_autograd("fp8::gated_gemm", _gated_gemm, setup_context=_save)
    torch.library.register_autograd(
        "fp8::norm_quantize", _norm_quantize, setup_context=_leave_unused_gradients_out
    )
    for operator in ("cast", "quantize"):
        torch.library.register_autograd(f"fp8::{operator}", _refusing(operator))
    for operator in ("gemm", "grouped_gemm", "gemm_list"):
        _guard_out(operator)
