"""Finds the compilers."""

import os
import shlex
import shutil
from pathlib import Path

from build_support.targets import BuildError


def host() -> list[str]:
    command = shlex.split(os.getenv("CXX") or "c++")
    if not shutil.which(command[0]):
        raise BuildError(f"{command[0]} was not found. Install g++ 11 or later, or set CXX.")
    return command


def hipcc(targets: list[str]) -> list[str]:
    root = os.getenv("ROCM_PATH") or os.getenv("ROCM_HOME")
    return _find("hipcc", root, "/opt/rocm", targets, "Install ROCm 6.3 or later, or set ROCM_PATH")


def nvcc(targets: list[str]) -> list[str]:
    root = os.getenv("CUDA_HOME") or os.getenv("CUDA_PATH")
    remedy = "Install the CUDA toolkit 12.5 or later, or set CUDA_HOME"
    return _find("nvcc", root, "/usr/local/cuda", targets, remedy)


def _find(name: str, root: str | None, usual: str, targets: list[str], remedy: str) -> list[str]:
    """A root that the user names is the only place searched."""
    folders = [Path(root, "bin")] if root else [*os.get_exec_path(), Path(usual, "bin")]
    if found := shutil.which(name, path=os.pathsep.join(map(str, folders))):
        return [found]
    raise BuildError(
        f"{', '.join(targets)} needs {name}, which is not in {root or f'PATH or {usual}'}. "
        f"{remedy} to where it is. To build for the CPU alone, set TORCH_FP8_ARCHS=cpu."
    )
