"""The gradient of a product's input, from an 8-bit weight of which no wide copy is made."""

import torch
from torch import Tensor

from torch_fp8 import ops
from torch_fp8.formats import HALF_DTYPES
from torch_fp8.recipes import BLOCK_128X128, block_size

# The most of a weight that is wide at one time, where its scales leave no other way.
_SLAB_BYTES = 16 << 20


def group_of_rows(rows: int, offsets: Tensor) -> Tensor:
    """A row that is in no group gets the number after the last."""
    return torch.searchsorted(offsets.long(), torch.arange(rows, device=offsets.device), right=True)


def _product(
    grad: Tensor, weight: Tensor, scale: Tensor | None, offsets: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """An fp32 gradient is multiplied in two bf16 parts, which keep 16 of its bits."""
    if grad.dtype not in HALF_DTYPES:
        high = grad.bfloat16()
        parts = (high, (grad - high).bfloat16())
        first, second = (_product(part, weight, scale, offsets, torch.float32) for part in parts)
        return (first + second).to(dtype)
    if offsets is None:
        return ops.gemm(grad, weight, None, scale, None, dtype)
    return ops.grouped_gemm(grad, weight, offsets, None, scale, None, dtype)


def _by_slabs(
    grad: Tensor, weight: Tensor, scale: Tensor, offsets: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """For a scale that changes along both N and K. Each slab has whole blocks of K."""
    k, block = weight.shape[-1], block_size(weight.shape[-1], scale.shape[-1])
    blocks = max(_SLAB_BYTES // (4 * block * weight[..., 0].numel()), 1)
    rows = block_size(weight.shape[-2], scale.shape[-2])
    slabs = []
    for first in range(0, k, blocks * block):
        codes, factors = weight[..., first : first + blocks * block], scale[..., first // block :]
        factors = factors[..., :blocks].float().repeat_interleave(rows, -2)
        factors = factors[..., : codes.shape[-2], :].repeat_interleave(block, -1)
        wide = codes.float() * factors[..., : codes.shape[-1]]
        if offsets is None:
            slabs.append((grad @ wide.to(grad.dtype)).to(dtype))
        else:
            half = grad.dtype if grad.dtype in HALF_DTYPES else torch.bfloat16
            slabs.append(_product(grad, wide.to(half), None, offsets, dtype))
    return torch.cat(slabs, -1)


def input_gradient(
    grad: Tensor, weight: Tensor, scale: Tensor | None, offsets: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """grad @ (weight * scale), for a weight of [..., N, K] and a scale that covers it.

    The sum runs along N, where a kernel takes scales only for blocks of 128.
    """
    if scale is None or scale.numel() <= 1 or not weight.numel():
        scale = scale if weight.numel() else None
        return _product(grad, weight, scale, offsets, dtype)
    rows, columns = map(block_size, weight.shape[-2:], scale.shape[-2:])
    by_row = rows == 1 and weight.shape[-2] > 1
    if scale.shape[-1] > 1 and (by_row or columns != BLOCK_128X128.block_k):
        return _by_slabs(grad, weight, scale, offsets, dtype)
    if by_row:
        # The scales move to the gradient. The largest stays behind, or fp16 would lose its range.
        largest = scale.float().abs().amax(-2, keepdim=True).clamp(min=2.0**-126)
        shares = (scale.float() / largest).mT
        if offsets is not None:
            shares = shares[group_of_rows(len(grad), offsets).clamp(max=len(shares) - 1), 0]
        grad, scale = (grad * shares).to(grad.dtype), largest
    return _product(grad, weight, scale, offsets, dtype)
