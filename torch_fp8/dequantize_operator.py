"""`fp8::dequantize`, for 4-bit weights: its wrapper, reference and fake."""

import torch
from torch import Tensor

from torch_fp8 import backend, fakes, four_bit, ops


def dequantize(
    weight: Tensor,
    scale: Tensor,
    global_scale: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    first: int = 0,
    end: int | None = None,
) -> Tensor:
    """The values of a 4-bit weight of [..., N, K / 2], as `quantize` returns it.

    Args:
        dtype: float32, or a 16-bit type, which saturates.
        first, end: the columns of K to take, in multiples of 16. The scales cover all of K.
    """
    return ops._call(
        torch.ops.fp8.dequantize.default, weight, scale, global_scale, dtype, first, end
    )


def _reference(
    weight: Tensor,
    scale: Tensor,
    global_scale: Tensor | None,
    dtype: torch.dtype,
    first: int = 0,
    end: int | None = None,
) -> Tensor:
    return four_bit.dequantize(weight, scale, global_scale, dtype)[..., first:end].contiguous()


def _fake(
    weight: Tensor,
    scale: Tensor,
    global_scale: Tensor | None,
    dtype: torch.dtype,
    first: int = 0,
    end: int | None = None,
) -> Tensor:
    columns = (2 * weight.shape[-1] if end is None else end) - first
    return weight.new_empty((*weight.shape[:-1], columns), dtype=dtype)


def register() -> None:
    if backend.NAME == "reference":
        torch.library.impl("fp8::dequantize", ("cpu", "cuda"), _reference)
    fakes._register(torch.ops.fp8.dequantize.default, _fake)
