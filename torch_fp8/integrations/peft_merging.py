"""Makes unmerging an adapter give back the quantised weight that it was merged into.

Subtracting the adapter would round the weight again, so a program that merges and unmerges at each
step would wear its model down.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_fp8.nn import restoration
from torch_fp8.nn.linear import Linear
from torch_fp8.nn.scaled_tensor import ScaledTensor

_FIELD = "_fp8_before_merging"

Method = Callable[..., Any]


class _Earlier(NamedTuple):
    parts: list[Tensor]  # The codes and the scales, in the host's memory.
    checksum: list[int]  # Of the merged weight, which the program may since have replaced.


def innermost(adapter: Any) -> Any:
    """The layer itself, for which `get_base_layer` may give a stand-in."""
    return innermost(adapter.base_layer) if hasattr(adapter, "base_layer") else adapter


def _parts(adapter: Any) -> list[Tensor]:
    weight = getattr(innermost(adapter), getattr(adapter, "parameter_name", "weight"), None)
    if not isinstance(weight, ScaledTensor) or weight.is_meta:
        return []
    return weight.parts


def _checksum(parts: list[Tensor]) -> list[int]:
    return [int(part.flatten().view(torch.uint8).sum()) for part in parts]


def _take_earlier(adapter: Any) -> list[Tensor]:
    earlier = vars(adapter).pop(_FIELD, None)
    return earlier.parts if earlier and earlier.checksum == _checksum(_parts(adapter)) else []


def _remembering(merge: Method) -> Method:
    @functools.wraps(merge)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(layer := innermost(self), Linear) and not layer.learns:
            restoration.become_original(layer)  # A stand-in would not pass on a new `.data`.
        if self.merged:
            earlier = _take_earlier(self)
        else:
            earlier = [part.to("cpu", copy=True) for part in _parts(self)]
        result = merge(self, *args, **kwargs)
        if earlier and self.merged:
            vars(self)[_FIELD] = _Earlier(earlier, _checksum(_parts(self)))
        return result

    return wrapper


def _restoring(unmerge: Method) -> Method:
    @functools.wraps(unmerge)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        earlier = _take_earlier(self)
        result = unmerge(self, *args, **kwargs)
        for part, values in zip(_parts(self), earlier, strict=False):
            part.copy_(values)
        return result

    return wrapper


def make_reversible(kind: Any) -> None:
    """Wraps the methods of this class of adapter, and of the subclasses that it has."""
    for name, wrap in (("merge", _remembering), ("unmerge", _restoring)):
        if name in vars(kind):
            setattr(kind, name, wrap(vars(kind)[name]))
    for subclass in kind.__subclasses__():
        make_reversible(subclass)
