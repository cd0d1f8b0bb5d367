"""`fp8::linear`, which is a frozen layer's whole call: its wrapper, reference, fake and gradient."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_fp8 import backend, fakes, ops, reference
from torch_fp8.autograd import _refuse, _wants
from torch_fp8.autograd_kernels import register_formula
from torch_fp8.devices import native_dtype
from torch_fp8.formats import FP8_DTYPES, e4m3_like, half_like


def linear(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    input_scaling: str | None = "row",
    input_scale: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """x @ (weight * scale).T + bias, with the bits of `quantize` and then `gemm`.

    Args:
        x: [..., K], which is taken as one matrix of rows.
        weight: FP8 [N, K], which `scale` covers.
        input_scaling: how a wide x is quantised, as for `quantize`. None keeps it in 16 bits.
        input_scale: for a wide x, one static scale, which replaces `input_scaling`. For an FP8 x,
            its own scale, with one element or a row for each row.
        out_dtype: by default, the type of a wide x.
    """
    arguments = (x, weight, scale, input_scaling, input_scale, bias, out_dtype)
    return ops._call(torch.ops.fp8.linear.default, *arguments)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _reference(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    input_scaling: str | None = "row",
    input_scale: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    a, scale_a = _rows(x), input_scale
    if x.dtype in FP8_DTYPES:
        scale_a = _rows(scale_a) if scale_a is not None and scale_a.dim() else scale_a
    elif scale_a is not None:
        a = reference.cast(a, e4m3_like(weight.dtype), scale_a)
    elif input_scaling is None:
        a = a.to(half_like(x.dtype))
    else:
        a, scale_a = reference.quantize(a, native_dtype(x.device), input_scaling)
    y = reference.gemm(a, weight.t(), scale_a, scale.t(), bias, out_dtype or x.dtype)
    return y.view(*x.shape[:-1], len(weight))


def _fake(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    input_scaling: Any = "row",
    input_scale: Any = None,
    bias: Any = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    torch._check(
        x.dim() > 0 and x.shape[-1] == weight.shape[-1],
        lambda: (
            f"x is {list(x.shape)} and weight is {list(weight.shape)}, but the last size of x "
            f"must be {weight.shape[-1]}."
        ),
    )
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=out_dtype or x.dtype)


def _gradients(results: Sequence[Tensor], *arguments: Any) -> dict[str, Any]:
    """They pass straight through the quantisation of x."""
    x, weight, scale, _, input_scale, bias, _ = arguments
    frozen = {"weight": weight, "scale": scale, "input_scale": input_scale}
    for name, tensor in (frozen | {"an FP8 x": x if x.dtype in FP8_DTYPES else None}).items():
        if _wants(tensor):
            raise _refuse("linear", name)
    grad, grads = results[0], {}
    if _wants(x):
        wide = ops.cast(weight, grad.dtype, scale[:, None] if scale.dim() == 1 else scale)
        grads["x"] = (grad @ wide).to(x.dtype)
    if _wants(bias):
        grads["bias"] = _rows(grad).sum(0).to(bias.dtype)
    return grads


def register() -> None:
    if backend.NAME == "reference":
        torch.library.impl("fp8::linear", ("cpu", "cuda"), _reference)
    fakes._register(torch.ops.fp8.linear.default, _fake)
    register_formula("linear", _gradients)
