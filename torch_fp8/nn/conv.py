"""Convolution as a product of patches and an FP8 weight."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from torch_fp8.nn.linear import Linear


def is_plain_conv2d(layer: Module) -> bool:
    return type(layer) is torch.nn.Conv2d and layer.groups == 1


class Conv2d(Module):
    """A `torch.nn.Conv2d` with one group. Its output is channels-last in memory, which a following
    1x1 convolution reads with no copy."""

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
        self.linear = Linear.from_weight(weight, bias, scaling, weight_only, training)
        self.train(layer.training)

    @property
    def weight(self) -> Tensor:
        """As [out, in, height, width]."""
        return self.linear.weight.unflatten(1, (*self.kernel_size, -1)).permute(0, 3, 1, 2)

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
        if any(self._padding):
            input = F.pad(input, self._padding, self._padding_mode)
        patches = input.movedim(-3, -1)
        for axis in range(2):
            size, dilation = self.kernel_size[axis], self.dilation[axis]
            # Unfolding adds a last dimension, so the next axis is again third from the end.
            patches = patches.unfold(-3, (size - 1) * dilation + 1, self.stride[axis])
            patches = patches[..., ::dilation]
        return self.linear(patches.movedim(-3, -1).flatten(-3)).movedim(-1, -3)
