"""Finds the compilers."""

import os
import shlex
import shutil
from pathlib import Path

from build_support import rocm
from build_support.errors import BuildError


def host() -> list[str]:
    command = shlex.split(os.getenv("CXX") or "c++")
    if not shutil.which(command[0]):
        raise BuildError(f"{command[0]} was not found. Install g++ 11 or later, or set CXX.")
    return command


def hipcc(targets: list[str]) -> list[str]:
    if command := rocm.compiler():
        return command
    places = rocm.named_root() or f"this environment's ROCm packages, PATH or {rocm.SYSTEM}"
    raise _missing("hipcc", places, targets, "Install ROCm 6.3 or later, or set ROCM_PATH")


def nvcc(targets: list[str]) -> list[str]:
    """A root that the user names is the only place searched."""
    root, usual = os.getenv("CUDA_HOME") or os.getenv("CUDA_PATH"), "/usr/local/cuda"
    folders = [Path(root, "bin")] if root else [*os.get_exec_path(), Path(usual, "bin")]
    if found := shutil.which("nvcc", path=os.pathsep.join(map(str, folders))):
        return [found]
    remedy = "Install the CUDA toolkit 12.5 or later, or set CUDA_HOME"
    raise _missing("nvcc", root or f"PATH or {usual}", targets, remedy)


def _missing(name: str, places: str, targets: list[str], remedy: str) -> BuildError:
    return BuildError(
        f"{', '.join(targets)} needs {name}, which is not in {places}. {remedy} to where it is. "
        "To build for the CPU alone, set TORCH_FP8_ARCHS=cpu."
    )
