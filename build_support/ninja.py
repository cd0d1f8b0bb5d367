"""Builds shared libraries in parallel, recompiling only what changed."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from build_support.targets import BuildError


@dataclass(frozen=True)
class Library:
    file_name: str
    compile: list[str]
    # Each source, with the flags that it alone needs.
    sources: dict[Path, list[str]]
    link: list[str]
    libraries: list[str] = field(default_factory=list)


_RULES = """\
rule compile
  command = $tool -MD -MF $out.d -c $in -o $out
  description = $out
  depfile = $out.d
  deps = gcc
rule link
  command = $tool $in -o $out $libraries
  description = $out
"""


def _path(path: Path | str) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def _command(words: Sequence[str]) -> str:
    return shlex.join(words).replace("$", "$$")


def _statements(library: Library) -> Iterator[str]:
    folder = library.file_name.removesuffix(".so")
    objects = [
        _path(f"{folder}.objects/{source.parent.name}_{source.stem}.o")
        for source in library.sources
    ]
    for output, (source, flags) in zip(objects, library.sources.items(), strict=True):
        yield f"build {output}: compile {_path(source)}"
        yield f"  tool = {_command(library.compile + flags)}"
    yield f"build {library.file_name}: link {' '.join(objects)}"
    yield f"  tool = {_command(library.link)}"
    yield f"  libraries = {_command(library.libraries)}"


def build(libraries: Sequence[Library], folder: Path) -> list[Path]:
    """Returns the built files, in order. MAX_JOBS limits the compilers that run at once."""
    import ninja

    folder.mkdir(parents=True, exist_ok=True)
    lines = [line for library in libraries for line in _statements(library)]
    (folder / "build.ninja").write_text(_RULES + "\n".join(lines) + "\n")
    program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
    jobs = os.getenv("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    # Without this, a hipcc that finds nvcc but no AMD card compiles for NVIDIA.
    environment = {**os.environ, "HIP_PLATFORM": "amd"}
    if subprocess.run([program, "-C", folder, "-j", jobs], env=environment).returncode:
        raise BuildError("compilation failed. The compiler's messages are above.")
    return [folder / library.file_name for library in libraries]
