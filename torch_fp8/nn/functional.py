"""What an FP8 linear layer computes, forwards and backwards."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from torch_fp8 import ops
from torch_fp8.formats import HALF_DTYPES, LAYER_SCALINGS


def linear(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, input_scaling: str | None
) -> Tensor:
    """x @ (weight * scale).T + bias for a 2-D x, which stays wide if `input_scaling` is None."""
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return _FrozenWeight.apply(x, weight, scale, bias, input_scaling)
    # No gradient is wanted, and the operators' autograd layer would double their time on the host.
    with nullcontext() if torch.compiler.is_compiling() else torch._C._AutoDispatchBelowAutograd():
        if input_scaling is None:
            data, x_scale = x if x.dtype in HALF_DTYPES else x.bfloat16(), None
        else:
            data, x_scale = ops.quantize(x, None, input_scaling)
        return ops.gemm(data, weight.t(), x_scale, scale.t(), bias, x.dtype)


class _FrozenWeight(torch.autograd.Function):
    """Gradients pass straight through the quantisation of the input."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        scale: Tensor,
        bias: Tensor | None,
        input_scaling: str | None,
    ) -> Tensor:
        ctx.save_for_backward(weight, scale)
        return linear(
            x.detach(), weight, scale, None if bias is None else bias.detach(), input_scaling
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, scale = ctx.saved_tensors
        grad_x = grad @ ops.cast(weight, grad.dtype, scale) if ctx.needs_input_grad[0] else None
        return grad_x, None, None, grad.sum(0) if ctx.needs_input_grad[3] else None, None


def _product(
    x: Tensor, y: Tensor, scalings: tuple[str, str], bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """x @ y.T, each quantised along the dimension that is summed."""
    a, scale_a = ops.quantize(x, None, scalings[0])
    b, scale_b = ops.quantize(y, None, scalings[1])
    return ops.gemm(a, b.t(), scale_a, scale_b.t(), bias, dtype)


class TrainedWeight(torch.autograd.Function):
    """The forward product and both backward ones in FP8, from a wide weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, scaling: str) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.scalings = LAYER_SCALINGS[scaling]
        return _product(x, weight, ctx.scalings, bias, x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, _ = ctx.needs_input_grad
        return (
            _product(grad, weight.t(), ctx.scalings, None, x.dtype) if needs_x else None,
            _product(grad.t(), x.t(), ctx.scalings, None, weight.dtype) if needs_weight else None,
            grad.sum(0) if needs_bias else None,
            None,
        )
