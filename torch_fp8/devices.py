"""What the kernel libraries know about a device."""

import math
import re
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import torch

from torch_fp8 import _C, libraries

DeviceLike = torch.device | str | int | None


@dataclass(frozen=True)
class Kernel:
    name: str
    symbol: str
    tile: tuple[int, int, int]
    threads: int
    shared_bytes: int
    features: frozenset[str] = frozenset()  # What a problem may have, such as bias or groups.
    required: frozenset[str] = frozenset()  # What a problem must have, such as gated or list.
    summation: str = ""  # Kernels that share it give the same bits, if they split K alike.

    @classmethod
    def from_description(cls, fields: dict[str, Any]) -> "Kernel":
        sets: dict[str, Any] = {name: frozenset(fields[name]) for name in ("features", "required")}
        return cls(**fields | sets)


@dataclass(frozen=True)
class Target:
    """A kind of device, such as gfx942, sm_90 or avx2. A CPU's compute units are threads."""

    name: str
    compute_units: int
    native_type: str
    kernels: tuple[Kernel, ...]
    memory_bytes_per_us: float = math.inf  # As the cost model takes it.

    @classmethod
    def from_description(cls, fields: dict[str, Any]) -> "Target":
        kernels = tuple(map(Kernel.from_description, fields["kernels"]))
        return cls(
            fields["target"],
            fields["compute_units"],
            fields["native_type"],
            kernels,
            fields["memory_bytes_per_us"],
        )

    @property
    def is_gpu(self) -> bool:
        return self.name.startswith(("gfx", "sm_"))


def resolve(device: DeviceLike = None) -> torch.device:
    """None is the current GPU if there is one, and else the CPU."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"{device!r} is not a device. Use cpu, cuda or cuda:N.") from error
    if device.type == "cpu":
        return device
    if device.type != "cuda":
        raise ValueError(f"torch_fp8 runs on cpu and cuda devices (ROCm's too), not on {device}.")
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"there is no {device}: torch sees {torch.cuda.device_count()} GPUs.")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def index_of(device: DeviceLike = None) -> int:
    """How the binding names a device."""
    device = resolve(device)
    return -1 if device.type == "cpu" else device.index


def target_of(device: DeviceLike = None) -> Target:
    return Target.from_description(_C.describe_device(index_of(device)))


def describe(device: torch.device) -> str:
    target = target_of(device)
    if device.type == "cpu":
        return f"CPU ({target.name}, {target.compute_units} threads)"
    return f"{torch.cuda.get_device_name(device)} ({target.name})"


def own_version() -> str:
    return metadata.version("torch_fp8")


def versions() -> str:
    return f"torch_fp8 {own_version()}, torch {torch.__version__}"


def usable_target(name: str) -> Target | None:
    """Describes a target that this process could run on, without waking any GPU."""
    if name == (cpu := target_of("cpu")).name:
        return cpu
    if libraries.gpu_library is None or not re.fullmatch(r"gfx[0-9a-f]+|sm_[0-9]+", name):
        return None
    try:
        return Target.from_description(_C.describe_target(str(libraries.gpu_library), name))
    except RuntimeError:  # It is another vendor's, or was not built.
        return None


def absent_amd_target(name: str) -> Target:
    """Describes a kind of AMD card from the built library, with or without such a card."""
    name = name.lower().partition(":")[0]
    if not name.startswith("gfx") or name not in libraries.gpu_targets():
        built = ", ".join(target for target in libraries.gpu_targets() if target.startswith("gfx"))
        raise ValueError(
            f"{name} is not among the AMD targets of this build ({built or 'none'}). "
            "Name it in TORCH_FP8_ARCHS and install again."
        )
    if torch.version.hip is None:
        libraries.stand_in_for_hip_runtime()
    return Target.from_description(_C.describe_target(str(libraries.path_of("amd")), name))


def native_dtype(device: DeviceLike = None) -> torch.dtype:
    """The e4m3 type that a device multiplies natively: FNUZ on gfx942, and OCP elsewhere."""
    if torch.version.hip is None or (isinstance(device, torch.device) and device.type != "cuda"):
        return torch.float8_e4m3fn
    # torch keeps the properties, and torch.compile takes them as constants.
    device = resolve(device)
    is_fnuz = device.type == "cuda" and torch.cuda.get_device_properties(
        device
    ).gcnArchName.startswith("gfx942")
    return torch.float8_e4m3fnuz if is_fnuz else torch.float8_e4m3fn
