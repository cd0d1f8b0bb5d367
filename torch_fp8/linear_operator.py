"""`fp8::linear`, a frozen layer's whole call: its wrapper, reference, fake and gradient."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_fp8 import backend, fakes, ops, reference
from torch_fp8.autograd import _refuse, _wants
from torch_fp8.autograd_kernels import register_formula
from torch_fp8.formats import half_like, packing
from torch_fp8.input_gradient import input_gradient


def linear(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    input_scaling: str | None = "row",
    input_scale: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    global_scale: Tensor | None = None,
) -> Tensor:
    """x @ (weight * scale).T + bias, with the bits of `quantize` and then `gemm`.

    Args:
        x: [..., K], which is taken as one matrix of rows.
        weight: FP8 or int8 [N, K], or 4-bit [N, K / 2], which `scale` covers.
        input_scaling: how a wide x is quantised, as for `quantize`. None keeps it in 16 bits.
            It becomes int8 for an int8 weight, and else FP8.
        input_scale: for a wide x, one static scale, which replaces `input_scaling`. For any other,
            its own scale, with one element or a row for each row.
        out_dtype: by default, the type of a wide x.
        global_scale: a 4-bit weight's second scale, of one element or [N, 1].
    """
    arguments = (x, weight, scale, input_scaling, input_scale, bias, out_dtype, global_scale)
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
    global_scale: Tensor | None = None,
) -> Tensor:
    a, scale_a = _rows(x), input_scale
    if x.itemsize == 1:
        scale_a = _rows(scale_a) if scale_a is not None and scale_a.dim() else scale_a
    elif scale_a is not None:
        a = reference.cast(a, reference.input_dtype(weight, True), scale_a)
    elif input_scaling is None:
        a = a.to(half_like(x.dtype))
    else:
        a, scale_a = reference.quantize(a, reference.input_dtype(weight, False), input_scaling)
    outer = None if global_scale is None else global_scale.t()
    y = reference.gemm(
        a, weight.t(), scale_a, scale.t(), bias, out_dtype or x.dtype, global_scale_b=outer
    )
    return y.view(*x.shape[:-1], len(weight)).clone()  # A view could not be changed in place.


def _fake(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    input_scaling: Any = "row",
    input_scale: Any = None,
    bias: Any = None,
    out_dtype: torch.dtype | None = None,
    global_scale: Tensor | None = None,
) -> Tensor:
    k = weight.shape[-1] * packing(weight.dtype)
    torch._check(
        x.dim() > 0 and x.shape[-1] == k,
        lambda: (
            f"x is {list(x.shape)} and weight is {list(weight.shape)}, but the last size of x "
            f"must be {k}."
        ),
    )
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=out_dtype or x.dtype)


def _gradients(results: Sequence[Tensor], *arguments: Any) -> dict[str, Any]:
    """They pass straight through the quantisation of x."""
    x, weight, scale, _, input_scale, bias, _, outer = arguments
    frozen = {"weight": weight, "scale": scale, "input_scale": input_scale, "global_scale": outer}
    for name, tensor in (frozen | {"an FP8 x": x if x.itemsize == 1 else None}).items():
        if _wants(tensor):
            raise _refuse("linear", name)
    grad, grads = results[0], {}
    if _wants(x):
        by_block = scale.reshape(-1, 1) if scale.dim() < 2 else scale
        outer = None if outer is None else outer.reshape(-1, 1)
        grads["x"] = input_gradient(_rows(grad), weight, by_block, None, x.dtype, outer).view(
            x.shape
        )
    if _wants(bias):
        grads["bias"] = _rows(grad).sum(0).to(bias.dtype)
    return grads


def register() -> None:
    if backend.NAME == "reference":
        torch.library.impl("fp8::linear", ("cpu", "cuda"), _reference)
    fakes._register(torch.ops.fp8.linear.default, _fake)
    register_formula("linear", _gradients)
