"""What hipcc made of the kernels, and loading them against the HIP runtime, with no card."""

import functools
import re
import subprocess

import pytest
import torch
from processes import ROOT, output_of

from build_support.targets import AMD_FAMILIES
from torch_fp8 import devices, libraries
from torch_fp8.cli import kernels, tune
from torch_fp8.machine_code import disassembly
from torch_fp8.machine_code.flow import Flow
from torch_fp8.tuning import database

BUILT = [target for target in libraries.gpu_targets() if target.startswith("gfx")]
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not BUILT, reason="no AMD GPU target was built")]

# For each family, parts of kernel names, and the instruction that the first match must use.
INSTRUCTIONS = {
    "gfx908": {
        "int8": "v_mfma_i32_16x16x16i8",
        "bf16": "v_mfma_f32_16x16x8bf16",
        "": "v_mfma_f32_16x16x16f16",
    },
    "gfx90a": {
        "int8": "v_mfma_i32_16x16x16i8",
        "_fma_": "v_fma_mix_f32|v_pk_fma_f32",
        "bf16": "v_mfma_f32_16x16x16bf16_1k",
        "": "v_mfma_f32_16x16x16f16",
    },
    "gfx942": {
        "int8": "v_mfma_i32_16x16x32_i8",
        "bf16": "v_mfma_f32_16x16x16_bf16",
        "fp16": "v_mfma_f32_16x16x16_f16",
        "mfma32": "v_mfma_f32_32x32x16_fp8_fp8",
        "e5m2fnuz_e5m2": "v_mfma_f32_16x16x32_bf8_bf8",
        "e5m2fnuz_e4m3": "v_mfma_f32_16x16x32_fp8_bf8",
        "e5m2": "v_mfma_f32_16x16x32_bf8_fp8",
        "": "v_mfma_f32_16x16x32_fp8_fp8",
    },
    "gfx950": {
        "int8": "v_mfma_i32_16x16x64_i8",
        "bf16": "v_mfma_f32_16x16x32_bf16",
        "fp16": "v_mfma_f32_16x16x32_f16",
        "e2m1": "v_mfma_scale_f32_16x16x128_f8f6f4",
        "_mx": "v_mfma_scale_f32_16x16x128_f8f6f4",
        "mfma32": "v_mfma_f32_32x32x64_f8f6f4",
        "": "v_mfma_f32_16x16x128_f8f6f4",
    },
    "gfx10": {"int8": "v_dot4c?_i32_i8", "": "v_fma(_mix|c)?_f32"},
    "gfx11": {
        "int8": "v_wmma_i32_16x16x16_iu8",
        "bf16": "v_wmma_f32_16x16x16_bf16",
        "": "v_wmma_f32_16x16x16_f16",
    },
    "gfx12": {
        "int8": "v_wmma_i32_16x16x16_iu8",
        "bf16": "v_wmma_f32_16x16x16_bf16",
        "fp16": "v_wmma_f32_16x16x16_f16",
        "e5m2_e5m2": "v_wmma_f32_16x16x16_bf8_bf8",
        "e5m2_e4m3": "v_wmma_f32_16x16x16_fp8_bf8",
        "e5m2": "v_wmma_f32_16x16x16_bf8_fp8",
        "": "v_wmma_f32_16x16x16_fp8_fp8",
    },
}


@functools.cache
def compiled(target):
    return disassembly.read(libraries.path_of("amd"), devices.absent_amd_target(target))


def uses(instructions, pattern):
    return any(re.match(pattern, name) for name in instructions)


@pytest.mark.parametrize("target", BUILT)
def test_the_disassembly(target):
    expected = next(table for family, table in INSTRUCTIONS.items() if target.startswith(family))
    for name in (kernel.name for kernel in devices.absent_amd_target(target).kernels):
        loop = compiled(target)[name].main_loop
        assert uses(loop, next(value for key, value in expected.items() if key in name)), name
        assert uses(loop, r"(global|buffer)_load_(dwordx4|b128)") and not uses(
            loop, "flat_|v_dot2"
        ), name
    assert {name for name, kernel in compiled(target).items() if kernel.scratch_bytes} == set()

    converts = target in ("gfx942", "gfx950") or target.startswith("gfx12")
    casts = {
        name
        for kind, kernel in compiled(target).items()
        if "Kernel<" in kind
        for name in kernel.instructions
    }
    for instruction in ("pk_fp8_f32", "pk_bf8_f32", "sr_fp8_f32", "sr_bf8_f32", "pk_f32_fp8"):
        assert uses(casts, f"v_cvt_{instruction}") == converts

    shipped = database.read(database.SHIPPED / f"{target}.json")
    assert {entry.config.kernel for entry in shipped} <= compiled(target).keys()


@pytest.mark.parametrize("target", BUILT)
def test_waves_wait_for_lds_before_every_barrier(target):
    """The simulator cannot see a wait that the compiler dropped."""
    early = [name for name, code in compiled(target).items() if Flow(code.program).early_barriers()]
    assert early == []


@pytest.mark.parametrize("target", [target for target in BUILT if target == "gfx950"])
def test_fp4_operands_have_their_format_and_scales_in_vector_registers(target):
    """The card reads a scale from other bits of a scalar register or a constant."""
    names = [name for name in compiled(target) if "e2m1" in name]
    assert names
    for name in names:
        formats = "cbsz:4 blgp:4" if "e2m1_e2m1" in name else "cbsz:4"
        found = [each.operands for each in compiled(target)[name].program if "mfma" in each.name]
        ending = rf", v\d+, v\d+ op_sel_hi:\[0,0,0\] {formats}$"
        assert found and all(re.search(ending, each) for each in found), name


def test_the_library_uses_the_runtime_that_is_already_loaded():
    """The script stands in for a ROCm torch, which loads its runtime without exporting it."""
    script = f"""
import ctypes, os, re, pathlib
from torch_fp8 import _C, libraries
library = str(libraries.path_of("amd"))
ctypes.CDLL(runtime := str(libraries.rocm_root() / "lib/libamdhip64.so"))
libraries.share_hip_runtime(runtime)
ctypes.CDLL(library, mode=os.RTLD_NOW)
print(_C.describe_target(library, "{BUILT[0]}:sramecc+:xnack-")["target"])
print(len(set(re.findall(r"/\\S*libamdhip64\\S*", pathlib.Path("/proc/self/maps").read_text()))))
for target in {{"gfx1101", "gfx1150", "gfx803"}} - set(libraries.gpu_targets()):
    try:
        _C.describe_target(library, target)
    except RuntimeError as error:
        print(error)
"""
    target, copies, *errors = output_of(
        "-c", script, LD_LIBRARY_PATH=str(libraries.rocm_root() / "lib")
    ).splitlines()
    assert (target, copies) == (BUILT[0], "1")
    for error in errors:
        assert re.search(
            r"gfx803: it is not one of the supported|TORCH_FP8_ARCHS=gfx11\d+ pip install", error
        )
    assert b"libamdhip64" not in libraries.path_of("amd").read_bytes()


def test_the_report(capsys):
    assert kernels.main([BUILT[0]]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 1 + len(
        devices.absent_amd_target(BUILT[0]).kernels
    )


def test_estimates_carry_no_time(tuning_folder):
    assert tune.main(["1x4096x4096", "4096x4096x4096", "--estimate", BUILT[0]]) == 0
    small, large = database.read(tuning_folder / f"{BUILT[0]}.json")
    assert small.time_us is None and large.time_us is None
    assert re.fullmatch(r"torch_fp8 \d\S+, .*clang [\d.]+, no ROCm runtime used", small.versions)
    tiles = {kernel.name: kernel.tile for kernel in devices.absent_amd_target(BUILT[0]).kernels}
    assert tiles[small.config.kernel][0] <= 32 and tiles[large.config.kernel][0] >= 64


def test_estimates_are_stored_as_calls_look_them_up(tuning_folder):
    assert tune.main(["16x256x256", "--dtype", "bf16", "--estimate", BUILT[0]]) == 0
    (entry,) = database.read(tuning_folder / f"{BUILT[0]}.json")
    assert entry.problem.scaling == "tensor"


def test_the_conformance_program_passes_only_on_a_card():
    """test_simulator.py runs its checks."""
    subprocess.run([ROOT / "scripts/conformance"], check=True)
    result = subprocess.run(
        [ROOT / "build/conformance", libraries.path_of("amd")], capture_output=True, text=True
    )
    if torch.version.hip and torch.cuda.is_available():
        assert result.returncode == 0, result.stdout + result.stderr
    else:
        assert result.returncode == 2 and "no ROCm-capable device" in result.stderr


@pytest.mark.parametrize("target", BUILT)
def test_a_target_has_code_for_its_own_family_alone(target):
    own = {kernel.name for kernel in devices.absent_amd_target(target).kernels}
    others = [name for name in compiled(target) if name not in own]
    assert others and all(f"<{AMD_FAMILIES[target].title()}" in name for name in others)
