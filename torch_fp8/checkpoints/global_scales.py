"""Gives one NVFP4 global scale to the layers that a server may join.

vLLM multiplies by q, k and v as one matrix, and by gate and up as another, and applies one part's
global scale to all of them. What it joins differs by family, but the parts are always siblings
with the same number of input features.
"""

import warnings
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from torch_fp8 import four_bit
from torch_fp8.nn.functional import Frozen

# Of a weight's scales, by norm. Only those that fall below e4m3's normal range lose anything.
_MOST_LOST = 2.0**-8
# Layers that are known to be joined. Other siblings may well differ.
_JOINED = (
    ("q_proj", "k_proj", "v_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("query", "key", "value"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
)
_FIRST_OF = {name: names[0] for names in _JOINED for name in names}


def _is_zero(frozen: Frozen) -> bool:
    return not (frozen.weight.view(torch.uint8) & 0x77).any()


def _moved(frozen: Frozen, old: Tensor, new: float) -> Frozen:
    if (old == new).all():
        return frozen
    outer = torch.full_like(old, new)
    scale, exact = four_bit.moved_scale(frozen.scale, old, outer)
    # The scales of a weight of zeros mean nothing.
    if (scale.float() - exact).norm() <= _MOST_LOST * exact.norm() or _is_zero(frozen):
        return frozen._replace(scale=scale, global_scale=outer)
    return frozen


def _warn_of_differences(layers: Mapping[str, Frozen]) -> None:
    seen: dict[tuple[str, str], tuple[str, float]] = {}
    for name, frozen in layers.items():
        parent, _, last = name.rpartition(".")
        if frozen.global_scale is not None and last in _FIRST_OF:
            own = float(frozen.global_scale.amax())
            first, scale = seen.setdefault((parent, _FIRST_OF[last]), (name, own))
            if scale != own:
                return warnings.warn(
                    f"{first} and {name} cannot share an NVFP4 global scale without changing "
                    "their values, so vLLM would misread them. Open them with torch_fp8.load.",
                    stacklevel=6,
                )


def shared(layers: Mapping[str, Frozen]) -> dict[str, Frozen]:
    """Siblings whose global scales differ by a power of two, as ours do, take the largest."""
    siblings: dict[tuple[str, int, float], dict[str, Tensor]] = defaultdict(dict)
    for name, frozen in layers.items():
        if (outer := frozen.global_scale) is not None:
            mantissa = float(outer.amax().frexp().mantissa)
            siblings[name.rpartition(".")[0], frozen.shape[1], mantissa][name] = outer
    result = dict(layers)
    for outers in siblings.values():
        largest = max(float(each.amax()) for each in outers.values())
        result |= {name: _moved(layers[name], old, largest) for name, old in outers.items()}
    _warn_of_differences(result)
    return result
