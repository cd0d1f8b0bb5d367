"""Keys or values in FP8, on their way from the cache to the attention function."""

from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_fp8 import ops

_UNREADABLE = (
    "the keys and values of an Fp8Cache can only go straight to the attention of "
    'attn_implementation="torch_fp8". This model has another implementation, or works on them '
    "itself, and then needs one of transformers' own caches."
)


@dataclass(frozen=True, eq=False)
class Fp8States:
    """It is no tensor, so nothing can take the codes for the numbers that they stand for."""

    codes: Tensor  # [batch, heads, tokens, size]
    scale: Tensor  # Broadcasts to the codes, with a last size of 1.

    @classmethod
    def of(cls, states: Tensor, static_scale: Tensor | None = None) -> "Fp8States":
        if static_scale is None:
            return cls(*ops.quantize(states))
        # Checkpoints are calibrated for the range of this type, and every device reads it.
        return cls(ops.cast(states, torch.float8_e4m3fn, static_scale), static_scale)

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def to(self, device: torch.device) -> "Fp8States":
        """Models whose layers share keys move them to each layer's device."""
        if not isinstance(device, torch.device):
            raise TypeError(_UNREADABLE)
        return replace(self, codes=self.codes.to(device), scale=self.scale.to(device))

    def widened(self, tokens: slice) -> Tensor:
        scale = self.scale.expand(*self.shape[:-1], 1)
        return self.codes[:, :, tokens].float() * scale[:, :, tokens]

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"cannot take .{name}: {_UNREADABLE}")

    def __getitem__(self, index: Any) -> NoReturn:
        raise TypeError(_UNREADABLE)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(_UNREADABLE)
