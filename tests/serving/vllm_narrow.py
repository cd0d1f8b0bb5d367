"""Random 4-bit and int8 checkpoints, packed as each producer packs them. bf16 holds each weight
exactly, apart from a scale that applies to the whole sum."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np
import torch
from oracle import BF16, E4M3, exact
from serving.vllm_host import STATIC, compressed, quark

# isort: split
from vllm.model_executor.layers.quantization import get_quantization_config

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


class Checkpoint(NamedTuple):
    tensors: dict
    values: torch.Tensor  # [N, K], in float64.


class Format(NamedTuple):
    method: str
    config: dict
    make: Callable  # From N and K to a Checkpoint.
    inputs: str | float | None = None  # How they are rounded to int8.

    def quant_config(self):
        config = {"quant_method": self.method, **self.config}
        return get_quantization_config(self.method).from_config(config)


def words(codes, bits=4, order=slice(None)):
    """Packs the last dimension into int32, from the lowest bits up."""
    runs = codes.long().unflatten(-1, (-1, 32 // bits))[..., order]
    return (runs << torch.arange(0, 32, bits)).sum(-1).int().contiguous()


def spread(of_groups, k):
    return of_groups.repeat_interleave(k // of_groups.shape[1], 1)


def _e2m1(n, k):
    codes = torch.randint(16, (n, k), dtype=torch.uint8)
    values = codes.numpy().view(ml_dtypes.float4_e2m1fn).astype(np.float64)
    return codes[:, 0::2] + 16 * codes[:, 1::2], torch.from_numpy(values)


def mxfp4(n, k, name="weight"):
    (data, values), scale = _e2m1(n, k), torch.randint(119, 123, (n, k // 32), dtype=torch.uint8)
    values = values * spread(2.0 ** (scale.double() - 127), k)
    return Checkpoint({name: data, "weight_scale": scale}, values)


def nvfp4(n, k, producer, has_inputs=True, divisor=40.0):
    """compressed-tensors stores the reciprocals of the others' global scales."""
    (data, values), scale = _e2m1(n, k), (2 * torch.rand(n, k // 16)).to(E4M3)
    name, outer, inputs = {
        "ct": ("weight_packed", "weight_global_scale", "input_global_scale"),
        "modelopt": ("weight", "weight_scale_2", "input_scale"),
    }[producer]
    stored = torch.tensor([divisor if producer == "ct" else 1 / divisor], dtype=torch.float32)
    tensors = {name: data, "weight_scale": scale, outer: stored}
    if has_inputs:
        tensors[inputs] = torch.full_like(stored, 3)
    return Checkpoint(tensors, values * spread(exact(scale), k) / divisor)


def packed(n, k, producer, group, has_points=False, bits=4):
    shape = (n, 1 if group == -1 else k // group)
    codes = torch.randint(2**bits, (n, k))
    points = torch.randint(16, shape) if has_points else torch.full(shape, 2 ** (bits - 1))
    size = torch.randint(1, 16, shape) if bits == 4 else 2 ** torch.randint(4, shape)
    scale = (size / 1024).to(BF16)
    if producer == "ct":
        tensors = {"weight_packed": words(codes, bits), "weight_scale": scale}
        if has_points:
            tensors["weight_zero_point"] = words(points.t()).t()
    elif producer == "gptq":
        tensors = {"qweight": words(codes, bits).t(), "scales": scale.t()}
        tensors["qzeros"] = words(points.t() - 1, bits)
    else:
        names = {
            "awq": ("qweight", "qzeros", "scales"),
            "quark": ("weight", "weight_zero_point", "weight_scale"),
        }[producer]
        parts = (words(codes.t(), 4, AWQ_ORDER), words(points.t(), 4, AWQ_ORDER), scale.t())
        tensors = dict(zip(names, parts, strict=True))
    return Checkpoint(tensors, (codes - spread(points, k)) * spread(exact(scale), k))


def int8(n, k, by_row, is_static):
    codes = torch.randint(-128, 128, (n, k), dtype=torch.int8)
    scale = (torch.rand((n, 1) if by_row else (1,), dtype=torch.float32) + 0.5) / 512
    tensors = {"weight": codes, "weight_scale": scale}
    if is_static:
        tensors["input_scale"] = torch.tensor([STATIC / 8], dtype=torch.float32)
    return Checkpoint(tensors, codes.double() * scale.double())


_CT = "compressed-tensors"
_NV = {"num_bits": 4, "strategy": "tensor_group", "group_size": 16}
_MX = {"num_bits": 4, "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_QUARK_MX = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}


def ct_packed(group, has_points=False, bits=4, **more):
    cut = {"strategy": "channel"} if group == -1 else {"strategy": "group", "group_size": group}
    weights = {"type": "int", "num_bits": bits, "symmetric": not has_points, **cut, **more}
    make = partial(packed, producer="ct", group=group, has_points=has_points, bits=bits)
    return Format(_CT, compressed(weights, None, "pack-quantized"), make)


def gptq(group, bits=4, desc_act=False):
    config = {"bits": bits, "group_size": group, "desc_act": desc_act, "sym": True}
    return Format("auto_gptq", config, partial(packed, producer="gptq", group=group, bits=bits))


def ct_int8(by_row, is_static, symmetric=True):
    weights = {"type": "int", "strategy": "channel" if by_row else "tensor"}
    inputs = {"strategy": "tensor"} if is_static else {"strategy": "token", "dynamic": True}
    config = compressed(weights, inputs | {"type": "int", "symmetric": symmetric}, "int-quantized")
    make = partial(int8, by_row=by_row, is_static=is_static)
    return Format(_CT, config, make, STATIC / 8 if is_static else "row")


def _quark_int4():
    config = quark("per_group", {}, dtype="uint4", group_size=32, symmetric=False)
    config["global_quant_config"]["input_tensors"] = None
    return Format("quark", config, partial(packed, producer="quark", group=32, has_points=True))


FP4_FORMATS = {
    "ct_mxfp4": Format(
        _CT,
        compressed(_MX, _MX | {"dynamic": True}, "mxfp4-pack-quantized"),
        partial(mxfp4, name="weight_packed"),
    ),
    "quark_mxfp4": Format(
        "quark", quark("per_group", _QUARK_MX | {"is_dynamic": True}, **_QUARK_MX), mxfp4
    ),
    "ct_nvfp4": Format(
        _CT,
        compressed(_NV, _NV | {"dynamic": "local"}, "nvfp4-pack-quantized"),
        partial(nvfp4, producer="ct"),
    ),
    "ct_nvfp4_only": Format(
        _CT,
        compressed(_NV, None, "nvfp4-pack-quantized"),
        partial(nvfp4, producer="ct", has_inputs=False),
    ),
    "modelopt_nvfp4": Format(
        "modelopt_fp4",
        {"quant_algo": "NVFP4", "group_size": 16},
        partial(nvfp4, producer="modelopt"),
    ),
}
FORMATS = FP4_FORMATS | {
    "ct_int4": ct_packed(128),
    "ct_int4_points": ct_packed(16, has_points=True),
    "ct_int4_row": ct_packed(-1, has_points=True),
    "ct_int8_only": ct_packed(128, bits=8),
    "gptq": gptq(64),
    "gptq_row": gptq(-1),
    "gptq_int8_row": gptq(-1, bits=8),
    "awq": Format(
        "auto_awq",
        {"bits": 4, "group_size": 128, "zero_point": True},
        partial(packed, producer="awq", group=128, has_points=True),
    ),
    "quark_int4": _quark_int4(),
    "ct_int8": ct_int8(by_row=True, is_static=False),
    "ct_int8_static": ct_int8(by_row=False, is_static=True),
}
