"""Attention and the pools in the tuner, its files and the profiler."""

import json
import re

import optuna
import pytest
import torch
import transformers
from conftest import GPU, serve_cpu_tensors_with
from oracle import BF16, E4M3, assert_same_bits
from test_bench import run as bench
from test_tuner import run as tune
from test_workloads import LLAMA, listed

import torch_fp8
from torch_fp8 import attention_operators, window_operators
from torch_fp8.devices import target_of
from torch_fp8.tuning import attention, database, model_shapes, recording, search, session
from torch_fp8.tuning.attention import AttentionOperands
from torch_fp8.tuning.candidates import AttentionCandidates
from torch_fp8.tuning.canonical import canonical
from torch_fp8.tuning.operands import Operands
from torch_fp8.tuning.problem import ATTENTION, Config, Problem
from torch_fp8.tuning.steering import forced, observe, observe_one

CPU = torch.device("cpu")
DECODE = Problem(2, 256, 16, "bf16", heads=2, kv_heads=1, queries=1)
PAGED = DECODE._replace(a="fp16", out="fp32", scaling="tensor", page_size=24)
PREFILL = DECODE._replace(m=1, queries=20, causal=True)


@pytest.fixture(params=[pytest.param("gfx942", marks=pytest.mark.simulated), GPU])
def card(request):
    """A device that splits keys. Every family has the same launcher."""
    if request.param != "gpu":
        serve_cpu_tensors_with(request.param)
    return torch.device("cuda" if request.param == "gpu" else "cpu")


def split(count):
    return ATTENTION._replace(split_k=count)


def test_files_hold_the_heads_only_when_they_are_set():
    assert not {"heads", "causal"} & Problem(1, 2, 3).fields().keys()
    assert Problem(**PAGED.fields()).check() == PAGED
    assert str(PREFILL) == "1x256x16 bf16*e4m3fn->bf16 row heads=2/1 queries=20 causal"
    assert PREFILL.operations == 4 * 2 * 16 * sum(range(237, 257))
    assert DECODE.nbytes == 2 * (2 * 256 * 16 + 2 * 2 * 16 * 2)


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (DECODE._replace(k=24), "must be a multiple of 16 up to 256"),
        (DECODE._replace(n=2**30 + 1), "n, which counts the keys, is"),
        (DECODE._replace(kv_heads=3), "must be a multiple of kv_heads"),
        (DECODE._replace(queries=0), "queries is 0"),
        (DECODE._replace(page_size=12), "must be a multiple of 8"),
        (DECODE._replace(batch=2), "m counts its sequences"),
        (DECODE._replace(scaling="mx"), "attention's scaling is 'mx'"),
        (DECODE._replace(b="int8"), "the type of the keys is 'int8'"),
        (DECODE._replace(heads=0), "kv_heads describes attention, so it needs heads"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_problems_that_no_call_has_are_refused(problem, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        problem.check()


def test_a_growing_cache_is_recorded_in_bands(real_device, tmp_path):
    q = torch.ones(2, 2, 19, 16, dtype=BF16, device=real_device)
    k = torch.ones(2, 1, 300, 16, device=real_device).to(E4M3)
    with torch_fp8.record(path := tmp_path / "calls.json"):
        torch_fp8.attention(q, k, k, causal=True, window=100)
        for keys in (k[:, :, :count] for count in range(255, 260)):
            torch_fp8.attention(q[:, :, :1], keys, keys, causal=True)
    plain = DECODE._replace(scaling="tensor")
    prefill = plain._replace(n=128, queries=20, causal=True)
    assert recording.read(path) == {prefill: 1, plain: 2, plain._replace(n=512): 3}


@pytest.mark.parametrize("page_size", [0, 8, 24])
def test_the_tuner_runs_a_problem_as_calls_look_it_up(page_size):
    for keys, queries in [(1, 1), (5, 3), (64, 9), (65, 33), (1000, 127)]:
        named = DECODE._replace(n=keys, queries=queries, causal=True, page_size=page_size)
        stored = canonical(named)
        assert observe_one(AttentionOperands.for_tuning(stored, CPU).run).problem == stored
        assert canonical(stored) == stored
        if not page_size:
            assert observe_one(AttentionOperands.make(named, CPU).run).problem == stored


def test_a_wide_block_table_is_tuned_on_shorter_sequences(monkeypatch):
    monkeypatch.setattr(attention, "_MOST_TUNED_CACHE_BYTES", 6400)
    candidates = AttentionCandidates(wide := PAGED._replace(n=1 << 17), CPU)
    assert candidates.explanation.problem == wide and candidates.is_right(ATTENTION)
    assert AttentionOperands.for_tuning(wide, CPU).paging[2].tolist() == [100, 100]


@pytest.mark.parametrize("problem", [DECODE, PAGED, PREFILL], ids=str)
def test_every_split_is_right(card, problem):
    candidates = AttentionCandidates(problem, card)
    splits = {config.split_k for config in candidates.explanation.candidates}
    assert splits == ({1, 2, 3} if problem.page_size else {1, 2, 3, 4})
    assert all(map(candidates.is_right, map(split, splits)))


def test_the_check_notices_a_few_lost_keys_among_many():
    operands = AttentionOperands.make(DECODE._replace(m=1, n=1 << 16), CPU)
    error_of = operands.checker()
    tensors = (operands.q, operands.k, operands.v, None, operands.scale_k, operands.scale_v)
    short = torch_fp8.attention(*tensors, key_starts=torch.tensor([256]))
    assert error_of(operands.run_poisoned()) <= 1 < error_of(short)


def test_the_search_finds_the_fastest_split(card, monkeypatch):
    monkeypatch.setattr(AttentionCandidates, "sample_us", lambda _, c: 1 + abs(c.split_k - 3))
    candidates = AttentionCandidates(DECODE._replace(m=1), card)
    result = search.tune(candidates, optuna.create_study(), search.Budget())
    assert (result.config, result.time_us, result.before_us) == (split(3), 1, 3)


def test_calls_take_the_split_that_was_measured_for_as_many_sequences_or_a_few_more(
    card, tuning_folder
):
    target, problem = target_of(card), DECODE._replace(out="fp32")
    entries = [
        database.Entry(problem._replace(m=m), target.compute_units + other, split(count), 1.0)
        for m, count, other in [(3, 3, 0), (6, 50, 0), (1, 2, 1)]
    ]
    database.update(tuning_folder, target.name, entries)
    database.activate()
    calls = [AttentionOperands.make(problem._replace(m=m), card) for m in (1, 2, 3, 4, 7)]
    assert [(each.source, each.config.split_k) for each in (observe_one(x.run) for x in calls)] == [
        ("default", 1),
        ("nearest", 3),
        ("measured", 3),
        ("nearest", 4),
        ("default", 1),
    ]
    tuned = calls[1].run().clone()
    assert_same_bits(tuned, forced(split(3))(calls[1].run)())
    assert not torch.equal(tuned, forced(split(1))(calls[1].run)())
    with torch_fp8.batch_invariant():
        explanation = observe_one(calls[2].run)
        assert [explanation.config, *explanation.candidates] == [split(1)] * 2
        with pytest.raises(RuntimeError, match="allow from 1 to 1 parts"):
            forced(split(3))(calls[2].run)()


def test_no_split_needs_more_than_64_mib(card):
    q = torch.ones(256, dtype=BF16, device=card).expand(1, 1, 10_000, 256)
    k = q[:, :, :1].to(E4M3).expand(1, 1, 1 << 16, 256)
    (explanation,) = observe(lambda: torch_fp8.attention(q, k, k))
    assert max(config.split_k for config in explanation.candidates) == 2**26 // (10_000 * 258 * 4)


def test_a_gemm_passes_over_a_forced_split():
    with forced(split(3)):
        assert observe_one(Operands.make(Problem(2, 16, 16), CPU).run).source != "forced"


def test_attention_passes_over_a_forced_gemm():
    with forced(Config("another", 5)):
        assert observe_one(AttentionOperands.make(DECODE, CPU).run).source == "default"


@pytest.mark.slow
def test_a_recording_is_tuned_once(real_device, tuning_folder, tmp_path, capsys):
    operands = AttentionOperands.make(PAGED._replace(n=200), real_device)
    with torch_fp8.record(path := tmp_path / "calls.json"):
        operands.run()
    assert "attention split_k=" in tune(capsys, path, "--device", real_device)
    (entry,) = session.measured(target_of(real_device), tuning_folder)
    explanation = observe_one(operands.run)
    assert (entry.problem, explanation.source) == (PAGED, "measured")
    assert explanation.config == entry.config
    assert "1 of 1 problems are already" in tune(capsys, path, "--device", real_device)
    assert listed(capsys, path, "--scaling", "block", "--dtype", "int8") == [str(PAGED)]


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        listed(capsys, *arguments)
    return capsys.readouterr().err


def test_a_models_attention(tmp_path, capsys):
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 32}
    layers = {"num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"]}
    window = {"model_type": "qwen3", "sliding_window": 128, "use_sliding_window": True}
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | heads | layers | window))
    options = ["--model", tmp_path, "--tp", 4, "--batch-sizes", "3,4096"]
    found = listed(capsys, *options, "--keys", "600,1000", "--page-size", 16)
    layer = DECODE._replace(m=3, k=32, scaling="tensor", page_size=16)
    expected = {str(layer._replace(n=keys)) for keys in (128, 1024)}
    assert set(found) == expected | set(listed(capsys, *options))
    assert "at most 256" in refusal(capsys, *options[:-1], 512, "--keys", 64)


def test_each_layer_may_have_heads_of_its_own():
    sizes = {"head_dim": 32, "global_head_dim": 64, "sliding_window": 128}
    config = transformers.Gemma4TextConfig(num_hidden_layers=6, **sizes)
    found = model_shapes.decoding(config, DECODE, [1], [1024])
    assert {(p.n, p.k): layers for p, layers in found.items()} == {(128, 32): 5, (1024, 64): 1}


def test_a_tables_columns_take_the_place_of_attentions_options(tmp_path, capsys):
    path = tmp_path / "shapes.csv"
    header = "M,N,K,Heads,KV heads,queries,page_size,causal\n"
    path.write_text(f"{header}1,256,16,2,1,20,,TRUE\n2,256,16,8,,,24,no\n2,256,16,,1,,,\n")
    paged = DECODE._replace(heads=8, kv_heads=8, page_size=24)
    assert set(listed(capsys, path, "--heads", 2)) == set(map(str, (PREFILL, paged, DECODE)))
    for row, cause in [("1,8,16,0,,,,", "heads is 0"), ("1,8,16,,,,,top", "causal is 'top'")]:
        path.write_text(header + row)
        assert f"line 2: {cause}" in refusal(capsys, path, "--heads", 2)


@pytest.mark.parametrize(
    ("problem", "config", "vendor_us"),
    [(DECODE, Config("tiled"), None), (Problem(1, 2, 32), ATTENTION, None), (DECODE, ATTENTION, 1)],
)
def test_an_entry_whose_kernel_is_for_another_operator_is_refused(problem, config, vendor_us):
    entry = database.encode(database.Entry(problem, 1, config, 2.0, "", vendor_us))
    with pytest.raises(ValueError, match=r"does not run|has no vendor_us"):
        database.decode(entry)


def test_a_cache_that_cannot_fit_fails_before_any_tensor_is_filled():
    with pytest.raises(RuntimeError, match="allocate"):
        AttentionOperands.make(DECODE._replace(m=2**20, n=2**29), CPU, fill="never looked up")


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--kv-heads 2 --page-size 16 --scaling tensor --input-dtype fp16 --dtype e5m2",
        "--kv-heads 1 --queries 70 --causal --init uniform",
        "--queries 9 --causal --page-size 8 --out-dtype fp32",
    ],
)
def test_the_profiler_checks_and_times_attention(real_device, tmp_path, options):
    (result,) = bench(tmp_path, "3x70x32", "--heads", 4, "--device", real_device, *options.split())
    assert result["problem"]["heads"] == 4 and result["error"] <= 1 and result["time_us"] > 0
    assert list(result["peer_us"]) == ["bf16"]


@pytest.mark.parametrize("problem", [DECODE, PAGED, PREFILL, PREFILL._replace(n=20)], ids=str)
def test_the_peer_and_a_reference_in_pieces_compute_the_same(problem, monkeypatch):
    monkeypatch.setattr(attention, "_MOST_SCORES", 2 * 7 * problem.n)
    operands = AttentionOperands.make(problem._replace(a="bf16", out="bf16"), CPU)
    assert operands.checker()(operands.bf16_call()()) <= 1


@pytest.mark.parametrize(
    "arguments",
    [
        "2x16x9x8 --pool max --pool-size 3 --pool-stride 2 --pool-padding 1",
        "2x5x33 --pool avg --pool-size 3 --dtype e5m2",
        "1x16x4x6x5 --pool max",
        "1x16x6x5 --pool avg --out-dtype fp32 --print",
    ],
)
def test_the_profiler_checks_times_and_compares_pools(real_device, tmp_path, capsys, arguments):
    arguments = [*arguments.split(), "--device", real_device]
    (result,) = bench(tmp_path, *arguments)
    assert result["error"] <= 1 and list(result["peer_us"]) == ["bf16", "copy"]
    bench(tmp_path, *arguments, "--compare", tmp_path / "results.json", "--tolerance", 1e9)
    assert re.search("vs copy.*earlier, us", capsys.readouterr().out, re.DOTALL)


@pytest.mark.parametrize(
    ("module", "name", "arguments"),
    [
        (attention_operators, "attention", "1x40x16 --heads 2"),
        (window_operators, "max_pool", "1x4x8 --pool max"),
        (window_operators, "avg_pool", "1x4x8 --pool avg"),
    ],
    ids=["attention", "max_pool", "avg_pool"],
)
def test_one_wrong_element_fails_and_is_not_timed(tmp_path, monkeypatch, module, name, arguments):
    sound = getattr(module, name)

    def wrong(*tensors, **options):
        result = sound(*tensors, **options)
        result[0, 1, 0] = result[0, 1, 0].float() * 1.25
        return result

    monkeypatch.setattr(module, name, wrong)
    (result,) = bench(tmp_path, *arguments.split(), "--device", "cpu", status=1)
    assert result["time_us"] is None


@pytest.mark.parametrize(
    ("command", "arguments", "cause"),
    [
        (bench, "--heads 2", "--heads needs a shape"),
        (bench, "1x8x16 --causal", "causal describes attention"),
        (bench, "1x8x16 --heads 2 --stride-a 99", "takes no layout or stride"),
        (bench, "1x8x16 --heads 2 --split-k 2", "it allows split-K [1]"),
        (bench, "1x8x16 --pool-size 2", "need --pool"),
        (bench, "1x8 --pool max", "is not a pool's input"),
        (bench, "1x8x2 --pool max --pool-size 3", "does not hold its window"),
        (bench, "1x8x8 --pool max --pool-padding 2", "from 0 to 1"),
        (bench, "1x8x8 --pool max --out-dtype bf16", "cannot give bf16"),
        (bench, "1x8x8 --pool avg --dtype bf16", "a pool takes FP8"),
        (bench, "1x8x8 --pool avg --gated", "a pool takes only"),
        (bench, "1x8x8 --pool avg --split-k 2", "no kernels or splits"),
        (tune, "--model x --page-size 16", "so it needs --keys"),
        (tune, "--keys 64", "they need --model"),
        (tune, "--model x --heads 2", "pass --keys"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input(tmp_path, capsys, command, arguments, cause):
    with pytest.raises(SystemExit) as stop:
        command(tmp_path if command is bench else capsys, *arguments.split(), "--device", "cpu")
    assert stop.value.code == 2 and cause in capsys.readouterr().err
