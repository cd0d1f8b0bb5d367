"""One layer's FP8 weight and scales: reading, joining, splitting and changing their encoding."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torch_fp8 import ops
from torch_fp8.checkpoints.schemes import STATIC, Scheme
from torch_fp8.checkpoints.tensors import Tensors
from torch_fp8.nn.functional import Frozen, joined_scale
from torch_fp8.recipes import RECIPES

WEIGHT_SCALES = ("weight_scale", "weight_scale_inv", "scale_weight")
_INPUT_SCALES = ("input_scale", "activation_scale", "scale_input")


def has_input_scale(tensors: Tensors, name: str) -> bool:
    return any(f"{name}.{suffix}" in tensors for suffix in _INPUT_SCALES)


def _weight_scale(scale: Tensor, name: str, scaling: str, weight: Tensor) -> Tensor:
    layout = RECIPES[scaling].weight
    shape = layout.matrix_shape(*weight.shape)
    if scale.dtype == torch.uint8:
        scale = scale.view(torch.float8_e8m0fnu)
    if [size for size in scale.shape if size != 1] != [size for size in shape if size != 1]:
        raise ValueError(
            f"the scale of {name} is {list(scale.shape)}, but {scaling} scaling of a weight of "
            f"{list(weight.shape)} needs {list(shape)}"
        )
    return (scale.float() if layout.dtype == torch.float32 else scale).reshape(shape)


def read(
    tensors: Tensors, name: str, shape: Sequence[int], scheme: Scheme, unscaled: bool = False
) -> Frozen:
    """With `unscaled`, a weight that has no scale is taken as it is."""
    weight = tensors.take(f"{name}.weight")
    if list(weight.shape) != list(shape):
        raise ValueError(
            f"{name}.weight is {list(weight.shape)}, but the model needs {list(shape)}"
        )
    scale = tensors.take_any(*(f"{name}.{suffix}" for suffix in WEIGHT_SCALES))
    if scale is None and not unscaled:
        raise ValueError(f"{name}.weight is FP8, but the checkpoint has no weight_scale for it")
    scale = torch.ones(1, device=weight.device) if scale is None else scale
    scale = _weight_scale(scale, name, scheme.scaling, weight)
    if scheme.inputs != STATIC:
        return Frozen(weight, scale, scheme.inputs, None)
    input_scale = tensors.take_any(*(f"{name}.{suffix}" for suffix in _INPUT_SCALES))
    if input_scale is None or input_scale.numel() != 1:
        raise ValueError(f"{name} has static inputs, but no input_scale of one element")
    return Frozen(weight, scale, "tensor", input_scale.float().reshape(1))


def _scaled(frozen: Frozen, weight: Tensor, factor: float) -> Frozen:
    scale = (frozen.scale.float() * factor).to(frozen.scale.dtype)
    static = frozen.input_scale
    return Frozen(weight, scale, frozen.input_scaling, None if static is None else static * factor)


def as_fnuz(frozen: Frozen) -> Frozen:
    """Exact, since the same bits are worth half as much. Only -0 and NaN need other codes."""
    if frozen.weight.dtype != torch.float8_e4m3fn:
        return frozen
    bits = frozen.weight.view(torch.uint8)
    bits = bits.masked_fill(bits == 0x80, 0).masked_fill_(bits & 0x7F == 0x7F, 0x80)
    return _scaled(frozen, bits.view(torch.float8_e4m3fnuz), 2)


def as_ocp(frozen: Frozen) -> Frozen:
    """The inverse of `as_fnuz`. A weight that reaches 240 cannot be doubled: it keeps its values,
    and the smallest, below 2^-14 of that, lose their last bit."""
    if frozen.weight.dtype == torch.float8_e4m3fn:
        return frozen
    if frozen.weight.dtype != torch.float8_e4m3fnuz:
        raise ValueError(
            f"compressed-tensors holds e4m3 weights, and this one is {frozen.weight.dtype}"
        )
    bits = frozen.weight.view(torch.uint8)
    if not (bits & 0x7F == 0x7F).any():
        return _scaled(frozen, bits.masked_fill(bits == 0x80, 0x7F).view(torch.float8_e4m3fn), 0.5)
    static = frozen.input_scale
    return frozen._replace(
        weight=ops.cast(frozen.weight, torch.float8_e4m3fn),
        input_scale=None if static is None else static * (240 / 448),
    )


def joined(experts: Sequence[Sequence[Frozen]], scaling: str) -> Frozen:
    """Stacks the experts, each of which is its parts one above the other. They share the largest of
    their static input scales."""
    parts = [part for expert in experts for part in expert]
    first = parts[0]
    scales = [joined_scale(expert, RECIPES[scaling].weight) for expert in experts]
    statics = [part.input_scale for part in parts if part.input_scale is not None]
    return Frozen(
        torch.cat([part.weight for part in parts]).unflatten(0, (len(experts), -1)),
        torch.stack(scales),
        first.input_scaling,
        torch.stack(statics).amax(0) if statics else None,
    )


def split(frozen: Frozen, count: int, scaling: str) -> Iterator[list[Frozen]]:
    """The inverse of `joined`, for `count` parts in each expert."""
    n = frozen.weight.shape[1] // count
    by_row = frozen.scale.shape[1] == count * n
    block = RECIPES[scaling].weight.block_rows or n
    if count > 1 and n % block and not by_row:
        raise ValueError(
            f"a block of {block} spans the gate and up weights of these experts, which have {n} "
            "rows each, and compressed-tensors stores them apart. Convert with row scaling."
        )
    step = block if by_row else 1
    for weight, scale in zip(frozen.weight, frozen.scale, strict=True):
        scales = scale.chunk(count) if len(scale) > 1 else [scale] * count
        pairs = zip(weight.chunk(count), scales, strict=True)
        yield [frozen._replace(weight=part, scale=own[::step]) for part, own in pairs]
