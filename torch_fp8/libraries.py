"""Loads the kernel libraries that suit this CPU and this build of torch."""

import ctypes
import os
import re
from pathlib import Path

import torch

from torch_fp8 import _C

FOLDER = Path(__file__).parent / "lib"

gpu_library: Path | None = None  # The one that `load` has put to use.


def path_of(name: str) -> Path:
    return FOLDER / f"libfp8_{name}.so"


def cpu_target() -> str:
    """Follows torch's own choice, which ATEN_CPU_CAPABILITY can lower."""
    capability = torch.backends.cpu.get_cpu_capability().lower()
    return capability if capability in ("avx2", "avx512") else "portable"


def gpu_targets() -> list[str]:
    """The GPU targets that were built."""
    return (FOLDER / "targets.txt").read_text().split()


def share_hip_runtime() -> None:
    """Lets the AMD library, which is linked to no HIP runtime, use the one already loaded.

    A second copy would corrupt device state, and torch's wheels bundle theirs under varying names.
    """
    maps = Path("/proc/self/maps").read_text(errors="surrogateescape")
    match = re.search(r" (/.*/libamdhip64[^/\s]*)$", maps, re.MULTILINE)
    if not match:
        raise RuntimeError("torch has not loaded a HIP runtime (libamdhip64)")
    ctypes.CDLL(match[1], mode=os.RTLD_NOLOAD | os.RTLD_GLOBAL)


def rocm_root() -> Path:
    return Path(os.getenv("ROCM_PATH") or os.getenv("ROCM_HOME") or "/opt/rocm")


def stand_in_for_hip_runtime() -> None:
    """Lets a torch without ROCm open the AMD library, to read its kernel tables."""
    ctypes.CDLL(str(path_of("no_runtime")), mode=os.RTLD_GLOBAL)


def load(is_rocm: bool, is_cuda: bool) -> None:
    global gpu_library
    _C.use_cpu_library(str(path_of(cpu_target())))
    if not is_rocm and not is_cuda:
        return
    vendor, example = ("amd", "gfx942") if is_rocm else ("nvidia", "sm_90")
    # CPU tensors work in any case, so trouble with the GPU library waits for the first GPU call.
    try:
        if not path_of(vendor).exists():
            raise RuntimeError(f"this build of torch_fp8 has no {vendor.upper()} kernels")
        if is_rocm:
            share_hip_runtime()
        _C.use_gpu_library(str(path_of(vendor)), is_rocm)
        gpu_library = path_of(vendor)
    except RuntimeError as error:
        _C.set_missing_gpu_message(
            f"{error}. In torch_fp8's source folder, run this with your card's target: "
            f"TORCH_FP8_ARCHS={example} pip install --force-reinstall --no-deps ."
        )
