"""vLLM's MXFP4 and NVFP4 experts. Their inputs stay in 16 bits.

vLLM has no back end's name for others' 4-bit experts. Ours go under that of its emulation, for
which it leaves the weights as the checkpoint has them.
"""

from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import Mxfp4MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.nvfp4 import NvFp4MoeBackend
from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp4Static, kNvfp4Static

from torch_fp8.formats import E2M1, HALF_DTYPES
from torch_fp8.four_bit import GROUPS
from torch_fp8.integrations.serving import products
from torch_fp8.integrations.serving.host import Unsupported
from torch_fp8.integrations.vllm import experts, schemes
from torch_fp8.integrations.vllm.expert_selection import Choice


class TorchFp8Fp4Experts(experts.Experts):
    def __init__(
        self, moe_config: Any, quant_config: Any, per_token_activation: bool = False
    ) -> None:
        """The last argument says how 4-bit inputs would be scaled."""
        super().__init__(moe_config, quant_config)
        self.scaling = self.weight_quant_dtype
        group = GROUPS[self.scaling]
        products.require_groups(self.w1_scale, moe_config.hidden_dim, group)
        products.require_groups(self.w2_scale, moe_config.intermediate_size_per_partition, group)
        schemes.take("experts", self.scaling, None)

    @staticmethod
    def executed_activation_key(weight_key: Any, activation_key: Any) -> None:
        """vLLM warns if the checkpoint asks for narrower inputs."""
        return None

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        return weight_key in (kMxfp4Static, kNvfp4Static) and activation_key is None

    @staticmethod
    def prepare_mxfp4_weights(layer: Any, *arguments: Any) -> tuple[Any, ...]:
        """The arguments are the weights, scales and biases, and last the inputs' key."""
        return arguments[:-1]

    def operands(self, w1: Tensor, w2: Tensor, a2_scale: Tensor | None) -> dict[str, Any]:
        operands = {"w_up": w1.view(E2M1), "w_down": w2.view(E2M1), "input_scaling": None}
        if self.scaling == "nvfp4":
            operands["global_scale_up"] = products.expert_scale(self.g1_alphas)
            operands["global_scale_down"] = products.expert_scale(self.g2_alphas)
        return operands


def _require(config: Any, weight_key: Any, activation_key: Any) -> None:
    if config.in_dtype not in HALF_DTYPES:
        raise Unsupported(f"{config.in_dtype} inputs to 4-bit weights")
    inputs = schemes.widened_input_key("moe", activation_key)
    TorchFp8Fp4Experts.require(config, weight_key, inputs)


def choose_mxfp4(config: Any, activation_key: Any = None) -> Choice:
    # Only gpt-oss's loader moves each cut to the end of a group, and pads the shards.
    if get_current_vllm_config().model_config.hf_config.model_type != "gpt_oss":
        experts.require_whole_groups(config, GROUPS["mxfp4"])
    _require(config, kMxfp4Static, activation_key)
    return Mxfp4MoeBackend.EMULATION, TorchFp8Fp4Experts


def choose_nvfp4(config: Any, weight_key: Any, activation_key: Any) -> Choice:
    if config.has_bias:
        raise Unsupported("NVFP4 experts with biases, which vLLM does not pass on")
    experts.require_whole_groups(config, GROUPS["nvfp4"])
    _require(config, weight_key, activation_key)
    return NvFp4MoeBackend.EMULATION, TorchFp8Fp4Experts
