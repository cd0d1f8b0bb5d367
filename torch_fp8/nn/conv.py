"""The FP8 convolution layers."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from torch_fp8.nn import filters, functional
from torch_fp8.nn.filters import Window
from torch_fp8.nn.linear import Linear, has_replaced
from torch_fp8.nn.scaled_tensor import WIDE_DTYPES, ScaledTensor
from torch_fp8.recipes import CONV_SCALINGS

_DEPTHWISE_MULTIPLE = 4  # Of the channels that the depthwise kernel takes.
_LEAST_GROUP = 64  # Each group has tiles of its own, which fewer channels would leave mostly empty.


class Filters(Linear):
    """A frozen `Linear` that can also slide over images. Being called either way, it keeps its
    hooks, offloading and calibration."""

    def forward(self, input: Tensor, window: Window | None = None) -> Tensor:
        if window is None:
            return super().forward(input)
        return filters.convolve(input, self.frozen, self.bias, window)


def _is_depthwise(layer: Any) -> bool:
    return 1 < layer.groups == layer.in_channels == layer.out_channels


def _window_of(layer: Any) -> Window:
    """What torch's layer convolves with now. Code that dilates a backbone or resizes a stem sets
    these after construction, at times to one number, and torch never reads `kernel_size`."""
    taps = tuple(layer.weight.shape[2:])

    def per_axis(option: Any) -> tuple[int, ...]:
        sizes = tuple(option) if isinstance(option, Sequence) else (option,)
        return sizes * len(taps) if len(sizes) == 1 else sizes

    padding = per_axis(0 if isinstance(layer.padding, str) else layer.padding)
    return Window(taps, per_axis(layer.stride), padding, per_axis(layer.dilation), layer.groups)


def _padding_of(layer: Any, window: Window) -> tuple[int, ...]:
    """In the order of `F.pad`. For modes other than zeros, torch keeps its first sizes."""
    if layer.padding_mode != "zeros":
        return tuple(layer._reversed_padding_repeated_twice)
    totals = [2 * size for size in window.padding]
    if layer.padding == "same":
        totals = [(n - 1) * step for n, step in zip(window.taps, window.dilation, strict=True)]
    return tuple(size for total in reversed(totals) for size in (total // 2, total - total // 2))


class Conv(Module):
    """One of torch's convolutions on FP8 kernels. It keeps its weight in a `Linear`.

    So its keys are `linear.weight` and the like. They hold each filter as one row, and
    `load_state_dict` cannot tell a 1x3 kernel from a 3x1 one. The output of a `Conv2d` with one
    group is channels-last. The others' is contiguous, unless a 2-D or 3-D input is channels-last.

    Where it runs on `conv`, the backward pass widens the filters. A layer from a pickle that
    predates `conv` writes its patches to memory instead. So does any under `torch.func`, where
    groups run wide.

    Args:
        layer: is left as it is. The bias is shared.
        scaling, weight_only, training: as for `Linear`. A depthwise convolution is always
            weight-only, because quantising its input would take longer than convolving it.
    """

    replaces: ClassVar[type[Module]]
    transposed = False
    groups = 1  # The first release's pickles lack this and the next.
    _padding_name: str | None = None

    def __init__(
        self, layer: Any, scaling: str = "row", weight_only: bool = False, training: bool = False
    ) -> None:
        super().__init__()
        if not isinstance(layer, self.replaces):
            raise TypeError(
                f"{type(self).__name__} takes a torch.nn.{self.replaces.__name__}, "
                f"not {type(layer).__name__}."
            )
        source: Any = layer
        window = _window_of(layer)
        self.kernel_size, self.stride, _, self.dilation, self.groups = window
        self._padding = _padding_of(layer, window)
        self._padding_name = source.padding if isinstance(source.padding, str) else None
        self._padding_mode = "constant" if source.padding_mode == "zeros" else source.padding_mode
        has_conv = scaling in CONV_SCALINGS and not training
        if self.groups > 1 and not has_conv:
            raise ValueError(
                f"the convolution has {self.groups} groups, which need tensor or row scaling and "
                "frozen weights."
            )
        slides = has_conv and filters.needs_conv(self.kernel_size, self.stride, self.groups)
        kind, weight = Filters if slides else Linear, source.weight
        options = (scaling, weight_only, training)
        is_quantized = isinstance(weight, ScaledTensor) and weight.taps is not None
        if is_quantized and (weight.scaling, weight.weight_only, False) == options:
            self.linear: Linear = kind.from_quantized(weight.frozen, source.bias, scaling)
            self.linear.wide_dtype = weight.dtype
        else:
            rows, weight_only = filters.as_rows(weight), weight_only or _is_depthwise(layer)
            self.linear = kind.from_weight(rows, source.bias, scaling, weight_only, training)
        self.train(layer.training)

    def scaled_weight(self) -> Tensor:
        """The values of the filters. Frozen ones share this layer's memory."""
        rows = self.linear.scaled_weight()
        if isinstance(rows, ScaledTensor):
            return rows.as_filters(self.kernel_size)
        return filters.as_filters(rows, self.kernel_size).contiguous()

    @property
    def weight(self) -> Tensor:
        """As [out, in / groups, ...]. A `Conv2d` with one group shows bare codes, as released."""
        if self.linear.learns or (len(self.kernel_size), self.groups) == (2, 1):
            return filters.as_filters(self.linear.weight, self.kernel_size)
        if torch.compiler.is_compiling():  # A graph cannot make a ScaledTensor.
            values = self.linear.frozen.values(self.linear.wide_dtype or torch.float32)
            return filters.as_filters(values, self.kernel_size)
        return self.scaled_weight()

    @property
    def bias(self) -> Tensor | None:
        return self.linear.bias

    @property
    def in_channels(self) -> int:
        return filters.as_filters(self.linear.weight, self.kernel_size).shape[1] * self.groups

    @property
    def out_channels(self) -> int:
        return self.linear.out_features

    @property
    def padding(self) -> tuple[int, ...] | str:
        before, after = self._padding[-2::-2], self._padding[::-2]
        return "same" if before != after else self._padding_name or before

    @property
    def padding_mode(self) -> str:
        return "zeros" if self._padding_mode == "constant" else self._padding_mode

    @property
    def output_padding(self) -> tuple[int, ...]:
        return (0,) * len(self.kernel_size)

    def forward(self, input: Tensor) -> Tensor:
        axes, x, padding = len(self.kernel_size), input, self._padding[::-2]
        window = Window(self.kernel_size, self.stride, padding, self.dilation, self.groups)
        filters.check_input(x, window, self.linear.in_features)
        if self._padding_mode != "constant" or padding != self._padding[-2::-2]:
            x = F.pad(x, self._padding, self._padding_mode)
            window = Window(self.kernel_size, self.stride, (0,) * axes, self.dilation, self.groups)
        is_transformed = not torch.compiler.is_compiling() and functional.is_transformed()
        is_usual = not is_transformed and x.dim() - axes in (1, 2)
        if not isinstance(self.linear, Filters) or (self.groups == 1 and not is_usual):
            y = self.linear(filters.patches(x, window)).movedim(-1, -1 - axes)
        elif x.dim() == axes + 1:
            y = self.linear(x[None], window)[0]
        else:
            y = self.linear(x, window)
        return filters.in_layout_for(input, y, window)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """Also takes the keys of torch's layer."""
        if (weight := state.pop(f"{prefix}weight", None)) is not None:
            shape = filters.as_filters(self.linear.weight, self.kernel_size).shape
            if weight.shape == shape:
                state[f"{prefix}linear.weight"] = filters.as_rows(weight)
            else:
                errors = arguments[-1]
                errors.append(
                    f"{prefix}weight is {list(weight.shape)}, but the model needs {list(shape)}."
                )
        if f"{prefix}bias" in state:
            state[f"{prefix}linear.bias"] = state.pop(f"{prefix}bias")
        super()._load_from_state_dict(state, prefix, *arguments)


class Conv1d(Conv):
    __doc__, replaces = Conv.__doc__, torch.nn.Conv1d


class Conv2d(Conv):
    __doc__, replaces = Conv.__doc__, torch.nn.Conv2d


class Conv3d(Conv):
    __doc__, replaces = Conv.__doc__, torch.nn.Conv3d


# By the class of torch's that each replaces. A subclass may compute something else.
KINDS: dict[type[Module], type[Conv]] = {kind.replaces: kind for kind in (Conv1d, Conv2d, Conv3d)}


def obstacle(layer: Any, scaling: str, training: bool) -> str | None:
    """Why `convert` leaves one of torch's convolutions wide."""
    # Code that tiles images seamlessly, for one, replaces a method of each layer.
    if has_replaced(layer, "forward") or has_replaced(layer, "_conv_forward"):
        return "a convolution whose forward was replaced"
    if type(layer) is torch.nn.Conv2d and layer.groups == 1:
        return None  # As released.
    if training:
        return "only a Conv2d with one group trains in FP8"
    if layer.weight.dtype not in WIDE_DTYPES:
        return f"a convolution in {layer.weight.dtype}"
    if layer._forward_hooks or layer._forward_pre_hooks:
        return "a convolution with hooks"
    taps, stride, *_ = _window_of(layer)
    if filters.needs_conv(taps, stride, layer.groups) and scaling not in CONV_SCALINGS:
        return "this convolution needs tensor or row scaling"
    is_narrow = min(layer.in_channels, layer.out_channels) < _LEAST_GROUP * layer.groups
    has_own_kernel = _is_depthwise(layer) and layer.groups % _DEPTHWISE_MULTIPLE == 0
    if layer.groups > 1 and is_narrow and not has_own_kernel:
        return "a convolution with narrow groups, which would be slow"
    return None
