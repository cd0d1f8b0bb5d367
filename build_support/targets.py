"""Which GPU targets to build."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

# Each AMD target, and the table in csrc/hip/targets that holds its kernels.
AMD_FAMILIES = {
    "gfx908": "cdna1",
    "gfx90a": "cdna2",
    "gfx942": "cdna3",
    "gfx950": "cdna4",
    "gfx1030": "rdna2",
    **dict.fromkeys(["gfx1100", "gfx1101", "gfx1102", "gfx1150", "gfx1151"], "rdna3"),
    **dict.fromkeys(["gfx1200", "gfx1201"], "rdna4"),
}
_NVIDIA_NAMES = {"ampere": "8.0 8.6", "ada": "8.9", "hopper": "9.0", "blackwell": "10.0 12.0"}
_KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")


class BuildError(Exception):
    """A build that cannot go on. The message gives the remedy."""


def parse(text: str) -> list[str]:
    """Reads a list in our spelling or in PyTorch's: `gfx90a:xnack-`, `9.0a+PTX`, `Hopper`."""
    names: list[str] = []
    for word in re.findall(r"[^\s;,]+", text.lower()):
        name = word.split(":")[0].removesuffix("+ptx")
        if name == "amd":
            names += AMD_FAMILIES
        elif name in _NVIDIA_NAMES:
            names += parse(_NVIDIA_NAMES[name])
        elif match := re.fullmatch(r"(?:sm_)?(\d+)\.?(\d)[af]?", name):
            names.append(f"sm_{match[1]}{match[2]}")
        elif name != "cpu":
            names.append(name)
    return sorted(set(names))


def is_supported(target: str) -> bool:
    match = re.fullmatch(r"sm_(\d+)", target)
    return int(match[1]) >= 80 if match else target in AMD_FAMILIES


def present_gpus() -> list[str]:
    # ROCm runs a card as the target that this names, so that is the code it needs.
    if override := re.fullmatch(r"(\d+)\.(\d+)\.(\d+)", os.getenv("HSA_OVERRIDE_GFX_VERSION", "")):
        return [_gfx_name(*map(int, override.groups()))]
    names = []
    for node in _KFD_NODES.glob("*/properties"):
        try:
            match = re.search(r"^gfx_target_version ([1-9]\d*)", node.read_text(), re.MULTILINE)
        except OSError:  # A container is refused the GPUs that it was not given.
            continue
        if match:
            version = int(match[1])
            names.append(_gfx_name(version // 10000, version // 100 % 100, version % 100))
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
        result = subprocess.run(query, capture_output=True, text=True)
        names += parse(result.stdout) if result.returncode == 0 else []
    return sorted(set(names))


def _gfx_name(major: int, minor: int, stepping: int) -> str:
    return f"gfx{major}{minor:x}{stepping:x}"


def requested() -> list[str]:
    """TORCH_FP8_ARCHS, or else PyTorch's variables, or else the GPUs present."""
    if own := os.getenv("TORCH_FP8_ARCHS"):
        targets = parse(own)
        if unknown := [target for target in targets if not is_supported(target)]:
            raise BuildError(
                f"TORCH_FP8_ARCHS names {', '.join(unknown)}. The targets are "
                f"{', '.join(AMD_FAMILIES)} (amd for all of these), sm_80 and later, and cpu."
            )
        return targets
    inherited = os.getenv("PYTORCH_ROCM_ARCH") or os.getenv("TORCH_CUDA_ARCH_LIST")
    targets = parse(inherited) if inherited else present_gpus()
    if unknown := [target for target in targets if not is_supported(target)]:
        print(f"torch_fp8: leaving out unsupported {', '.join(unknown)}", file=sys.stderr)
    return [target for target in targets if is_supported(target)]
