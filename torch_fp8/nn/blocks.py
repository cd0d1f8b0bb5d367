"""Cuts and joins quantised weights without changing a value. Where a cut or a seam would fall
inside a block of rows, each row gets a copy of its own scale."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_fp8 import four_bit
from torch_fp8.formats import ceil_div, packing
from torch_fp8.nn.functional import Frozen
from torch_fp8.recipes import BLOCK_1X128, BLOCK_128X128, MX, PER_ROW, PER_TENSOR, ScaleLayout


def layout_of(frozen: Frozen) -> ScaleLayout:
    """The layout that the scale has now, which cuts and seams may have made finer."""
    rows, columns = frozen.scale.shape[-2:]
    if frozen.is_packed:
        size = four_bit.group_size(frozen.shape[-1], columns)
        return ScaleLayout("groups", 1, size, frozen.scale.dtype)
    if frozen.scale.dtype == MX.dtype:
        return MX
    if rows == frozen.weight.shape[-2]:
        return PER_ROW if columns == 1 else BLOCK_1X128
    return PER_TENSOR if rows == columns == 1 else BLOCK_128X128


def row_scales(frozen: Frozen) -> Tensor:
    """The scale, with a row for each row of the weight."""
    rows = frozen.weight.shape[-2]
    if frozen.scale.shape[-2] == rows:
        return frozen.scale
    block = layout_of(frozen).block_rows or rows
    return frozen.scale.repeat_interleave(block, -2)[..., :rows, :]


def narrowed(frozen: Frozen, dim: int, start: int, size: int) -> Frozen | None:
    """`dim` is -1 for K, -2 for N or -3 for the stack. None if a cut of K is inside a block."""
    weight, scale, outer = frozen.weight, frozen.scale, frozen.global_scale
    if size == frozen.shape[dim]:
        return frozen
    per_element = packing(weight.dtype) if dim == -1 else 1
    if per_element > 1 and (start % four_bit.LEAST_GROUP or size % four_bit.LEAST_GROUP):
        return None
    if outer is not None and dim != -1:
        outer = outer.narrow(dim, start, size)
    if scale.shape[dim] > 1:
        layout = layout_of(frozen)
        block = (1, layout.block_rows, layout.block_k)[dim] or 1
        # Of equal 4-bit shards, either all keep their groups or none does.
        cuts_the_end = per_element > 1 and size % block and start + size < frozen.shape[-1]
        if (start % block and dim == -1) or cuts_the_end:
            return None
        if start % block:
            scale, block = row_scales(frozen), 1
        scale = scale.narrow(dim, start // block, ceil_div(size, block))
    weight = weight.narrow(dim, start // per_element, size // per_element)
    return frozen._replace(weight=weight, scale=scale, global_scale=outer)


def picked(frozen: Frozen, index: Tensor) -> Frozen:
    """Indexes the first dimension, along which the scale must be as long as the codes."""
    return frozen.mapped(lambda x: x.contiguous().view(torch.uint8)[index].view(x.dtype))


def cat(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """Not every back end joins the 8-bit float types."""
    dtype = tensors[0].dtype
    if dtype.itemsize > 1:
        return torch.cat(list(tensors), dim)
    return torch.cat([tensor.view(torch.uint8) for tensor in tensors], dim).view(dtype)


def joined(parts: Sequence[Frozen], layout: ScaleLayout, dim: int = -2) -> Frozen:
    """Joins weights along N or along the stack. They share the largest static input scale."""
    if dim == -2:
        block = layout.block_rows
        keeps_blocks = len(parts) == 1 or all(
            block and part.weight.shape[-2] == block * part.scale.shape[-2] for part in parts
        )
    else:
        keeps_blocks = len({part.scale.shape[-2] for part in parts}) == 1
    statics = [part.input_scale for part in parts if part.input_scale is not None]
    outers = [part.global_scale for part in parts if part.global_scale is not None]
    return Frozen(
        cat([part.weight for part in parts], dim),
        cat([part.scale if keeps_blocks else row_scales(part) for part in parts], dim),
        parts[0].input_scaling,
        torch.stack(statics).amax(0) if statics else None,
        cat(outers, dim) if outers else None,
    )


def _locate(view: Tensor, stack: Sequence[int], swapped: bool) -> list[tuple[int, int]] | None:
    """The start and size along each dimension of a contiguous stack that a view of it covers."""
    _, rows, columns = stack
    sizes, strides = [1, *view.shape][-3:], [0, *view.stride()][-3:]
    if swapped:
        sizes[1:], strides[1:] = sizes[:0:-1], strides[:0:-1]
    if strides[0] == 0:
        sizes[0] = 1
    offset: Any = view.storage_offset()  # It may be symbolic.
    starts = (offset // (rows * columns), offset // columns % rows, offset % columns)
    steps = (rows * columns, columns, 1)
    for start, size, stride, step, whole in zip(starts, sizes, strides, steps, stack, strict=True):
        if (size != 1 and stride != step) or start + size > whole:
            return None
    return list(zip(starts, sizes, strict=True))


def seen_by(view: Tensor, frozen: Frozen, transposed: bool) -> tuple[Frozen, bool] | None:
    """The part of a weight that a view covers, and whether the view is that part's transpose.

    The view's strides are over the contiguous weight, or over its contiguous transpose. The result
    is None unless the view is a matrix or a stack of them that keeps the scales' blocks along K.
    """
    if view.dim() not in (2, 3) or view.numel() == 0:
        return None
    count, n, k = (1, *frozen.shape)[-3:]
    for swapped in (False, True):
        if ranges := _locate(view, (count, k, n) if transposed else (count, n, k), swapped):
            break
    else:
        return None
    if transposed:
        ranges[1:] = ranges[:0:-1]
    for dim in range(-frozen.weight.dim(), 0):
        if (part := narrowed(frozen, dim, *ranges[dim])) is None:
            return None
        frozen = part
    if view.dim() == 3:
        frozen = frozen.mapped(lambda each: each.expand(view.shape[0], -1, -1))
    elif frozen.weight.dim() == 3:
        frozen = frozen.mapped(lambda each: each[0])
    return frozen, swapped != transposed
