"""The simulator itself: its instructions are right, and it catches what a card would punish."""

import ctypes
import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import oracle
import pytest
import simulator
import test_attention
import test_four_bit
import test_int8
import torch
from conftest import serve_cpu_tensors_with
from oracle import E4M3, E4M3Z, E5M2, FP16, FP32, tensor
from samples import integers
from test_kernel_table import (
    COVERS,
    EPILOGUES,
    candidates,
    check_epilogue,
    kinds_by_kernel,
    linear_kernels,
    make_call,
)
from test_split_k import check_split_k_order

from build_support.libraries import CSRC
from build_support.targets import AMD_FAMILIES
from torch_fp8 import _C, cast, gemm, verification
from torch_fp8.devices import target_of
from torch_fp8.tuning.candidates import Candidates
from torch_fp8.tuning.problem import Problem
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
    serve_cpu_tensors_with(case["target"])  # The emulator's gfx11 adds exactly.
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

    for kernel in linear_kernels(CPU):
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


def fused_product():
    kernel = next(kernel for kernel in linear_kernels(CPU) if "64x64" in kernel.name)
    check_epilogue(CPU, kernel, ((E4M3Z, E4M3Z), COVERS["outer"]), *EPILOGUES[0])


def conforms(library):
    result = simulator.conform(library, "tiled_64x64")
    assert result.returncode == 0, result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("target", simulator.TARGETS)
def test_the_conformance_program_runs_every_kernel(target):
    serve_cpu_tensors_with(target)
    result = simulator.conform(simulator.library_of(target))
    assert result.returncode == 0, result.stdout + result.stderr
    ran = set(re.findall(r"^ok   (\S+) split_k=1", result.stdout, re.MULTILINE))
    assert ran == {kernel.name for kernel in target_of(CPU).kernels}


@pytest.mark.slow
def test_the_conformance_program_fails_if_no_kernel_ran():
    result = simulator.conform(simulator.library_of("gfx942"), "no such kernel")
    assert result.returncode == 1 and "no kernel ran" in result.stdout


SHAPE = "Scaling::row, TileShape<64, 64, 128, 2, 2>"
TILED = f"tiled<Math<MfmaFp8<16>, e4m3fn, e4m3fn>, {SHAPE}>"
NATIVE = f"tiled<Math<MfmaFp8<16>>, {SHAPE}>"


class Fault(NamedTuple):
    file: str
    old: str
    new: str
    check: Callable  # Takes the library, which also serves CPU tensors.
    symptom: str
    target: str = "gfx942"
    kernels: str = TILED  # The only ones in its table.


# Each fault compiles a library, so the others are exhaustive.
USUAL_FAULTS = ("read", "barrier")
FAULTS = {
    "read": Fault(
        "source/strided.h",
        "rows.offset(Base::own_row(pass))",
        "Base::own_row(pass)",
        lambda _: product(),
        "global read is out of bounds",
    ),
    "write": Fault(
        "tile/register_tile.h",
        "out_row(i) < tile.row_end &&",
        "out_row(i) <= tile.row_end &&",
        lambda _: product(),
        "global write is out of bounds",
    ),
    "barrier": Fault(
        "gemm/tiled.h",
        "kSlices - 1);\n      barrier();",
        "kSlices - 1);",
        lambda _: product(),
        "LDS race",
    ),
    "wait": Fault(
        "gemm/ping_pong.h",
        "<0>();\n      Arch::wait_for_copies();",
        "<0>();",
        lambda _: product(),
        "before the copy into it was waited for",
        "gfx950",
        "ping_pong<row, 256>",
    ),
    "refill": Fault(
        "gemm/pipelined.h",
        "j % kHalf == kHalf - 1",
        "j == kColumns - 1",
        lambda _: product(),
        "LDS",
        kernels="tiled<Math<MfmaFp8<16>, e4m3fn, e4m3fn>, row, Square>",
    ),
    "constant scale": Fault(
        "arch/cdna4.h",
        "std::integral_constant<int, 0>",
        "std::integral_constant<int, 127>",
        lambda _: product(),
        "not equal",
        "gfx950",
        "ping_pong<row, 256>",
    ),
    "clamp": Fault(
        "arch/amd.h",
        "__builtin_amdgcn_fmed3f(values[i], largest, -largest)",
        "values[i]",
        lambda _: overflow(),
        "not equal",
    ),
    "denormals": Fault(
        "arch/cdna.h",
        "",
        "",
        lambda _: smallest_e5m2(),
        "not equal",
        "gfx90a",
        f"tiled<Math<MfmaHalf<Cdna2, fp16>, e5m2, e5m2>, {SHAPE}>",
    ),
    "launch": Fault(
        "gemm/launcher.h",
        "if (auto error = launch<K>(arguments, tiles * splits, context)) return error;",
        "",
        conforms,
        r"FAIL tiled\S+ split_k=1 plain: \d+ wrong",
    ),
    "split order": Fault(
        "gemm/split_k.h",
        "of<kParts>(split, part)",
        "of<kParts>(arguments.splits - 1 - split, part)",
        lambda _: check_split_k_order(CPU),
        "does not add its splits in the fixed order",
        kernels=NATIVE,
    ),
    "addend": Fault(
        "tile/vector_tile.h",
        "value[i + j] += beta * packed[j];",
        "value[i + j] += beta * packed[j ^ 1];",
        lambda _: fused_product(),
        "are off",
        kernels=NATIVE,
    ),
    "activation": Fault(
        "epilogue/linear.h",
        "apply_activation<FastMath>(activation, tile);",
        "",
        lambda _: fused_product(),
        "are off",
        kernels=NATIVE,
    ),
    "nibbles": Fault(
        "source/four_bit.h",
        "value(codes), value(codes >> 4)",
        "value(codes >> 4), value(codes)",
        lambda _: test_four_bit.test_every_weight_is_rounded_once(CPU, "int4-zero-points", FP16),
        "not equal",
        kernels="tiled<FourBitMath<Half<fp16>>, row, CdnaHalfShapes::Small>",
    ),
    "integer sums": Fault(
        "epilogue/integer.h",
        "bits_of(x) + bits_of(y)",
        "bits_of(x) + uint32_t(float(bits_of(y)))",
        lambda _: test_int8.test_every_kernel_is_exact_beyond_fp32(CPU),
        "split_k=2",
        kernels="tiled_with<FromIntegers<LinearEpilogue>, Math<MfmaInt8<Cdna3>>, row, Medium>",
    ),
    "unused slots": Fault(
        "attention/sources.h",
        "slot.exists() && keys.range.has(key + i)",
        "slot.exists()",
        lambda _: test_attention.test_ragged_batches_never_read_the_other_slots(CPU, 17),
        "are off",
    ),
}
# Takes the place of attention's kernels where no fault is in them, to save compiling them.
NO_ATTENTION = """#include "core/library.h"
template <class, template <fp8::Type> class>
struct AttentionKernels {
  static void add_to(fp8::Device&) {}
};
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.exhaustive] * (name not in USUAL_FAULTS))
        for name in FAULTS
    ],
)
def test_a_planted_fault_is_caught(name, tmp_path):
    fault = FAULTS[name]
    serve_cpu_tensors_with(fault.target)
    fault.check(simulator.library_of(fault.target))

    shutil.copytree(CSRC / "hip", tmp_path / "hip")
    path, family = tmp_path / "hip" / fault.file, AMD_FAMILIES[fault.target]
    assert fault.old in path.read_text()
    path.write_text(path.read_text().replace(fault.old, fault.new))
    if not fault.file.startswith("attention"):
        (tmp_path / "hip/attention/launch.h").write_text(NO_ATTENTION)
    table = tmp_path / f"hip/targets/{family}.h"
    only = f"kKernels = {fault.kernels};"
    table.write_text(re.sub(r"kKernels =[^;]*;", only, table.read_text()))
    library = simulator.build(simulator.describe(fault.target, name.replace(" ", "_"), tmp_path))
    _C.use_cpu_library(library)
    with pytest.raises((RuntimeError, AssertionError), match=fault.symptom):
        fault.check(library)


def test_gfx90a_multiplies_fp16_by_the_smallest_e5m2():
    serve_cpu_tensors_with("gfx90a")
    oracle.assert_equal(
        gemm(tensor([[1025]], FP16, CPU), tensor([[2.0**-16]], E5M2, CPU)), [[1025 * 2.0**-16]]
    )


def test_gfx11_is_inexact_where_a_term_opposes_the_accumulator():
    serve_cpu_tensors_with("gfx1100", exact_wmma=False)
    a, b = integers((16, 256), E4M3, CPU), integers((16, 256), E4M3, CPU).t()
    expected, magnitudes = oracle.product(a, b)
    result = gemm(a, b, out_dtype=FP32)
    assert (result != expected).float().mean() > 0.5
    oracle.assert_within(result, expected, 2.0**-20 * magnitudes)
    a, b = (x.float().abs().to(E4M3) for x in (a, b))
    oracle.assert_equal(gemm(a, b, out_dtype=FP32), magnitudes)


def test_gfx11_flushes_subnormal_bf16():
    serve_cpu_tensors_with("gfx1100", exact_wmma=False)
    a, b = tensor([[2.0**-126], [2.0**-127]], oracle.BF16, CPU), tensor([[256]], E4M3, CPU)
    oracle.assert_equal(gemm(a, b, out_dtype=FP32), [[2.0**-118], [0]])


@pytest.mark.slow
def test_the_check_and_the_tuner_accept_gfx11s_kernels():
    serve_cpu_tensors_with("gfx1100", exact_wmma=False)
    chosen = [check for check in verification.checks(CPU) if "_16x" in check.name][:3]
    assert len(chosen) == 3 and [check.run() for check in chosen] == [None] * 3
    tuning = Candidates(Problem(5, 48, 512, scaling="block"), CPU)
    assert all(map(tuning.is_right, list(tuning.explanation.candidates)[::5]))
