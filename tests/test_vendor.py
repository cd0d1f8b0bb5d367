"""The route to the vendor's library. On the CPU, PyTorch's own _scaled_mm stands in for it."""

import time

import oracle
import pytest
import torch
from processes import python

import torch_fp8
from torch_fp8.devices import target_of
from torch_fp8.tuning import database, vendor
from torch_fp8.tuning.candidates import Candidates
from torch_fp8.tuning.operands import Operands
from torch_fp8.tuning.problem import VENDOR, Problem
from torch_fp8.tuning.steering import forced, observe


def operands_on(device, m=32, scaling="tensor"):
    native = target_of(device).native_type
    return Operands.make(Problem(m, 256, 512, native, native, scaling=scaling), device, "integers")


def store(folder, operands, vendor_us):
    target, config = target_of(operands.a.device), observe(operands.run)[0].config
    entry = database.Entry(operands.problem, target.compute_units, config, 10.0, "", vendor_us)
    database.update(folder, target.name, [entry])
    database.activate()


def uses_vendor(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return any(event.name == "aten::_scaled_mm" for event in profile.events())


def test_dispatch_goes_there_only_where_it_won(real_device, tuning_folder):
    operands = operands_on(real_device)
    store(tuning_folder, operands, 9.9)
    assert not uses_vendor(operands.run)
    store(tuning_folder, operands, 5.0)
    assert uses_vendor(operands.run) and observe(operands.run)[0].kernel == "vendor"
    oracle.assert_same_bits(operands.run_poisoned(), operands.expected())
    assert not uses_vendor(operands_on(real_device, m=31).run)

    arguments = (operands.a, operands.b, operands.scale_a, operands.scale_b)
    assert not uses_vendor(lambda: torch_fp8.gemm(*arguments, activation="relu"))
    with torch_fp8.override_scaled_mm():
        assert not uses_vendor(operands.run)
        oracle.assert_same_bits(
            torch._scaled_mm(*arguments, out_dtype=torch.bfloat16), operands.out
        )
    assert uses_vendor(operands.run)


def test_batches_a_bias_and_scales_of_other_types(real_device):
    operands = operands_on(real_device)
    a, bias = operands.a.unflatten(0, (2, 16)), torch.arange(256, device=real_device).bfloat16()
    arguments = (a, operands.b, None, operands.scale_b.half(), bias)
    with forced(VENDOR):
        result = torch_fp8.gemm(*arguments)
    oracle.assert_same_bits(result, torch_fp8.gemm(*arguments))


@pytest.mark.parametrize("scaling", ["row", "block"])
def test_finer_scales(gpu, scaling):
    operands = operands_on(gpu, scaling=scaling)
    oracle.assert_same_bits(forced(VENDOR)(operands.run_poisoned)(), operands.expected())


def test_its_first_call_is_never_in_a_capture(gpu, tuning_folder):
    operands = operands_on(gpu, m=48)
    store(tuning_folder, operands, 5.0)
    stream, graphs = torch.cuda.Stream(), []

    def capture():
        graphs.insert(0, torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[0], stream=stream):
            operands.run()

    assert not uses_vendor(capture)
    with torch.cuda.stream(stream):
        operands.run()
    assert uses_vendor(capture)
    operands.out.zero_()
    graphs[0].replay()
    oracle.assert_same_bits(operands.out, operands.expected())


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["vendor", "native"])
def test_the_variable_forces_a_route(tuning_folder, backend):
    store(tuning_folder, operands_on(torch.device("cpu")), 5.0 if backend == "native" else 50.0)
    script = """
import torch, torch_fp8
for k in (512, 17, 19):
    a, b = (torch.ones(rows, k).to(torch.float8_e4m3fn) for rows in (32, 256))
    print(torch_fp8.explain(a, b.t()).kernel == "vendor", int(torch_fp8.gemm(a, b.t())[0, 0]))"""
    result = python("-c", script, TORCH_FP8_BACKEND=backend)
    assert result.stdout.splitlines() == [f"{backend == 'vendor'} 512", "False 17", "False 19"]
    assert result.stderr.count("does not take") == (backend == "vendor")


@pytest.mark.parametrize("types", [("e4m3fn", "e4m3fnuz"), ("e5m2fnuz", "e4m3fn")])
def test_mixed_encodings_never_go_there(real_device, types):
    """With TunableOp on, torch would write nothing for them."""
    operands = Operands.make(Problem(32, 256, 512, *types, scaling="tensor"), real_device)

    def refused():
        with pytest.raises(RuntimeError, match="does not take"), forced(VENDOR):
            operands.run()
        assert not vendor.takes(operands)

    assert not uses_vendor(refused)


def test_the_tuner_spends_no_time_on_a_slow_cpu_fallback(monkeypatch):
    sizes = set()

    def slow_call(operands):
        sizes.add(operands.problem[:3])
        return lambda: time.sleep(0.5)

    monkeypatch.setattr(vendor, "fp8_call", slow_call)
    candidates = Candidates(Problem(32, 256, 512, scaling="tensor"), torch.device("cpu"))
    assert not candidates.admit_vendor() and not candidates.rejected
    assert sizes == {(4, 64, 256)}
