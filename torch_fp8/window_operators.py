"""Convolution and pooling in 1, 2 or 3 dimensions. Results are channels-last in memory, and an
input that is not is first copied. None offers a gradient."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_fp8.ops import _call, _ops

# One number for all axes, or one for each.
PerAxis = int | Sequence[int]


def _listed(option: PerAxis) -> list[int]:
    return list(option) if isinstance(option, Sequence) else [option]


def _padded(
    x: Tensor, weight: Tensor, name: str, stride: list[int], dilation: list[int]
) -> tuple[Tensor, list[int]]:
    """As in torch, an odd total puts the extra zero after the image, which takes a copy."""
    if name not in ("same", "valid"):
        raise RuntimeError(f"fp8::conv: padding is {name!r}, but it must be same, valid or sizes.")
    if name == "valid":
        return x, [0]
    if any(step != 1 for step in stride):
        raise RuntimeError(f"fp8::conv: stride is {stride}, but with padding='same' it must be 1.")
    steps = dilation * weight.dim()  # The operator refuses a wrong number of them.
    totals = [(taps - 1) * step for taps, step in zip(weight.shape[2:], steps, strict=False)]
    extra = [each for total in reversed(totals) for each in (0, total % 2)]
    return F.pad(x, extra) if any(extra) else x, [total // 2 for total in totals]


def conv(
    x: Tensor,
    weight: Tensor,
    scale_x: Tensor | None = None,
    scale_weight: Tensor | None = None,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    out_dtype: torch.dtype | None = None,
    activation: str = "none",
    addend: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    scale_out: Tensor | None = None,
    fast_accum: bool = False,
) -> Tensor:
    """torch's conv1d, conv2d or conv3d of `x * scale_x` and `weight * scale_weight`. The arguments
    from `out_dtype` on are those of `gemm`.

    Patches never reach memory. On a GPU, a copy pads each group's channels to a multiple of 16. On
    sm_90, only e4m3fn by e4m3fn runs on wgmma, with strides up to 8, padding up to 16, windows that
    span up to 32 pixels and reach at most 16 beyond their padding, and groups of a multiple of 128
    channels.

    Args:
        x: [images, channels, ...] or [channels, ...], in FP8, fp16 or bf16.
        weight: [out channels, channels / groups, ...], in FP8 or the type of a 16-bit x.
        scale_x: one element, or [images, 1, ...] with as many dimensions as x.
        scale_weight: one element, or one for each out channel.
    """
    stride, dilation = _listed(stride), _listed(dilation)
    if isinstance(padding, str):
        x, padding = _padded(x, weight, padding, stride, dilation)
    window = (stride, _listed(padding), dilation, groups)
    epilogue = (out_dtype, activation, addend, alpha, beta, scale_out, fast_accum)
    return _call(_ops.conv.default, x, weight, scale_x, scale_weight, bias, *window, *epilogue)


def max_pool(
    x: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """torch's max pooling of FP8 data. A positive scale of x is that of the result too. NaN and
    infinity are kept.

    Args:
        x: [images, channels, ...]. One image may lack the first dimension, if `kernel_size` has a
            number for each of 2 or 3 axes, or x has 2 dimensions.
    """
    window = map(_listed, (kernel_size, () if stride is None else stride, padding, dilation))
    return _call(_ops.max_pool.default, x, *window, ceil_mode)


def avg_pool(
    x: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """torch's average pooling of FP8 data, in fp32. x is as for `max_pool`.

    Args:
        out_dtype: bf16, fp16, fp32 or an FP8 type, which saturates. The default is the type of x.
    """
    window = map(_listed, (kernel_size, () if stride is None else stride, padding))
    rest = (ceil_mode, count_include_pad, divisor_override, out_dtype)
    return _call(_ops.avg_pool.default, x, *window, *rest)
