"""Convolution and pooling in plain torch."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_fp8 import reference
from torch_fp8.formats import default_out_dtype


def _channels_last(y: Tensor, axes: int) -> Tensor:
    """Not a view, which autograd would not let a caller change in place."""
    order = [*range(y.dim())]
    order.append(order.pop(-axes - 1))
    return torch.empty_permuted(y.shape, order, dtype=y.dtype, device=y.device).copy_(y)


def _along(vector: Tensor, later_dims: int) -> Tensor:
    return vector.float().reshape(vector.numel(), *[1] * later_dims)


def _operand(x: Tensor, scale: Tensor | None) -> Tensor:
    wide = reference._operand(x, None)
    return wide if scale is None else wide * _along(scale, x.dim() - 1)


def conv(
    x: Tensor,
    weight: Tensor,
    scale_x: Tensor | None = None,
    scale_weight: Tensor | None = None,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
    out_dtype: torch.dtype | None = None,
    activation: str = "none",
    addend: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    scale_out: Tensor | None = None,
    fast_accum: bool = False,
) -> Tensor:
    axes = weight.dim() - 2
    is_batch = x.dim() == weight.dim()
    images, filters = _operand(x if is_batch else x[None], scale_x), _operand(weight, scale_weight)
    # The last flags turn cuDNN off. It may choose TF32, or a transform that rounds small integers.
    with torch.autocast(x.device.type, enabled=False):
        y = torch._convolution(
            images,
            filters,
            None,
            stride,
            padding,
            dilation,
            False,
            [0],
            groups,
            False,
            False,
            False,
        )
    y = y if is_batch else y[0]
    bias = None if bias is None else _along(bias, axes)
    y = reference.finish(alpha * y, bias, activation, addend, beta, scale_out)
    dtype = out_dtype or default_out_dtype(x.dtype, weight.dtype)
    return _channels_last(reference.round_to(y, dtype), axes)


def pooled_axes(x: Tensor, kernel_size: Sequence[int]) -> int:
    return len(kernel_size) if len(kernel_size) > 1 else max(x.dim() - 2, 1)


def max_pool(x: Tensor, kernel_size: Sequence[int], *options: Any) -> Tensor:
    axes = pooled_axes(x, kernel_size)
    y = getattr(F, f"max_pool{axes}d")(x.float(), kernel_size, *options)
    return _channels_last(reference.round_to(y, x.dtype, x.dtype != torch.float8_e5m2), axes)


def _avg_pool3d(
    x: Tensor, window: list[Sequence[int]], edges: tuple[bool, bool], divisor: int | None
) -> Tensor:
    """torch's own refuses an image that holds the window only with its padding. So this pools the
    planes and then the depth, in float64, where dividing twice costs fp32 nothing."""
    triples = [[*each] * 3 if len(each) == 1 else each for each in window]
    in_plane = [(height, width) for _, height, width in triples]
    in_depth = [(each[0], unit) for each, unit in zip(triples, (1, 1, 0), strict=True)]
    pool: Any = F.avg_pool2d
    planes = pool(x.double().flatten(-4, -3), *in_plane, *edges, divisor)
    lines = planes.unflatten(-3, x.shape[-4:-2]).flatten(-2)
    y = pool(lines, *in_depth, *edges, None if divisor is None else 1)
    return y.unflatten(-1, planes.shape[-2:]).float()


def avg_pool(
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    axes, wide = pooled_axes(x, kernel_size), x.float()
    window = [kernel_size, stride or kernel_size, padding]
    if axes == 1:  # avg_pool1d has no divisor_override.
        window = [[unit, *each] for unit, each in zip((1, 1, 0), window, strict=True)]
        wide = wide.unsqueeze(-2)
    if axes == 3:
        y = _avg_pool3d(wide, window, (ceil_mode, count_include_pad), divisor_override)
    else:
        y = F.avg_pool2d(wide, *window, ceil_mode, count_include_pad, divisor_override)  # type: ignore
    y = y.squeeze(-2) if axes == 1 else y
    return _channels_last(reference.round_to(y, out_dtype or x.dtype), axes)


def register() -> None:
    for kernel in (conv, max_pool, avg_pool):
        torch.library.impl(f"fp8::{kernel.__name__}", ("cpu", "cuda"), kernel)
