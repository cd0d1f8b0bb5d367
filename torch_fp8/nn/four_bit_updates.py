"""Writes new values into a 4-bit matrix."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_fp8 import four_bit
from torch_fp8.formats import INT4
from torch_fp8.nn import functional
from torch_fp8.nn.functional import Frozen
from torch_fp8.nn.rounding import is_lost, is_small, noise

# A group keeps its scale through a change of this share of its largest value. A new scale would
# round all of its values again, and with 16 codes that costs more than clipping one of them.
_SLIGHT = 1 / 8
_E2M1_LARGEST, _E4M3_LARGEST = 6.0, 448.0


def _fitted(groups: Tensor, frozen: Frozen, outer: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The scale that `quantize` would give each group."""
    if frozen.weight.dtype == INT4:
        return four_bit._int4(groups, dtype)[1]
    if outer is None:
        return four_bit._mxfp4(groups)[1]
    return four_bit.nvfp4_scale(groups, outer)


def global_scale(values: Tensor, old: Tensor) -> Tensor:
    """The old one while it keeps the groups' scales well within e4m3."""
    largest = four_bit.largest_of_rows(values)
    ratio = (largest / (_E2M1_LARGEST * _E4M3_LARGEST) / old).amax()
    fits = (ratio <= 1 + _SLIGHT / 4) & (ratio >= _SLIGHT)
    return old.where(fits, four_bit.global_scale_for(largest.amax(), old))


def _is_rescaled(groups: Tensor, old: Tensor) -> Tensor:
    """Whether a group's change is mostly one factor, which only a new scale can follow."""
    change = groups - old
    return F.cosine_similarity(change, old, -1, 1e-30).abs()[..., None] > 0.9


def _codes(
    groups: Tensor, old: Tensor, scale: Tensor, outer: Tensor | None, slight: Tensor
) -> Tensor:
    """`slight` marks the values that change only a little."""
    zero_points = None
    if scale.dtype == torch.int32:
        scale, zero_points = four_bit.split_zero_points(scale)
    unit = scale.float() if outer is None else scale.float() * outer
    unit = unit.where(unit != 0, 1)
    wanted, before = groups / unit, old / unit
    step = torch.ones_like(wanted)
    if zero_points is None:
        step = torch.where(wanted.abs() < 2, 0.5, torch.where(wanted.abs() < 4, step, 2))
    nearest = (wanted / step).round() * step
    change = (wanted - before).where(slight, 0)
    made = (nearest - before).where(slight & ((nearest - before).abs() > 1e-4), 0)
    is_new = is_small(change / step) | _is_rescaled(
        *(x.where(slight, 0).flatten() for x in (groups, old))
    )
    is_drawn = is_lost(change, made, is_new) & slight
    rounded = ((wanted / step + noise(groups)).floor() * step).where(is_drawn, nearest)
    if zero_points is None:
        return four_bit.encode_e2m1(rounded)
    return (rounded + zero_points).nan_to_num(0).clamp(0, 15).to(torch.uint8)


def write(
    frozen: Frozen,
    values: Tensor,
    old: Tensor,
    differs: Tensor,
    dtype: torch.dtype,
    outer: Tensor | None,
) -> None:
    """A group in which nothing `differs` keeps its values, unless e4m3 cannot hold its scale under
    `outer`, the new global scale."""
    k = values.shape[-1]
    size = four_bit.group_size(k, frozen.scale.shape[-1])
    groups, old, differs, old_codes = (
        F.pad(each, (0, -k % size)).unflatten(-1, (-1, size))
        for each in (values, old, differs, four_bit.unpack(frozen.weight))
    )
    changed = differs.any(-1, keepdim=True)
    moved = (groups - old).abs().amax(-1, keepdim=True)
    slight = moved <= _SLIGHT * old.abs().amax(-1, keepdim=True)
    keeps_scale = ~changed | (slight & ~_is_rescaled(groups, old))
    kept = frozen.scale[..., None]
    if outer is not None and frozen.global_scale is not None:
        outer = outer[..., None]
        kept, exact = four_bit.moved_scale(kept, frozen.global_scale[..., None], outer)
        is_inexact = kept.float() != exact
        changed, keeps_scale = changed | is_inexact, keeps_scale & ~is_inexact
        frozen.global_scale.copy_(outer[..., 0])
    bits = torch.int32 if frozen.weight.dtype == INT4 else torch.uint8
    fitted = _fitted(groups, frozen, outer, dtype)
    scale = kept.view(bits).where(keeps_scale, fitted.view(bits))
    codes = _codes(groups, old, scale.view(fitted.dtype), outer, slight & differs)
    codes = codes.where(changed, old_codes).flatten(-2)[..., :k]
    functional.movable(frozen.weight).copy_(four_bit.pack(codes, torch.uint8))
    frozen.scale.view(bits).copy_(scale[..., 0])
