"""The operators in plain torch. This defines what they compute, and checks no arguments."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_fp8 import four_bit
from torch_fp8.devices import native_dtype
from torch_fp8.formats import (
    FOUR_BIT_DTYPES,
    FP8_DTYPES,
    default_out_dtype,
    e4m3_like,
    half_like,
    packing,
)
from torch_fp8.recipes import LAYOUTS, block_size, hidden_layout
from torch_fp8.routes import Routes

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "gelu_sigmoid": lambda x: x * (1.702 * x).sigmoid(),
}


def expand_scale(scale: Tensor | None, x: Tensor, vector_dim: int = -1) -> Tensor | float:
    """A scale in fp32 that broadcasts to `x`. A 1-D scale runs along `vector_dim`."""
    if scale is None:
        return 1.0
    scale = scale.float()
    if scale.numel() == 1:
        return scale.reshape(())
    if scale.dim() == 1:
        return scale[:, None] if vector_dim == -2 else scale
    for dim, size in zip((-2, -1), torch.atleast_2d(x).shape[-2:], strict=True):
        if scale.shape[dim] not in (1, size):
            block = block_size(size, scale.shape[dim])
            scale = scale.repeat_interleave(block, dim).narrow(dim, 0, size)
    return scale


def dequantize(x: Tensor, scale: Tensor | None, vector_dim: int = -1) -> Tensor:
    return x.float() * expand_scale(scale, x, vector_dim)


def round_to(
    x: Tensor, dtype: torch.dtype, saturate: bool = True, seed: Tensor | None = None
) -> Tensor:
    """Rounds fp32. torch's own casts differ between releases only where they overflow."""
    if dtype == torch.int8:
        return x.nan_to_num(0).round().clamp(-128, 127).to(dtype)
    if dtype not in FP8_DTYPES:
        return x.to(dtype)
    info = torch.finfo(dtype)
    mantissa_bits = 3 if info.max < 1000 else 2
    exponent = torch.frexp(x.abs().clamp(info.smallest_normal, 2 * info.max)).exponent
    step = torch.ldexp(torch.ones_like(x), exponent - 1 - mantissa_bits)
    if seed is None:
        x = (x / step).round() * step
    else:
        generator = torch.Generator(x.device).manual_seed(int(seed))
        up = torch.rand(x.shape, generator=generator, device=x.device) < (x.abs() / step).frac()
        x = (((x.abs() / step).floor() + up) * step).copysign(x)
    overflow = info.max if saturate else torch.inf if dtype == torch.float8_e5m2 else torch.nan
    return torch.where(x.abs() > info.max, torch.full_like(x, overflow).copysign(x), x).to(dtype)


def cast(
    x: Tensor,
    dtype: torch.dtype,
    scale: Tensor | None = None,
    saturate: bool = True,
    seed: Tensor | None = None,
) -> Tensor:
    factor = expand_scale(scale, x)
    values = x.float() / factor if dtype.itemsize == 1 else x.float() * factor
    if saturate and dtype.itemsize > 1:
        largest = torch.finfo(dtype).max
        finite = x.float().isfinite() & torch.as_tensor(factor).isfinite()
        values = torch.where(finite, values.clamp(-largest, largest), values)
    return round_to(values, dtype, saturate, seed).reshape(x.shape).contiguous()


def _block_amax(magnitudes: Tensor, dim: int, block: int | None) -> Tensor:
    """Zeros pad the last block, and give an empty dimension a maximum."""
    rows = magnitudes.movedim(dim, -1)
    if block is None:
        return F.pad(rows, (0, 1)).amax(-1, keepdim=True).movedim(-1, dim)
    padded = F.pad(rows, (0, -rows.shape[-1] % block))
    return padded.unflatten(-1, (padded.shape[-1] // block, block)).amax(-1).movedim(-1, dim)


def quantize(
    x: Tensor,
    dtype: torch.dtype,
    scaling: str = "row",
    pow2: bool = False,
    max_value: float | None = None,
    seed: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    layout = LAYOUTS[scaling]
    matrices = x.reshape(1, -1) if layout.block_rows is None else torch.atleast_2d(x)
    amax = _block_amax(matrices.float().abs(), -1, layout.block_k)
    amax = _block_amax(amax, -2, layout.block_rows)

    # A GPU would multiply by the reciprocal of a Python number.
    limits = torch.iinfo(dtype) if dtype == torch.int8 else torch.finfo(dtype)
    largest = torch.full_like(amax, max_value or limits.max)
    scale = (amax / largest).clamp(min=2.0**-126).nan_to_num(torch.nan, torch.nan)
    if pow2 or layout.dtype == torch.float8_e8m0fnu:
        bits = (scale.view(torch.int32) + 0x7FFFFF) & 0x7F800000
        scale = torch.where(scale.isnan(), scale, bits.view(torch.float32))
    scale = scale.to(layout.dtype)
    return cast(x, dtype, scale, True, seed), scale.contiguous()


def normalize(h: Tensor, weight: Tensor, bias: Tensor | None, eps: float, norm: str) -> Tensor:
    """RMS or layer norm, as fp32."""
    h = _operand(h, None)
    if norm == "layer":
        h = h - h.mean(-1, keepdim=True)
    y = (h * (h.square().mean(-1, keepdim=True) + eps).rsqrt()).float() * weight.float()
    return y if bias is None else y + bias.float()


def norm_quantize(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    residual: Tensor | None = None,
    scaling: str = "row",
    dtype: torch.dtype | None = None,
    bias: Tensor | None = None,
    norm: str = "rms",
) -> list[Tensor]:
    h = x if residual is None else (x + residual).contiguous()
    y = normalize(h, weight, bias, eps, norm)
    data, scale = quantize(y, dtype or native_dtype(x.device), scaling)
    return [data, scale] if residual is None else [data, scale, h]


def _operand(x: Tensor, scale: Tensor | None, vector_dim: int = -1) -> Tensor:
    """float64 holds an operand whatever its scale, but on most GPUs it is too slow."""
    x = four_bit.bare_values(x)
    return x.to(torch.float64 if x.is_cpu else torch.float32) * expand_scale(scale, x, vector_dim)


def unpacked(
    b: Tensor, scale: Tensor | None, global_scale: Tensor | None, a_dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """A 4-bit b as the 16-bit one that the kernels make of it, and the scale that is left."""
    if b.dtype not in FOUR_BIT_DTYPES or scale is None:
        return b, scale
    values = four_bit.dequantize(b.mT, torch.atleast_2d(scale).mT)
    return values.to(half_like(a_dtype)).mT, global_scale


def finish(
    product: Tensor,
    bias: Tensor | None,
    activation: str,
    addend: Tensor | None,
    beta: float,
    scale_out: Tensor | None,
) -> Tensor:
    """The epilogue, in fp32."""
    y = product.float()
    if bias is not None:
        y = y + bias.float()
    if addend is not None and beta != 0:
        y = y + beta * addend.float()
    return ACTIVATIONS[activation](y) / expand_scale(scale_out, y)


def gemm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    activation: str = "none",
    addend: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    scale_out: Tensor | None = None,
    fast_accum: bool = False,
    global_scale_b: Tensor | None = None,
) -> Tensor:
    if out_dtype == torch.int32:
        return (a.double() @ b.double()).int()
    b, scale_b = unpacked(b, scale_b, global_scale_b, a.dtype)
    with torch.autocast(a.device.type, enabled=False):
        y = alpha * (_operand(a, scale_a, -2) @ _operand(b, scale_b))
    y = finish(y, bias, activation, addend, beta, scale_out)
    return round_to(y, out_dtype or default_out_dtype(a.dtype, b.dtype))


def gate(
    y: Tensor,
    activation: str,
    limit: float | None = None,
    up_offset: float = 0.0,
    interleaved: bool = False,
) -> Tensor:
    """[..., 2N] to [..., N]."""
    of_gate, up = (y[..., 0::2], y[..., 1::2]) if interleaved else y.tensor_split(2, -1)
    if limit is not None:
        of_gate, up = of_gate.clamp(max=limit), up.clamp(-limit, limit)
    return ACTIVATIONS[activation](of_gate) * (up + up_offset if up_offset else up)


def gated_gemm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str = "silu",
    out_dtype: torch.dtype | None = None,
    out_scaling: str | None = None,
    fast_accum: bool = False,
    offsets: Tensor | None = None,
    global_scale_b: Tensor | None = None,
) -> list[Tensor]:
    b, scale_b = unpacked(b, scale_b, global_scale_b, a.dtype)
    factors = (scale_a, scale_b, bias, torch.float32)
    both = gemm(a, b, *factors) if offsets is None else grouped_gemm(a, b, offsets, *factors)
    y = gate(both, activation)
    if out_scaling is None:
        return [round_to(y, out_dtype or default_out_dtype(a.dtype, b.dtype))]
    return list(quantize(y, out_dtype or native_dtype(a.device), out_scaling))


def grouped_gemm(
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    activation: str = "none",
    fast_accum: bool = False,
    global_scale_b: Tensor | None = None,
) -> Tensor:
    b, scale_b = unpacked(b, scale_b, global_scale_b, a.dtype)
    dtype = torch.int32 if out_dtype == torch.int32 else torch.float32
    rows = _operand(a, scale_a, -2)
    ends, along_k = offsets.tolist(), b.dim() == 2
    y = rows.new_zeros(*[len(ends)] * along_k, a.shape[0], b.shape[-1], dtype=dtype)
    columns = _operand(b, scale_b) if along_k else b
    for group, part in enumerate(map(slice, [0, *ends], ends)):
        if along_k:
            y[group] = gemm(
                rows[:, part], columns[part], None, None, None, torch.float32, activation
            )
            continue
        is_stacked = scale_b is not None and scale_b.dim() == 3 and len(scale_b) > 1
        scale = scale_b[group] if scale_b is not None and is_stacked else scale_b
        own_bias = None if bias is None else bias[group]
        y[part] = gemm(rows[part], b[group], None, scale, own_bias, dtype, activation)
    return round_to(y, out_dtype or default_out_dtype(a.dtype, b.dtype))


def input_dtype(weight: Tensor, is_static: bool) -> torch.dtype:
    """What a layer quantises its input to. A static scale is for the weight's own encoding."""
    if weight.dtype == torch.int8:
        return torch.int8
    return e4m3_like(weight.dtype) if is_static else native_dtype(weight.device)


def _expert_input(x: Tensor, weight: Tensor, scaling: str | None, static: Tensor | None) -> Tensor:
    """The values that a product of experts multiplies."""
    dtype = input_dtype(weight, static is not None)
    if static is not None:
        return dequantize(cast(x, dtype, static), static)
    return x if scaling is None else dequantize(*quantize(x, dtype, scaling))


def moe(
    x: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    activation: str = "silu",
    scale_up: Tensor | None = None,
    scale_down: Tensor | None = None,
    bias_up: Tensor | None = None,
    bias_down: Tensor | None = None,
    input_scaling: str | None = "row",
    input_scale_up: Tensor | None = None,
    input_scale_down: Tensor | None = None,
    expert_map: Tensor | None = None,
    weights_first: bool = False,
    limit: float | None = None,
    up_offset: float = 0.0,
    interleaved: bool = False,
    out_dtype: torch.dtype | None = None,
    global_scale_up: Tensor | None = None,
    global_scale_down: Tensor | None = None,
) -> Tensor:
    routes = Routes.of(expert_ids, len(w_up), expert_map)

    def product(rows: Tensor, weight: Tensor, bias: Tensor | None, *scales: Any) -> Tensor:
        scale, outer = (each if each is None or each.dim() < 2 else each.mT for each in scales)
        b, scale = unpacked(weight.mT, scale, outer, rows.dtype)
        return grouped_gemm(rows, b, routes.offsets, None, scale, bias, torch.float32)

    def wide(static: Tensor | None) -> torch.dtype:
        return half_like(x.dtype) if input_scaling is None and static is None else x.dtype

    inputs = x[:, None].expand(*expert_ids.shape, -1).float()
    if weights_first:
        inputs = inputs * expert_weights.float().where(routes.is_local, 0)[..., None]
    inputs = inputs.flatten(0, 1).to(wide(input_scale_up))
    rows = _expert_input(inputs, w_up, input_scaling, input_scale_up)[routes.slots]
    rows = product(rows, w_up, bias_up, scale_up, global_scale_up)

    is_gated = w_up.shape[1] != w_down.shape[2] * packing(w_down.dtype)
    rows = (
        gate(rows, activation, limit, up_offset, interleaved)
        if is_gated
        else ACTIVATIONS[activation](rows)
    )
    is_fp8 = w_down.dtype != torch.int8
    if not (is_gated and input_scaling and is_fp8 and input_scale_down is None):
        rows = rows.to(wide(input_scale_down))  # Otherwise it is never stored.
    hidden_scaling = input_scaling
    if input_scaling and is_fp8:
        hidden_scaling = hidden_layout(input_scaling, w_down.dtype in FOUR_BIT_DTYPES).name
    rows = _expert_input(rows, w_down, hidden_scaling, input_scale_down)
    rows = product(rows, w_down, bias_down, scale_down, global_scale_down).to(out_dtype or x.dtype)
    weights = torch.ones_like(expert_weights) if weights_first else expert_weights
    return routes.combine(rows.float(), weights.float()).to(rows.dtype)


def gemm_list(
    a: list[Tensor],
    b: list[Tensor],
    scale_a: list[Tensor | None],
    scale_b: list[Tensor | None],
    out_dtype: torch.dtype | None = None,
) -> list[Tensor]:
    return [
        gemm(*problem, out_dtype=out_dtype) for problem in zip(a, b, scale_a, scale_b, strict=True)
    ]


def _writing_to_out(function: Callable[..., Any]) -> Callable[..., None]:
    names = [each.name for each in getattr(torch.ops.fp8, function.__name__).out._schema.arguments]
    dtype_position, out_position = names.index("out_dtype"), names.index("out")

    def write(*arguments: Any) -> None:
        inputs = list(arguments)
        out = inputs.pop(out_position)
        outs = out if isinstance(out, list) else [out]
        inputs[dtype_position] = outs[0].dtype
        results = function(*inputs)
        for target, result in zip(outs, results if outs is out else [results], strict=True):
            target.copy_(result)

    return write


def register() -> None:
    """Makes these functions the operators' kernels."""
    kernels: dict[str, Callable[..., Any]] = {
        function.__name__: function for function in (cast, quantize, norm_quantize, gated_gemm, moe)
    }
    for function in (gemm, grouped_gemm, gemm_list):
        kernels[function.__name__] = function
        kernels[f"{function.__name__}.out"] = _writing_to_out(function)
    for name, kernel in kernels.items():
        torch.library.impl(f"fp8::{name}", ("cpu", "cuda"), kernel)
