"""How other tools' files hold 4-bit and int8 weights.

A layer's tensors go by their last names. All of these tools put a word's or a byte's first code in
its lowest bits.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from torch_fp8 import four_bit
from torch_fp8.checkpoints.schemes import Scheme
from torch_fp8.formats import E2M1, INT4, ceil_div
from torch_fp8.nn.functional import Frozen
from torch_fp8.recipes import MX, WEIGHT_LAYOUTS

Parts = Mapping[str, Tensor]

# Where each of eight neighbouring outputs lies in one of AWQ's words.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
_MIDDLE, _SIGN_BIT = 8, 0x80


def names_of(scheme: Scheme) -> tuple[str, ...]:
    """The tensors that `read` makes use of, beside the codes."""
    if scheme.packing != "usual":
        return ("scales", "qzeros", "g_idx")
    return {
        "int8": ("weight_scale", "weight_shape", "weight_zero_point"),
        "int4": ("weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx"),
        "mxfp4": ("weight_scale", "scales"),
        "nvfp4": ("weight_scale", "weight_scale_2", "weight_global_scale"),
    }[scheme.scaling]


def _get(parts: Parts, name: str, *dtypes: torch.dtype, shape: tuple[int, ...] = ()) -> Tensor:
    """With no `dtypes`, it must have a wide type."""
    tensor = parts[name]
    if tensor.dtype not in (dtypes := dtypes or (torch.float32, torch.bfloat16, torch.float16)):
        raise ValueError(f"{name} is {tensor.dtype}, but it must be {dtypes[0]}")
    if shape and tensor.shape != shape:
        raise ValueError(f"{name} is {list(tensor.shape)}, but the config needs {list(shape)}")
    return tensor


def _bytes(words: Tensor) -> Tensor:
    return words.flatten().view(torch.uint8).view(len(words), -1)


def _nibbles(words: Tensor) -> Tensor:
    return four_bit.unpack(_bytes(words))


def _words(data: Tensor) -> Tensor:
    """The inverse of `_bytes`. Zeros fill the last word of a row."""
    padded = torch.nn.functional.pad(data, (0, -data.shape[1] % 4))
    return padded.flatten().view(torch.int32).view(len(data), -1)


def _unpadded(parts: Parts, per_byte: int) -> Tensor:
    data = _bytes(_get(parts, "weight_packed", torch.int32))
    n, k = parts["weight_shape"].tolist()
    if (n, ceil_div(k, 4 * per_byte) * 4) != data.shape or k % per_byte:
        raise ValueError(f"weight_shape is {[n, k]}, which weight_packed does not hold")
    return data[:, : k // per_byte].contiguous()


def _int8(parts: Parts) -> Frozen:
    if "weight_packed" in parts:
        codes = (_unpadded(parts, 1) ^ _SIGN_BIT).view(torch.int8)
    else:
        codes = _get(parts, "weight", torch.int8)
    if "weight_zero_point" in parts and parts["weight_zero_point"].any():
        raise ValueError("weight_zero_point is not zero, and torch_fp8 takes only symmetric int8")
    scale, n = _get(parts, "weight_scale"), len(codes)
    if scale.numel() != 1 and scale.shape not in ((n,), (n, 1)):
        raise ValueError(f"weight_scale is {list(scale.shape)}, but the config needs [{n}, 1]")
    return Frozen(codes, scale.float().reshape(-1, 1).expand(n, 1).contiguous(), None, None)


def _e2m1(parts: Parts, scaling: str) -> Frozen:
    name = next(each for each in ("blocks", "weight_packed", "weight") if each in parts)
    data, layout = _get(parts, name, torch.uint8), WEIGHT_LAYOUTS[scaling]
    data = data.flatten(-2) if name == "blocks" else data
    shape = layout.scale_shape((*data.shape[:-1], 2 * data.shape[-1]))
    stored = (torch.uint8, MX.dtype) if scaling == "mxfp4" else (layout.dtype,)
    scale = _get(parts, "scales" if name == "blocks" else "weight_scale", *stored, shape=shape)
    frozen = Frozen(data.view(E2M1), scale.view(layout.dtype), None, None)
    if scaling == "mxfp4":
        return frozen
    # ModelOpt multiplies by its global scale, and compressed-tensors divides by its own.
    divides = name == "weight_packed"
    outer = _get(parts, key := "weight_global_scale" if divides else "weight_scale_2").float()
    outer = outer.reciprocal() if divides else outer
    if outer.numel() != 1 or not outer.isfinite().all():
        raise ValueError(f"{key} must be one number that gives a finite scale")
    return frozen._replace(global_scale=outer.reshape(1, 1).repeat(len(data), 1))


def _compressed_int4(parts: Parts, scheme: Scheme) -> tuple[Tensor, Tensor, Tensor]:
    """Its codes and zero points are signed, and get 8 added when they are packed."""
    if "weight_packed" in parts:
        data = _unpadded(parts, 2)
    else:
        codes = _get(parts, "weight", torch.int8)
        if ((codes < -_MIDDLE) | (codes >= _MIDDLE)).any():
            raise ValueError("weight has codes of more than 4 bits")
        data = four_bit.pack(codes + _MIDDLE, INT4)
    scale = _get(parts, "weight_scale")
    if not scheme.zero_points and "weight_zero_point" not in parts:
        return data, scale, torch.full(scale.shape, _MIDDLE)
    zeros = _get(parts, "weight_zero_point", torch.int32, torch.int8)
    if zeros.dtype == torch.int8:
        return data, scale, zeros + _MIDDLE
    _get(parts, "weight_zero_point", torch.int32, shape=(ceil_div(len(data), 8), *scale.shape[1:]))
    return data, scale, _nibbles(zeros.t()).t()[: len(data)]


def _awq(parts: Parts) -> tuple[Tensor, Tensor, Tensor]:
    codes, zeros = (
        _nibbles(_get(parts, name, torch.int32)).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1)
        for name in ("qweight", "qzeros")
    )
    return four_bit.pack(codes.t(), INT4), _get(parts, "scales").t(), zeros.t()


def _gptq(parts: Parts, scheme: Scheme) -> tuple[Tensor, Tensor, Tensor]:
    zeros = _nibbles(_get(parts, "qzeros", torch.int32)).t()
    if scheme.packing == "gptq":  # Its first format stores each zero point less one.
        if (zeros == 15).any():
            raise ValueError("qzeros holds 15, which some of GPTQ's readers take for 0 and some 16")
        zeros = zeros + 1
    if not scheme.zero_points and (zeros != _MIDDLE).any():  # vLLM would use 8, and others these.
        raise ValueError("the config has sym, but qzeros holds zero points other than 8")
    return _bytes(_get(parts, "qweight", torch.int32).t()), _get(parts, "scales").t(), zeros


def _int4(parts: Parts, scheme: Scheme) -> Frozen:
    if scheme.packing == "usual":
        data, scale, zeros = _compressed_int4(parts, scheme)
    else:
        data, scale, zeros = _awq(parts) if scheme.packing == "awq" else _gptq(parts, scheme)
    n, k = len(data), 2 * data.shape[1]
    group = scheme.group or k
    if not scale.shape == zeros.shape == (n, ceil_div(k, group)):
        raise ValueError(
            f"its scales are {list(scale.shape)} and its zero points {list(zeros.shape)}, but a "
            f"group_size of {group} needs {[n, ceil_div(k, group)]}"
        )
    for name in parts.keys() & {"g_idx", "weight_g_idx"}:
        if not torch.equal(parts[name].long(), torch.arange(k) // group):
            raise ValueError(f"{name} asks for activation reordering, which torch_fp8 cannot run")
    return Frozen(data, four_bit.with_zero_points(scale, zeros).contiguous(), None, None)


def read(parts: Parts, scheme: Scheme) -> Frozen:
    """The weight, with nothing set for its inputs. Raises KeyError for a tensor that it lacks."""
    if scheme.scaling == "int4":
        frozen = _int4(parts, scheme)
    else:
        frozen = _int8(parts) if scheme.scaling == "int8" else _e2m1(parts, scheme.scaling)
    if frozen.is_packed and frozen.shape[-1] % four_bit.LEAST_GROUP:
        raise ValueError(
            f"it has {frozen.shape[-1]} input features, but 4-bit weights need a multiple of "
            f"{four_bit.LEAST_GROUP}"
        )
    is_int4 = scheme.scaling == "int4"
    scale = four_bit.split_zero_points(frozen.scale)[0] if is_int4 else frozen.scale.float()
    if not scale.isfinite().all():
        raise ValueError("its scale holds NaN or infinity")
    return frozen


def _group_of(frozen: Frozen) -> int:
    k, groups = frozen.shape[1], frozen.scale.shape[1]
    return four_bit.group_size(k, groups) if groups > 1 else k


def common_int4(weights: Sequence[Frozen]) -> Scheme:
    """One scheme that holds each of these exactly, as transformers reads all layers by one.
    compressed-tensors has no short last group, so the groups may become smaller."""
    group = None
    if any(each.scale.shape[1] > 1 for each in weights):
        group = math.gcd(*(size for each in weights for size in (_group_of(each), each.shape[1])))
    zeros = (four_bit.split_zero_points(each.scale)[1] for each in weights)
    return Scheme("int4", None, group, any((each != _MIDDLE).any() for each in zeros))


def _written_int4(frozen: Frozen, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
    words = frozen.scale
    if group := scheme.group:
        words = words.repeat_interleave(_group_of(frozen) // group, 1)[
            :, : frozen.shape[1] // group
        ]
    scale, zeros = four_bit.split_zero_points(words)
    parts = {
        "weight_packed": _words(frozen.weight),
        "weight_scale": scale.to(dtype) if (scale.to(dtype) == scale).all() else scale,
        "weight_shape": torch.tensor(frozen.shape),
    }
    if scheme.zero_points:
        even = torch.nn.functional.pad(zeros.t(), (0, len(zeros) % 2))
        parts["weight_zero_point"] = _words(four_bit.pack(even, INT4)).t()
    return parts


def write(frozen: Frozen, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
    """A matrix as compressed-tensors has it in a model of `dtype`."""
    if scheme.scaling == "int4":
        return _written_int4(frozen, scheme, dtype)
    parts = {"weight_scale": frozen.scale}
    if scheme.is_packed_int8:
        parts["weight_packed"] = _words(frozen.weight.view(torch.uint8) ^ _SIGN_BIT)
        parts["weight_shape"] = torch.tensor(frozen.shape)
    elif scheme.scaling == "int8":
        parts["weight"] = frozen.weight
    else:
        parts["weight_packed"] = frozen.weight.view(torch.uint8)
    if frozen.input_scale is not None:
        parts["input_scale"] = frozen.input_scale
    if scheme.scaling == "mxfp4":
        if frozen.shape[1] % four_bit.GROUPS["mxfp4"]:
            raise ValueError(f"its {frozen.shape[1]} input features are not whole groups of 32")
        parts["weight_scale"] = frozen.scale.view(torch.uint8)
    if (outer := frozen.global_scale) is not None:
        if (outer != outer[0]).any():
            raise ValueError("it was joined from weights that have different global scales")
        parts["weight_global_scale"] = outer[0].reciprocal()
    return parts
