"""A layer's usual call in eager mode, with the least work on the host. A decoding model waits for
the host, so each line here counts.

Nothing is kept from one call for the next. Layers that share an input could share its codes, but no
mark on a tensor shows every write to it: inference tensors have no version counter, and `.data`,
NumPy, graph replays and custom kernels bypass it. Comparing the values would take a launch, as
quantising them does. Under torch.compile the graph shows every write, and `fusion` shares.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _any_requires_grad,
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad

from torch_fp8 import backend, fakes, linear_operator

_library = torch.library.Library("torch_fp8", "FRAGMENT")


def _public(*arguments: Any) -> Tensor:
    """Modes and tracers see the operator that has a gradient."""
    with torch._C._AutoDispatchBelowAutograd():
        return torch.ops.fp8.linear.default._op(*arguments)


_direct: Callable[..., Tensor] = _public


def linear(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    input_scaling: str | None,
    input_scale: Tensor | None,
    bias: Tensor | None,
    global_scale: Tensor | None = None,
) -> Tensor | None:
    """`fp8::linear`, or None for a call that needs the general route: one with autocast or a
    derivative, or one that the operator refuses, for which that route has an answer or an error."""
    if (
        _is_any_autocast_enabled()
        or forward_ad._current_level >= 0
        or _are_functorch_transforms_active()
        or (is_grad_enabled() and _any_requires_grad(x, bias))
    ):
        return None
    is_watched = _len_torch_dispatch_stack() or _is_torch_function_mode_enabled() or _is_tracing()
    operator = _public if is_watched else _direct
    try:
        # torch searches each argument that is not a tensor for a __torch_function__.
        if global_scale is not None:
            return operator(x, weight, scale, input_scaling, input_scale, bias, None, global_scale)
        if bias is not None or input_scale is not None:
            return operator(x, weight, scale, input_scaling, input_scale, bias)
        if input_scaling != "row":
            return operator(x, weight, scale, input_scaling)
        return operator(x, weight, scale)
    except RuntimeError:
        return None


def register() -> None:
    """`torch_fp8::linear` is `fp8::linear` with no autograd kernel."""
    global _direct
    operator = torch.ops.torch_fp8.linear.default
    if backend.NAME == "reference":
        torch.library.impl(operator.name(), ("cpu", "cuda"), linear_operator._reference)
    fakes._register(operator, linear_operator._fake)
    _library.impl(operator, torch.library.fallthrough_kernel, "Autograd")
    _direct = operator._op
