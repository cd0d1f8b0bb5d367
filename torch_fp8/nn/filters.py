"""What a convolution with FP8 filters computes, in 1, 2 or 3 dimensions.

Filters are stored as a linear layer's weight, with a row for each and the channels last.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import grad as torch_gradients

from torch_fp8 import ops
from torch_fp8.formats import half_like
from torch_fp8.nn import functional
from torch_fp8.nn.functional import Frozen
from torch_fp8.recipes import CONV_SCALINGS
from torch_fp8.reference import input_dtype
from torch_fp8.window_operators import conv

# By the number of axes.
_WIDE: dict[int, Callable[..., Tensor]] = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
_INPUT_GRADIENTS: dict[int, Callable[..., Tensor]] = {
    1: torch_gradients.conv1d_input,
    2: torch_gradients.conv2d_input,
    3: torch_gradients.conv3d_input,
}


class Window(NamedTuple):
    """The kernel size, and then torch's arguments in its order."""

    taps: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


def as_filters(rows: Tensor, taps: Sequence[int]) -> Tensor:
    return rows.unflatten(1, (*taps, -1)).movedim(-1, 1)


def as_rows(filters: Tensor) -> Tensor:
    return filters.movedim(1, -1).flatten(1)


def needs_conv(taps: Sequence[int], stride: Sequence[int], groups: int) -> bool:
    """Any other convolution is one product, of patches that are no larger than the image."""
    return groups > 1 or any(map(operator.gt, taps, stride))


def check_input(x: Tensor, window: Window, filter_size: int) -> None:
    """The products would describe the patches or the quantised copy, which the caller never saw."""
    axes = len(window.taps)
    channels = filter_size // math.prod(window.taps) * window.groups
    if x.dim() <= axes or x.shape[-1 - axes] != channels:
        raise RuntimeError(
            f"the input is {list(x.shape)}, but a {axes}-D convolution of {channels} channels "
            f"needs that size in dimension {-1 - axes}."
        )
    if not x.is_floating_point():
        raise RuntimeError(
            f"the input is {x.dtype}, but a convolution needs a floating-point type."
        )


def patches(x: Tensor, window: Window) -> Tensor:
    """As [images, outputs along each axis, K]."""
    axes = len(window.taps)
    if any(window.padding):
        x = F.pad(x, [size for size in reversed(window.padding) for _ in range(2)])
    x = x.movedim(-1 - axes, -1)
    for taps, stride, dilation in zip(window.taps, window.stride, window.dilation, strict=True):
        # Unfolding adds a last dimension, so the next axis takes this one's place from the end.
        if (size := x.shape[-1 - axes]) < (span := (taps - 1) * dilation + 1):
            raise RuntimeError(f"the window spans {span}, but the padded input has only {size}.")
        x = x.unfold(-1 - axes, span, stride)[..., ::dilation]
    return x.movedim(-1 - axes, -1).flatten(-1 - axes)


def in_layout_for(x: Tensor, y: Tensor, window: Window) -> Tensor:
    """`y` is channels-last. It stays so after a 2-D convolution with one group, as released. After
    any other it gets the layout that torch would give it, on which a model's `view` relies."""
    axes = len(window.taps)
    if axes == 2 and window.groups == 1:
        return y
    is_channels_last = x.movedim(-1 - axes, -1).is_contiguous() and not x.is_contiguous()
    return y if is_channels_last and axes > 1 else y.contiguous()


def _quantized(x: Tensor, frozen: Frozen) -> tuple[Tensor, Tensor | None]:
    """Makes a batch of images channels-last as it quantises them. A row's scale covers an image."""
    if frozen.input_scaling is None:
        return x.to(half_like(x.dtype)), None
    pixels, scale = x.movedim(1, -1).flatten(1, -2), frozen.input_scale
    dtype = input_dtype(frozen.weight, scale is not None)
    if scale is None and frozen.input_scaling == "tensor":
        data, scale = ops.quantize(pixels, dtype, "tensor")
    else:
        if scale is None:
            # `quantize` gives a row to one block, and an image is too long for that.
            amax = torch.linalg.vector_norm(pixels, torch.inf, (1, 2), keepdim=True)
            scale = ops.quantize(amax, dtype)[1]
        data = ops.cast(pixels, dtype, scale)
    return data.unflatten(1, x.shape[2:]).movedim(-1, 1), scale.reshape(-1, *[1] * (x.dim() - 1))


def _on_conv(x: Tensor, frozen: Frozen, bias: Tensor | None, window: Window) -> Tensor:
    (data, scale), (taps, stride, padding, dilation, groups) = _quantized(x, frozen), window
    weight = as_filters(frozen.weight, taps)
    return conv(data, weight, scale, frozen.scale, bias, stride, padding, dilation, groups, x.dtype)


def _on_patches(x: Tensor, frozen: Frozen, bias: Tensor | None, window: Window) -> Tensor:
    rows = patches(x, window)
    y = functional.product(rows.flatten(0, -2), frozen, bias, None)
    return y.unflatten(0, rows.shape[:-1]).movedim(-1, 1)


def product(
    x: Tensor, frozen: Frozen, bias: Tensor | None, window: Window, scaling: str
) -> Tensor | None:
    """The values of a converted layer, for a batch. None for groups whose scales `conv` lacks."""
    check_input(x, window, frozen.weight.shape[-1])
    if scaling in CONV_SCALINGS and needs_conv(window.taps, window.stride, window.groups):
        return in_layout_for(x, _on_conv(x, frozen, bias, window), window)
    if window.groups == 1:
        return in_layout_for(x, _on_patches(x, frozen, bias, window), window)
    return None


def convolve(x: Tensor, frozen: Frozen, bias: Tensor | None, window: Window) -> Tensor:
    """`conv` on a wide batch, with gradients."""
    x = functional.autocast(x)
    if not torch.compiler.is_compiling() and functional.is_transformed():
        weight = as_filters(frozen.values(x.dtype), window.taps)  # `conv` has no rule for these.
        bias = None if bias is None else bias.to(x.dtype)
        return _WIDE[len(window.taps)](x, weight, bias, *window[1:])
    if functional.wants_gradient(x, bias):
        return _FrozenFilters.apply(x, bias, window, *frozen)
    with functional.below_autograd():
        return _on_conv(x, frozen, bias, window)


class _FrozenFilters(torch.autograd.Function):
    """Gradients pass straight through the quantisation of the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, window: Window, *parts: Any) -> Tensor:
        frozen = Frozen(*parts)
        ctx.save_for_backward(frozen.weight, frozen.scale)
        ctx.shape, ctx.window = x.shape, window
        return _on_conv(x, frozen, bias, window)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight, scale), (taps, *options) = ctx.saved_tensors, ctx.window
        grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if ctx.needs_input_grad[0]:
            filters = as_filters(ops.cast(weight, grad.dtype, scale), taps)
            grads[0] = _INPUT_GRADIENTS[len(taps)](ctx.shape, filters, grad, *options)
        if ctx.needs_input_grad[1]:
            grads[1] = grad.sum((0, *range(2, grad.dim())))
        return tuple(grads)
