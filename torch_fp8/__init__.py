"""FP8 matrix multiplication for PyTorch on AMD GPUs, NVIDIA GPUs and CPUs."""

from torch_fp8 import _startup, nn
from torch_fp8.checkpoints.comfyui import load_into
from torch_fp8.checkpoints.loading import load
from torch_fp8.checkpoints.saving import save
from torch_fp8.devices import native_dtype
from torch_fp8.nn.calibration import calibrate
from torch_fp8.nn.conversion import convert
from torch_fp8.ops import cast, gated_gemm, gemm, gemm_list, grouped_gemm, norm_quantize, quantize
from torch_fp8.override import override_scaled_mm
from torch_fp8.tuning.recording import record
from torch_fp8.tuning.steering import explain

__all__ = [
    "calibrate",
    "cast",
    "convert",
    "explain",
    "gated_gemm",
    "gemm",
    "gemm_list",
    "grouped_gemm",
    "load",
    "load_into",
    "native_dtype",
    "nn",
    "norm_quantize",
    "override_scaled_mm",
    "quantize",
    "record",
    "save",
]

_startup.start()
