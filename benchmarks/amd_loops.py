"""Counts our AMD main loops' instructions beside Triton's for the same target and tile.

It needs an AMD build and the triton package, but no GPU. Counts are not timings.
"""

import re
from collections import Counter

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from torch_fp8 import devices, libraries
from torch_fp8.cli.common import print_table
from torch_fp8.devices import Kernel, Target
from torch_fp8.tuning import disassembly


@triton.jit
def matmul(a, b, out, n, k, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):  # type: ignore[no-untyped-def]
    """Triton at its best: aligned, with no edges and no scales."""
    rows, columns = tl.program_id(0) * M + tl.arange(0, M), tl.program_id(1) * N + tl.arange(0, N)
    a_at, b_at = (
        rows[:, None] * k + tl.arange(0, K)[None, :],
        columns[None, :] * k + tl.arange(0, K)[:, None],
    )
    sums = tl.zeros((M, N), tl.float32)
    for _ in range(k // K):
        sums = tl.dot(tl.load(a + a_at), tl.load(b + b_at), sums)
        a += K
        b += K
    tl.store(out + rows[:, None] * n + columns[None, :], sums.to(tl.bfloat16))


def tritons_loop(target: Target, kernel: Kernel) -> Counter[str]:
    wave = 64 if target.name.startswith("gfx9") else 32
    pointer = "*fp8e4b8" if target.native_type == "e4m3fnuz" else "*fp8e4nv"
    tile = dict(zip("MNK", kernel.tile, strict=True))
    signature = {
        "a": pointer,
        "b": pointer,
        "out": "*bf16",
        "n": "i32",
        "k": "i32",
        **dict.fromkeys(tile, "constexpr"),
    }
    hints = {
        (i,): [["tt.divisibility", 16], *[["tt.pointer_range", 32]] * (i < 3)] for i in range(5)
    }
    options = {"num_warps": kernel.threads // wave, "num_stages": 2, "matrix_instr_nonkdim": 16}
    compiled = triton.compile(
        ASTSource(matmul, signature, tile, hints), GPUTarget("hip", target.name, wave), options
    )
    ((_, _, program),) = disassembly.functions(compiled.asm["hsaco"])
    return disassembly.main_loop(program)


def main() -> None:
    rows = []
    # Triton does not compile for gfx1030.
    for name in (name for name in libraries.gpu_targets() if re.match("gfx(9|11|12)", name)):
        target = devices.absent_amd_target(name)
        plain = [
            k
            for k in target.kernels
            if re.search(f"_{target.native_type}_outer$", k.name)
            and not k.name.startswith("skinny")
        ]
        kernel = max(plain, key=lambda k: (k.tile[0] * k.tile[1], k.tile[2]))
        ours = disassembly.read(libraries.path_of("amd"), target)[kernel.name].main_loop
        counts = []
        for loop in (ours, tritons_loop(target, kernel)):
            multiplies = disassembly.by_class(loop)["matrix"]
            counts += [multiplies, loop.total() - multiplies]
        rows.append((name, kernel.name, *counts))
    print_table(
        ["target", "kernel", "multiplies", "others", "Triton's multiplies", "Triton's others"], rows
    )


if __name__ == "__main__":
    main()
