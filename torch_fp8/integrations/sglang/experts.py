"""Runs the FP8 experts of SGLang's Triton runner with `moe`."""

import dataclasses
from types import ModuleType
from typing import Any

from torch import Tensor

import torch_fp8
from torch_fp8.integrations.serving import products
from torch_fp8.integrations.sglang import selection

# The fields of a runner's configuration that each call reads.
_OPTIONS = {
    "activation",
    "is_gated",
    "gemm1_alpha",
    "gemm1_beta",
    "gemm1_clamp_limit",
    "swiglu_limit",
    "gate_up_interleaved",
    "no_combine",
    "apply_router_weight_on_input",
    "routed_scaling_factor",
    "inplace",
}


def _activation(config: Any) -> dict[str, Any] | None:
    """The arguments of `moe` for a runner's activation, if it has them."""
    name, limit = config.activation, config.gemm1_clamp_limit
    is_swiglu = name == "silu" and config.is_gated
    if config.gemm1_alpha is None and config.gemm1_beta is None and limit is None:
        if is_swiglu:
            return {"activation": name, "limit": config.swiglu_limit}
        if name in ("silu", "gelu", "gelu_tanh") and config.swiglu_limit is None:
            return {"activation": name}
    elif is_swiglu and config.gemm1_alpha == 1.702 and config.gemm1_beta in (None, 1) and limit:
        layout = {"interleaved": config.gate_up_interleaved}
        return {"activation": "gelu_sigmoid", "limit": limit, "up_offset": 1.0, **layout}
    return None


def _experts(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_output: Any,
    moe_runner_config: Any,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    use_fp8_w8a8: bool = False,
    use_int8_w8a8: bool = False,
    use_int8_w8a16: bool = False,
    use_int4_w4a16: bool = False,
    per_channel_quant: bool = False,
    w1_scale: Any = None,
    w2_scale: Any = None,
    w1_zp: Tensor | None = None,
    w2_zp: Tensor | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    block_shape: list[int] | None = None,
    a1_q: Tensor | None = None,
    fuse_swiglu_interleaved: bool = False,
    w2_block_shape: list[int] | None = None,
) -> Tensor | None:
    """The parameters are named and ordered as those of SGLang's `fused_experts`."""
    if not use_fp8_w8a8:
        return None
    config, activation = moe_runner_config, _activation(moe_runner_config)
    blocks = [list(each) for each in (block_shape, w2_block_shape) if each is not None]
    refused = {
        f"the activation {config.activation} with these constants": activation is None,
        f"blocks of {blocks}": any(each != [128, 128] for each in blocks),
        "a shard that ends inside a block": bool(blocks) and w2.shape[2] % 128 != 0,
        "SGLANG_MOE_PADDING": w1.shape[2] != hidden_states.shape[1],
        "no_combine": config.no_combine,
        "an input that is already quantised": a1_q is not None,
        "fuse_swiglu_interleaved": fuse_swiglu_interleaved,
        # SGLang weights the first product's result, which then includes the bias.
        "weighted inputs with a bias": config.apply_router_weight_on_input and b1 is not None,
    }
    refusal = ", ".join([name for name, applies in refused.items() if applies])
    if not selection.takes("experts", hidden_states.device, False, refusal) or not activation:
        return None
    topk_weights, topk_ids, _ = topk_output
    y = torch_fp8.moe(
        hidden_states,
        w1,
        w2,
        topk_ids,
        topk_weights,
        scale_up=products.expert_scale(w1_scale),
        scale_down=products.expert_scale(w2_scale),
        bias_up=b1,
        bias_down=b2,
        input_scaling="1x128" if blocks else "row",
        input_scale_up=a1_scale,
        input_scale_down=a2_scale,
        weights_first=config.apply_router_weight_on_input,
        **activation,
    )
    if config.routed_scaling_factor not in (None, 1.0):
        y *= config.routed_scaling_factor
    return hidden_states.copy_(y) if config.inplace else y


def install(fused_moe: ModuleType) -> None:
    """`register_fused_func` refuses the Triton runner's name, which is taken."""
    fields = {each.name for each in dataclasses.fields(fused_moe.MoeRunnerConfig)}
    if missing := _OPTIONS - fields:
        raise TypeError(f"MoeRunnerConfig has no {', '.join(sorted(missing))}")
    selection.offer(fused_moe.fused_experts, _experts)
