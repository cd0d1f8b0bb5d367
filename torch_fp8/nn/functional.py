"""What an FP8 layer computes, forwards and backwards."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_fp8 import linear_operator, ops
from torch_fp8.autograd import sum_by_group
from torch_fp8.dequantize_operator import dequantize
from torch_fp8.formats import E2M1, FOUR_BIT_DTYPES, half_like, packing
from torch_fp8.input_gradient import input_gradient
from torch_fp8.recipes import RECIPES, Recipe, ScaleLayout
from torch_fp8.reference import input_dtype


class Frozen(NamedTuple):
    """A quantised weight of [N, K] or [G, N, K], and how inputs are prepared for it."""

    weight: Tensor
    scale: Tensor
    input_scaling: str | None  # For `quantize`. None keeps the input in 16 bits.
    input_scale: Tensor | None  # A static scale, which replaces `input_scaling`.
    # NVFP4's. Each row has a copy, [..., N, 1], so that rows can be cut and joined freely.
    global_scale: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the values, which 4-bit codes hold two to an element."""
        *leading, columns = self.weight.shape
        return (*leading, columns * packing(self.weight.dtype))

    @property
    def is_packed(self) -> bool:
        return self.weight.dtype in FOUR_BIT_DTYPES

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Frozen":
        """Changes the codes and each scale that lies along them."""
        outer = None if self.global_scale is None else change(self.global_scale)
        return self._replace(
            weight=change(self.weight), scale=change(self.scale), global_scale=outer
        )

    def values(self, dtype: torch.dtype) -> Tensor:
        if self.is_packed:
            return dequantize(self.weight, self.scale, self.global_scale, dtype)
        if self.weight.dtype == torch.int8:
            return self.weight.float().mul_(self.scale).to(dtype).contiguous()
        return ops.cast(self.weight, dtype, self.scale)


def movable(part: Tensor) -> Tensor:
    """The same memory, in a type that torch can copy and fill. It cannot do so with packed e2m1."""
    return part.view(torch.uint8) if part.dtype == E2M1 else part


def quantize_weight(
    weight: Tensor, dtype: torch.dtype, layout: ScaleLayout, seed: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each matrix of a stack gets scales of its own, even where one scale covers a matrix."""
    if weight.dim() == 2 or layout.block_rows is not None:
        return ops.quantize(weight, dtype, layout.name, seed=seed)
    data, scale = ops.quantize(weight.flatten(1), dtype, "row", seed=seed)
    return data.view(weight.shape), scale[:, None]


def is_autocast(input: Tensor) -> bool:
    return input.device.type != "meta" and torch.is_autocast_enabled(input.device.type)


def autocast(input: Tensor) -> Tensor:
    return input.to(torch.get_autocast_dtype(input.device.type)) if is_autocast(input) else input


def as_rows(input: Tensor) -> Tensor:
    """The input as a matrix, in autocast's type if that is on."""
    return autocast(input).reshape(math.prod(input.shape[:-1]), input.shape[-1])


def product(x: Tensor, frozen: Frozen, bias: Tensor | None, offsets: Tensor | None) -> Tensor:
    """The values of `linear`. Without `offsets`, both operands may be stacks of matrices."""
    weight, scale, input_scaling, x_scale, outer = frozen
    if weight.dim() == 2:
        return linear_operator.linear(x, weight, scale, input_scaling, x_scale, bias, None, outer)
    if x_scale is not None:
        data = ops.cast(x, input_dtype(weight, True), x_scale)
    elif input_scaling is None:
        data = x.to(half_like(x.dtype))
    else:
        data, x_scale = ops.quantize(x, input_dtype(weight, False), input_scaling)
    rest, outer = (x_scale, scale.mT, bias, x.dtype), None if outer is None else outer.mT
    if offsets is None:
        return ops.gemm(data, weight.mT, *rest, global_scale_b=outer)
    return ops.grouped_gemm(data, weight.mT, offsets, *rest, global_scale_b=outer)


def is_transformed() -> bool:
    """Under forward mode and `torch.func`, a tensor does not show that it carries a derivative."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def wants_gradient(x: Tensor, bias: Tensor | None) -> bool:
    return torch.is_grad_enabled() and (
        x.requires_grad or (bias is not None and bias.requires_grad)
    )


def below_autograd() -> AbstractContextManager[Any]:
    """For calls that want no gradient, whose time on the host the autograd layer would double."""
    if torch.compiler.is_compiling() or is_transformed():
        return nullcontext()
    return torch._C._AutoDispatchBelowAutograd()


def linear(x: Tensor, frozen: Frozen, bias: Tensor | None, offsets: Tensor | None = None) -> Tensor:
    """x @ (weight * scale).T + bias for a 2-D x. With `offsets`, each group has its own weight."""
    if offsets is None and not torch.compiler.is_compiling() and is_transformed():
        return product(x, frozen, bias, None)  # `torch.func` can run the operator's own gradient.
    if wants_gradient(x, bias):
        return _FrozenWeight.apply(x, bias, offsets, *frozen)
    with below_autograd():
        return product(x, frozen, bias, offsets)


class _FrozenWeight(torch.autograd.Function):
    """Gradients pass straight through the quantisation of the input."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        offsets: Tensor | None,
        weight: Tensor,
        scale: Tensor,
        input_scaling: str | None,
        input_scale: Tensor | None,
        global_scale: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(weight, scale, offsets, global_scale)
        frozen = Frozen(weight, scale, input_scaling, input_scale, global_scale)
        return product(x.detach(), frozen, None if bias is None else bias.detach(), offsets)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, scale, offsets, global_scale = ctx.saved_tensors
        grad_x = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_x = input_gradient(grad, weight, scale, offsets, grad.dtype, global_scale)
        if ctx.needs_input_grad[1]:
            grad_bias = grad.sum(0) if offsets is None else sum_by_group(grad, offsets)
        return grad_x, grad_bias, None, None, None, None, None, None


def _trained_product(
    x: Tensor,
    y: Tensor,
    recipe: Recipe,
    bias: Tensor | None,
    offsets: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """x @ y.mT, each quantised along the contracted dimension."""
    a, scale_a = ops.quantize(x.detach(), None, recipe.input.name)
    b, scale_b = quantize_weight(y.detach(), a.dtype, recipe.weight)
    if offsets is None:
        return ops.gemm(a, b.mT, scale_a, scale_b.mT, bias, dtype)
    return ops.grouped_gemm(a, b.mT, offsets, scale_a, scale_b.mT, bias, dtype)


class TrainedWeight(torch.autograd.Function):
    """The forward product and both backward ones in FP8, from a wide weight. With `offsets`, each
    group of rows has its own weight."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scaling: str,
        offsets: Tensor | None = None,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, offsets)
        ctx.recipe = RECIPES[scaling]
        return _trained_product(x, weight, ctx.recipe, bias, offsets, x.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, offsets = ctx.saved_tensors
        grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if ctx.needs_input_grad[0]:
            grads[0] = _trained_product(grad, weight.mT, ctx.recipe, None, offsets, x.dtype)
        if ctx.needs_input_grad[1]:
            grads[1] = _trained_product(grad.t(), x.t(), ctx.recipe, None, offsets, weight.dtype)
        if ctx.needs_input_grad[2]:
            grads[2] = grad.sum(0) if offsets is None else sum_by_group(grad, offsets)
        return tuple(grads)
