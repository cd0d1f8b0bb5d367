"""vLLM's int4 and int8 experts with 16-bit inputs.

vLLM has no back end's name for others' integer experts. Ours go under that of its Triton kernel,
for which it lays the weights out as [E, N, K] in bytes.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.oracle import base, int_wna16

from torch_fp8 import four_bit
from torch_fp8.formats import HALF_DTYPES, INT4
from torch_fp8.integrations.serving.host import Unsupported, require_parameters
from torch_fp8.integrations.vllm import HOST, experts, schemes
from torch_fp8.integrations.vllm.expert_selection import Choice

_INT8_GROUP = 128
# The field with the weights' bits, in compressed-tensors' configuration and in the one that GPTQ
# and AWQ have wherever Marlin cannot run.
_BITS = {"QuantizationArgs": "num_bits", "MoeWNA16Config": "weight_bits"}


class TorchFp8IntegerExperts(experts.Experts):
    # `choose_int_wna16` checks this itself, so that it can name what it refuses.
    _supports_quant_scheme = staticmethod(schemes.always)

    def __init__(self, moe_config: Any, quant_config: Any) -> None:
        super().__init__(moe_config, quant_config)
        schemes.take("experts", "int4" if self.weight_quant_dtype == "int4" else "int8", None)

    def operands(self, w1: Tensor, w2: Tensor, a2_scale: Tensor | None) -> dict[str, Any]:
        return {"w_up": w1, "w_down": w2, "input_scaling": None}


def _bits(quant_config: Any) -> int:
    if (name := type(quant_config).__name__) not in _BITS:
        raise Unsupported(f"integer weights of {name}")
    return int(getattr(quant_config, _BITS[name]))


def _in_our_format(
    bits: int, data: Tensor, scale: Tensor, zero_points: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The scale gets 32 bits, which a GPU reads in place."""
    if bits == 8:
        return (data ^ 128).view(torch.int8), scale.float()
    if zero_points is None:
        return data, four_bit.with_zero_points(scale, torch.full_like(scale, 8, dtype=INT4))
    # Each byte holds the zero points of two rows.
    return data, four_bit.with_zero_points(scale, four_bit.unpack(zero_points.mT).mT).contiguous()


def _convert(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """The results replace the layer's parameters, so they follow an expert that vLLM moves."""
    given = inspect.signature(original).bind(*arguments, **keywords).arguments
    converted = original(*arguments, **keywords)
    if getattr(given["layer"].quant_method, "experts_cls", None) is not TorchFp8IntegerExperts:
        return converted
    up, down, scale_up, scale_down, points_up, points_down, *biases = converted
    bits = _bits(given["quant_config"])
    up, scale_up = _in_our_format(bits, up, scale_up, points_up)
    down, scale_down = _in_our_format(bits, down, scale_down, points_down)
    return up, down, scale_up, scale_down, points_up, points_down, *biases


def _make_kernel(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """vLLM's function refuses experts that are not its own."""
    given = inspect.signature(original).bind(*arguments, **keywords).arguments
    if given["experts_cls"] is not TorchFp8IntegerExperts:
        return original(*arguments, **keywords)
    return base.make_moe_kernel(**{name: given[name] for name in given if name != "backend"})


@functools.cache
def _hook_loading() -> None:
    convert, make = int_wna16.convert_to_wna16_moe_kernel_format, int_wna16.make_wna16_moe_kernel
    tensors = [w + part for part in ("", "_scale", "_qzeros", "_bias") for w in ("w13", "w2")]
    require_parameters(convert, ("backend", "layer", "quant_config", *tensors))
    require_parameters(
        make, ("moe_quant_config", "moe_config", "experts_cls", "backend", "routing_tables")
    )
    HOST.wrap(convert, _convert)
    HOST.wrap(make, _make_kernel)


def choose_int_wna16(
    config: Any, weight_key: Any, quant_config: Any, may_have_zp: bool, may_have_bias: bool
) -> Choice:
    bits, group = _bits(quant_config), quant_config.group_size or -1
    if bits != 4 and (bits != 8 or may_have_zp):
        raise Unsupported(f"int{bits} weights{' with zero points' * may_have_zp}")
    if getattr(quant_config, "actorder", None) == "group":
        raise Unsupported("reordered activations")
    # The operators tell a group's size from the shapes, and would take any other for these.
    is_power_of_two = group >= four_bit.LEAST_GROUP and group.bit_count() == 1
    if not (is_power_of_two if bits == 4 else group == _INT8_GROUP):
        raise Unsupported(f"int{bits} groups of {group}")
    # vLLM halves a group of GPTQ or AWQ until it fits, which only int4 can follow.
    if bits == 8:
        experts.require_whole_groups(config, group)
        if config.hidden_dim % group:
            raise Unsupported(f"a hidden size of {config.hidden_dim} in groups of {group}")
    if config.in_dtype not in HALF_DTYPES:
        raise Unsupported(f"{config.in_dtype} inputs to packed weights")
    TorchFp8IntegerExperts.require(config, weight_key, schemes.widened_input_key("moe", None))
    _hook_loading()
    return int_wna16.WNA16MoEBackend.TRITON, TorchFp8IntegerExperts
