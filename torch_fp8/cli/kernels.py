"""torch_fp8-kernels: reports what hipcc made of an AMD target's kernels."""

import argparse
import json
import sys
from dataclasses import asdict

from torch_fp8 import devices, libraries
from torch_fp8.cli import common
from torch_fp8.machine_code import disassembly, measures
from torch_fp8.machine_code.chips import Chip, chip_of


def make_parser() -> common.Parser:
    parser = common.Parser(
        prog="torch_fp8-kernels",
        description="Prints each kernel's registers, LDS and occupancy, and counts the "
        "instructions of its main loop. It needs ROCm, but no GPU.",
    )
    parser.add_argument("target", help="an AMD target that was built, such as gfx942")
    parser.add_argument(
        "--json",
        action="store_true",
        help="print JSON, with how busy each main loop keeps the matrix unit and the other "
        "measures of docs/performance.md. They come from a model, and are no timings.",
    )
    return parser


def _resources(compiled: disassembly.CompiledKernel) -> dict[str, int]:
    return {
        "registers": compiled.registers,
        "scratch": compiled.scratch_bytes,
        "LDS": compiled.shared_bytes,
        "waves/SIMD": compiled.waves_per_simd,
        **disassembly.by_class(compiled.main_loop),
    }


def _record(
    kernel: devices.Kernel, compiled: disassembly.CompiledKernel, chip: Chip
) -> dict[str, object]:
    return {
        "name": kernel.name,
        "symbol": compiled.symbol,
        "registers": compiled.registers,
        "scratch_bytes": compiled.scratch_bytes,
        "lds_bytes": compiled.shared_bytes,
        "waves_per_simd": compiled.waves_per_simd,
        "main_loop": disassembly.by_class(compiled.main_loop),
        **asdict(measures.measure(compiled.program, kernel, compiled.resident_blocks, chip)),
    }


@common.command(make_parser)
def main(options: argparse.Namespace) -> int:
    target = devices.absent_amd_target(options.target)
    try:
        found = disassembly.read(libraries.path_of("amd"), target)
        compiled = {kernel: found[kernel.name] for kernel in target.kernels}
    except KeyError as error:
        raise ValueError(
            f"LLVM's listing lacks {error}. Its tools may be too old for {target.name}. "
            "Set ROCM_PATH to a ROCm install."
        ) from error
    if not options.json:
        rows = [{"kernel": kernel.name, **_resources(each)} for kernel, each in compiled.items()]
        common.print_table(list(rows[0]), [list(row.values()) for row in rows])
        return 0
    chip = chip_of(target.name)
    print(json.dumps([_record(kernel, each, chip) for kernel, each in compiled.items()], indent=2))
    return 0


if __name__ == "__main__":
    sys.exit(main())
