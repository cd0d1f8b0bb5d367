"""Recognises the masks that `attention` can express, so that they need never be written out."""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils


class Pattern(NamedTuple):
    """If causal, the last query stands at the last key, padding included."""

    causal: bool
    window: int | None = None
    key_starts: Tensor | None = None
    key_lengths: Tensor | None = None
    right_padding: int = 0  # The most that a sequence has.


class LazyMask(Tensor):
    """The mask of eager attention, which is computed when something reads it. Many models add to
    their mask or apply it themselves, so it cannot be only a description."""

    pattern: Pattern
    _compute: Callable[[], Tensor]
    _dense: Tensor | None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: Any, pattern: Pattern, compute: Callable[[], Tensor], *shape: int, **options: Any
    ) -> "LazyMask":
        self: Any = Tensor._make_wrapper_subclass(cls, shape, **options)
        self.pattern, self._compute, self._dense = pattern, compute, None
        return self

    @property
    def is_untouched(self) -> bool:
        """Whatever has read the mask may also have written to it."""
        return self._dense is None

    def dense(self) -> Tensor:
        if self._dense is None:
            self._dense = self._compute().contiguous()
        return self._dense

    def to(self, *arguments: Any, **options: Any) -> Any:
        """A model that is spread over devices moves its mask to each, which need not compute it."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*arguments, **options)
        if not self.is_untouched or target.dtype != self.dtype:
            return self.dense().to(*arguments, **options)
        if target.device == self.device and not options.get("copy"):
            return self
        pattern = tree_map_only(Tensor, lambda x: x.to(target.device), self.pattern)
        compute, kind = self._compute, {"dtype": self.dtype, "device": target.device}
        return LazyMask(pattern, lambda: compute().to(target.device), *self.shape, **kind)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        arguments, keywords = tree_map_only(cls, cls.dense, (arguments, keywords or {}))
        return operator(*arguments, **keywords)


def _is_same(given: Any, known: Any) -> bool:
    """transformers composes masks from closures, which are the same if their code and cells are."""
    if type(given) is not type(known):
        return False
    if isinstance(known, FunctionType):
        cells = (tuple(x.cell_contents for x in f.__closure__ or ()) for f in (given, known))
        return given.__code__ is known.__code__ and _is_same(*cells)
    if isinstance(known, tuple):
        return len(given) == len(known) and all(map(_is_same, given, known))
    return given == known


def _unpadded_pattern(function: Any, window: int | None, keys: int) -> Pattern | None:
    if function is masking_utils.bidirectional_mask_function:
        return Pattern(causal=False)
    if function is masking_utils.causal_mask_function:
        return Pattern(causal=True)
    if window and _is_same(function, masking_utils.sliding_window_causal_mask_function(window)):
        return Pattern(causal=True, window=window if window < keys else None)
    return None


def _padded(pattern: Pattern, is_real: Tensor) -> Pattern | None:
    """`is_real` is [batch, keys]. Each sequence's real keys must follow each other."""
    keys, counts = is_real.shape[1], is_real.sum(1)
    starts = (is_real.cumsum(1) == 0).sum(1)
    ends = starts + counts
    has_gap = (is_real & (torch.arange(keys, device=ends.device) >= ends[:, None])).any()
    gaps, left, right = torch.stack([has_gap, starts.max(), keys - ends.min()]).tolist()
    if gaps or (right and pattern.window):
        return None
    return pattern._replace(
        key_starts=starts if left else None,
        key_lengths=ends if right else None,
        right_padding=right,
    )


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **options: Any,
) -> Tensor | None:
    """Takes the arguments of transformers' `eager_mask`, and returns its values."""
    sizes = (batch_size, q_length, kv_length, q_offset, kv_offset)
    eager = partial(masking_utils.eager_mask, *sizes, mask_function, dtype=dtype, device=device)
    # A static cache keeps its offset on the device, and a traced graph cannot read the padding.
    if isinstance(q_offset, Tensor) or torch.compiler.is_compiling() or 0 in sizes[:3]:
        return eager(attention_mask, **options)
    pattern = _unpadded_pattern(mask_function, options.get("local_size"), kv_length)
    if pattern and pattern.causal and q_offset + q_length != kv_offset + kv_length:
        pattern = None
    if pattern and attention_mask is not None:
        is_real = attention_mask[:, kv_offset : kv_offset + kv_length]
        fits = is_real.shape == (batch_size, kv_length)
        pattern = _padded(pattern, is_real.bool()) if fits else None
    if pattern is None:
        return eager(attention_mask, **options)
    is_padded = pattern.key_starts is not None or pattern.key_lengths is not None
    if not pattern.causal and not is_padded and options.get("allow_is_bidirectional_skip"):
        return None
    compute = partial(eager, attention_mask, **options)
    return LazyMask(
        pattern, compute, batch_size, 1, q_length, kv_length, dtype=dtype, device=device
    )
