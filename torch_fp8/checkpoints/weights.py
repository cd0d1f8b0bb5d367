"""Changes a weight between the OCP and FNUZ encodings."""

import torch
from torch import Tensor

from torch_fp8 import devices, ops
from torch_fp8.nn.functional import Frozen
from torch_fp8.nn.scaled_tensor import ScaledTensor, geometry_of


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


def for_device(weight: Tensor) -> Tensor:
    """With memory of its own, in the encoding that its device multiplies."""
    if isinstance(weight, ScaledTensor) and not (weight.is_whole or weight.taps):
        weight = weight.clone()
    is_fnuz = devices.native_dtype(weight.device) == torch.float8_e4m3fnuz
    if not isinstance(weight, ScaledTensor) or not is_fnuz:
        return weight
    described = (weight.scaling, weight.dtype, weight.transposed, geometry_of(weight))
    return ScaledTensor.from_quantized(as_fnuz(weight.frozen), *described)
