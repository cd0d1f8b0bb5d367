"""Builds an AMD family's kernels for the host, as a kernel library that serves CPU tensors."""

import functools
import subprocess
from pathlib import Path

from filelock import FileLock

from build_support import compilers, libraries, ninja
from build_support.targets import AMD_FAMILIES
from torch_fp8.libraries import cpu_target

HERE = Path(__file__).parent
BUILD = HERE.parent.parent / "build" / "simulator"

# One target of each family, and the macro by which hipcc announces it.
TARGETS = {
    "gfx908": "__gfx908__",
    "gfx90a": "__gfx90a__",
    "gfx942": "__gfx942__",
    "gfx950": "__gfx950__",
    "gfx1030": "__gfx1030__",
    "gfx1100": "__GFX11__",
    "gfx1201": "__GFX12__",
}


# Compiling the kernels takes longer than running them, so the passes that gain least are left out.
_QUICK_O1 = [
    "-O1",
    "-Dalways_inline=unused",
    *(f"-fno-{name}" for name in ("exceptions", "dse", "forward-propagate", "ipa-modref")),
    *(f"-fno-tree-{name}" for name in ("pta", "dse", "sink", "loop-optimize", "dominator-opts")),
]


def describe(target, name=None, overrides=None):
    """Headers under `overrides` replace those of csrc."""
    checked = [
        "-xc++",
        *_QUICK_O1,
        "-fsanitize=thread",
        "--param=tsan-instrument-func-entry-exit=0",
    ]
    vectors = ["-mavx2"] * (cpu_target() != "portable")
    family = AMD_FAMILIES[target]
    entry_point = ["-xc++", f"-DFP8_TARGETS={target}", "-Dfp8_open_device=open_amd_device"]
    units = [
        *libraries.table_units(family, checked, 1 if overrides else 2),
        libraries.cast_unit(family, checked),
        ninja.Unit(libraries.CSRC / "hip/amd_library.hip", entry_point),
        *(ninja.Unit(source, ["-O3", *vectors]) for source in sorted(HERE.glob("*.cpp"))),
    ]
    flags = [
        *([f"-I{overrides}"] if overrides else []),
        *libraries.LANGUAGE,
        *libraries.HIDDEN,
        f"-I{HERE}",
        f"-I{HERE.parent}",
        f"-D{TARGETS[target]}",
        f'-DSIMULATOR_TARGET="{target}"',
        "-U_FORTIFY_SOURCE",  # It forbids _longjmp between stacks.
        "-fno-strict-aliasing",
        "-Wno-attributes",
        "-Wno-psabi",
    ]
    host = compilers.host()
    link = [*host, "-shared", "-Wl,-Bsymbolic,-z,defs"]
    return ninja.Library(f"lib{name or target}.so", host + flags, units, link)


def build(library):
    folder = BUILD / Path(library.file_name).stem
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        return str(ninja.build([library], folder)[0])


@functools.cache
def library_of(target):
    return build(describe(target))


def conform(library, *arguments):
    """Runs the conformance program on a simulated library."""
    host, source = compilers.host(), HERE.parent / "conformance/main.cpp"
    flags = [*libraries.LANGUAGE, "-O2", f"-I{HERE}", f"-I{HERE.parent}"]
    program = build(
        ninja.Library("conformance", host + flags, [ninja.Unit(source)], host, ["-ldl"])
    )
    return subprocess.run([program, library, *arguments], capture_output=True, text=True)
