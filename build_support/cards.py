"""The GPUs in this machine."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from build_support import rocm

KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
WSL_DEVICE = Path("/dev/dxg")


def _output_of(program: Path | str | None, *arguments: str) -> str:
    """Empty if the program is missing, fails or hangs, as each may without a driver."""
    if not program:
        return ""
    try:
        return subprocess.check_output(
            [program, *arguments], text=True, errors="replace", timeout=60
        )
    except (OSError, subprocess.SubprocessError):
        return ""


def _gfx_name(major: int, minor: int, stepping: int) -> str:
    return f"gfx{major}{minor:x}{stepping:x}"


def _known_to_kfd() -> list[str]:
    names = []
    for node in KFD_NODES.glob("*/properties"):
        try:
            match = re.search(r"^gfx_target_version ([1-9]\d*)", node.read_text(), re.MULTILINE)
        except OSError:  # A container is refused the GPUs that it was not given.
            continue
        if match:
            version = int(match[1])
            names.append(_gfx_name(version // 10000, version // 100 % 100, version % 100))
    return names


def _known_to_rocm() -> list[str]:
    for program in ("rocminfo", "offload-arch", "amdgpu-arch"):
        printed = _output_of(rocm.find(program))
        if names := re.findall(r"^\s*(?:Name:\s+)?(gfx[0-9a-f]+)(?::\S+)?\s*$", printed, re.M):
            return names
    return []


def amd() -> list[str]:
    # ROCm runs every card as the target that this names, so that is the code they need.
    if override := re.fullmatch(r"(\d+)\.(\d+)\.(\d+)", os.getenv("HSA_OVERRIDE_GFX_VERSION", "")):
        return [_gfx_name(*map(int, override.groups()))]
    # WSL2 reaches the cards through Windows' driver, and has no KFD.
    return sorted(set(_known_to_kfd() or (_known_to_rocm() if WSL_DEVICE.exists() else [])))


def nvidia() -> list[str]:
    query = ["--query-gpu=compute_cap", "--format=csv,noheader"]
    versions = re.findall(r"^(\d+)\.(\d)$", _output_of(shutil.which("nvidia-smi"), *query), re.M)
    return sorted({f"sm_{major}{minor}" for major, minor in versions})
