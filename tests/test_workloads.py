"""Where the tuner's problems come from: lists, models and recordings."""

import json
import shutil
import signal
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from processes import output_of, python
from test_tuner import run

import torch_fp8
from torch_fp8 import nn
from torch_fp8.cli import tune
from torch_fp8.tuning import recording, steering, workloads
from torch_fp8.tuning.attention import AttentionOperands
from torch_fp8.tuning.candidates import AttentionCandidates
from torch_fp8.tuning.operands import Operands
from torch_fp8.tuning.problem import Problem

CPU = torch.device("cpu")


def listed(capsys, *arguments):
    return run(capsys, *arguments, "--list", "--device", "cpu").splitlines()


def sizes(lines):
    return {line.split()[0] for line in lines}


@pytest.mark.parametrize(
    "text",
    [
        "1x2x3\n\n# a comment\n4 X 5 X 6\n1x2x3\n",
        "M,N,K\n1,2,3\n4,5.0E+00,6",
        '\ufeffMy shapes, 2026;;\r\n;;\r\nk; note; n; m\r\n3;"a;b";2;1\r\n;;;\r\n6.0;;5;4\r\n',
        "gfx\tM\tN\tK\ngfx942\t1\t2\t3\ngfx\tM\tN\tK\ngfx942\t4\t5\t6\n",
    ],
)
def test_files_of_shapes(tmp_path, capsys, text):
    (path := tmp_path / "shapes.csv").write_text(text, encoding="utf-8")
    assert sizes(listed(capsys, path)) == {"1x2x3", "4x5x6"}


TUNABLE_OP = """Validator,PT_VERSION,2.11.0
Validator,GCN_ARCH_NAME,gfx942:sramecc+:xnack-
GemmTunableOp_BFloat16_TN,tn_64_8_32_ld_32_32_64,Gemm_Hipblaslt_1,0.01
ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_BFloat16_TN,tn_1024_48_512_ld_512_512_1024_rw_1_bias_None
"ScaledGemmTunableOp_Float8_e5m2fnuz_Float8_e4m3fnuz_Half_TN";"tn_32_2_16_ld_16_16_32_rw_0_bias_Half";Default;0,2
"""
AITER = """gfx, cu_num, M, N, K, q_dtype_w, Kernel name
gfx942, 304, 48, 1024, 512, torch.float8_e4m3fnuz, a8w8_rowwise_256x16x64
gfx942, 304, 7, 1024, 512, torch.bfloat16, a8w8_rowwise_256x16x64
gfx950, 256, 2, 32, 16, , a8w8_blockscale_1x128x128
Total, 864, 57, 2080, 1040, ,
"""
HIPBLASLT = """Loading 4 shards, 12 s
2026-01-01 12:00:00 ready
hipblaslt-bench --api_method c -m 1024 -n 48 -k 512 --lda 512 --transA T --transB N \
--batch_count 1 --scaleA 2 --scaleB 2 --a_type f8_fnuz_r --b_type bf8_fnuz_r --d_type f16_r
hipblaslt-bench -m 64 -n 8 -k 32 --a_type bf16_r --b_type bf16_r --d_type bf16_r
[rank 0] hipblaslt-bench -m 32 -n 2 -k 16 --transA N --scaleA 3 --scaleB 3 --a_type f8_r \
--b_type f8_r --d_type f32_r --batch_count 4
"""
FOREIGN = {
    TUNABLE_OP: ["e4m3fn*e4m3fn->bf16 row", "e5m2fnuz*e4m3fnuz->fp16 tensor"],
    AITER: ["e4m3fnuz*e4m3fnuz->bf16 row", "e4m3fn*e4m3fn->bf16 block"],
    HIPBLASLT: ["e5m2fnuz*e4m3fnuz->fp16 row", "e4m3fn*e4m3fn->fp32 mx row_major_b batch=4"],
}


@pytest.mark.parametrize("text", FOREIGN, ids=["TunableOp", "AITER", "hipBLASLt"])
@pytest.mark.parametrize("saved", [str, str.upper, lambda text: text.replace("\n", "\r\n\r\n")])
def test_other_tools_lists(tmp_path, capsys, text, saved):
    (path := tmp_path / "list").write_bytes(saved(text).encode())
    large, small = FOREIGN[text]
    assert listed(capsys, path) == [f"48x1024x512 {large}", f"2x32x16 {small}"]
    assert all("e5m2*e5m2" in line for line in listed(capsys, path, "--dtype", "e5m2"))


def test_bare_sums_get_the_usual_output_if_an_option_changes_their_kind(tmp_path, capsys):
    call = "hipblaslt-bench -m 32 -n 2 -k 16 --a_type i8_r --b_type i8_r --d_type i32_r"
    (path := tmp_path / "log").write_text(call)
    assert listed(capsys, path, "--dtype", "int8") == ["2x32x16 int8*int8->int32 tensor"]
    assert listed(capsys, path, "--scaling", "row") == ["2x32x16 int8*int8->bf16 row"]


@pytest.mark.parametrize("option", ["--fast-accum", "--batch 2", "--groups 2", "--as-list"])
def test_an_option_that_no_recording_takes_is_reported(tmp_path, capsys, option):
    recording._add(path := tmp_path / "run.json", Counter([Problem(8, 64, 64)]))
    for shapes in ([], ["8x64x64"]):
        assert tune.main([str(path), *shapes, *option.split(), "--list", "--device", "cpu"]) == 0
        assert (f"{option.split()[0]} has no effect" in capsys.readouterr().err) == (not shapes)


LLAMA = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 2,
    "vocab_size": 128256,
}
MIXTRAL = {**LLAMA, "model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    ("config", "options", "expected"),
    [
        (LLAMA, [], "5x4096x4096 5x1024x4096 5x14336x4096 5x4096x14336"),
        (LLAMA, ["--fused"], "5x4096x4096 5x6144x4096 5x28672x4096 5x4096x14336"),
        (LLAMA, ["--tp", 16], "5x256x4096 5x128x4096 5x4096x256 5x896x4096 5x4096x896"),
        (MIXTRAL, ["--tp", 2], "5x2048x4096 5x512x4096 5x4096x2048 10x14336x4096 10x4096x7168"),
    ],
)
def test_a_models_config_gives_its_shapes(tmp_path, capsys, config, options, expected):
    (tmp_path / "config.json").write_text(json.dumps(config))
    lines = listed(capsys, "--model", tmp_path, "--batch-sizes", 5, *options)
    assert sizes(lines) == set(expected.split())
    assert all(("groups=8" in line) == line.startswith("10x") for line in lines)


def test_a_quantised_config_gives_its_scaling_and_a_range_its_powers_of_two(tmp_path, capsys):
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (path := tmp_path / "model.json").write_text(
        json.dumps({**LLAMA, "quantization_config": scheme})
    )
    lines = listed(capsys, "--model", path, "--batch-sizes", "3-16,100")
    assert {int(line.split("x")[0]) for line in lines} == {3, 4, 8, 16, 100}
    assert all(line.endswith("block") for line in lines)


@pytest.mark.parametrize(
    "options", [{"scaling": "block"}, {"scaling": "mx"}, {"weight_only": True}], ids=str
)
def test_a_models_problems_are_the_ones_that_it_runs(options):
    layer = nn.Linear(256, 160, **options)
    seen = steering.observe(lambda: [layer(torch.ones(m, 256)) for m in (1, 9)])
    assert workloads.of_model(layer, (1, 9), torch.float32) == Counter(
        each.problem for each in seen
    )


def test_a_recording_counts_calls_and_the_costliest_comes_first(tmp_path, capsys):
    often, large, rare = (
        Problem(8, 64, 64),
        Problem(8, 256, 64, "bf16", groups=2),
        Problem(1, 8, 16),
    )
    calls = {problem: Operands.make(problem, CPU).run for problem in (often, large, rare)}
    with torch_fp8.record(path := tmp_path / "run.json"):
        calls[rare]()
        with torch_fp8.record(tmp_path / "inner.json"):
            (thread := threading.Thread(target=calls[large])).start()
            thread.join()
    calls[rare]()
    with pytest.raises(KeyError), torch_fp8.record(path):
        for _ in range(50):
            calls[often]()
        raise KeyError
    assert recording.read(path) == {often: 50, large: 1, rare: 1}
    assert recording.read(tmp_path / "inner.json") == {large: 1}
    assert listed(capsys, path) == [str(often), str(large), str(rare)]


def test_a_recording_never_replaces_another_file(tmp_path):
    (path := tmp_path / "notes").write_text("mine")
    with pytest.raises(ValueError, match="notes"), torch_fp8.record(path):
        pass
    assert path.read_text() == "mine"


@pytest.mark.slow
def test_the_variable_records_a_process_even_if_it_is_killed(tmp_path):
    script = """
import os, time, torch, torch_fp8
torch_fp8.nn.Linear(16, 8)(torch.ones(2, 16))
"""
    output_of("-c", script, TORCH_FP8_RECORD=str(path := tmp_path / "run.json"))
    script += """
path = os.environ["TORCH_FP8_RECORD"]
deadline = time.time() + 60
while '"calls": 2' not in open(path).read() and time.time() < deadline:
    time.sleep(0.1)
os.kill(os.getpid(), 9)"""
    assert python("-c", script, TORCH_FP8_RECORD=str(path)).returncode == -signal.SIGKILL
    assert recording.read(path) == {Problem(2, 8, 16, out="fp32"): 2}


def test_a_version_1_recording_still_opens_and_grows(tmp_path):
    path = Path(shutil.copy(Path(__file__).parent / "data/version_1/recording.json", tmp_path))
    with torch_fp8.record(path):
        Operands.make(Problem(16, 64, 256), CPU).run()
    assert recording.read(path) == {
        Problem(16, 64, 256): 8,
        Problem(2, 8, 16, batch=3, listed=True): 1,
    }


def test_a_quantised_model_has_the_products_of_a_converted_one():
    def workload(quantise):
        model = torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.Linear(96, 32)).bfloat16()
        quantise(model)
        return workloads.of_model(model, [1, 7], torch.bfloat16)

    assert workload(torch_fp8.quantize_model) == workload(torch_fp8.convert) != {}


@pytest.mark.parametrize(
    ("scaling", "options"),
    [
        ("int4", "--dtype int4"),
        ("nvfp4", "--dtype e2m1"),
        ("mxfp4", "--dtype e2m1 --scaling tensor"),
        ("int8", "--dtype int8"),
    ],
)
def test_a_types_options_give_the_problem_that_its_layer_runs(capsys, scaling, options):
    model = torch.nn.Sequential(torch.nn.Linear(256, 64)).bfloat16()
    torch_fp8.quantize_model(model, scaling, verbose=False)
    (problem,) = workloads.of_model(model, [8], torch.bfloat16)
    assert listed(capsys, "8x64x256", *options.split()) == [str(problem)]


def test_attention_runs_only_where_a_hang_would_be_caught(monkeypatch):
    """`--hang-timeout` applies while a candidate is watched."""
    watching, calls, run_attention = [], [], AttentionOperands.run

    @contextmanager
    def watch(config):
        watching.append(config)
        yield
        watching.pop()

    def noting(operands):
        calls.append(tuple(watching))
        return run_attention(operands)

    monkeypatch.setattr(AttentionOperands, "run", noting)
    problem = Problem(1, 256, 64, "bf16", heads=2, kv_heads=2, queries=1)
    candidates = AttentionCandidates(problem, CPU, watch)
    config = candidates.explanation.config
    assert candidates.admit(config) and candidates.median_times_us([config])[config] > 0
    observed, *computed = calls
    assert not observed and set(computed) == {(config,)}
