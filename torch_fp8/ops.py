"""Typed, documented forms of the operators in `torch.ops.fp8`.

A scale is a multiplier: real value = stored value * scale. Its shape says what it covers. Along a
dimension of size d it has size 1 (the whole dimension), d (each row of `a` or column of `b`),
ceil(d / 128) (blocks), or ceil(K / 32) with dtype float8_e8m0fnu (MX blocks along K). One element
in any shape covers the whole tensor, and scales may have any strides.

A GPU applies scales that change along K in fp32, so their products must be in its range. A CPU
needs only the result to be in range, unless a block's bare sum or the product of its two scales
leaves fp32's. Each sum that an infinite scale enters is infinite or NaN, as the kernel decides.

In `torch.ops.fp8`, the `.out` overloads return nothing, and `gated_gemm` and `norm_quantize` return
a list.
"""

from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor

from torch_fp8 import four_bit
from torch_fp8.devices import native_dtype

_ops = torch.ops.fp8


def _call(operator: Any, *arguments: Any) -> Any:
    """The stable ABI can raise only RuntimeError, and programs catch torch's own class."""
    try:
        return operator(*arguments)
    except RuntimeError as error:
        if "CUDA out of memory." in str(error):
            raise torch.OutOfMemoryError(*error.args) from None
        raise


def _call_into(out: Tensor | None, operator: Any, arguments: Sequence[Any], *later: Any) -> Tensor:
    """With `out`, calls the overload that takes it after `arguments`, and returns it."""
    if out is None:
        return _call(operator.default, *arguments, *later)
    _call(operator.out, *arguments, out, *later)
    return out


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
    out: Tensor | None = None,
    global_scale_b: Tensor | None = None,
) -> Tensor:
    """activation(alpha * (a * scale_a) @ (b * scale_b) + bias + beta * addend) / scale_out

    A GPU reads these in place, and first copies any other operand in its own type:

    - One that runs along K in rows that start on 16 bytes, if K is a multiple of 16.
    - A row-major b whose N is a multiple of 4, unless M is so large that a copy is faster.
    - On sm_90, two bf16 operands that are both transposed, in lines that start on 16 bytes.

    It also copies 16-bit scales of int4 or of blocks of 128 to 32 bits. sm_90's wgmma takes no FNUZ
    type, no MX scales and no pair of e5m2 operands. For those, and against a 16-bit or 4-bit b, an
    8-bit a is first widened to 16 bits, exactly, in slabs of up to 64 MiB.

    Args:
        a: [..., M, K], with any strides.
        b: [K, N] or [..., K, N]. For a weight w[N, K], pass w.t() and its scale's .t(). Both
            operands are FP8, both are int8, or one is fp16 or bf16 and the other FP8, int8 or the
            same type. Against FP8 or 16 bits, b may be 4-bit data of [..., K / 2, N], with a
            `scale_b` for each group along K. Against MXFP4, a may be MXFP4 too, of [..., M, K / 2]
            with an e8m0 `scale_a` of [..., M, K / 32].
        bias: [N].
        out_dtype: bf16, fp16, fp32 or an FP8 type, which saturates. The default is the 16-bit
            operand's type, or else bf16. int32 gives the bare sums of int8 operands, with no scale
            or epilogue, for a K up to 131,056.
        activation: none, relu, gelu, gelu_tanh, gelu_sigmoid or silu.
        addend: broadcasts to the output. It is not read if beta is 0.
        alpha, beta: are rounded to fp32, and one that would overflow is refused.
        scale_out: one element.
        fast_accum: lets the matrix unit accumulate all of K at its own precision.
        out: receives the result, which is otherwise allocated. It may share a buffer with other
            arguments, but no element, unless it is `addend` itself.
        global_scale_b: a second scale for a 4-bit b, such as NVFP4's, for all of it or each column.
    """
    arguments = (
        a,
        b,
        scale_a,
        scale_b,
        bias,
        out_dtype,
        activation,
        addend,
        alpha,
        beta,
        scale_out,
        fast_accum,
    )
    return _call_into(out, _ops.gemm, arguments, global_scale_b)


@overload
def gated_gemm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str = "silu",
    out_dtype: torch.dtype | None = None,
    out_scaling: None = None,
    fast_accum: bool = False,
    offsets: Tensor | None = None,
    global_scale_b: Tensor | None = None,
) -> Tensor: ...
@overload
def gated_gemm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str = "silu",
    out_dtype: torch.dtype | None = None,
    *,
    out_scaling: str,
    fast_accum: bool = False,
    offsets: Tensor | None = None,
    global_scale_b: Tensor | None = None,
) -> tuple[Tensor, Tensor]: ...
@overload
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
) -> Tensor | tuple[Tensor, Tensor]: ...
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
) -> Tensor | tuple[Tensor, Tensor]:
    """activation(gate) * up, which are the halves of (a * scale_a) @ (b * scale_b) + bias.

    Returns the result, [..., M, N], or with `out_scaling` its FP8 data and their scale.

    Args:
        a, scale_a, scale_b, activation, fast_accum, global_scale_b: as for `gemm`.
        b: [K, 2N] or [..., K, 2N], with the gate's columns first. `scale_b` covers all 2N, so a
            block of 128 may span the gate's last columns and the first up columns.
        bias: [2N].
        out_dtype: as for `gemm`. With `out_scaling` it is FP8, by default the device's native type.
        out_scaling: 1x128 or mx. The fp32 result is quantised exactly as `quantize` would.
        offsets: puts the rows in groups. Operands, scales and bias are then as for `grouped_gemm`.
    """
    if out_scaling is not None:
        out_dtype = out_dtype or native_dtype(a.device)
    results = _call(
        _ops.gated_gemm.default,
        a,
        b,
        scale_a,
        scale_b,
        bias,
        activation,
        out_dtype,
        out_scaling,
        fast_accum,
        offsets,
        global_scale_b,
    )
    return results[0] if out_scaling is None else (results[0], results[1])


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
    out: Tensor | None = None,
    global_scale_b: Tensor | None = None,
) -> Tensor:
    """Multiplies each group of the rows of `a` by its own matrix, in one launch.

    With a 2-D `b`, the groups lie along K instead, as in a weight's gradient. The result is then
    [G, M, N], the scales are as for `gemm`, and there is no bias. A GPU first copies both operands,
    with 128 zeros between the groups, but sm_90 reads a bf16 x.t() by y in place if their rows
    start on 16 bytes.

    Args:
        a: [rows, K]. `scale_a` covers it as a whole, whatever the groups.
        b: [G, K, N]. `scale_b` has one element, or is 3-D with a leading G or 1.
        offsets: each group's end row, int32 or int64. The host never reads it. Groups may be
            empty, and rows past the last offset come out as zeros.
        bias: [G, N].
    """
    arguments = (a, b, offsets, scale_a, scale_b, bias, out_dtype, activation, fast_accum)
    return _call_into(out, _ops.grouped_gemm, arguments, global_scale_b)


def gemm_list(
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    scale_a: Sequence[Tensor | None] | None = None,
    scale_b: Sequence[Tensor | None] | None = None,
    out_dtype: torch.dtype | None = None,
    out: Sequence[Tensor] | None = None,
) -> list[Tensor]:
    """Multiplies matrices that differ in size and strides, up to 32 products in a launch."""
    scales = [[None] * len(a) if given is None else list(given) for given in (scale_a, scale_b)]
    if not (a or b or out or scales[0] or scales[1]):
        return []  # torch cannot dispatch a call that has no tensors.
    if out is None:
        return _call(_ops.gemm_list.default, list(a), list(b), *scales, out_dtype)
    _call(_ops.gemm_list.out, list(a), list(b), *scales, out_dtype, list(out))
    return list(out)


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
    """A layer of experts: for each token, the weighted sum of its experts' MLPs, [tokens, H].

    Args:
        x: [tokens, H] in bf16, fp16 or fp32.
        w_up: [E, 2I, H] with the gate's rows first, or [E, I, H] for experts that have no gate.
        w_down: [E, H, I]. Both are FP8, int8 or 4-bit, or with no `input_scaling` 16-bit.
        expert_ids, expert_weights: [tokens, top_k]. An id that is out of range adds nothing.
        scale_up, scale_down: one element, or 3-D, covering the weights as they are given. So row
            scales are [E, rows, 1].
        bias_up, bias_down: [E, rows of the weight].
        input_scaling: how `quantize` scales x: tensor, row, 1x128 or mx. The hidden rows get 1x128
            scales, or mx ones with mx or against 4 bits. Against int8 weights both become int8,
            with this scaling. None keeps both in 16 bits.
        input_scale_up, input_scale_down: one element: a static scale for that product's input,
            which becomes the e4m3 type of the weight's encoding, or int8.
        expert_map: each expert's number among the E local ones, or -1.
        weights_first: weigh the experts' inputs instead of their outputs.
        limit, up_offset: the hidden rows are
            activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset).
        interleaved: the gate has the even rows of `w_up`, and the up projection the odd ones. With
            128x128 scales, that takes a slower kernel.
        out_dtype: bf16, fp16 or fp32, and by default the type of x.
        global_scale_up, global_scale_down: for 4-bit weights, which have half as many columns.
    """
    operands = (x, w_up, w_down, expert_ids, expert_weights, activation)
    factors = (scale_up, scale_down, bias_up, bias_down)
    inputs = (input_scaling, input_scale_up, input_scale_down)
    options = (expert_map, weights_first, limit, up_offset, interleaved, out_dtype)
    return _call(
        _ops.moe.default, *operands, *factors, *inputs, *options, global_scale_up, global_scale_down
    )


def cast(
    x: Tensor,
    dtype: torch.dtype,
    scale: Tensor | None = None,
    saturate: bool = True,
    seed: Tensor | None = None,
) -> Tensor:
    """Stores x / scale as FP8 or int8, or reads FP8 as x * scale. Between FP8 types it takes no
    scale.

    Args:
        scale: one element, or at least 2-D with any size of scale along either dimension.
        saturate: overflow and infinity become the largest finite value. Otherwise they become
            infinity in e5m2 and NaN in the other FP8 types. A wide type keeps infinity in any case.
            int8 always saturates, and turns NaN into 0.
        seed: one int64 on the device, which makes rounding stochastic instead of to nearest even.
    """
    return _call(_ops.cast.default, x, dtype, scale, saturate, seed)


@overload
def quantize(  # type: ignore[overload-overlap]
    x: Tensor, *, scaling: Literal["nvfp4"]
) -> tuple[Tensor, Tensor, Tensor]: ...
@overload
def quantize(
    x: Tensor,
    dtype: torch.dtype | None = None,
    scaling: str = "row",
    pow2: bool = False,
    max_value: float | None = None,
    seed: Tensor | None = None,
) -> tuple[Tensor, Tensor]: ...
def quantize(
    x: Tensor,
    dtype: torch.dtype | None = None,
    scaling: str = "row",
    pow2: bool = False,
    max_value: float | None = None,
    seed: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Returns FP8 or int8 data and its scale, amax / max_value.

    The scalings mxfp4, nvfp4 and int4 take no other argument, and give 4-bit data and the scales of
    their groups. For nvfp4 a global scale comes third, which is a power of two over 6.

    Args:
        dtype: by default, the device's native type.
        scaling: what one scale covers: tensor, row, 1x128, 128x128, or mx (32 columns, e8m0).
            int8 is short for that type with row scales.
        pow2: rounds scales up to powers of two, as mx always does.
        max_value: by default, the type's largest value.
        seed: as for `cast`.
    """
    if scaling in four_bit.GROUPS:
        if dtype or pow2 or max_value is not None or seed is not None:
            raise ValueError(f"{scaling} takes no dtype, pow2, max_value or seed.")
        return four_bit.quantize(x, scaling)
    if scaling == "int8" and dtype in (None, torch.int8):
        dtype, scaling = torch.int8, "row"
    return _call(
        _ops.quantize.default, x, dtype or native_dtype(x.device), scaling, pow2, max_value, seed
    )


def norm_quantize(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    residual: Tensor | None = None,
    scaling: str = "row",
    dtype: torch.dtype | None = None,
    bias: Tensor | None = None,
    norm: str = "rms",
) -> tuple[Tensor, ...]:
    """Adds the residual, normalises each row and quantises it, in one pass.

    Returns FP8 data and its scale, and then the new residual, x + residual, if one was given. That
    is rounded to the type of x before it is normalised. The rest is computed in fp32.

    Args:
        x: [..., K] in fp32, bf16 or fp16, with any strides.
        weight, bias: [K], in any of those types. They apply after the normalisation.
        residual: has the shape and type of x, and is left as it is.
        scaling: row, 1x128 or mx, as for `quantize`.
        dtype: by default, the device's native type.
        norm: rms is h * rsqrt(mean(h^2) + eps) * weight + bias. layer first subtracts h's mean.
    """
    dtype = dtype or native_dtype(x.device)
    return tuple(
        _call(_ops.norm_quantize.default, x, weight, eps, residual, scaling, dtype, bias, norm)
    )
