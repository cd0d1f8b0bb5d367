"""Loads the kernel libraries that suit this CPU and this build of torch."""

import ctypes
import importlib.util
import os
from pathlib import Path

import torch

from torch_fp8 import _C

FOLDER = Path(__file__).parent / "lib"
_SYSTEM_ROCM = Path("/opt/rocm")
# A library that has kernels calls this as it is loaded, so by then it is bound.
_FIRST_HIP_CALL = "__hipRegisterFatBinary"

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


def _address_in(library: ctypes.CDLL) -> int | None:
    return ctypes.cast(library[_FIRST_HIP_CALL], ctypes.c_void_p).value


def share_hip_runtime(user: str = "libtorch_hip.so") -> None:
    """Lets the AMD library, which is linked to no HIP runtime, use the one that `user` calls.

    A process can hold several, and torch's streams and memory mean nothing to the others.
    """
    path = _C.provider_of(_FIRST_HIP_CALL, user)
    runtime = ctypes.CDLL(path, mode=os.RTLD_NOLOAD | os.RTLD_GLOBAL)
    if _address_in(runtime) != _address_in(ctypes.CDLL(None)):
        raise OSError(
            f"another HIP runtime was loaded globally, and hides the one that torch uses ({path}). "
            "Import torch_fp8 before the package that loads it."
        )


def rocm_root() -> Path:
    """Where ROCm's tools are: in the system, or else in the packages that come with torch."""
    if named := os.getenv("ROCM_PATH") or os.getenv("ROCM_HOME"):
        return Path(named)
    if not _SYSTEM_ROCM.exists():
        for package in ("_rocm_sdk_devel", "_rocm_sdk_core"):
            if (spec := importlib.util.find_spec(package)) and spec.origin:
                return Path(spec.origin).parent
    return _SYSTEM_ROCM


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
    except OSError as error:
        _C.set_missing_gpu_message(str(error))
    except RuntimeError as error:
        _C.set_missing_gpu_message(
            f"{error}. In torch_fp8's source folder, run this with your card's target: "
            f"TORCH_FP8_ARCHS={example} pip install --force-reinstall --no-deps ."
        )
