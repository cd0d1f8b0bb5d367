"""PyTorch's scaled matmul operators, with their own arguments, on our kernels."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import ScalingType

from torch_fp8 import ops
from torch_fp8.formats import FP8_DTYPES, ceil_div
from torch_fp8.recipes import BLOCK_1X128, BLOCK_128X128, MX, PER_ROW, PER_TENSOR

_RECIPES = {kind.value: name for name, kind in ScalingType.__members__.items()}
_LAYOUTS = {
    "TensorWise": PER_TENSOR,
    "RowWise": PER_ROW,
    "BlockWise1x128": BLOCK_1X128,
    "BlockWise128x128": BLOCK_128X128,
    "BlockWise1x32": MX,
}


class _Swizzle(NamedTuple):
    """Tiles of MX scales, which follow each other along K and then down the rows."""

    tile: tuple[int, int]  # Its rows, and its blocks along K.
    stored: tuple[int, ...]  # A tile's dimensions in memory.
    of_rows: tuple[int, ...]  # Which of those make up a row's index, and which a block's.
    of_blocks: tuple[int, ...]


# By the value of torch's SwizzleType.
_NO_SWIZZLE, _SWIZZLE_32_4_4, _SWIZZLE_32_8 = range(3)
_SWIZZLES = {
    _NO_SWIZZLE: _Swizzle((1, 1), (), (), ()),
    _SWIZZLE_32_4_4: _Swizzle((128, 4), (32, 4, 4), (1, 0), (2,)),  # NVIDIA's
    _SWIZZLE_32_8: _Swizzle((32, 8), (4, 16, 2, 2), (3, 1), (2, 0)),  # gfx950's
}


def _padded(shape: tuple[int, int], swizzle: int) -> tuple[int, int]:
    down, across = _SWIZZLES[swizzle].tile
    return down * ceil_div(shape[0], down), across * ceil_div(shape[1], across)


def _mx_scale(scale: Tensor, operand: Tensor, swizzle: int) -> Tensor:
    """As [rows, K / 32]."""
    if swizzle not in _SWIZZLES:
        raise RuntimeError(f"SwizzleType {swizzle} is not supported. Pass the scale unswizzled.")
    rows, k = operand.shape
    shape = MX.matrix_shape(rows, k)
    if (
        scale.shape == shape[::-1]
        and not scale.is_contiguous()
        and (scale.shape != shape or scale.stride(-1) != 1)
    ):
        raise RuntimeError(
            f"an MX scale is a strided {list(scale.shape)}, which may be transposed. "
            f"Pass it as a contiguous {list(shape)}."
        )
    padded, layout = _padded(shape, swizzle), _SWIZZLES[swizzle]
    if swizzle == _NO_SWIZZLE and scale.numel() == math.prod(
        wider := _padded(shape, _SWIZZLE_32_4_4)
    ):
        padded = wider
    if scale.numel() != math.prod(padded):
        raise RuntimeError(
            f"an MX scale for {rows} rows and a K of {k} needs {math.prod(padded)} elements with "
            f"SwizzleType {swizzle}, but this one is {list(scale.shape)}."
        )
    if swizzle != _NO_SWIZZLE:
        counts = (size // tile for size, tile in zip(padded, layout.tile, strict=True))
        order = (0, *(2 + i for i in layout.of_rows), 1, *(2 + i for i in layout.of_blocks))
        tiles = scale.view(torch.uint8).reshape(*counts, *layout.stored).permute(order)
        scale = tiles.reshape(padded).view(scale.dtype)
    return scale.reshape(padded)[:rows, : shape[1]]


def _implied_swizzle(scale: Tensor, operand: Tensor) -> int:
    """`torch._scaled_mm` has no argument for it."""
    tiled = math.prod(_padded(MX.matrix_shape(*operand.shape), _SWIZZLE_32_4_4))
    is_nvidias = operand.is_cuda and not torch.version.hip and scale.numel() == tiled
    return _SWIZZLE_32_4_4 if is_nvidias else _NO_SWIZZLE


def _require_matrices(a: Tensor, b: Tensor) -> None:
    if a.dim() != 2 or b.dim() != 2:
        raise RuntimeError(
            f"both operands must be matrices, not {list(a.shape)} and {list(b.shape)}."
        )


def _gemm(
    a: Tensor,
    b: Tensor,
    scales: tuple[Tensor, Tensor],
    bias: Tensor | None,
    scale_result: Tensor | None,
    out_dtype: torch.dtype | None,
    fast_accum: bool,
    out: Tensor | None,
) -> Tensor:
    """By default PyTorch's result has the type of a, and only an FP8 result is scaled."""
    dtype = out_dtype or (a if out is None else out).dtype
    if out is not None:
        out.resize_(a.shape[0], b.shape[1])
    bias = None if bias is None else bias.flatten()
    scale_out = scale_result if dtype in FP8_DTYPES else None
    return ops.gemm(a, b, *scales, bias, dtype, scale_out=scale_out, fast_accum=fast_accum, out=out)


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`torch._scaled_mm`, which reads the scaling from the scales' shapes and types."""
    _require_matrices(a, b)
    if scale_a.dtype == scale_b.dtype == torch.float8_e8m0fnu:
        scale_a = _mx_scale(scale_a, a, _implied_swizzle(scale_a, a))
        scale_b = _mx_scale(scale_b, b.mT, _implied_swizzle(scale_b, b.mT)).mT
    return _gemm(a, b, (scale_a, scale_b), bias, scale_result, out_dtype, use_fast_accum, out)


def _by_recipe(
    scales: Sequence[Tensor], recipes: Sequence[int], swizzles: Sequence[int], operand: Tensor
) -> Tensor:
    """The scale of an operand of [rows, K], in that order."""
    (rows, k), recipe = operand.shape, [_RECIPES.get(each, str(each)) for each in recipes]
    if len(scales) != 1 or len(recipe) != 1 or recipe[0] not in _LAYOUTS:
        raise RuntimeError(
            f"an FP8 operand takes one scale, and no recipe {' with '.join(recipe)}."
        )
    scale, layout = scales[0], _LAYOUTS[recipe[0]]
    if layout is MX:
        return _mx_scale(scale, operand, max(swizzles, default=_NO_SWIZZLE))
    if any(swizzles):
        raise RuntimeError(f"only MX scales can be swizzled, not {recipe[0]} ones.")
    shape = layout.matrix_shape(rows, k)
    if layout is BLOCK_128X128 and scale.dim() == 2:
        scale = scale.mT[:, : shape[1]]  # It comes with K first, padded to a multiple of 4.
    if [size for size in scale.shape if size != 1] != [size for size in shape if size != 1]:
        raise RuntimeError(
            f"a scale is {list(scales[0].shape)}, which is not {recipe[0]} for {rows} rows or "
            f"columns and a K of {k}."
        )
    return scale.reshape(shape)


def scaled_mm_v2(
    a: Tensor,
    b: Tensor,
    scale_a: Sequence[Tensor],
    recipe_a: Sequence[int],
    swizzle_a: Sequence[int],
    scale_b: Sequence[Tensor],
    recipe_b: Sequence[int],
    swizzle_b: Sequence[int],
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """What `F.scaled_mm` calls, with the scalings named."""
    _require_matrices(a, b)
    _require_usual(contraction_dim, a, b)
    of_a, of_b = (
        _by_recipe(scale_a, recipe_a, swizzle_a, a),
        _by_recipe(scale_b, recipe_b, swizzle_b, b.mT),
    )
    return _gemm(a, b, (of_a, of_b.mT), bias, None, out_dtype, use_fast_accum, out)


def _require_usual(contraction_dim: Sequence[int], a: Tensor, b: Tensor) -> None:
    dims = [dim % x.dim() - x.dim() for dim, x in zip(contraction_dim, (a, b), strict=False)]
    if dims not in ([], [-1, -2]):
        raise RuntimeError(f"contraction_dim is {list(contraction_dim)}, but it must be (-1, -2).")


def _along(scale: Tensor, *shape: int) -> Tensor:
    return scale if scale.numel() == 1 else scale.reshape(shape)


def scaled_grouped_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """`torch._scaled_grouped_mm` with row scales. A 2-D operand is the one that `offs` divides."""
    dims, dtype = (a.dim(), b.dim()), out_dtype or torch.bfloat16
    if not set(dims) <= {2, 3} or (offs is None) != (dims == (3, 3)):
        raise RuntimeError("operands have 2 or 3 dimensions, and offs is given if either has 2.")
    if scale_result is not None or (bias is not None and dims != (2, 3)):
        raise RuntimeError("scale_result is not supported, and bias only for 2-D by 3-D operands.")
    m, n = a.shape[-2], b.shape[-1]
    groups = len(a if offs is None else offs)
    of_a = _along(scale_a, *(() if dims == (2, 3) else (groups,)), m, 1)
    of_b = _along(scale_b, *(() if dims == (3, 2) else (groups,)), 1, n)
    if offs is None:
        return ops.gemm(a, b, of_a, of_b, out_dtype=dtype, fast_accum=use_fast_accum)
    if dims == (2, 3):
        return ops.grouped_gemm(a, b, offs, of_a, of_b, bias, dtype, fast_accum=use_fast_accum)
    if dims == (3, 2):
        of_b, of_a = (x if x.numel() == 1 else x.mT for x in (of_b, of_a))
        out = a.new_empty(m, n, dtype=dtype)
        ops.grouped_gemm(b.mT, a.mT, offs, of_b, of_a, fast_accum=use_fast_accum, out=out.mT)
        return out
    # The groups divide K, so their sizes must be known to the host.
    spans = [slice(*span) for span in pairwise([0, *offs.tolist()])]
    out = a.new_empty(groups, m, n, dtype=dtype)
    each_a, each_b = (x.unbind() if x.dim() == 3 else [x] * groups for x in (of_a, of_b))
    parts_a, parts_b = [a[:, span] for span in spans], [b[span] for span in spans]
    ops.gemm_list(parts_a, parts_b, each_a, each_b, out=out.unbind())
    return out


def scaled_grouped_mm_v2(
    a: Tensor,
    b: Tensor,
    scale_a: Sequence[Tensor],
    recipe_a: Sequence[int],
    swizzle_a: Sequence[int],
    scale_b: Sequence[Tensor],
    recipe_b: Sequence[int],
    swizzle_b: Sequence[int],
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    """What `F.scaled_grouped_mm` calls."""
    _require_usual(contraction_dim, a, b)
    recipes = {_RECIPES.get(each, str(each)) for each in (*recipe_a, *recipe_b)}
    swizzle = max((*swizzle_a, *swizzle_b), default=_NO_SWIZZLE)
    if not recipes <= {"TensorWise", "RowWise"} or swizzle != _NO_SWIZZLE:
        raise RuntimeError(
            "a grouped product takes TensorWise or RowWise scales with no swizzle, and these are "
            f"{' and '.join(sorted(recipes))} with SwizzleType {swizzle}."
        )
    (of_a,), (of_b,) = scale_a, scale_b
    return scaled_grouped_mm(a, b, of_a, of_b, offs, bias, None, out_dtype, use_fast_accum)
