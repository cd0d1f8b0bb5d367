"""Writes new values into a quantised weight."""

from operator import itemgetter

import torch
from torch import Tensor

from torch_fp8 import four_bit, ops
from torch_fp8.formats import FP8_DTYPES
from torch_fp8.nn import blocks, four_bit_updates
from torch_fp8.nn.functional import Frozen, quantize_weight
from torch_fp8.nn.rounding import is_lost, is_small, noise
from torch_fp8.recipes import ScaleLayout
from torch_fp8.reference import expand_scale


def _where(condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    if chosen.itemsize > 1:
        return chosen.where(condition, other)
    return chosen.view(torch.uint8).where(condition, other.view(torch.uint8)).view(chosen.dtype)


def _rounded(values: Tensor, old: Tensor, layout: ScaleLayout) -> tuple[Tensor, Tensor]:
    """Rounding to nearest would undo a change that is small beside FP8's steps, as an adapter's
    often is. Such a change is rounded stochastically, which keeps it on average."""
    nearest, scale = quantize_weight(values, old.dtype, layout)
    before = old.float()
    wanted, made = values / expand_scale(scale, values) - before, nearest.float() - before
    if old.dtype == torch.int8:
        drawn = (values / scale + noise(values)).floor().nan_to_num(0).clamp(-127, 127)
        return drawn.to(old.dtype).where(is_lost(wanted, made, is_small(wanted)), nearest), scale
    lost = is_lost(wanted, made)
    seed = values.view(torch.int32).sum().reshape(1)  # The same update gives the same bits.
    return _where(lost, quantize_weight(values, old.dtype, layout, seed)[0], nearest), scale


def _write_rows(frozen: Frozen, values: Tensor, dtype: torch.dtype, outer: Tensor | None) -> None:
    weight, scale = frozen.weight, frozen.scale
    layout, values = blocks.layout_of(frozen), values.contiguous()
    old = frozen.values(torch.float32)
    differs = (values != old) & (values != old.to(dtype))
    if frozen.is_packed:
        return four_bit_updates.write(frozen, values, old, differs, dtype, outer)
    # A block's scale, for a largest value of 1, is 1 if any of its elements differs.
    changed = ops.quantize(differs.float(), weight.dtype, layout.name, max_value=1.0)[1].float()
    new_weight, new_scale = _rounded(values, weight, layout)
    each = torch.as_tensor(expand_scale(changed, values))
    weight.copy_(_where(each > 0.5, new_weight, weight))
    scale.copy_(_where(changed > 0.5, new_scale, scale))


def write(frozen: Frozen, values: Tensor, dtype: torch.dtype) -> None:
    """Quantises fp32 `values` into the weight's own memory. A block keeps its codes and its scale
    if its values are the old ones, exactly or as `dtype` shows them."""
    if frozen.weight.dim() == 3:  # One matrix at a time bounds the temporaries.
        for index, matrix in enumerate(values):
            write(frozen.mapped(itemgetter(index)), matrix, dtype)
    elif frozen.weight.dtype in FP8_DTYPES:
        _write_rows(frozen, values, dtype, None)
    elif values.numel():  # These have many more temporaries, but no scale that spans rows.
        old = frozen.global_scale
        outer = None if old is None else four_bit_updates.global_scale(values, old)
        for rows in four_bit.slabs(values.shape[:1], values.shape[1]):
            part = frozen.mapped(itemgetter(rows))
            _write_rows(part, values[rows], dtype, None if outer is None else outer[rows])
