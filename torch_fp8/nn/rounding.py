"""Stochastic rounding, for an update that rounding to nearest would lose."""

import torch
from torch import Tensor

# The share of a change that rounding to nearest must keep.
_KEPT = 0.9
# Half of the mean distance, in steps, between values and the codes that were made from them.
_SMALL = 0.125


def is_lost(wanted: Tensor, made: Tensor, is_new: Tensor | bool = False) -> Tensor:
    """Whether rounding to nearest, which makes one change, loses the one that is wanted.

    If no code moves, these may be the values that the codes were made from. Among FP8's finest
    steps any other change moves some. For coarser types, `is_new` says that they are not.
    """
    return ((made * wanted).sum() < _KEPT * wanted.square().sum()) & (made.any() | is_new)


def is_small(in_steps: Tensor) -> Tensor:
    """Whether a change is too small to be what rounding once took away."""
    return in_steps.abs().sum() < _SMALL * in_steps.count_nonzero()


def noise(values: Tensor) -> Tensor:
    """Uniform in [0, 1), and the same for the same fp32 values."""
    places = torch.arange(values.numel(), device=values.device).view(values.shape)
    # The sum gives new noise to an element that an earlier update failed to move.
    bits = (places + values.view(torch.int32).sum()) & 0xFFFFFFFF
    for _ in range(3):
        bits = (bits ^ bits >> 16) * 0x45D9F3B & 0xFFFFFFFF
    return (bits >> 8).float() / 2**24
