"""A layer's usual call in eager mode, with the least work on the host. A decoding model waits for
the host, so each line here counts.

Nothing is kept from one call for the next. Layers that share an input could share its codes, but no
mark on a tensor shows every write to it: inference tensors have no version counter, and `.data`,
NumPy and custom kernels bypass it. Under torch.compile the graph shows them, and `fusion` shares.
"""

import torch
from torch import Tensor

from torch_fp8.nn.functional import is_transformed

_ops = torch.ops.fp8
_is_autocast_enabled = torch._C._is_any_autocast_enabled
_below_autograd = torch._C._AutoDispatchBelowAutograd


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
    if _is_autocast_enabled() or is_transformed():
        return None
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return None
    try:
        with _below_autograd():
            return _ops.linear.default._op(
                x, weight, scale, input_scaling, input_scale, bias, None, global_scale
            )
    except RuntimeError:
        return None
