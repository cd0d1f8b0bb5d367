"""torch_fp8-kernels: reports what hipcc made of an AMD target's kernels."""

import argparse
import sys

from torch_fp8 import devices, libraries
from torch_fp8.cli import common
from torch_fp8.tuning import disassembly


def make_parser() -> common.Parser:
    parser = common.Parser(
        prog="torch_fp8-kernels",
        description="Prints each kernel's registers, LDS and occupancy, and counts the "
        "instructions of its main loop. It needs ROCm, but no GPU.",
    )
    parser.add_argument("target", help="an AMD target that was built, such as gfx942")
    return parser


@common.command(make_parser)
def main(options: argparse.Namespace) -> int:
    target = devices.absent_amd_target(options.target)
    try:
        found = disassembly.read(libraries.path_of("amd"), target)
        compiled = {kernel.name: found[kernel.name] for kernel in target.kernels}
    except KeyError as error:
        raise ValueError(
            f"LLVM's listing lacks {error}. Its tools may be too old for {target.name}. "
            "Set ROCM_PATH to a ROCm install."
        ) from error
    rows = []
    for name, kernel in compiled.items():
        counts = disassembly.by_class(kernel.main_loop).values()
        rows.append(
            (
                name,
                kernel.registers,
                kernel.scratch_bytes,
                kernel.shared_bytes,
                kernel.waves_per_simd,
                *counts,
            )
        )
    header = [
        "kernel",
        "registers",
        "scratch",
        "LDS",
        "waves/SIMD",
        "matrix",
        "global",
        "lds",
        "vector",
        "scalar",
    ]
    common.print_table(header, rows)
    return 0


if __name__ == "__main__":
    sys.exit(main())
