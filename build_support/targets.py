"""Which GPU targets to build."""

import os
import re
import sys

from build_support import cards, installation, rocm
from build_support.errors import BuildError

# Each AMD target, and the table in csrc/hip/targets that holds its kernels.
AMD_FAMILIES = {
    "gfx908": "cdna1",
    "gfx90a": "cdna2",
    "gfx942": "cdna3",
    "gfx950": "cdna4",
    **{f"gfx103{stepping}": "rdna2" for stepping in range(7)},
    **{f"gfx11{minor}{stepping}": "rdna3" for minor in (0, 5) for stepping in range(4)},
    **dict.fromkeys(["gfx1200", "gfx1201"], "rdna4"),
}
# gfx1151 is left out: it is bought to compute on.
_INTEGRATED = {"gfx1033", "gfx1035", "gfx1036", "gfx1103", "gfx1150", "gfx1152", "gfx1153"}
_NVIDIA_NAMES = {"ampere": "8.0 8.6", "ada": "8.9", "hopper": "9.0", "blackwell": "10.0 12.0"}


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


def _refusal(targets: list[str]) -> str:
    gfx125 = [target for target in targets if target.startswith("gfx125")]
    reasons = [
        f"{each} has other matrix instructions than RDNA4, and no kernels. " for each in gfx125
    ]
    return (
        f"{''.join(reasons)}The targets are {', '.join(AMD_FAMILIES)} (amd for all of these), "
        "sm_80 and later, and cpu."
    )


def _present() -> list[str]:
    """The cards that the user can be expected to want kernels for."""
    torch, amd = installation.installed_torch(), cards.amd()
    if not torch or not torch.is_rocm:
        # Most Ryzens have a GPU, and most of their owners have no ROCm.
        return [each for each in amd if each not in _INTEGRATED or rocm.compiler()] + cards.nvidia()
    if amd and not any(map(is_supported, amd)):
        raise BuildError(
            f"this machine has {', '.join(amd)}. {_refusal(amd)} Set TORCH_FP8_ARCHS to one of "
            "them to build for another device."
        )
    if not amd and cards.WSL_DEVICE.exists():
        raise BuildError(
            "under WSL2 the card is found by rocminfo or offload-arch, and neither names one. Set "
            "TORCH_FP8_ARCHS to its target, such as gfx1100, or to cpu."
        )
    return amd


def requested() -> list[str]:
    """TORCH_FP8_ARCHS, or else PyTorch's variables, or else the GPUs present."""
    if own := os.getenv("TORCH_FP8_ARCHS"):
        targets = parse(own)
        if unknown := [target for target in targets if not is_supported(target)]:
            raise BuildError(f"TORCH_FP8_ARCHS names {', '.join(unknown)}. {_refusal(unknown)}")
        return targets
    inherited = os.getenv("PYTORCH_ROCM_ARCH") or os.getenv("TORCH_CUDA_ARCH_LIST")
    targets = parse(inherited) if inherited else _present()
    # A compiler that is too old for an integrated GPU must not cost the other cards their kernels.
    unknown = [
        each
        for each in targets
        if not is_supported(each)
        or (each in _INTEGRATED and len(targets) > 1 and not rocm.compiles_for(each))
    ]
    if unknown:
        print(f"torch_fp8: leaving out unsupported {', '.join(unknown)}", file=sys.stderr)
    return [target for target in targets if target not in unknown]


def bystanders(targets: list[str]) -> list[str]:
    """This machine's other AMD GPUs. Each gets empty code, because until mid-2026 the HIP runtime
    stops loading a library at the first visible GPU that it has no code for."""
    return [card for card in cards.amd() if card not in targets and rocm.compiles_for(card)]
