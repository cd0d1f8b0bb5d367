"""Kernels for vLLM's linear layers with int4 or int8 weights."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.quantization.utils.w8a8_utils import prepare_int8_scaled_mm_weights
from vllm.model_executor.utils import replace_parameter
from vllm.scalar_type import scalar_types

from torch_fp8 import four_bit
from torch_fp8.formats import HALF_DTYPES, INT4
from torch_fp8.integrations.serving import products
from torch_fp8.integrations.serving.host import Unsupported, require_parameters
from torch_fp8.integrations.vllm import linear, schemes

# By vLLM's type, and whether the layer has zero points. Without them, codes have a fixed offset.
_PACKED_TYPES = {
    (scalar_types.uint4b8, False): "int4",
    (scalar_types.uint4, True): "int4",
    (scalar_types.uint8b128, False): "int8",
}
_CODES_IN_WORD = 8


class TorchFp8Int8LinearKernel(linear.Kernel, kernels.Int8LinearKernel):
    """int8 by int8. The weight is [K, N]."""

    options = ("is_static_input_scheme", "is_channelwise", "input_symmetric", "is_fused_module")

    @staticmethod
    def scalings(config: Any) -> tuple[str, str | None]:
        if not config.input_symmetric:
            raise Unsupported("asymmetric int8 inputs")
        return "int8", schemes.STATIC if config.is_static_input_scheme else "row"

    def process_weights_after_loading(self, layer: Any) -> None:
        prepare_int8_scaled_mm_weights(layer, self.config, self.layer_param_names)

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight, scale, input_scale, _, _ = self._get_layer_params(layer)
        return products.linear(x, weight, scale.reshape(1, -1), bias, "int8", input_scale)


def _group_size(config: Any) -> int:
    """In this rank's shard."""
    return int(config.partition_weight_shape[0] if config.group_size == -1 else config.group_size)


def _by_rows(parameter: Any) -> Tensor:
    """With N first. GPTQ has K first, and each parameter records which it is."""
    return parameter.data if parameter.output_dim == 0 else parameter.data.t()


def _bytes_of(words: Tensor) -> Tensor:
    """A word has its first code in its lowest bits, so its bytes are in our order."""
    return words.flatten().contiguous().view(torch.uint8).view(len(words), -1)


class TorchFp8PackedLinearKernel(linear.Kernel, kernels.MPLinearKernel):
    """int4 or int8 weights in int32 words, against 16-bit inputs. After loading, the weight is
    [N, K] in our packing, and the scale is [N, groups] in 32 bits, which a GPU reads in place."""

    options = (
        "full_weight_shape",
        "partition_weight_shape",
        "weight_type",
        "act_type",
        "group_size",
        "zero_points",
    )

    @staticmethod
    def scalings(config: Any) -> tuple[str, str | None]:
        (k, n), group = config.partition_weight_shape, _group_size(config)
        weights = _PACKED_TYPES.get((config.weight_type, bool(config.zero_points)))
        if weights is None:
            points = "with" if config.zero_points else "without"
            raise Unsupported(f"weights of {config.weight_type} {points} zero points")
        if config.act_type not in HALF_DTYPES:
            raise Unsupported(f"{config.act_type} inputs to packed weights")
        # The operators tell a group's size from the shapes, and would take any other for these.
        is_power_of_two = group >= four_bit.LEAST_GROUP and group.bit_count() == 1
        if group != k and not (is_power_of_two if weights == "int4" else group == 128):
            raise Unsupported(f"{weights} groups of {group}")
        if k % (multiple := four_bit.LEAST_GROUP if group == k else group):
            raise Unsupported(f"a shard of {k} columns, which is no multiple of {multiple}")
        if config.zero_points and n % _CODES_IN_WORD:
            raise Unsupported(f"a shard of {n} rows, which ends inside a word of zero points")
        return weights, None

    @classmethod
    def get_min_capability(cls) -> int:
        """`is_supported` judges the device."""
        return 0

    def process_weights_after_loading(self, layer: Any) -> None:
        words, scale, zero_points = self._get_weight_params(layer)
        (k, n), is_int4 = self.config.partition_weight_shape, self.weight_scaling == "int4"
        data, scale = _bytes_of(_by_rows(words)), _by_rows(scale)
        if words.dtype != torch.int32 or data.shape != (n, k // 2 if is_int4 else k):
            raise Unsupported(
                f"torch_fp8 does not take a weight of [{n}, {k}] that is packed as "
                f"{list(words.shape)} in {words.dtype}"
            )
        products.require_groups(scale, k, _group_size(self.config))
        if not is_int4:
            data, scale = (data ^ 128).view(torch.int8), scale.float()
        elif self.config.zero_points:
            # Each word holds the zero points of eight rows.
            points = four_bit.unpack(_bytes_of(_by_rows(zero_points).t())).t()
            scale = four_bit.with_zero_points(scale, points)
        else:
            scale = four_bit.with_zero_points(scale, torch.full_like(scale, 8, dtype=INT4))
        replace_parameter(layer, self.w_q_name, data)
        replace_parameter(layer, self.w_s_name, scale.contiguous())

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight, scale, _ = self._get_weight_params(layer)
        return products.linear(x, weight.t(), scale.t(), bias, None)


def install() -> None:
    # A release that reorders activations passes the name of their order here.
    names = ("w_q_param_name", "w_s_param_name", "w_zp_param_name")
    require_parameters(kernels.MPLinearKernel.__init__, ("c", *names))
    linear.enter_lists(
        {
            "_POSSIBLE_INT8_KERNELS": TorchFp8Int8LinearKernel,
            "_POSSIBLE_KERNELS": TorchFp8PackedLinearKernel,
        }
    )
