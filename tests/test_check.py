from dataclasses import replace

import pytest
import torch

from torch_fp8 import ops, reference, verification
from torch_fp8.cli import check
from torch_fp8.devices import target_of


def test_a_sound_device_passes(real_device, capsys):
    assert check.main(["--device", str(real_device), "--verbose"]) == 0
    printed = capsys.readouterr().out
    assert all(f"Running {kernel.name}\n" in printed for kernel in target_of(real_device).kernels)
    assert torch.__version__ in printed and printed.splitlines()[-1].startswith("Verdict: OK")


@pytest.mark.simulated
def test_it_reaches_every_kernel_of_an_amd_card(capsys):
    from conftest import serve_cpu_tensors_with

    serve_cpu_tensors_with("gfx1201")
    assert check.main(["--device", "cpu"]) == 0, capsys.readouterr().out


def test_a_wrong_kernel_is_named(monkeypatch, capsys):
    monkeypatch.setattr(ops, "cast", lambda *arguments: reference.cast(*arguments) * 2)
    assert check.main(["--device", "cpu"]) == 1
    printed = capsys.readouterr().out
    assert (
        "FAILED quantize and cast, bf16 and e4m3fn" in printed
        and "Verdict: FAILED, 12 of" in printed
    )


def faults():
    results = [(name, run()) for name, run in verification.checks(torch.device("cpu"))]
    return {name: fault for name, fault in results if fault}


def kernel_names():
    return {kernel.name for kernel in target_of("cpu").kernels}


@pytest.mark.parametrize(
    ("operator", "argument", "replacement"),
    [
        ("gemm", "bias", None),
        ("gemm", "activation", "none"),
        ("gemm", "addend", None),
        ("gemm", "alpha", 1.0),
        ("gemm", "scale_out", None),
        ("gated_gemm", "bias", None),
        ("gated_gemm", "activation", "none"),
        ("gated_gemm", "out_scaling", None),
    ],
)
def test_a_kernel_that_ignores_part_of_its_epilogue_is_named(
    monkeypatch, operator, argument, replacement
):
    sound = getattr(ops, operator)
    monkeypatch.setattr(
        ops, operator, lambda *operands, **rest: sound(*operands, **rest | {argument: replacement})
    )
    found = faults()
    assert set(found) == kernel_names()
    assert all(argument in fault or "gated" in fault for fault in found.values())


def test_a_kernel_that_never_ran_fails(monkeypatch):
    sound = verification.observe

    def without_ragged_or_large_problems(action):
        return [x if x.problem.m == 2 else replace(x, candidates={}) for x in sound(action)]

    monkeypatch.setattr(verification, "observe", without_ragged_or_large_problems)
    found = faults()
    assert set(found) == kernel_names()
    assert all(fault.startswith("no configuration ran") for fault in found.values())


@pytest.mark.parametrize(("index", "replacement"), [(2, 0.1), (6, None), (7, "rms")])
def test_a_wrong_norm_is_named(monkeypatch, index, replacement):
    def faulty(*arguments):
        return reference.norm_quantize(*arguments[:index], replacement, *arguments[index + 1 :])

    monkeypatch.setattr(ops, "norm_quantize", faulty)
    assert set(faults()) == {f"norm_quantize, {wide}" for wide in ("fp16", "bf16", "fp32")}
