"""FP8 matrix multiplication for PyTorch on AMD GPUs, NVIDIA GPUs and CPUs."""

from torch_fp8 import _startup, nn
from torch_fp8.devices import native_dtype
from torch_fp8.nn.conversion import convert
from torch_fp8.ops import cast, gemm, gemm_list, grouped_gemm, quantize
from torch_fp8.tuning.steering import explain

__all__ = [
    "cast",
    "convert",
    "explain",
    "gemm",
    "gemm_list",
    "grouped_gemm",
    "native_dtype",
    "nn",
    "quantize",
]

_startup.start()
