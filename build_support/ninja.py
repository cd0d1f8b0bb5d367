"""Builds shared libraries in parallel, recompiling only what changed."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from build_support import rocm
from build_support.errors import BuildError


@dataclass(frozen=True)
class Unit:
    """One compilation of a source, with the flags that it alone needs."""

    source: Path
    flags: list[str] = field(default_factory=list)
    name: str = ""  # Of its object file. Only a source that is compiled several times needs one.


@dataclass(frozen=True)
class Library:
    file_name: str
    compile: list[str]
    units: list[Unit]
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
    objects = []
    for unit in library.units:
        name = unit.name or f"{unit.source.parent.name}_{unit.source.stem}"
        objects.append(_path(f"{folder}.objects/{name}.o"))
        yield f"build {objects[-1]}: compile {_path(unit.source)}"
        yield f"  tool = {_command(library.compile + unit.flags)}"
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
    if subprocess.run([program, "-C", folder, "-j", jobs], env=rocm.variables()).returncode:
        raise BuildError("compilation failed. The compiler's messages are above.")
    return [folder / library.file_name for library in libraries]
