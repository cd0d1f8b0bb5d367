"""The simulator itself: its instructions are right, and it catches what a card would punish."""

import ctypes
import json
import shutil
from pathlib import Path

import numpy as np
import oracle
import pytest
import simulator
import torch
from conftest import serve_cpu_tensors_with
from oracle import E4M3, E4M3Z, E5M2, FP16, FP32, tensor
from samples import integers
from test_kernel_table import candidates, kinds_by_kernel, make_call

from build_support.libraries import CSRC
from build_support.targets import AMD_FAMILIES
from torch_fp8 import _C, cast, gemm
from torch_fp8.devices import target_of
from torch_fp8.tuning.steering import forced

pytestmark = pytest.mark.simulated
CPU = torch.device("cpu")

# Each lane's registers before and after one instruction, recorded on AMD's rocjitsu emulator.
RECORDED = [
    json.loads(line)
    for line in (Path(__file__).parent / "data/matrix_instructions.jsonl").read_text().splitlines()
]


@pytest.mark.parametrize(
    "case", RECORDED, ids=lambda case: f"{case['target']}-{case['builtin'][17:]}-{case['b_type']}"
)
def test_instructions_reproduce_the_recordings(case):
    a, b = (np.float32(case[name]).astype(oracle.numpy_type(case[f"{name}_type"])) for name in "ab")
    sums = np.float32(case["c"])
    formats = np.int32(["e5m2" in case[f"{name}_type"] for name in "ab"])
    scale_a, scale_b = (np.int32(case.get(f"scale_{name}", [127] * 64)) for name in "ab")
    multiply = ctypes.CDLL(simulator.library_of(case["target"])).simulator_multiply
    multiply.restype = ctypes.c_bool
    a_at, b_at, *rest = (
        ctypes.c_void_p(x.ctypes.data) for x in (a, b, sums, formats, scale_a, scale_b)
    )
    assert multiply(case["builtin"].encode(), a_at, b_at, a[0].nbytes, *rest)
    assert sums.tolist() == case["d"]


@pytest.mark.parametrize("target", simulator.TARGETS)
def test_main_loops_have_no_bank_conflicts(target):
    serve_cpu_tensors_with(target)
    counts_at = ctypes.CDLL(simulator.library_of(target)).simulator_lds_counts
    counts_at.restype = ctypes.POINTER(ctypes.c_uint64 * 2)
    kinds = kinds_by_kernel(CPU)

    def count(kernel, steps):
        call, _ = make_call(CPU, *kinds[kernel.name], (2, 16, steps * kernel.tile[2]), FP32)
        before = np.array(counts_at().contents)
        forced(candidates(call, kernel)[0])(call)()
        return np.array(counts_at().contents) - before

    for kernel in target_of(CPU).kernels:
        if kernel.name.startswith(("tiled", "alternating")):
            instructions, conflicts = count(kernel, 9) - count(kernel, 8)
            assert instructions > 0 and conflicts == 0, kernel.name


def product(m=20, n=72, k=256):
    a, b = integers((m, k), E4M3, CPU), integers((n, k), E4M3, CPU).t()
    oracle.assert_equal(gemm(a, b), oracle.product(a, b)[0])


def overflow():
    oracle.assert_equal(cast(torch.full((8,), 1000.0), E4M3Z), [240] * 8)


def smallest_e5m2():
    oracle.assert_equal(
        gemm(tensor([[2.0**-16]], E5M2, CPU), tensor([[2.0**15]], E5M2, CPU)), [[0.5]]
    )


SHAPE = "TileShape<64, 64, 128, 2, 2>, Scaling::row"
TILED = f"TiledGemm<Math<MfmaFp8<16>, e4m3fn, e4m3fn>, {SHAPE}>"
FP16_MFMA = f"TiledGemm<Math<MfmaHalf<Cdna2, fp16>, e5m2, e5m2>, {SHAPE}>"

# The target, its one kernel, a file, the text to change in it, what to run, and what must be seen.
FAULTS = {
    "read": (
        "gfx942",
        TILED,
        "shared_tile.h",
        ("lesser(row_end - first_row, kRows) - 1", "kRows - 1"),
        product,
        "global read is out of bounds",
    ),
    "write": (
        "gfx942",
        TILED,
        "split_k.h",
        ("row < tile.row_end &&", "row <= tile.row_end &&"),
        product,
        "global write is out of bounds",
    ),
    "barrier": (
        "gfx942",
        TILED,
        "tiled_gemm.h",
        ("kSlices - 1);\n      barrier();", "kSlices - 1);"),
        product,
        "LDS race",
    ),
    "wait": (
        "gfx950",
        "AlternatingGemm<Math<MfmaScaled<16>>>",
        "alternating_gemm.h",
        ("<0>();\n      Arch::wait_for_copies();", "<0>();"),
        product,
        "before the copy into it was waited for",
    ),
    "clamp": (
        "gfx942",
        TILED,
        "arch/amd.h",
        ("__builtin_amdgcn_fmed3f(values[i], largest, -largest)", "values[i]"),
        overflow,
        "not equal",
    ),
    "denormals": ("gfx90a", FP16_MFMA, "arch/cdna.h", ("", ""), smallest_e5m2, "not equal"),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, tmp_path):
    target, kernel, file, (old, new), check, symptom = FAULTS[fault]
    serve_cpu_tensors_with(target)
    check()

    shutil.copytree(CSRC / "hip", tmp_path / "hip")
    path, family = tmp_path / "hip" / file, AMD_FAMILIES[target]
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    (table := tmp_path / "table.cpp").write_text(f"""
        #include "hip/alternating_gemm.h"
        #include "hip/arch/cdna4.h"
        #include "hip/kernel_table.h"
        namespace fp8 {{
        void fill_{family}(Device& device) {{
          using enum Type;
          static KernelTable table;
          table.add<{kernel}>();
          table.fill<{family.title()}>(device);
        }}
        }}""")
    _C.use_cpu_library(simulator.build(simulator.describe(target, fault, table, tmp_path)))
    with pytest.raises((RuntimeError, AssertionError), match=symptom):
        check()


def test_gfx90a_multiplies_fp16_by_the_smallest_e5m2():
    serve_cpu_tensors_with("gfx90a")
    oracle.assert_equal(
        gemm(tensor([[1025]], FP16, CPU), tensor([[2.0**-16]], E5M2, CPU)), [[1025 * 2.0**-16]]
    )
