"""The measures of the kernels that the shipped tuning picks for large shapes, on each AMD target.

It needs an AMD build, but no GPU. The measures come from a model, and are no timings.
"""

from collections import Counter

from torch_fp8 import devices, libraries
from torch_fp8.cli.common import print_table
from torch_fp8.machine_code import disassembly, measures
from torch_fp8.machine_code.chips import chip_of
from torch_fp8.tuning import database

LARGE = 4096  # The least M and N.


def main() -> None:
    rows = []
    for name in libraries.gpu_targets():
        if not name.startswith("gfx") or not (path := database.SHIPPED / f"{name}.json").exists():
            continue
        target = devices.absent_amd_target(name)
        kernels = {kernel.name: kernel for kernel in target.kernels}
        compiled = disassembly.read(libraries.path_of("amd"), target)
        picks = Counter(
            (entry.problem.scaling, entry.config.kernel)
            for entry in database.read(path)
            if min(entry.problem.m, entry.problem.n) >= LARGE
        )
        for (scaling, kernel), shapes in sorted(picks.items()):
            code = compiled[kernel]
            found = measures.measure(
                code.program, kernels[kernel], code.resident_blocks, chip_of(name)
            )
            rows.append(
                (
                    name,
                    scaling,
                    kernel,
                    shapes,
                    found.busy,
                    found.lds_load,
                    found.instructions_per_output,
                )
            )
    print_table(["target", "scaling", "kernel", "shapes", "busy", "LDS", "for each output"], rows)


if __name__ == "__main__":
    main()
