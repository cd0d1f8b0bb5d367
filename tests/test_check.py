import functools
import inspect
import re
import struct
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from torch_fp8 import libraries, ops, verification
from torch_fp8.cli import check
from torch_fp8.devices import target_of
from torch_fp8.formats import FOUR_BIT_DTYPES
from torch_fp8.four_bit import bare_values
from torch_fp8.tuning import operands as operands_module
from torch_fp8.tuning.candidates import Candidates
from torch_fp8.tuning.operands import Operands
from torch_fp8.tuning.problem import Problem
from torch_fp8.verification import calls, kernels

CPU = torch.device("cpu")


def test_a_sound_device_passes(real_device, capsys):
    assert check.main(["--device", str(real_device), "--verbose"]) == 0
    printed = capsys.readouterr().out
    assert all(f"Running {kernel.name}\n" in printed for kernel in target_of(real_device).kernels)
    assert torch.__version__ in printed and printed.splitlines()[-1].startswith("Verdict: OK")


@pytest.mark.simulated
@pytest.mark.exhaustive
def test_it_reaches_every_kernel_of_an_amd_card(capsys):
    from conftest import serve_cpu_tensors_with

    serve_cpu_tensors_with("gfx1201")
    assert check.main(["--device", "cpu"]) == 0, capsys.readouterr().out


@functools.cache
def every_check():
    return dict(verification.checks(CPU))


@pytest.fixture
def kernel():
    """The name of one kernel's check. On a CPU every kernel has every feature."""
    every_check()
    return target_of(CPU).kernels[0].name


def fault(name):
    return every_check()[name]()


def spoil(monkeypatch, operator, change):
    """`change` takes the operator and its arguments by name."""
    sound = getattr(ops, operator)
    bind = inspect.signature(sound).bind
    monkeypatch.setattr(ops, operator, lambda *x, **y: change(sound, bind(*x, **y).arguments))


def only_check(monkeypatch, *names):
    chosen = [verification.Check(name, every_check()[name]) for name in names]
    monkeypatch.setattr(verification, "checks", lambda _: chosen)


def test_a_wrong_kernel_is_named(monkeypatch, capsys):
    only_check(monkeypatch, "replay", "quantize and cast, bf16 and e4m3fn")
    spoil(monkeypatch, "cast", lambda sound, x: sound(**x) * 2)
    assert check.main(["--device", "cpu"]) == 1
    printed = capsys.readouterr().out
    assert "FAILED quantize and cast, bf16 and e4m3fn" in printed
    assert "Verdict: FAILED, 1 of 2" in printed


@pytest.mark.parametrize(
    ("operator", "argument", "replacement", "word"),
    [
        ("gemm", "bias", None, "bias"),
        ("gemm", "activation", "none", "activation"),
        ("gemm", "activation", "relu", "wrong"),
        ("gemm", "addend", None, "addend"),
        ("gemm", "alpha", 1.0, "alpha"),
        ("gemm", "beta", 1.0, "beta"),
        ("gemm", "scale_out", None, "scale_out"),
        ("gemm_list", "scale_b", None, "list=2"),
        ("grouped_gemm", "bias", None, "groups=3"),
        ("grouped_gemm", "activation", "none", "groups=3"),
        ("gated_gemm", "bias", None, "gated"),
        ("gated_gemm", "activation", "none", "gated"),
        ("gated_gemm", "activation", "relu", "activation=gelu"),
        ("gated_gemm", "out_scaling", None, "out_scaling"),
    ],
)
def test_a_kernel_that_ignores_an_argument_is_named(
    monkeypatch, kernel, operator, argument, replacement, word
):
    spoil(monkeypatch, operator, lambda sound, x: sound(**x | {argument: replacement}))
    assert word in fault(kernel)


RARE_CALLS = {
    "activation=gelu_tanh": lambda x: x.get("activation") == "gelu_tanh",
    "->e5m2fnuz": lambda x: x["out"].dtype == torch.float8_e5m2fnuz,
    " tensor": lambda x: x["scale_b"] is not None and x["scale_b"].numel() == 1,
    " fine": lambda x: x["scale_b"] is not None and x["scale_b"].shape == (3, 136),
    "batch=2": lambda x: x["a"].dim() == 3,
    "e5m2*e4m3fnuz": lambda x: (
        (x["a"].dtype, x["b"].dtype) == (torch.float8_e5m2, torch.float8_e4m3fnuz)
    ),
    "int8*bf16": lambda x: (x["a"].dtype, x["b"].dtype) == (torch.int8, torch.bfloat16),
}


@pytest.mark.parametrize("word", RARE_CALLS)
def test_one_wrong_element_of_one_kind_of_call_is_found(monkeypatch, kernel, word):
    def faulty(sound, x):
        out = sound(**x)
        if RARE_CALLS[word](x):
            out[..., -1, -1] = (out[..., -1, -1].float().abs() * 2 + 1).to(out.dtype)
        return out

    spoil(monkeypatch, "gemm", faulty)
    assert word in fault(kernel)


def test_the_two_gelus_are_told_apart(monkeypatch, kernel):
    spoil(
        monkeypatch,
        "gemm",
        lambda sound, x: sound(**x | {"activation": x.get("activation", "none").partition("_")[0]}),
    )
    assert "gelu_tanh" in fault(kernel)


def test_rows_past_the_last_group_must_be_written(monkeypatch, kernel):
    def faulty(sound, x):
        end = int(x["offsets"][-1])
        x["out"][:end] = sound(**x | {"out": x["out"].clone()})[:end]
        return x["out"]

    spoil(monkeypatch, "grouped_gemm", faulty)
    assert "groups=3" in fault(kernel) and "groups=3" in fault("replay")


@pytest.mark.parametrize("name", calls.LAYOUTS)
def test_each_layout_differs_from_the_usual_one(monkeypatch, kernel, name):
    def is_usual(x):
        dense = all(each.is_contiguous() for each in (x["a"], x["b"].mT, x["out"]))
        return dense and x["b"].dim() == 3 and x["scale_a"].dtype != torch.bfloat16

    spoil(monkeypatch, "gemm", lambda sound, x: sound(**x) if is_usual(x) else x["out"])
    assert "wrong" in fault(f"gemm with {name}")


@pytest.mark.parametrize(
    ("operator", "change", "name"),
    [
        ("gemm_list", {"scale_a": None}, "gemm_list of several sizes"),
        ("cast", {"seed": None}, "seeds, e5m2"),
        ("cast", {"seed": torch.tensor(1)}, "seeds, e5m2"),
        ("quantize", {"seed": None}, "seeds, e4m3fn"),
        ("quantize", {"pow2": False}, "quantize and cast, fp32 and e5m2"),
        ("cast", {"saturate": False}, "special values, e4m3fnuz"),
        ("cast", {"saturate": True}, "special values, e5m2"),
        ("norm_quantize", {"eps": 0.1}, "norm_quantize, fp16 to e4m3fn"),
        ("norm_quantize", {"bias": None}, "norm_quantize, bf16 to e4m3fn"),
        ("norm_quantize", {"norm": "rms"}, "norm_quantize, fp32 to e5m2fnuz"),
    ],
)
def test_another_operator_that_ignores_an_argument_is_named(
    monkeypatch, kernel, operator, change, name
):
    spoil(monkeypatch, operator, lambda sound, x: sound(**x | change))
    assert fault(name)


def test_a_wrong_vendor_is_named(monkeypatch):
    assert calls.check_vendor("tensor", CPU) is None
    spoil(monkeypatch, "gemm", lambda sound, x: sound(**x).add_(1))
    assert "wrong" in calls.check_vendor("tensor", CPU)


def test_it_fails_when_nothing_ran(monkeypatch, kernel, capsys):
    sound = kernels.observe
    monkeypatch.setattr(kernels, "observe", lambda f: [replace(sound(f)[0], candidates={})])
    assert fault(kernel).startswith("no configuration ran")
    assert next(verification.checks(CPU)).run() == "it takes no problem"

    empty = replace(target_of(CPU), kernels=())
    monkeypatch.setattr(verification, "target_of", lambda _: empty)
    assert check.main(["--device", "cpu"]) == 1
    assert "Verdict: FAILED, this build has no kernels" in capsys.readouterr().out
    only_check(monkeypatch)
    assert check.main(["--device", "cpu"]) == 1
    assert "Verdict: FAILED, no check ran" in capsys.readouterr().out


def as_on_gfx11(sound, x):
    """Any negative operand makes the result a little smaller, as gfx11's WMMA may."""
    if all((bare_values(x[name]).float() >= 0).all() for name in "ab"):
        return sound(**x)
    return sound(**x | {"alpha": x.get("alpha", 1) * (1 - 2.0**-20)})


def pretend_to_be_gfx11(monkeypatch):
    monkeypatch.setattr(operands_module, "target_of", lambda _: SimpleNamespace(name="gfx1151"))


def test_gfx11_passes_only_with_its_own_data(monkeypatch, kernel):
    spoil(monkeypatch, "gemm", as_on_gfx11)
    assert "wrong" in fault(kernel)
    pretend_to_be_gfx11(monkeypatch)
    assert fault(kernel) is None


def test_on_gfx11_a_lost_sign_is_still_found(monkeypatch, kernel):
    pretend_to_be_gfx11(monkeypatch)

    def unsigned(x):
        return x if x.dtype in FOUR_BIT_DTYPES else x.float().abs().to(x.dtype)

    spoil(monkeypatch, "gemm", lambda sound, x: sound(**x | {n: unsigned(x[n]) for n in "ab"}))
    assert "on random data" in fault(kernel)


@pytest.mark.parametrize("k", [16, 4096, 28672])
@pytest.mark.parametrize("scaling", ["row", "block"])
def test_on_gfx11_the_tuner_finds_one_term_missing_from_one_element(monkeypatch, k, scaling):
    pretend_to_be_gfx11(monkeypatch)
    problem = Problem(3, 8, k, scaling=scaling)
    exact = Operands.exact(problem, CPU)
    assert not any(each.float().signbit().any() for each in (exact.a, exact.b))
    candidates = Candidates(problem, CPU)
    config = candidates.explanation.config
    assert candidates.is_right(config)

    def without_a_term(sound, x):
        out, a = sound(**x), x["a"].clone()
        a[-1, (a[-1].float() * x["b"][:, -1].float()).argmax()] = 0
        out[-1, -1] = sound(a, x["b"], x["scale_a"], x["scale_b"])[-1, -1]
        return out

    spoil(monkeypatch, "gemm", without_a_term)
    assert not candidates.is_right(config)


def test_a_gpu_without_code_is_pointed_out(monkeypatch, tmp_path, capsys):
    name = b"hipv4-amdgcn-amd-amdhsa--gfx1100"
    bundle = b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<4Q", 1, 0, 8, len(name)) + name
    (tmp_path / "library").write_bytes(bundle)
    cards = [SimpleNamespace(gcnArchName=each) for each in ("gfx1100", "gfx90c:xnack-")]
    monkeypatch.setattr(libraries, "gpu_library", tmp_path / "library")
    monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setattr(torch.cuda, "device_count", cards.__len__)
    monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
    check._print_bystanders()
    assert re.search("no code for gfx90c, .*HIP_VISIBLE_DEVICES", capsys.readouterr().out)
    cards.pop()
    check._print_bystanders()
    assert capsys.readouterr().out == ""


def test_a_kernel_that_needs_whole_blocks_along_n_is_reached(monkeypatch, kernel):
    sound = kernels.observe

    def refusing(action):
        return [replace(x, candidates={}) if x.problem.n % 128 else x for x in sound(action)]

    monkeypatch.setattr(kernels, "observe", refusing)
    assert fault(kernel) is None
