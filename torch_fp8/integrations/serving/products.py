"""Our operators, on tensors in the shapes that servers keep them in."""

import torch
from torch import Tensor

from torch_fp8 import ops
from torch_fp8.formats import FP8_DTYPES, e4m3_like, half_like
from torch_fp8.integrations.serving.host import Unsupported


def linear(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    input_scaling: str | None,
    input_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    pow2: bool = False,
    global_scale: Tensor | None = None,
) -> Tensor:
    """x[..., K] @ weight[K, N] + bias, where `scale` is 2-D and lies as `weight` does.

    Args:
        input_scaling: for `quantize`. None keeps the input in 16 bits.
        input_scale: a static scale, which replaces `input_scaling`, or the scale of an FP8 `x`.
        global_scale: NVFP4's second scale.
    """
    rows = x.reshape(-1, x.shape[-1])
    if x.dtype in FP8_DTYPES:
        data = rows
    elif input_scale is not None:
        # The host has adjusted this scale to the encoding that it gave the weight.
        narrow = torch.int8 if weight.dtype == torch.int8 else e4m3_like(weight.dtype)
        data = ops.cast(rows, narrow, input_scale)
    elif input_scaling is None:
        data = rows.to(half_like(x.dtype))
    else:
        data, input_scale = ops.quantize(rows, None, input_scaling, pow2)
    y = ops.gemm(
        data, weight, input_scale, scale, bias, out_dtype or x.dtype, global_scale_b=global_scale
    )
    return y.view(*x.shape[:-1], weight.shape[1])


def require_groups(scale: Tensor, k: int, size: int) -> None:
    """A shard that ends inside a group has too few scales, and the operators might read those as
    larger groups."""
    if scale.shape[-1] * size != k:
        raise Unsupported(
            f"torch_fp8 needs a scale for each {size} of a shard's {k} columns, but has "
            f"{scale.shape[-1]}. Does the tensor-parallel size cut a group?"
        )


def as_e8m0(scale: Tensor) -> Tensor:
    """Servers hold MX scales as bytes."""
    return scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale


def expert_scale(scale: Tensor) -> Tensor:
    """The 3-D form of a scale for each expert, each of their rows, or each of their blocks."""
    return as_e8m0(scale) if scale.dim() == 3 else scale.reshape(len(scale), -1, 1)
