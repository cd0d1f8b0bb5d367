"""Runs a layer of vLLM's experts with `moe`."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

import torch_fp8
from torch_fp8.integrations.serving import products
from torch_fp8.integrations.serving.host import Unsupported, parameters_of, require_parameters
from torch_fp8.integrations.vllm import schemes

# By the factor inside the sigmoid.
_SIGMOID_GATES = {1.0: "silu", 1.702: "gelu_sigmoid"}
_GPT_OSS = {"activation": "gelu_sigmoid", "limit": 7.0, "up_offset": 1.0, "interleaved": True}


def _activation(
    name: str, limit: float | None, alpha: float | None, beta: float | None
) -> dict[str, Any]:
    """The arguments of `moe` for one of vLLM's activations."""
    is_plain = alpha in (None, 1.0) and not beta
    if limit is None or limit > 0:
        if name == "silu" and is_plain:
            return {"activation": "silu", "limit": limit}
        if name == "swigluoai_uninterleave" and limit and (alpha or 1.0) in _SIGMOID_GATES:
            gate = _SIGMOID_GATES[alpha or 1.0]
            return {"activation": gate, "limit": limit, "up_offset": beta or 0.0}
        # vLLM's kernel for this one has gpt-oss's constants built in.
        if name == "swigluoai" and limit in (None, 7) and (is_plain or (alpha, beta) == (1.702, 1)):
            return _GPT_OSS
        plain = name.removesuffix("_no_mul")
        if plain in ("silu", "gelu", "gelu_tanh") and limit is None and is_plain:
            return {"activation": plain}
    raise Unsupported(f"the activation {name} with limit={limit}, alpha={alpha} and beta={beta}")


class Experts(modular_kernel.FusedMoEExpertsModular):
    expects_unquantized_inputs = True

    # `require` checks these itself, so that it can name what it refuses.
    _supports_current_device = _supports_batch_invariance = staticmethod(schemes.always)
    _supports_activation = _supports_parallel_config = staticmethod(schemes.always)
    _supports_no_act_and_mul = _supports_expert_bias = staticmethod(schemes.always)

    @abstractmethod
    def operands(self, w1: Tensor, w2: Tensor, a2_scale: Tensor | None) -> dict[str, Any]:
        """The arguments of `moe` that depend on the format."""

    @staticmethod
    def activation_format() -> Any:
        return modular_kernel.FusedMoEActivationFormat.Standard

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (M, K)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: Any,
        global_num_experts: int,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        a2_scale: Tensor | None,
        workspace13: Tensor,
        workspace2: Tensor,
        expert_tokens_meta: Any,
        apply_router_weight_on_input: bool,
    ) -> None:
        # A model sets the hook, and a loader the biases, after the experts were chosen.
        if getattr(self, "post_gemm2_hook", None) is not None:
            raise Unsupported("torch_fp8 does not take experts with a post_gemm2_hook")
        if self.moe_config.has_bias and self.w1_bias is None:
            raise Unsupported("the experts have biases, but vLLM loads none from this format")
        if apply_router_weight_on_input:
            topk_weights = torch.ones_like(topk_weights)  # vLLM has already applied them.
        gate = self.activation_config
        y = torch_fp8.moe(
            hidden_states,
            expert_ids=topk_ids,
            expert_weights=topk_weights,
            scale_up=products.expert_scale(self.w1_scale),
            scale_down=products.expert_scale(self.w2_scale),
            bias_up=self.w1_bias,
            bias_down=self.w2_bias,
            expert_map=expert_map,
            **self.operands(w1, w2, a2_scale),
            **_activation(activation.value, gate.clamp_limit, gate.alpha, gate.beta),
        )
        output.copy_(y)

    @classmethod
    def _check_hooks(cls) -> None:
        base = modular_kernel.FusedMoEExpertsModular
        if missing := cls.__abstractmethods__:
            raise TypeError(f"experts need {', '.join(sorted(missing))}")
        require_parameters(base.apply, parameters_of(cls.apply))
        # Releases without this flag may pass a mask as the `expert_map`.
        if base.consumes_expert_mask:
            raise TypeError("experts are given a mask")

    @classmethod
    def require(cls, config: Any, weight_key: Any, activation_key: Any) -> None:
        """Raises Unsupported for a layer that these experts cannot serve."""
        cls._check_hooks()
        schemes.require_device()
        _activation(
            config.activation.value, config.swiglu_limit, config.swiglu_alpha, config.swiglu_beta
        )

        # The other back ends hand over inputs that are quantised, padded or grouped by expert.
        parallel = config.moe_parallel_config
        is_dispatched = parallel.use_all2all_kernels or parallel.all2all_backend == "passthrough"
        if is_dispatched and not parallel.use_ag_rs_all2all_kernels:
            raise Unsupported(f"the all-to-all back end {parallel.all2all_backend}")

        fits, reason = cls.is_supported_config(
            cls, config, weight_key, activation_key, cls.activation_format()
        )
        if not fits:
            raise Unsupported(f"this configuration ({reason})")


def require_whole_groups(config: Any, size: int) -> None:
    if (rows := config.intermediate_size_per_partition) % size:
        raise Unsupported(f"a shard of {rows} rows in groups of {size}")
