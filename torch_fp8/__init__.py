"""FP8 matrix multiplication for PyTorch on AMD GPUs, NVIDIA GPUs and CPUs."""

from torch_fp8 import _startup, integrations, nn
from torch_fp8.attention_operators import append_to_cache, attention, paged_attention
from torch_fp8.checkpoints.comfyui import load_into
from torch_fp8.checkpoints.loading import load
from torch_fp8.checkpoints.saving import save
from torch_fp8.dequantize_operator import dequantize
from torch_fp8.devices import native_dtype
from torch_fp8.four_bit import with_zero_points
from torch_fp8.invariance import batch_invariant
from torch_fp8.nn.calibration import calibrate
from torch_fp8.nn.conversion import convert
from torch_fp8.nn.flattening import flatten, unflatten
from torch_fp8.nn.quantization import dequantize_model, quantize_model
from torch_fp8.nn.scaled_tensor import ScaledTensor
from torch_fp8.ops import (
    cast,
    gated_gemm,
    gemm,
    gemm_list,
    grouped_gemm,
    moe,
    norm_quantize,
    quantize,
)
from torch_fp8.override import override_scaled_mm
from torch_fp8.tuning.recording import record
from torch_fp8.tuning.steering import explain
from torch_fp8.window_operators import avg_pool, conv, max_pool

__all__ = [
    "ScaledTensor",
    "append_to_cache",
    "attention",
    "avg_pool",
    "batch_invariant",
    "calibrate",
    "cast",
    "conv",
    "convert",
    "dequantize",
    "dequantize_model",
    "explain",
    "flatten",
    "gated_gemm",
    "gemm",
    "gemm_list",
    "grouped_gemm",
    "integrations",
    "load",
    "load_into",
    "max_pool",
    "moe",
    "native_dtype",
    "nn",
    "norm_quantize",
    "override_scaled_mm",
    "paged_attention",
    "quantize",
    "quantize_model",
    "record",
    "save",
    "unflatten",
    "with_zero_points",
]

_startup.start()
