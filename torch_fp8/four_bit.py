"""4-bit weights in plain torch: packing, quantising and dequantising.

A byte holds two codes along K, the first in its low half. e2m1 is `float4_e2m1fn_x2`, and int4 is
`uint8`. Weights are [..., N, K / 2], and their scales [..., N, groups].
"""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_fp8.formats import E2M1, HALF_DTYPES, INT4, ceil_div

# The elements of K that share a scale, for each scaling of `quantize`.
GROUPS = {"mxfp4": 32, "nvfp4": 16, "int4": 128}
SCALE_DTYPES = {"mxfp4": torch.float8_e8m0fnu, "nvfp4": torch.float8_e4m3fn, "int4": torch.int32}
LEAST_GROUP = 16

_E2M1_LARGEST, _E4M3_LARGEST = 6.0, 448.0
_ZERO_POINT_BITS, _MIDDLE = 15, 8
# The values that are worked on at one time. Each needs about 30 bytes of temporaries.
_SLAB = 1 << 22


def pack(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """From one code in each element."""
    codes = codes.to(torch.uint8)
    return (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous().view(dtype)


def unpack(data: Tensor) -> Tensor:
    """To one code in each uint8."""
    pairs = data.view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def encode_e2m1(x: Tensor) -> Tensor:
    """Rounds fp32 to nearest even, and saturates. e2m1 has no NaN, so that gives 0."""
    size = x.abs().nan_to_num(0)
    code = torch.where(size < 2, (2 * size).round(), size.round() + 2)
    code = torch.where(size < 4, code, ((size / 2).round() + 4).clamp(max=7))
    return code.to(torch.uint8) | (x.signbit() & ~x.isnan()).to(torch.uint8) << 3


def decode_e2m1(codes: Tensor) -> Tensor:
    code = (codes & 7).float()
    size = torch.where(code < 4, code / 2, torch.where(code < 7, code - 2, _E2M1_LARGEST))
    return torch.where(codes < 8, size, -size)


def bare_values(data: Tensor) -> Tensor:
    """Packed e2m1 as fp32, before any scale. Other data stay as they are."""
    return decode_e2m1(unpack(data)) if data.dtype == E2M1 else data


def with_zero_points(scale: Tensor, zero_points: Tensor) -> Tensor:
    """Joins int4's scales and their zero points, from 0 to 15, into one int32 for each group.

    That is the scale's fp32 bits, with the zero point in place of the last four. It is exact for
    16-bit scales. A scale that comes without has a zero point of 8.
    """
    if zero_points.is_floating_point() or not scale.is_floating_point():
        raise TypeError(
            f"scale is {scale.dtype} and zero_points is {zero_points.dtype}, but they must be "
            "floats and integers."
        )
    if not zero_points.is_meta and ((zero_points < 0) | (zero_points > _ZERO_POINT_BITS)).any():
        raise ValueError("zero points must be from 0 to 15. Add 8 to signed ones.")
    return _joined(scale, zero_points)


def _joined(scale: Tensor, zero_points: Tensor) -> Tensor:
    return scale.float().view(torch.int32) & ~_ZERO_POINT_BITS | zero_points.int()


def split_zero_points(scale: Tensor) -> tuple[Tensor, Tensor]:
    """The fp32 scales and the zero points that the kernels read from an int4 weight's scale."""
    if scale.dtype != torch.int32:
        scale = scale.float().view(torch.int32) & ~_ZERO_POINT_BITS | _MIDDLE
    return (scale & ~_ZERO_POINT_BITS).view(torch.float32), scale & _ZERO_POINT_BITS


def group_size(k: int, groups: int) -> int:
    """The power of two that gives so many groups."""
    size = LEAST_GROUP
    while ceil_div(k, size) > max(groups, 1):
        size *= 2
    return size


def _spread(of_groups: Tensor, k: int) -> Tensor:
    return of_groups.repeat_interleave(group_size(k, of_groups.shape[-1]), -1)[..., :k]


def slabs(rows: Sequence[int], k: int) -> Iterator[tuple[slice, ...]]:
    """Indices that cover a tensor of [*rows, k] in parts of whole rows."""
    inner = math.prod(rows[1:]) * k
    step = max(_SLAB // max(inner, 1), 1)
    for first in range(0, rows[0], step):
        for rest in slabs(rows[1:], k) if inner > _SLAB and rows[1:] else [()]:
            yield slice(first, first + step), *rest


def dequantize(
    data: Tensor,
    scale: Tensor,
    global_scale: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """A 16-bit `dtype` saturates, because its largest values may have been rounded up."""
    return torch.ops.torch_fp8.dequantize_four_bit(data, scale, global_scale, dtype)


def _empty_values(
    data: Tensor,
    scale: Tensor,
    global_scale: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    parts = (each for each in (data, scale, global_scale) if each is not None)
    rows = torch.broadcast_shapes(*(each.shape[:-1] for each in parts))
    return torch.empty((*rows, 2 * data.shape[-1]), dtype=dtype, device=data.device)


def _dequantize_four_bit(
    data: Tensor,
    scale: Tensor,
    global_scale: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    out = _empty_values(data, scale, global_scale, dtype)
    *rows, k = out.shape
    pairs = data.expand(*rows, -1)
    scale = torch.atleast_2d(scale).expand(*rows, -1)
    for slab in slabs(rows, k):
        codes, factors = unpack(pairs[slab]), scale[slab]
        if data.dtype == E2M1:
            values = decode_e2m1(codes)
        else:
            factors, zero_points = split_zero_points(factors)
            values = codes.float() - _spread(zero_points, k)
        values *= _spread(factors.float(), k)
        if global_scale is not None:
            values *= global_scale.expand(*rows, 1)[slab].float()
        if dtype in HALF_DTYPES:
            values.clamp_(torch.finfo(dtype).min, torch.finfo(dtype).max)
        out[slab] = values
    return out


def _next_power_of_two(x: Tensor) -> Tensor:
    return ((x.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)


def _mxfp4(groups: Tensor) -> tuple[Tensor, Tensor]:
    """The scale is rounded up to a power of two, as for FP8, so that nothing saturates."""
    amax = groups.abs().amax(-1, keepdim=True)
    ratio = (amax / torch.full_like(amax, _E2M1_LARGEST)).clamp(min=2.0**-126)
    scale = _next_power_of_two(ratio).where(amax.isfinite(), torch.nan)
    return encode_e2m1(groups / scale), scale.to(torch.float8_e8m0fnu)


def nvfp4_scale(groups: Tensor, outer: Tensor) -> Tensor:
    amax = groups.abs().amax(-1, keepdim=True)
    ratio = (amax / _E2M1_LARGEST / outer).clamp(2.0**-9, _E4M3_LARGEST)
    return ratio.where(amax.isfinite(), torch.nan).to(torch.float8_e4m3fn)


def _nvfp4(groups: Tensor, outer: Tensor) -> tuple[Tensor, Tensor]:
    scale = nvfp4_scale(groups, outer)
    return encode_e2m1(groups / (scale.float() * outer)), scale


def global_scale_for(largest: Tensor, like: Tensor | None = None) -> Tensor:
    """The least NVFP4 global scale that holds `largest`, and is a power of two times `like`, or
    by default times 1/6. Weights can then move to a common one with no rounding."""
    usual = torch.full_like(largest, 1 / _E2M1_LARGEST)
    mantissa = (usual if like is None else like.where(like != 0, usual)).frexp().mantissa.abs()
    needed = (largest / (_E2M1_LARGEST * _E4M3_LARGEST)).clamp(min=2.0**-117)
    return mantissa * _next_power_of_two(needed / mantissa)


def moved_scale(scale: Tensor, old: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
    """NVFP4's scale under another global scale, and what it would be if e4m3 held it exactly."""
    exact = scale.float() * (old / new)
    return exact.clamp(-_E4M3_LARGEST, _E4M3_LARGEST).to(scale.dtype), exact


def _int4(groups: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The codes span a group's range and zero. The scale is one that `dtype` holds, as checkpoints
    store it in that."""
    low, high = groups.amin(-1, True).clamp(max=0), groups.amax(-1, True).clamp(min=0)
    stored = dtype if dtype in HALF_DTYPES else torch.float32
    least = 2.0**-24 if stored == torch.float16 else 2.0**-126
    scale = (high / 15 - low / 15).clamp(min=least).to(stored).float()
    scale = split_zero_points(scale.where(scale.isfinite(), torch.nan))[0]
    zero_points = (-low / scale).round().nan_to_num(0).clamp(0, 15)
    codes = ((groups / scale).round() + zero_points).nan_to_num(0).clamp(0, 15)
    return codes, _joined(scale, zero_points)


def quantize(x: Tensor, scaling: str) -> tuple[Tensor, ...]:
    """The packed data and their scale, and for NVFP4 the global scale of [..., 1, 1]."""
    if x.dtype not in (*HALF_DTYPES, torch.float32):
        raise TypeError(f"x is {x.dtype}, but it must be float32, bfloat16 or float16.")
    if x.dim() < 2 or x.shape[-1] % LEAST_GROUP:
        raise ValueError(
            f"x is {list(x.shape)}, but for {scaling} it must be [..., N, K] with K a multiple of "
            f"{LEAST_GROUP}."
        )
    return tuple(torch.ops.torch_fp8.quantize_four_bit(x.detach(), scaling))


def _empty_quantized(x: Tensor, scaling: str) -> list[Tensor]:
    *rows, k = x.shape
    parts = [
        x.new_empty((*rows, k // 2), dtype=INT4 if scaling == "int4" else E2M1),
        x.new_empty((*rows, ceil_div(k, GROUPS[scaling])), dtype=SCALE_DTYPES[scaling]),
    ]
    if scaling == "nvfp4":
        parts.append(x.new_empty((*rows[:-1], 1, 1), dtype=torch.float32))
    return parts


def largest_of_rows(x: Tensor) -> Tensor:
    """[..., N, 1]. What is not finite does not count, so that it spoils only its own group."""
    *rows, k = x.shape
    largest = x.new_zeros((*rows, 1), dtype=torch.float32)
    for slab in slabs(rows, k) if k else ():
        largest[slab] = x[slab].abs().nan_to_num(0, 0).amax(-1, keepdim=True)
    return largest


def _quantize_four_bit(x: Tensor, scaling: str) -> list[Tensor]:
    (*rows, k), size = x.shape, GROUPS[scaling]
    data, scale, *outer = parts = _empty_quantized(x, scaling)
    if outer:
        outer[0].copy_(global_scale_for(F.pad(largest_of_rows(x), (0, 0, 0, 1)).amax(-2, True)))
    for slab in slabs(rows, k):
        groups = F.pad(x[slab].float(), (0, -k % size)).unflatten(-1, (ceil_div(k, size), size))
        if outer:
            codes, factors = _nvfp4(groups, outer[0].expand(*rows, 1)[slab][..., None])
        else:
            codes, factors = _int4(groups, x.dtype) if scaling == "int4" else _mxfp4(groups)
        data.view(torch.uint8)[slab] = pack(codes.flatten(-2)[..., :k], torch.uint8)
        scale[slab] = factors.squeeze(-1)
    return parts


def register() -> None:
    """Inductor has no code for packed e2m1, so it must not look inside these."""
    fakes: dict[Callable[..., object], Callable[..., object]]
    fakes = {_quantize_four_bit: _empty_quantized, _dequantize_four_bit: _empty_values}
    for function, fake in fakes.items():
        name = f"torch_fp8::{function.__name__[1:]}"
        torch.library.define(name, torch.library.infer_schema(function, mutates_args=()))
        torch.library.impl(name, "default", function)
        torch.library.register_fake(name, fake)
