"""Decides which calls are ours. SGLang chooses a kernel in each call, so we do too."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.utils import aiter
from torch import Tensor

from torch_fp8.integrations.serving.host import (
    Unsupported,
    parameters_of,
    require_kernels,
    require_parameters,
)
from torch_fp8.integrations.sglang import HOST

# The AMD targets on which `torch._scaled_mm` runs.
_WITH_SCALED_MM = ("gfx94", "gfx95", "gfx117", "gfx12")


def _lacks_scaled_mm(device: torch.device) -> bool:
    if torch.version.hip is None:
        return False
    return not torch.cuda.get_device_properties(device).gcnArchName.startswith(_WITH_SCALED_MM)


@functools.cache
def _decide(layers: str, device: torch.device, needs_scaled_mm: bool, refusal: str) -> bool:
    with HOST.stepping_aside():
        if HOST.mode != "all" and not (needs_scaled_mm and _lacks_scaled_mm(device)):
            return False
        try:
            require_kernels(device)
            # It shuffles weights and transposes scales, and the tensors do not show it.
            if aiter.use_aiter():
                raise Unsupported("AITER's layouts")
            if refusal:
                raise Unsupported(refusal)
        except Unsupported as error:
            HOST.say_once(f"leaves {layers} to SGLang, because it does not take {error}")
            return False
        HOST.say_once(f"runs {layers}")
        return True
    return False


@torch.compiler.assume_constant_result
def takes(layers: str, device: torch.device, needs_scaled_mm: bool, refusal: str) -> bool:
    """`refusal` names what we cannot honour in this call, and is otherwise empty."""
    return _decide(layers, device, needs_scaled_mm, refusal)


def offer(original: Callable[..., Tensor], ours: Callable[..., Tensor | None]) -> None:
    """Each call of `original` goes first to `ours`, which returns None to decline it."""

    def either(theirs: Callable[..., Tensor], *arguments: Any, **keywords: Any) -> Tensor:
        y = ours(*arguments, **keywords)
        return theirs(*arguments, **keywords) if y is None else y

    require_parameters(original, parameters_of(ours))
    HOST.wrap(original, either)
