"""The shapes and types of the operators' results, for torch.compile, export and meta tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_fp8.devices import native_dtype
from torch_fp8.formats import default_out_dtype, half_like, packing
from torch_fp8.recipes import EPILOGUE_LAYOUTS, LAYOUTS, NORM_LAYOUTS, ScaleLayout
from torch_fp8.window_reference import pooled_axes


def _product(a: Tensor, b: Tensor, leading: Any, out_dtype: torch.dtype | None) -> Tensor:
    torch._check(
        a.shape[-1] * packing(a.dtype) == b.shape[-2] * packing(b.dtype),
        lambda: f"a is {list(a.shape)} and b is {list(b.shape)}, but b needs {a.shape[-1]} rows.",
    )
    dtype = out_dtype or default_out_dtype(a.dtype, b.dtype)
    return a.new_empty((*leading, a.shape[-2], b.shape[-1]), dtype=dtype)


def _layout(argument: str, name: str, choices: dict[str, ScaleLayout]) -> ScaleLayout:
    torch._check(
        name in choices,
        lambda: f"{argument} is {name!r}, but it must be one of {', '.join(choices)}.",
    )
    return choices[name]


def _quantized(x: Tensor, dtype: torch.dtype | None, layout: ScaleLayout) -> tuple[Tensor, Tensor]:
    data = x.new_empty(x.shape, dtype=dtype or native_dtype(x.device))
    return data, x.new_empty(layout.scale_shape(x.shape), dtype=layout.dtype)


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


def _gated_gemm(
    a: Tensor,
    b: Tensor,
    scale_a: Any = None,
    scale_b: Any = None,
    bias: Any = None,
    activation: str = "silu",
    out_dtype: torch.dtype | None = None,
    out_scaling: str | None = None,
    fast_accum: bool = False,
    offsets: Tensor | None = None,
    *_: Any,
) -> list[Tensor]:
    both = _gemm(a, b, out_dtype=out_dtype) if offsets is None else _product(a, b, (), out_dtype)
    torch._check(
        b.shape[-1] % 2 == 0,
        lambda: f"b is {list(b.shape)}, but its width must be even: N gate columns and N up ones.",
    )
    out = both.new_empty((*both.shape[:-1], b.shape[-1] // 2))
    if out_scaling is None:
        return [out]
    return list(_quantized(out, out_dtype, _layout("out_scaling", out_scaling, EPILOGUE_LAYOUTS)))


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
    return _product(a, b, offsets.shape if b.dim() == 2 else (), out_dtype)


def _moe(x: Tensor, *others: Any) -> Tensor:
    out_dtype = others[17:]  # The dispatcher drops trailing defaults.
    return x.new_empty(x.shape, dtype=out_dtype[0] if out_dtype else None)


def _attention(q: Tensor, *others: Any) -> Tensor:
    return q.new_empty(q.shape, dtype=(*others[12:], None)[0] or half_like(q.dtype))


def _paged_attention(q: Tensor, k_cache: Tensor, *others: Any) -> Tensor:
    """It has one more argument before `out_dtype`."""
    return _attention(q, *others)


def _append_to_cache(*_: Any) -> None:
    return None


def _windowed(
    x: Tensor, channels: int, dtype: torch.dtype, ceil_mode: bool, *window: Sequence[int]
) -> Tensor:
    """`window` is the taps of each axis, and then the stride, padding and dilation."""
    axes, extents = len(window[0]), []
    torch._check(
        x.dim() - axes in (1, 2)
        and all(len(each) in (1, axes) for each in window)
        and min(window[1]) > 0,
        lambda: (
            f"x is {list(x.shape)}, which does not suit the window's sizes and options, {window}."
        ),
    )
    options = ([*each] * (axes // len(each)) for each in window)
    for extent, taps, stride, padding, dilation in zip(x.shape[-axes:], *options, strict=True):
        room = extent + 2 * padding - (taps - 1) * dilation - 1 + ceil_mode * (stride - 1)
        torch._check(room >= 0, lambda: f"x is {list(x.shape)}, which does not hold the window.")
        last_start = torch.sym_min(room, extent + padding - 1) if ceil_mode else room
        extents.append(last_start // stride + 1)
    dense = x.new_empty((*x.shape[: -axes - 1], *extents, channels), dtype=dtype)
    return dense.movedim(-1, -axes - 1)


def _conv(
    x: Tensor,
    weight: Tensor,
    scale_x: Any = None,
    scale_weight: Any = None,
    bias: Any = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
    out_dtype: torch.dtype | None = None,
    *_: Any,
) -> Tensor:
    dtype = out_dtype or default_out_dtype(x.dtype, weight.dtype)
    y = _windowed(x, weight.shape[0], dtype, False, weight.shape[2:], stride, padding, dilation)
    torch._check(
        x.shape[1 - weight.dim()] == groups * weight.shape[1],
        lambda: f"x is {list(x.shape)}, but it must have {groups * weight.shape[1]} channels.",
    )
    return y


def _max_pool(
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Tensor:
    axes = pooled_axes(x, kernel_size)
    taps = [*kernel_size] * (axes // len(kernel_size))
    window = (taps, stride or taps, padding, dilation)
    return _windowed(x, x.shape[-axes - 1], x.dtype, ceil_mode, *window)


def _avg_pool(
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    y = _max_pool(x, kernel_size, stride, padding, (1,), ceil_mode)
    return y.new_empty_strided(y.shape, y.stride(), dtype=out_dtype)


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
    return _quantized(x, dtype, _layout("scaling", scaling, LAYOUTS))


def _norm_quantize(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    residual: Tensor | None = None,
    scaling: str = "row",
    dtype: torch.dtype | None = None,
    *_: Any,
) -> list[Tensor]:
    data, scale = _quantized(x, dtype, _layout("scaling", scaling, NORM_LAYOUTS))
    return [data, scale] if residual is None else [data, scale, x.new_empty(x.shape)]


def require_one_device(operator: str, arguments: dict[str, Any]) -> None:
    """One meta tensor sends a whole call here, past the binding's check."""
    devices = {
        f"{name}[{index}]" if isinstance(value, list | tuple) else name: leaf.device
        for name, value in arguments.items()
        for index, leaf in enumerate(value if isinstance(value, list | tuple) else [value])
        if isinstance(leaf, Tensor)
    }
    first = next(iter(devices), "")
    for name, device in devices.items():
        if device != devices[first]:
            raise RuntimeError(
                f"{operator}: {name} is on {device}, but {first} is on {devices[first]}. "
                "Move all tensors to one device."
            )


def _register(overload: Any, fake: Callable[..., Any]) -> None:
    names = [each.name for each in overload._schema.arguments]

    def checked(*arguments: Any, **keywords: Any) -> Any:
        require_one_device(
            overload._schema.name, dict(zip(names, arguments, strict=False)) | keywords
        )
        return fake(*arguments, **keywords)

    torch.library.register_fake(overload, checked)


def register() -> None:
    for fake in (
        _gemm,
        _gated_gemm,
        _grouped_gemm,
        _gemm_list,
        _moe,
        _attention,
        _paged_attention,
        _append_to_cache,
        _conv,
        _max_pool,
        _avg_pool,
        _cast,
        _quantize,
        _norm_quantize,
    ):
        _register(getattr(torch.ops.fp8, fake.__name__[1:]).default, fake)
    for name in ("gemm", "grouped_gemm", "gemm_list", "attention", "paged_attention"):
        _register(getattr(torch.ops.fp8, name).out, lambda *_, **__: None)
