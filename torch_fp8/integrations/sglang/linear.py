"""SGLang's two functions for FP8 linear layers. The parameters are named and ordered as theirs."""

from types import ModuleType

import torch
from torch import Tensor

from torch_fp8.formats import FP8_DTYPES
from torch_fp8.integrations.serving import products
from torch_fp8.integrations.sglang import selection


def _scaled(
    input: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    input_scale: Tensor | None = None,
    input_scale_ub: Tensor | None = None,
    bias: Tensor | None = None,
    cutlass_fp8_supported: bool = False,
    use_per_token_if_dynamic: bool = False,
    pad_output: bool | None = None,
    compressed_tensor_quant: bool = False,
    pre_quant_output_dtype: torch.dtype | None = None,
) -> Tensor | None:
    """The weight is [K, N]. A dynamic input gets a scale for each token, as on SGLang's CUDA path.
    The four flags only choose among SGLang's own kernels."""
    refusal = "" if input_scale_ub is None else "input_scale_ub"
    if not selection.takes("linear layers with tensor or row scales", input.device, True, refusal):
        return None
    dtype = (pre_quant_output_dtype or torch.bfloat16) if input.dtype in FP8_DTYPES else None
    scale = None if input_scale is None else input_scale.reshape(-1, 1)
    return products.linear(input, weight, weight_scale.reshape(1, -1), bias, "row", scale, dtype)


def _blocked(
    input: Tensor,
    weight: Tensor,
    block_size: list[int],
    weight_scale: Tensor,
    input_scale: Tensor | None = None,
    bias: Tensor | None = None,
    act_scale_ue8m0: bool = False,
    weight_bf16: Tensor | None = None,
) -> Tensor | None:
    """The weight is [N, K]. `weight_bf16` is only a widened copy of it."""
    refusal = "" if list(block_size) == [128, 128] else f"blocks of {list(block_size)}"
    if not selection.takes("linear layers with block scales", input.device, False, refusal):
        return None
    dtype = None if input_scale is None else torch.bfloat16
    return products.linear(
        input, weight.t(), weight_scale.t(), bias, "1x128", input_scale, dtype, act_scale_ue8m0
    )


def install(fp8_utils: ModuleType) -> None:
    """Of the kernels for blocks, only Triton's always has the checkpoint's own layout."""
    selection.offer(fp8_utils.apply_fp8_linear, _scaled)
    selection.offer(fp8_utils.triton_w8a8_block_fp8_linear, _blocked)
