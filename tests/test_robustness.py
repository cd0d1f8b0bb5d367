"""Threads, lack of memory, leaks, and the host's C++ under sanitizers."""

import shutil
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import oracle
import pytest
import torch
from oracle import E4M3
from processes import ROOT, output_of, python

import torch_fp8
from build_support import compilers, libraries, ninja
from torch_fp8.devices import target_of
from torch_fp8.tuning import database
from torch_fp8.tuning.operands import Operands
from torch_fp8.tuning.problem import Problem
from torch_fp8.tuning.steering import observe


def test_threads_and_streams_while_the_table_reloads(real_device, tuning_folder, tmp_path):
    problems = [Problem(m, 136, 1024, scaling=s) for m in (1, 70) for s in ("row", "block")]
    operands = [Operands.make(problem, real_device, "integers") for problem in problems]
    expected, target = [each.expected() for each in operands], target_of(real_device)
    choices = [list(observe(each.run)[0].candidates) for each in operands]
    if real_device.type == "cuda":
        torch.cuda.synchronize()

    def work(each, right):
        with torch.cuda.stream(torch.cuda.Stream()) if each.a.is_cuda else nullcontext():
            return all(torch.equal(each.run_poisoned(), right) for _ in range(300))

    with ThreadPoolExecutor() as pool, torch_fp8.record(tmp_path / "calls.json"):
        workers, reloads = (
            [pool.submit(work, *pair) for pair in zip(operands, expected, strict=True)],
            0,
        )
        while reloads < 3 or not all(worker.done() for worker in workers):
            entries = [
                database.Entry(problem, target.compute_units, configs[reloads % len(configs)], 1.0)
                for problem, configs in zip(problems, choices, strict=True)
            ]
            database.update(tuning_folder, target.name, entries)
            database.activate()
            reloads += 1
    assert all(worker.result() for worker in workers)


def test_running_out_of_memory_says_so_and_leaves_calls_working(real_device):
    one = torch.ones(1, 16, device=real_device).to(E4M3)
    huge = one.expand(1 << 24, 16)
    wide = torch.ones(1, device=real_device).expand(1 << 24, 1 << 24)
    error = torch.OutOfMemoryError if real_device.type == "cuda" else RuntimeError
    for call in (
        lambda: torch_fp8.gemm(huge, huge.t()),
        lambda: torch_fp8.gated_gemm(huge, huge.t()),
        lambda: torch_fp8.gemm_list([huge], [huge.t()]),
        lambda: torch_fp8.quantize(wide),
        lambda: torch_fp8.norm_quantize(wide, wide[0]),
    ):
        # These are the words that accelerate looks for.
        with pytest.raises(error, match=r" out of memory\."):
            call()
        oracle.assert_equal(torch_fp8.gemm(one, one.t()), [[16]])


@pytest.mark.slow
def test_a_million_calls_leak_nothing(real_device):
    script = f"""
import contextlib, pathlib, resource, torch, torch_fp8
x = torch.ones(2, 16, device="{real_device}")
a, scale = torch_fp8.quantize(x)
b, ends, ops = a.t(), torch.tensor([2], device=x.device), torch.ops.fp8
def resident(rounds):
    for _ in range(rounds):
        ops.gemm.default(a, b, scale, None, None, torch.float32, "relu")
        ops.grouped_gemm.default(a, b[None], ends)
        ops.gemm_list.default([a], [b], [scale], [None])
        ops.quantize.default(x, a.dtype, "1x128", False, 100.0)
        ops.cast.default(x, a.dtype, scale)
    for _ in range(rounds // 10):
        with contextlib.suppress(RuntimeError):
            ops.gemm.default(a, a, scale, None, None, torch.float32, "relu")
    # ru_maxrss would start at the parent's peak, which may be the larger.
    pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
    return pages * resource.getpagesize() + torch.cuda.memory_allocated()
with torch.inference_mode():
    before = resident(5_000)
    print(resident(200_000) - before)"""
    # The smallest allocation has 32 bytes, so a leak in any one operator would be 6 MB.
    assert int(output_of("-c", script, OMP_NUM_THREADS="1")) < 1 << 20


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_hosts_code_is_clean_under_asan_and_ubsan(tmp_path):
    sanitize = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    module = f"_C{sysconfig.get_config_var('EXT_SUFFIX')}"
    # The binding is slow to optimise, and little of a call's time is spent in it.
    wanted = [(libraries.binding(module), "-O0"), *((x, "-O1") for x in libraries.cpu_libraries())]
    checked = [
        replace(each, compile=[*each.compile, *sanitize, level], link=each.link + sanitize)
        for each, level in wanted
    ]
    binding, *kernels = ninja.build(checked, ROOT / "build" / "sanitized")

    package = tmp_path / "torch_fp8"
    shutil.copytree(Path(torch_fp8.__file__).parent, package, ignore=shutil.ignore_patterns("*.so"))
    shutil.copy(binding, package)
    for library in kernels:
        shutil.copy(library, package / "lib")
    runtimes = [
        subprocess.check_output([*compilers.host(), f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    names = ["properties", "errors", "arguments", "grouped", "gemm", "kernel_table", "vendor"]
    names += ["conv", "pool", "mxfp4"]
    script = f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
import pytest, torch_fp8
assert torch_fp8._C.__file__.startswith({str(tmp_path)!r})
sys.exit(pytest.main(["-qs", "-m", "not simulated and not slow and not gpu", *sys.argv[1:]]))"""
    result = python(
        "-c",
        script,
        *(f"tests/test_{name}.py" for name in names),
        LD_PRELOAD=" ".join(runtimes),
        ASAN_OPTIONS="detect_leaks=0:allocator_may_return_null=1",
        CUDA_VISIBLE_DEVICES="",
        HIP_VISIBLE_DEVICES="",
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
