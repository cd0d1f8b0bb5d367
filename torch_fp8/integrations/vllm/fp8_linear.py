"""Kernels for vLLM's FP8 linear layers."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from vllm.model_executor.kernels import linear as kernels

from torch_fp8.integrations.serving import products
from torch_fp8.integrations.serving.host import Unsupported, require_parameters
from torch_fp8.integrations.vllm import HOST, linear, schemes

# vLLM 0.36 renamed these two.
_Scaled: Any = getattr(kernels, "Fp8LinearKernel", None) or kernels.FP8ScaledMMLinearKernel
_Block: Any = getattr(kernels, "Fp8BlockLinearKernel", None) or kernels.Fp8BlockScaledMMLinearKernel

_COMMON_OPTIONS = (
    "weight_quant_key",
    "activation_quant_key",
    "weight_shape",
    "input_dtype",
    "out_dtype",
)


def _block_scale(layer: Module) -> Any:
    """Its name depends on the checkpoint's format."""
    scale = getattr(layer, "weight_scale_inv", None)
    return layer.weight_scale if scale is None else scale


class _Kernel(linear.Kernel):
    options: tuple[str, ...] = _COMMON_OPTIONS


class _ScaledKernel(_Kernel, _Scaled):
    def apply_scaled_mm(
        self,
        *,
        A: Tensor,
        B: Tensor,
        out_dtype: torch.dtype,
        As: Tensor,
        Bs: Tensor,
        bias: Tensor | None,
        output_shape: list[int],
    ) -> Tensor:
        """For models that quantise an input themselves."""
        y = products.linear(A, B, Bs.reshape(1, -1), bias, None, As.reshape(-1, 1), out_dtype)
        return y.view(output_shape)


class TorchFp8LinearKernel(_ScaledKernel):
    """Tensor and row scales. The weight is [K, N]."""

    @staticmethod
    def scalings(config: Any) -> tuple[str, str | None]:
        return (
            schemes.weight_scaling(config.weight_quant_key, "tensor", "row"),
            schemes.input_scaling(config.activation_quant_key, schemes.STATIC, "row"),
        )

    executed_activation_key = staticmethod(schemes.executed_input_key)

    def apply_weights(self, layer: Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight, scale, input_scale, bound = self._get_layer_params(layer)
        if bound is not None:
            # FBGEMM's checkpoints limit a row's amax, and larger values then saturate.
            x = x.clamp(-bound, bound)
        return products.linear(
            x, weight, scale.reshape(1, -1), bias, "row", input_scale, self.config.out_dtype
        )


class TorchFp8BlockLinearKernel(_Kernel, _Block):
    """128x128 blocks. The weight is [N, K]."""

    options = (*_COMMON_OPTIONS, "activation_scale_ue8m0")

    @staticmethod
    def scalings(config: Any) -> tuple[str, str | None]:
        return (
            schemes.weight_scaling(config.weight_quant_key, "128x128"),
            schemes.input_scaling(config.activation_quant_key, "1x128"),
        )

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight, scale = layer.weight.t(), _block_scale(layer).t()
        pow2 = getattr(self.config, "activation_scale_ue8m0", False)
        return products.linear(x, weight, scale, bias, "1x128", None, self.config.out_dtype, pow2)

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        """For models that quantise an input themselves."""
        return products.linear(A, B.t(), Bs.t(), None, None, As, self.config.out_dtype)


class TorchFp8WeightOnlyLinearKernel(_ScaledKernel):
    """The weight is [N, K] with block scales, and [K, N] with the others."""

    @staticmethod
    def scalings(config: Any) -> tuple[str, str | None]:
        return schemes.weight_scaling(config.weight_quant_key, "tensor", "row", "128x128"), None

    @staticmethod
    def executed_activation_key(key: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Module) -> None:
        # compressed-tensors gives the key for 128x128 to blocks of any size.
        block = getattr(layer, "weight_block_size", None)
        if block is not None and list(block) != [128, 128]:
            raise Unsupported(f"torch_fp8 takes weight blocks of [128, 128], but these are {block}")

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.weight_scaling == "128x128":
            return products.linear(x, layer.weight.t(), _block_scale(layer).t(), bias, None)
        return products.linear(x, layer.weight, layer.weight_scale.reshape(1, -1), bias, None)


class TorchFp8MxLinearKernel(_Kernel, kernels.Mxfp8LinearKernel):
    """MXFP8. The weight is [N, K]."""

    supports_pre_processed_weights = True

    @staticmethod
    def scalings(config: Any) -> tuple[str, str | None]:
        # Older releases have no weight-only MXFP8, and so no key.
        if not hasattr(config, "activation_quant_key"):
            return "mx", "mx"
        key = config.activation_quant_key
        return "mx", None if key is None else schemes.input_scaling(key, "mx")

    @classmethod
    def _supports_quant_scheme(cls, weight_key: Any, activation_key: Any) -> bool:
        """`can_implement` judges the input."""
        return linear.verdict(lambda: schemes.weight_scaling(weight_key, "mx"))[0]

    def process_weights_after_loading(self, layer: Any) -> None:
        """The checkpoint's layout is ours."""
        products.require_groups(layer.weight_scale, layer.weight.shape[-1], 32)

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        scale = products.as_e8m0(layer.weight_scale).t()
        return products.linear(x, layer.weight.t(), scale, bias, self.input_scaling)


# Each of vLLM's lists of kernels, and ours for it.
_KERNELS: dict[str, Any] = {
    "_POSSIBLE_FP8_KERNELS": TorchFp8LinearKernel,
    "_POSSIBLE_FP8_BLOCK_KERNELS": TorchFp8BlockLinearKernel,
    "_POSSIBLE_WFP8A16_KERNELS": TorchFp8WeightOnlyLinearKernel,
    "_POSSIBLE_MXFP8_KERNELS": TorchFp8MxLinearKernel,
}


def _forced_for_batch_invariance(
    original: Callable[..., Any], kernel: Any, config: Any, quantization: str
) -> Any:
    """On ROCm vLLM would force Triton, but a layer that is otherwise ours can stay so."""
    is_block = config.activation_quant_key.scale.group_shape.is_per_group()
    lists = kernels._POSSIBLE_FP8_BLOCK_KERNELS if is_block else kernels._POSSIBLE_FP8_KERNELS
    try:
        usual = kernels.choose_scaled_mm_linear_kernel(config, lists, quantization=quantization)
    except ValueError:
        usual = kernel
    return usual if issubclass(usual, _Kernel) else original(kernel, config, quantization)


def _is_batch_invariant(original: Callable[..., bool], kernel: Any) -> bool:
    """For a kernel that it does not know, vLLM would widen the weight in every call."""
    return isinstance(kernel, _Kernel) or original(kernel)


def install() -> None:
    require_parameters(kernels._batch_invariant_fp8_kernel, ("kernel", "config", "quantization"))
    require_parameters(kernels.fp8_scaled_mm_is_batch_invariant, ("kernel",))
    inspect.signature(kernels.choose_scaled_mm_linear_kernel).bind(None, None, quantization=None)
    linear.enter_lists(_KERNELS)
    HOST.wrap(kernels._batch_invariant_fp8_kernel, _forced_for_batch_invariance)
    HOST.wrap(kernels.fp8_scaled_mm_is_batch_invariant, _is_batch_invariant)
