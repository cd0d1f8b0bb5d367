"""The shapes and types of the operators' results, for torch.compile, export and meta tensors."""

from typing import Any

import torch
from torch import Tensor

from torch_fp8.formats import default_out_dtype
from torch_fp8.recipes import LAYOUTS


def _product(a: Tensor, b: Tensor, leading: Any, out_dtype: torch.dtype | None) -> Tensor:
    torch._check(
        a.shape[-1] == b.shape[-2],
        lambda: f"a is {list(a.shape)} and b is {list(b.shape)}, but b needs {a.shape[-1]} rows.",
    )
    dtype = out_dtype or default_out_dtype(a.dtype, b.dtype)
    return a.new_empty((*leading, a.shape[-2], b.shape[-1]), dtype=dtype)


def _gemm(
    a: Tensor,
    b: Tensor,
    scale_a: Any = None,
    scale_b: Any = None,
    bias: Any = None,
    out_dtype: torch.dtype | None = None,
    *_: Any,
) -> Tensor:
    return _product(a, b, torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), out_dtype)


def _grouped_gemm(
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    scale_a: Any = None,
    scale_b: Any = None,
    bias: Any = None,
    out_dtype: torch.dtype | None = None,
    *_: Any,
) -> Tensor:
    return _product(a, b, (), out_dtype)


def _gemm_list(
    a: list[Tensor],
    b: list[Tensor],
    scale_a: Any,
    scale_b: Any,
    out_dtype: torch.dtype | None = None,
) -> list[Tensor]:
    return [_product(x, y, (), out_dtype) for x, y in zip(a, b, strict=True)]


def _cast(x: Tensor, dtype: torch.dtype, *_: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


def _quantize(
    x: Tensor, dtype: torch.dtype, scaling: str = "row", *_: Any
) -> tuple[Tensor, Tensor]:
    torch._check(
        scaling in LAYOUTS,
        lambda: f"scaling is {scaling!r}, but it must be one of {', '.join(LAYOUTS)}.",
    )
    layout = LAYOUTS[scaling]
    return _cast(x, dtype), x.new_empty(layout.scale_shape(x.shape), dtype=layout.dtype)


def register() -> None:
    for fake in (_gemm, _grouped_gemm, _gemm_list, _cast, _quantize):
        torch.library.register_fake(f"fp8::{fake.__name__[1:]}", fake)
    for name in ("gemm", "grouped_gemm", "gemm_list"):
        torch.library.register_fake(f"fp8::{name}.out", lambda *_: None)
