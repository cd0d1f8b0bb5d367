"""The Python environment that the package is being installed into, which build isolation hides."""

import functools
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from build_support.errors import BuildError

_PROJECT = Path(__file__).resolve().parent.parent / "pyproject.toml"
# pip runs the environment's own Python, and hides its packages through these.
_HIDING_VARIABLES = ("PYTHONPATH", "PYTHONNOUSERSITE")


@dataclass(frozen=True)
class Torch:
    version: str
    is_rocm: bool


def _python() -> str:
    """uv builds in an environment of its own, and puts that on PATH before the active one."""
    if os.getenv("UV") and os.getenv("VIRTUAL_ENV") == sys.prefix:
        return (
            shutil.which("python", path=os.pathsep.join(os.get_exec_path()[1:])) or sys.executable
        )
    return sys.executable


@functools.cache
def package_folders() -> list[str]:
    variables = {name: value for name, value in os.environ.items() if name not in _HIDING_VARIABLES}
    query = [_python(), "-c", "import json, sys; print(json.dumps(sys.path))"]
    printed = subprocess.check_output(query, env=variables, text=True)
    return [folder for folder in (*sys.path, *json.loads(printed.splitlines()[-1])) if folder]


def installed_torch() -> Torch | None:
    """It is not imported, which takes long and fails if its libraries are missing."""
    for found in metadata.distributions(name="torch", path=package_folders()):
        settings = Path(str(found.locate_file("torch/version.py")))
        text = settings.read_text() if settings.is_file() else ""
        has_hip = re.search(r"^hip\b.*= *['\"]", text, re.MULTILINE)
        return Torch(found.version, bool(has_hip) or "rocm" in found.version)
    return None


def protect_rocm_torch() -> None:
    """Stops the build if pip would go on to replace a ROCm torch. Its default one is for CUDA."""
    wanted = Requirement(re.findall(r'"(torch[<>=~!][^"]*)"', _PROJECT.read_text())[0]).specifier
    torch = installed_torch()
    if torch and torch.is_rocm and not wanted.contains(torch.version, prereleases=True):
        raise BuildError(
            f"this environment has the ROCm build of torch {torch.version}, but torch{wanted} is "
            "needed, and pip would replace yours with the CUDA build. Nothing has been changed. "
            "Install a newer ROCm build of torch, as pytorch.org describes, and run this again."
        )
