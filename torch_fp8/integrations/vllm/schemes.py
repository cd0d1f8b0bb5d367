"""Reads vLLM's `QuantKey`s, which describe how an operand is quantised, as our scalings."""

import dataclasses
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config_or_none, quantization
from vllm.platforms import current_platform

import torch_fp8
from torch_fp8.formats import FP8_DTYPES
from torch_fp8.integrations.serving.host import Unsupported, require_kernels
from torch_fp8.integrations.vllm import HOST

STATIC = "static"

# By the rows and columns that share a scale, where -1 is all of them. vLLM writes a weight's row
# scales both ways round.
_SCALINGS = {
    (-1, -1): "tensor",
    (1, -1): "row",
    (-1, 1): "row",
    (1, 128): "1x128",
    (128, 128): "128x128",
    (1, 32): "mx",
}


def _scaling(key: Any, role: str, choices: tuple[str, ...]) -> str:
    if key is not None and key.dtype in FP8_DTYPES and key.symmetric and key.scale2 is None:
        scaling = _SCALINGS.get(tuple(key.scale.group_shape), "")
        is_exponent = key.scale.dtype in (torch.uint8, torch.float8_e8m0fnu)
        if scaling in choices and (is_exponent or scaling != "mx"):
            return scaling
    raise Unsupported(f"{role} of {key}")


def weight_scaling(key: Any, *choices: str) -> str:
    return _scaling(key, "weights", choices)


def input_scaling(key: Any, *choices: str) -> str:
    """A scaling for `quantize`, or STATIC."""
    if key is not None and key.scale.static:
        _scaling(key, "static inputs", ("tensor",) if STATIC in choices else ())
        return STATIC
    return _scaling(executed_input_key(key), "inputs", choices)


def executed_input_key(key: Any) -> Any:
    """Where vLLM asks for one dynamic scale for the whole batch, each token gets its own, as with
    vLLM's CUDA kernels. Otherwise one request's outlier or NaN would reach all the others."""
    if key is None or key.scale.static or not key.scale.group_shape.is_per_tensor():
        return key
    per_token = dataclasses.replace(key.scale, group_shape=key.scale.group_shape.PER_TOKEN)
    return dataclasses.replace(key, scale=per_token)


def widened_input_key(layers: str, key: Any) -> Any:
    """The key of an input that we keep in 16 bits. A checkpoint's gives way, as with vLLM's own
    weight-only kernels, but one that the user has named for `linear` or `moe` layers does not."""
    named, is_set = quantization.user_activation_override(layers, get_current_vllm_config_or_none())
    if named is not None:
        raise Unsupported(f"inputs of {named} to 4-bit weights")
    return None if is_set else key


def require_device() -> None:
    require_kernels("cpu" if current_platform.is_cpu() else None)


def goes_first() -> bool:
    """Whether our kernels come ahead of vLLM's own. With AITER on, some models rearrange weights
    for it themselves, whichever kernel was chosen, and the tensors do not show it."""
    if HOST.mode == "all" and envs.VLLM_ROCM_USE_AITER:
        HOST.say_once("takes only what vLLM lacks, because VLLM_ROCM_USE_AITER is on")
        return False
    return HOST.mode == "all"


def always(*_: Any) -> bool:
    return True


def announce(what: str) -> None:
    """Called for each layer that comes to us."""
    if envs.VLLM_BATCH_INVARIANT:
        torch_fp8.batch_invariant()
    HOST.say_once(f"runs the {what}")


def take(layers: str, weights: str, inputs: str | None) -> None:
    described = f"{inputs} input scales" if inputs else "16-bit inputs"
    announce(f"{layers} with {weights} weight scales and {described}")
