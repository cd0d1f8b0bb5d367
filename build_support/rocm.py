"""Finds ROCm's programs: in the SDK that torch's wheels bring as packages, or in the system."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from build_support import installation

SYSTEM = Path("/opt/rocm")
_PROGRAM_FOLDERS = ("bin", "lib/llvm/bin", "llvm/bin")
# devel appears once `rocm-sdk init` has unpacked it. core has the compiler and HIP's headers too.
_PACKAGES = ("_rocm_sdk_devel", "_rocm_sdk_core")


def named_root() -> str | None:
    return os.getenv("ROCM_PATH") or os.getenv("ROCM_HOME")


def _packaged_in(folders: list[Path]) -> list[Path]:
    """A package's name may have a suffix."""
    return [
        root for each in folders for name in _PACKAGES for root in sorted(each.glob(f"{name}*"))
    ]


def _programs_of(roots: list[Path]) -> list[Path]:
    return [root / folder for root in roots for folder in _PROGRAM_FOLDERS]


def _is_launcher(program: Path) -> bool:
    """The packages put Python scripts on PATH, which cannot import them under build isolation."""
    with program.open("rb") as file:
        return b"rocm_sdk_core" in file.read(4096)


def _search(names: tuple[str, ...], folders: list[Path]) -> Path | None:
    for folder in folders:
        for program in filter(None, (shutil.which(name, path=folder) for name in names)):
            if not _is_launcher(Path(program)):
                return Path(program)
            beside = sorted(Path(program).resolve().parent.parent.glob("lib*/python*/*-packages"))
            if real := _search(names, _programs_of(_packaged_in(beside))):
                return real
    return None


def find(*names: str) -> Path | None:
    """A root that the user names is the only place searched. Otherwise the packages come first, as
    they match the runtime that torch loads."""
    if root := named_root():
        return _search(names, _programs_of([Path(root)]))
    packaged = _packaged_in([Path(folder) for folder in installation.package_folders()])
    on_path = [Path(folder) for folder in os.get_exec_path() if folder]
    return _search(names, [*_programs_of(packaged), *on_path, *_programs_of([SYSTEM])])


def compiler() -> list[str] | None:
    """hipcc, or else the amdclang++ that AMD is replacing it with."""
    if not (program := find("hipcc") or find("amdclang++")):
        return None
    # In this layout, clang may miss its own SDK's headers and device libraries, or take another's.
    for root in program.parents[:4]:
        if (bitcode := root / "lib/llvm/amdgcn/bitcode").is_dir():
            return [str(program), f"--rocm-path={root}", f"--hip-device-lib-path={bitcode}"]
    return [str(program)]


def variables() -> dict[str, str]:
    """Without this, a hipcc that finds nvcc but no AMD card compiles for NVIDIA."""
    return {**os.environ, "HIP_PLATFORM": "amd"}


def compiles_for(target: str, *flags: str) -> bool:
    if not (command := compiler()):
        return False
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "empty.hip").touch()
        command += [
            *flags,
            f"--offload-arch={target}",
            "-c",
            f"{folder}/empty.hip",
            "-o",
            f"{folder}/empty.o",
        ]
        return subprocess.run(command, env=variables(), capture_output=True).returncode == 0
