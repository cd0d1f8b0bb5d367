"""The gradient of a product's input, from a narrow weight of which no wide copy is made."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from torch_fp8 import four_bit, ops, reference
from torch_fp8.dequantize_operator import dequantize
from torch_fp8.formats import FOUR_BIT_DTYPES, FP8_DTYPES, HALF_DTYPES, ceil_div, half_like, packing
from torch_fp8.recipes import BLOCK_128X128, block_size

# The most of a weight that is wide at one time, where its scales leave no other way.
_SLAB_BYTES = 16 << 20
_TILE = 128  # A slab that is wider has whole tiles of the product.


def group_of_rows(rows: int, offsets: Tensor) -> Tensor:
    """A row that is in no group gets the number after the last."""
    return torch.searchsorted(offsets.long(), torch.arange(rows, device=offsets.device), right=True)


def _high_half(x: Tensor) -> Tensor:
    """The bits of fp32 that bf16 holds. Inductor would leave out a cast to bf16 and back."""
    return (x.view(torch.int32) & -(1 << 16)).view(torch.float32)


def _product(
    grad: Tensor, weight: Tensor, scale: Tensor | None, offsets: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """An fp32 gradient is multiplied in three bf16 parts, which keep all of its bits."""
    if grad.dtype not in HALF_DTYPES:
        rest = (grad - (high := _high_half(grad))).masked_fill(grad.isinf(), 0)
        parts = (high, middle := _high_half(rest), rest - middle)
        first, second, third = (
            _product(part.bfloat16(), weight, scale, offsets, torch.float32) for part in parts
        )
        return (first + (second + third)).to(dtype)
    if offsets is None:
        return ops.gemm(grad, weight, None, scale, None, dtype)
    return ops.grouped_gemm(grad, weight, offsets, None, scale, None, dtype)


def _slabs(
    weight: Tensor, scale: Tensor, global_scale: Tensor | None, dtype: torch.dtype
) -> Iterator[Tensor]:
    """The weight's values, a few whole blocks of K at a time."""
    is_packed = weight.dtype in FOUR_BIT_DTYPES
    k = weight.shape[-1] * packing(weight.dtype)
    block = four_bit.LEAST_GROUP if is_packed else block_size(k, scale.shape[-1])
    size = 4 if weight.dtype == torch.int8 else dtype.itemsize
    step = block * max(_SLAB_BYTES // (size * block * math.prod(weight.shape[:-1])), 1)
    if step > _TILE:
        step -= step % max(_TILE, block)
    for first in range(0, k, step):
        end = min(first + step, k)
        if is_packed:
            yield dequantize(weight, scale, global_scale, dtype, first, end)
            continue
        codes, factors = weight[..., first:end], scale[..., first // block : ceil_div(end, block)]
        if codes.dtype in FP8_DTYPES:
            yield ops.cast(codes, dtype, factors, saturate=False)
        else:
            yield reference.dequantize(codes, factors).to(dtype)


def _wide_product(grad: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    # An autocast to fp16 around the backward pass would overflow.
    with nullcontext() if grad.is_meta else torch.autocast(grad.device.type, enabled=False):
        return (grad @ weight).to(dtype)


def _by_slabs(
    grad: Tensor,
    weight: Tensor,
    scale: Tensor,
    global_scale: Tensor | None,
    offsets: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """For a scale that changes along both N and K."""
    parts = (each for each in (weight, scale, global_scale) if each is not None)
    if (batch := torch.broadcast_shapes(*(each.shape[:-2] for each in parts))) != weight.shape[:-2]:
        weight = weight.expand(*batch, -1, -1)
    if offsets is None:
        # Most CPUs multiply 16 bits many times more slowly than 32.
        wide = torch.float32 if grad.is_cpu else grad.dtype
        multiply = partial(_wide_product, grad.to(wide))
    else:
        wide = half_like(grad.dtype)
        multiply = partial(_product, grad, scale=None, offsets=offsets)
    columns = []
    for slab in _slabs(weight, scale, global_scale, wide):
        columns.append(multiply(slab, dtype=dtype))
        del slab  # Or it would live on while the next is made.
    return torch.cat(columns, -1)


def input_gradient(
    grad: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    offsets: Tensor | None,
    dtype: torch.dtype,
    global_scale: Tensor | None = None,
) -> Tensor:
    """grad @ (weight * scale), for a weight of [..., N, K] and a scale that covers it.

    The sum runs along N, where a kernel takes scales only for blocks of 128.
    """
    if weight.dtype in FOUR_BIT_DTYPES and scale is not None:
        if weight.numel():
            return _by_slabs(grad, weight, torch.atleast_2d(scale), global_scale, offsets, dtype)
        return grad.new_zeros(*grad.shape[:-1], 2 * weight.shape[-1], dtype=dtype)
    if scale is None or scale.numel() <= 1 or not weight.numel():
        scale = scale if weight.numel() else None
        return _product(grad, weight, scale, offsets, dtype)
    rows, columns = map(block_size, weight.shape[-2:], scale.shape[-2:])
    by_row = rows == 1 and weight.shape[-2] > 1
    if scale.shape[-1] > 1 and (by_row or columns != BLOCK_128X128.block_k):
        return _by_slabs(grad, weight, scale, None, offsets, dtype)
    if by_row:
        # The scales move to the gradient. The largest stays behind, to keep them in range.
        largest = scale.float().abs().amax(-2, keepdim=True).clamp(min=2.0**-126)
        shares = (scale.float() / largest).mT
        if offsets is not None:
            shares = shares[group_of_rows(len(grad), offsets).clamp(max=len(shares) - 1), 0]
        # In fp16, the rows that have small scales would underflow.
        kept = torch.bfloat16 if grad.dtype == torch.bfloat16 else torch.float32
        grad, scale = (grad * shares).to(kept), largest
    return _product(grad, weight, scale, offsets, dtype)
