"""The FP8 convolution layer."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch.nn.grad import conv2d_input

from torch_fp8 import ops
from torch_fp8.formats import half_like
from torch_fp8.nn import functional
from torch_fp8.nn.linear import Linear
from torch_fp8.reference import input_dtype
from torch_fp8.tuning.problem import CONV_SCALINGS
from torch_fp8.window_operators import conv

# The kernel size, stride, padding and dilation.
Window = tuple[tuple[int, ...], ...]


def is_plain_conv2d(layer: Module) -> bool:
    return type(layer) is torch.nn.Conv2d and layer.groups == 1


def _quantized(x: Tensor, frozen: functional.Frozen) -> tuple[Tensor, Tensor | None]:
    """Makes a batch of images channels-last as it quantises them. A row's scale covers an image."""
    if frozen.input_scaling is None:
        return x.to(half_like(x.dtype)), None
    pixels, scale = x.movedim(1, -1).flatten(1, 2), frozen.input_scale
    dtype = input_dtype(frozen.weight, scale is not None)
    if scale is None and frozen.input_scaling == "tensor":
        data, scale = ops.quantize(pixels, dtype, "tensor")
    else:
        if scale is None:
            # `quantize` gives a row to one block, and an image is too long for that.
            amax = torch.linalg.vector_norm(pixels, torch.inf, (1, 2), keepdim=True)
            scale = ops.quantize(amax, dtype)[1]
        data = ops.cast(pixels, dtype, scale)
    return data.unflatten(1, x.shape[2:]).movedim(-1, 1), scale.reshape(-1, 1, 1, 1)


def as_filters(rows: Tensor, taps: tuple[int, ...]) -> Tensor:
    return rows.unflatten(1, (*taps, -1)).permute(0, 3, 1, 2)


def _convolve(x: Tensor, frozen: functional.Frozen, bias: Tensor | None, window: Window) -> Tensor:
    (data, scale), (taps, stride, padding, dilation) = _quantized(x, frozen), window
    weight = as_filters(frozen.weight, taps)
    return conv(data, weight, scale, frozen.scale, bias, stride, padding, dilation, 1, x.dtype)


class _FrozenConv(torch.autograd.Function):
    """Gradients pass straight through the quantisation of the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, window: Window, *parts: Any) -> Tensor:
        frozen = functional.Frozen(*parts)
        ctx.save_for_backward(frozen.weight, frozen.scale)
        ctx.shape, ctx.window = x.shape, window
        return _convolve(x, frozen, bias, window)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight, scale), (taps, *options) = ctx.saved_tensors, ctx.window
        grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if ctx.needs_input_grad[0]:
            filters = as_filters(ops.cast(weight, grad.dtype, scale), taps)
            grads[0] = conv2d_input(ctx.shape, filters, grad, *options)
        if ctx.needs_input_grad[1]:
            grads[1] = grad.sum((0, 2, 3))
        return tuple(grads)


class Filters(Linear):
    """A frozen `Linear` that can also slide over images. Being called either way, it keeps its
    hooks, offloading and calibration."""

    def forward(self, input: Tensor, window: Window | None = None) -> Tensor:
        if window is None:
            return super().forward(input)
        input = functional.autocast(input)
        if functional.wants_gradient(input, self.bias):
            return _FrozenConv.apply(input, self.bias, window, *self.frozen)
        with functional.below_autograd():
            return _convolve(input, self.frozen, self.bias, window)


class Conv2d(Module):
    """A `torch.nn.Conv2d` with one group. Its output is channels-last in memory, which a following
    convolution reads with no copy."""

    groups, transposed, output_padding = 1, False, (0, 0)
    _padding_name: str | None = None

    def __init__(
        self,
        layer: torch.nn.Conv2d,
        scaling: str = "row",
        weight_only: bool = False,
        training: bool = False,
    ) -> None:
        super().__init__()
        if layer.groups != 1:
            raise ValueError(f"the convolution has {layer.groups} groups, but it must have 1.")
        self.kernel_size, self.stride, self.dilation = (
            layer.kernel_size,
            layer.stride,
            layer.dilation,
        )
        self._padding = tuple(layer._reversed_padding_repeated_twice)
        self._padding_name = layer.padding if isinstance(layer.padding, str) else None
        self._padding_mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        weight = layer.weight.permute(0, 2, 3, 1).flatten(1)
        bias: Any = layer.bias
        # Patches that do not overlap are no larger than the image.
        overlap = any(map(operator.gt, self.kernel_size, self.stride))
        kind = Filters if overlap and scaling in CONV_SCALINGS and not training else Linear
        self.linear = kind.from_weight(weight, bias, scaling, weight_only, training)
        self.train(layer.training)

    @property
    def weight(self) -> Tensor:
        """As [out, in, height, width]."""
        return as_filters(self.linear.weight, self.kernel_size)

    @property
    def bias(self) -> Tensor | None:
        return self.linear.bias

    @property
    def in_channels(self) -> int:
        return self.weight.shape[1]

    @property
    def out_channels(self) -> int:
        return self.linear.out_features

    @property
    def padding(self) -> tuple[int, int] | str:
        left, right, top, bottom = self._padding
        is_even = (left, top) == (right, bottom)
        return "same" if not is_even else self._padding_name or (top, left)

    @property
    def padding_mode(self) -> str:
        return "zeros" if self._padding_mode == "constant" else self._padding_mode

    def forward(self, input: Tensor) -> Tensor:
        is_transformed = not torch.compiler.is_compiling() and functional.is_transformed()
        if not isinstance(self.linear, Filters) or is_transformed or input.dim() not in (3, 4):
            return self._on_patches(input)
        left, right, top, bottom = self._padding
        if self._padding_mode != "constant" or (left, top) != (right, bottom):
            input, top, left = F.pad(input, self._padding, self._padding_mode), 0, 0
        window = (self.kernel_size, self.stride, (top, left), self.dilation)
        return (
            self.linear(input, window) if input.dim() == 4 else self.linear(input[None], window)[0]
        )

    def _on_patches(self, input: Tensor) -> Tensor:
        if any(self._padding):
            input = F.pad(input, self._padding, self._padding_mode)
        patches = input.movedim(-3, -1)
        for axis in range(2):
            size, dilation = self.kernel_size[axis], self.dilation[axis]
            # Unfolding adds a last dimension, so the next axis is again third from the end.
            patches = patches.unfold(-3, (size - 1) * dilation + 1, self.stride[axis])
            patches = patches[..., ::dilation]
        return self.linear(patches.movedim(-3, -1).flatten(-3)).movedim(-1, -3)
