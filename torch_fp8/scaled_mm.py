"""PyTorch's scaled matmul operators, with their own arguments, on our kernels."""

from collections.abc import Sequence
from itertools import pairwise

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


def _mx_scale(scale: Tensor, operand: Tensor, swizzled: bool) -> Tensor:
    """As [rows, K / 32]. NVIDIA's layout has tiles of 128 rows by 4 blocks, in four bands of 32."""
    rows, k = operand.shape
    _, columns = MX.matrix_shape(rows, k)
    down, across = ceil_div(rows, 128), ceil_div(columns, 4)
    if swizzled and scale.numel() == down * across * 512:
        tiles = scale.view(torch.uint8).reshape(down, across, 32, 4, 4).permute(0, 3, 2, 1, 4)
        return tiles.reshape(128 * down, 4 * across)[:rows, :columns].view(scale.dtype)
    if scale.numel() == rows * columns:
        return scale.reshape(rows, columns)
    if scale.numel() == down * across * 512:
        return scale.reshape(128 * down, 4 * across)[:rows, :columns]
    raise RuntimeError(
        f"an MX scale for {rows} rows and a K of {k} needs {rows * columns} elements, or "
        f"{down * across * 512} if it is padded, but this one is {list(scale.shape)}."
    )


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
        swizzled = a.is_cuda and not torch.version.hip
        scale_a = _mx_scale(scale_a, a, swizzled)
        scale_b = _mx_scale(scale_b, b.mT, swizzled).mT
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
        return _mx_scale(scale, operand, any(swizzles))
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
    (of_a,), (of_b,) = scale_a, scale_b
    return scaled_grouped_mm(a, b, of_a, of_b, offs, bias, None, out_dtype, use_fast_accum)
