"""Gated problems in the tuner, its files and the profiler."""

import json
import re

import pytest
import torch
from test_bench import run as bench
from test_tuner import run as tune
from test_workloads import LLAMA, listed

import torch_fp8
from torch_fp8 import ops
from torch_fp8.devices import target_of
from torch_fp8.tuning import database, recording, vendor
from torch_fp8.tuning.candidates import Candidates
from torch_fp8.tuning.operands import Operands
from torch_fp8.tuning.problem import Problem
from torch_fp8.tuning.steering import observe

CPU = torch.device("cpu")
WIDE = Problem(5, 400, 144, gated=True)
QUANTISED = WIDE._replace(out="e4m3fn", out_scaling="1x128")
PROBLEMS = [WIDE, QUANTISED, QUANTISED._replace(scaling="mx", out_scaling="mx", batch=2)]


def test_files_hold_the_gate_only_when_it_is_set():
    plain = Problem(5, 400, 144).fields()
    assert list(plain)[-1] == "groups"
    assert WIDE.fields() == plain | {"gated": True}
    assert Problem(**QUANTISED.fields()).check() == QUANTISED
    assert str(QUANTISED) == "5x400x144 e4m3fn*e4m3fn->e4m3fn row gated out_scaling=1x128"
    assert WIDE.nbytes == 5 * 144 + 400 * 144 + 5 * 200 * 2


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (WIDE._replace(n=401), "n is 401, but it must be even in a gated problem"),
        (WIDE._replace(listed=True), "a gated problem cannot be a list"),
        (QUANTISED._replace(gated=False), "but this one is not gated"),
        (QUANTISED._replace(out="bf16"), "with an FP8 output, but this one gives bf16"),
        (QUANTISED._replace(out_scaling="row"), "must be one of none, 1x128, mx"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_problems_that_no_call_has_are_refused(problem, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        problem.check()


def test_calls_are_recorded_as_the_problems_that_made_them(real_device, tmp_path):
    with torch_fp8.record(path := tmp_path / "calls.json"):
        for problem in PROBLEMS:
            Operands.make(problem, real_device).run()
    assert recording.read(path) == dict.fromkeys(PROBLEMS, 1)


@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_candidates_are_checked_with_relu_and_timed_with_silu(real_device, problem, monkeypatch):
    candidates = Candidates(problem, real_device)
    config, sound, activations = candidates.explanation.config, ops.gated_gemm, []

    def watched(*operands, activation="silu", **rest):
        activations.append(activation)
        return sound(*operands, activation=activation, **rest)

    monkeypatch.setattr(ops, "gated_gemm", watched)
    assert candidates.admit(config) and candidates.sample_us(config) > 0
    assert activations[0] == "relu" and set(activations[1:]) == {"silu"}
    assert not candidates.admit_vendor()

    def faulty(*operands, **rest):
        results = sound(*operands, **rest)
        last = results[1] if isinstance(results, tuple) else results
        last.view(torch.uint8).view(-1)[-1] ^= 1
        return results

    monkeypatch.setattr(ops, "gated_gemm", faulty)
    assert not candidates.is_right(config)


@pytest.mark.slow
def test_dispatch_uses_what_was_tuned(real_device, tuning_folder, capsys):
    options = ["--gated", "--out-scaling", "mx", "--trials", 3, "--device", real_device]
    tune(capsys, "3x96x256", *options)
    (entry,) = database.read(tuning_folder / f"{target_of(real_device).name}.json")
    assert (entry.problem.gated, entry.problem.out_scaling, entry.vendor_us) == (True, "mx", None)
    (gated,) = observe(Operands.make(entry.problem, real_device).run)
    assert (gated.source, gated.config) == ("measured", entry.config)
    plain = entry.problem._replace(gated=False, out_scaling="none")
    assert observe(Operands.make(plain, real_device).run)[0].source != "measured"


def test_a_models_gated_problems_are_its_joined_gate_and_up_layers(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    options = ["--batch-sizes", 5, "--gated", "--out-scaling", "1x128"]
    n, k = 2 * LLAMA["intermediate_size"], LLAMA["hidden_size"]
    expected = QUANTISED._replace(n=n, k=k)
    assert listed(capsys, "--model", tmp_path, *options) == [str(expected)]


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--out-dtype e4m3fn --layout-b row",
        "--out-scaling 1x128 --scaling block",
        "--out-scaling mx --out-dtype e5m2 --batch 2 --input-dtype bf16",
    ],
)
def test_the_profiler_checks_and_times_them(real_device, tmp_path, options):
    (result,) = bench(tmp_path, "32x400x272", "--gated", "--device", real_device, *options.split())
    assert result["problem"]["gated"] and result["error"] <= 1 and result["time_us"] > 0
    assert list(result["peer_us"]) == ["bf16"]


@pytest.mark.parametrize("options", [[], ["--out-scaling", "mx"]], ids=str)
def test_the_profiler_notices_a_wrong_activation(tmp_path, monkeypatch, options):
    sound = ops.gated_gemm
    monkeypatch.setattr(ops, "gated_gemm", lambda *x, **rest: sound(*x, **rest, activation="relu"))
    (result,) = bench(tmp_path, "8x64x16", "--gated", "--device", "cpu", *options, status=1)
    assert result["time_us"] is None


def test_the_bf16_peer_gates_too():
    operands = Operands.make(WIDE, CPU, "ones")
    expected = torch.full((5, 200), 144.0 * 144, dtype=torch.bfloat16)
    assert torch.equal(vendor.bf16_call(operands)(), expected)
