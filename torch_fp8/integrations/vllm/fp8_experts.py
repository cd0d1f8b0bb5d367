"""vLLM's FP8 experts."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp8Dynamic, kMxfp8Static

from torch_fp8.integrations.serving.host import Unsupported
from torch_fp8.integrations.vllm import experts, schemes
from torch_fp8.integrations.vllm.expert_selection import Choice

# The scalings of the weights and the inputs, for each `block_shape`.
_BLOCKS = {(128, 128): ("128x128", "1x128"), (1, 32): ("mx", "mx")}


class TorchFp8Experts(experts.Experts):
    # `choose_fp8` checks this itself, so that it can name what it refuses.
    _supports_quant_scheme = staticmethod(schemes.always)

    def __init__(self, moe_config: Any, quant_config: Any) -> None:
        super().__init__(moe_config, quant_config)
        if self.block_shape is None:
            weights = "row" if self.w1_scale[0].numel() > 1 else "tensor"
            self.input_scaling = "row"
        elif tuple(self.block_shape) in _BLOCKS:
            weights, self.input_scaling = _BLOCKS[tuple(self.block_shape)]
        else:
            # compressed-tensors gives the key for 128x128 to blocks of any size.
            raise Unsupported(f"torch_fp8 does not take experts in blocks of {self.block_shape}")
        inputs = self.input_scaling if self.a1_scale is None else schemes.STATIC
        schemes.take("experts", weights, inputs)

    @staticmethod
    def executed_activation_key(weight_key: Any, activation_key: Any) -> Any:
        return schemes.executed_input_key(activation_key)

    def operands(self, w1: Tensor, w2: Tensor, a2_scale: Tensor | None) -> dict[str, Any]:
        return {
            "w_up": w1,
            "w_down": w2,
            "input_scaling": self.input_scaling,
            "input_scale_up": self.a1_scale,
            "input_scale_down": a2_scale,
        }


def choose_fp8(config: Any, weight_key: Any, activation_key: Any) -> Choice:
    weights = schemes.weight_scaling(weight_key, "tensor", "row", "128x128", "mx")
    choices: tuple[str, ...] = (schemes.STATIC, "row")
    for (_, columns), (blocked, inputs) in _BLOCKS.items():
        if weights == blocked:
            choices = (inputs,)
            experts.require_whole_groups(config, columns)
    schemes.input_scaling(activation_key, *choices)
    TorchFp8Experts.require(config, weight_key, activation_key)
    # Before vLLM had a name for others' experts, Triton's is the one that leaves weights alone.
    return getattr(Fp8MoeBackend, "OOT", Fp8MoeBackend.TRITON), TorchFp8Experts


def choose_mxfp8(config: Any) -> Choice:
    return choose_fp8(config, kMxfp8Static, kMxfp8Dynamic)
