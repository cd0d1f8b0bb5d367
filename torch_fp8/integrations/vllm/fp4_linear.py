"""Kernels for vLLM's MXFP4 and NVFP4 linear layers. Their inputs stay in 16 bits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp4Static, kNvfp4Dynamic

from torch_fp8.formats import E2M1
from torch_fp8.four_bit import GROUPS
from torch_fp8.integrations.serving import products
from torch_fp8.integrations.serving.host import require_parameters
from torch_fp8.integrations.vllm import HOST, linear, schemes


class _Fp4Kernel(linear.Kernel):
    """The weight is [N, K / 2] in bytes, as the checkpoint has it."""

    @staticmethod
    def executed_activation_key(key: Any) -> None:
        """vLLM warns if the checkpoint asks for narrower inputs."""
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        k = 2 * layer.weight.shape[-1]
        products.require_groups(layer.weight_scale, k, GROUPS[self.weight_scaling])

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight, scale = layer.weight.view(E2M1).t(), products.as_e8m0(layer.weight_scale).t()
        outer = layer.weight_global_scale if self.weight_scaling == "nvfp4" else None
        return products.linear(x, weight, scale, bias, None, global_scale=outer)


class TorchFp8MxFp4LinearKernel(_Fp4Kernel, kernels.MxFp4LinearKernel):
    options = ("activation_quant_key",)

    @staticmethod
    def scalings(config: Any) -> tuple[str, str | None]:
        schemes.widened_input_key("linear", config.activation_quant_key)
        return "mxfp4", None

    @classmethod
    def _supports_quant_scheme(cls, weight_key: Any, activation_key: Any) -> bool:
        return bool(weight_key == kMxfp4Static)


class TorchFp8NvFp4LinearKernel(_Fp4Kernel, kernels.NvFp4LinearKernel):
    options = ("act_dtype",)

    @staticmethod
    def scalings(config: Any) -> tuple[str, str | None]:
        return "nvfp4", None


def _our_nvfp4(theirs: Any, use_a16: bool, act_dtype: torch.dtype | None) -> Any:
    with HOST.stepping_aside():
        kind = "nvfp4_w4a16" if use_a16 else "nvfp4_w4a4"
        is_named = kernels._get_linear_backend(quantization=kind) != "auto"
        # Such a layer is only read, to be quantised again.
        is_source = kernels.LinearKernelOracle.maybe_skip_for_requantization_source()
        is_wanted = theirs is None or linear.is_emulation(type(theirs)) or schemes.goes_first()
        if is_wanted and not is_named and not is_source:
            config = kernels.NvFp4LinearLayerConfig(act_dtype=act_dtype)
            inputs = None if use_a16 else kNvfp4Dynamic
            ours, _ = kernels._first_usable_kernel([TorchFp8NvFp4LinearKernel], config, inputs)
            return ours and ours(config)
    return None


def _select_nvfp4(
    original: Callable[..., Any], use_a16: bool = False, act_dtype: torch.dtype | None = None
) -> Any:
    """With 16-bit inputs or batch invariance, vLLM forces a kernel and never reads its list."""
    try:
        theirs = original(use_a16, act_dtype)
    except ValueError:
        if ours := _our_nvfp4(None, use_a16, act_dtype):
            return ours
        raise
    return _our_nvfp4(theirs, use_a16, act_dtype) or theirs


def install() -> None:
    linear.require_interface(TorchFp8NvFp4LinearKernel)
    require_parameters(kernels.init_nvfp4_linear_kernel, ("use_a16", "act_dtype"))
    linear.enter_lists({"_POSSIBLE_MXFP4_KERNELS": TorchFp8MxFp4LinearKernel})
    HOST.wrap(kernels.init_nvfp4_linear_kernel, _select_nvfp4)
