"""PyTorch's own ways to compute a problem, as peers to measure against."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_fp8 import reference
from torch_fp8.formats import FP8_DTYPES, e4m3_like
from torch_fp8.recipes import BLOCK_1X128, PER_ROW, RECIPES
from torch_fp8.tuning import convolution
from torch_fp8.tuning.operands import Operands


def fp8_call(operands: Operands) -> Callable[[], Tensor]:
    """`_scaled_mm` or `_scaled_grouped_mm`, with the scales laid out beforehand as it wants them.

    The call raises if PyTorch does not take the problem.
    """
    problem, a, b = operands.problem, operands.a, operands.b
    scale_a, scale_b = operands.scale_a, operands.scale_b
    if problem.gated or problem.taps:
        raise ValueError("PyTorch has no gated FP8 product, and no FP8 convolution")
    if scale_a is None or scale_b is None or b.dtype not in FP8_DTYPES:
        raise ValueError("PyTorch's scaled product takes only FP8 operands")
    if e4m3_like(a.dtype) != e4m3_like(b.dtype):  # Under TunableOp, the call would write nothing.
        raise ValueError("PyTorch has no product of an FNUZ and an OCP operand")
    dtype, fast = operands.out.dtype, problem.fast_accum
    if problem.groups:
        rows, columns = scale_a.flatten(), scale_b.flatten(1).contiguous()
        return lambda: torch._scaled_grouped_mm(
            a, b, rows, columns, operands.offsets, out_dtype=dtype, use_fast_accum=fast
        )
    recipe = RECIPES[problem.scaling]
    if recipe.input is BLOCK_1X128:
        scale_a = scale_a.t().contiguous().t()
    if recipe.weight in (PER_ROW, BLOCK_1X128):
        scale_b = scale_b.contiguous()
    return lambda: torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=dtype, use_fast_accum=fast)


def takes(operands: Operands) -> bool:
    """Asked from Python, where a refusal does not print a C++ stack."""
    try:
        fp8_call(operands)()
    except (RuntimeError, ValueError):
        return False
    return True


def _wide_conv(x: Tensor, weight: Tensor, _: None, **window: Any) -> Tensor:
    """Only in 2-D does torch read channels-last data as it lies."""
    (stride,), (padding,) = window["stride"], window["padding"]
    image, filters = x.t()[None, None].movedim(-1, 1), weight.mT[:, None].movedim(-1, 1)
    return torch.conv2d(image, filters, None, (1, stride), (0, padding), 1, window["groups"])[
        0, :, 0
    ]


def bf16_call(operands: Operands) -> Callable[[], Tensor]:
    """The same product on unscaled bf16 copies of the operands, with the gate if there is one."""
    wide = operands.unpacked()
    a, b = wide.a.bfloat16(), wide.b.bfloat16()
    if operands.problem.gated:
        return lambda: reference.gate(a @ b, "silu")
    if operands.problem.taps:
        return lambda: convolution.call(_wide_conv, operands.problem, a, b)
    if operands.offsets is None:
        return lambda: a @ b
    return lambda: torch._grouped_mm(a, b, operands.offsets)
