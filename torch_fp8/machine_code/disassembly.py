"""Reads what hipcc made of each AMD kernel: registers, LDS, occupancy and its main loop."""

import re
import shutil
import struct
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from torch_fp8.devices import Target
from torch_fp8.formats import ceil_div
from torch_fp8.libraries import rocm_root
from torch_fp8.machine_code.flow import Flow
from torch_fp8.machine_code.instructions import LDS, Kind, Program, kind_of, parse

_BUNDLE_MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"

# For each target: a SIMD's registers for one lane, how they are rounded, its most waves, and the
# LDS that four SIMDs share. gfx908 has a second file of 256 for accumulators.
_LIMITS = {
    "gfx908": (256, 4, 10, 64 << 10),
    "gfx90a": (512, 8, 8, 64 << 10),
    "gfx942": (512, 8, 8, 64 << 10),
    "gfx950": (512, 8, 8, 160 << 10),
    **{f"gfx103{stepping}": (1024, 16, 16, 128 << 10) for stepping in range(7)},
    **dict.fromkeys(
        ["gfx1102", "gfx1103", "gfx1150", "gfx1152", "gfx1153"], (1024, 16, 16, 128 << 10)
    ),
    **dict.fromkeys(
        ["gfx1100", "gfx1101", "gfx1151", "gfx1200", "gfx1201"], (1536, 24, 16, 128 << 10)
    ),
}

_CLASSES = {
    "matrix": [Kind.MATRIX],
    "global": [Kind.LOAD, Kind.STORE],
    "lds": LDS,
    "vector": [Kind.VECTOR],
    "scalar": list(Kind),
}


@dataclass(frozen=True)
class CompiledKernel:
    registers: int
    scratch_bytes: int  # Of one lane. Anything but 0 is a spill.
    shared_bytes: int
    resident_blocks: int
    waves_per_simd: int
    program: Program = field(repr=False)
    symbol: str

    @cached_property
    def instructions(self) -> Counter[str]:
        return Counter(each.name for each in self.program)

    @cached_property
    def main_loop(self) -> Counter[str]:
        return main_loop(self.program)


def by_class(instructions: Counter[str]) -> dict[str, int]:
    counts = dict.fromkeys(_CLASSES, 0)
    for name, count in instructions.items():
        counts[next(key for key, kinds in _CLASSES.items() if kind_of(name) in kinds)] += count
    return counts


def _llvm(tool: str, *arguments: str | Path, text: str | None = None) -> str:
    root = rocm_root()
    program = shutil.which(tool, path=f"{root}/llvm/bin:{root}/lib/llvm/bin") or shutil.which(tool)
    if not program:
        raise ValueError(
            f"{tool} is not in {root}/llvm/bin or PATH. Set ROCM_PATH to a ROCm install."
        )
    result = subprocess.run([program, *arguments], input=text, capture_output=True, text=True)
    # For a target that it does not know, llvm-objdump may only warn, and then decode wrongly.
    if result.returncode or "not a recognized processor" in result.stderr:
        cause = result.stderr.strip().partition("\n")[0] or f"status {result.returncode}"
        raise ValueError(
            f"{program} failed ({cause}). It may be too old for this target. "
            "Set ROCM_PATH to a ROCm install."
        )
    return result.stdout


def code_objects(library: Path, target: str) -> Iterator[bytes]:
    """The ELF files for `target` in a library's offload bundles."""
    data = library.read_bytes()
    for bundle in re.finditer(re.escape(_BUNDLE_MAGIC), data):
        (count,) = struct.unpack_from("<Q", data, bundle.end())
        position = bundle.end() + 8
        for _ in range(count):
            offset, size, name_size = struct.unpack_from("<3Q", data, position)
            position += 24 + name_size
            if data.endswith(f"-{target}".encode(), 0, position):
                yield data[bundle.start() + offset :][:size]


def main_loop(program: Program) -> Counter[str]:
    """The instructions of the loop in a function that has the most multiplies."""
    return Counter(program[index].name for index in Flow(program).main_loop())


def functions(code_object: bytes) -> Iterator[tuple[str, str, dict[str, int], Program]]:
    """Each kernel's symbol and demangled name, the numbers in its metadata, and its code."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(code_object)
        notes, listing = (
            _llvm("llvm-readelf", "--notes", file.name),
            _llvm("llvm-objdump", "-d", file.name),
        )
    parts = re.split(r"^[0-9a-f]+ <(\w+)>:$", listing, flags=re.MULTILINE)
    bodies = dict(zip(parts[1::2], parts[2::2], strict=True))
    records = [
        dict(re.findall(r"^    \.(\w+): +(\S+)$", "    " + block, re.MULTILINE))
        for block in notes.split("\n  - ")
    ]
    records = [record for record in records if "symbol" in record]
    names = _llvm("llvm-cxxfilt", text="\n".join(record["name"] for record in records)).splitlines()
    for name, record in zip(names, records, strict=True):
        yield (
            record["name"],
            name,
            {key: int(value) for key, value in record.items() if value.isdigit()},
            parse(bodies[record["name"]]),
        )


def read(library: Path, target: Target) -> dict[str, CompiledKernel]:
    """The GEMM kernels by their names in the table, and the others by their types."""
    types = _llvm(
        "llvm-cxxfilt", "-t", text="\n".join(kernel.symbol for kernel in target.kernels)
    ).splitlines()
    table = dict(zip(types, target.kernels, strict=True))
    file_size, granule, most_waves, lds = _LIMITS[target.name]
    compiled = {}
    for code_object in code_objects(library, target.name):
        for symbol, function, fields, program in functions(code_object):
            kind = function.removeprefix("void fp8::entry<").partition(">(")[0].strip()
            kernel = table.get(kind)
            shared = kernel.shared_bytes if kernel else 0
            waves = fields["max_flat_workgroup_size"] // fields["wavefront_size"]
            by_registers = min(
                file_size // (ceil_div(fields["vgpr_count"], granule) * granule), most_waves
            )
            blocks = min(4 * by_registers // waves, lds // max(shared, 1))
            compiled[kernel.name if kernel else kind.replace("fp8::", "")] = CompiledKernel(
                fields["vgpr_count"],
                fields["private_segment_fixed_size"],
                shared,
                blocks,
                ceil_div(blocks * waves, 4),
                program,
                symbol,
            )
    return compiled
