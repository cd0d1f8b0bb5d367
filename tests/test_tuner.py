from unittest.mock import Mock

import optuna
import pytest
import torch
from processes import output_of

from torch_fp8 import _C, libraries
from torch_fp8.cli import common, tune
from torch_fp8.devices import target_of
from torch_fp8.tuning import database, estimate, recording, search, session, steering
from torch_fp8.tuning.operands import Operands
from torch_fp8.tuning.problem import Config, Problem

CPU = torch.device("cpu")


def run(capsys, *arguments):
    assert tune.main(list(map(str, arguments))) == 0
    return capsys.readouterr().out


KINDS = [
    "--scaling block",
    "--scaling mx --dtype float8_e5m2",
    "--input-dtype bf16 --groups 3",
    "--batch 2 --out-dtype e4m3fn",
    "--batch 3 --as-list",
]


@pytest.mark.slow
def test_dispatch_uses_what_was_tuned(real_device, tuning_folder, tmp_path, capsys):
    """The kinds share one run, because a worker takes longer to start than to tune them."""
    shapes, target = ["1x96x512", "300x136x400"], target_of(real_device)
    for kind in KINDS:
        options = tune.make_parser().parse_args(shapes + kind.split())
        named = common.named_workload(options, common.template_of(options, target.native_type))
        recording._add(tmp_path / "kinds.json", named)
    printed = run(capsys, *shapes, tmp_path / "kinds.json", "--trials", 5, "--device", real_device)
    entries = database.read(path := tuning_folder / f"{target.name}.json")
    assert len(entries) == 2 * (1 + len(KINDS)) and str(path) in printed
    for entry in entries:
        (explanation,) = steering.observe(Operands.make(entry.problem, real_device).run)
        assert (explanation.source, explanation.config) == ("measured", entry.config)


@pytest.mark.slow
def test_another_process_reads_the_result(tuning_folder, capsys):
    run(capsys, "7x40x64", "--trials", 2, "--device", "cpu", "--scaling", "tensor")
    script = """
import torch, torch_fp8
a, b = (torch.ones(shape).to(torch.float8_e4m3fn) for shape in [(7, 64), (64, 40)])
print(torch_fp8.explain(a, b))"""
    assert output_of("-c", script).endswith("(measured)\n")


@pytest.mark.slow
def test_a_second_run_measures_only_what_is_new(tuning_folder, capsys):
    options = ["--trials", 1, "--device", "cpu", "--dtype", "bf16"]  # Stored as tensor.
    run(capsys, "1x8x16", *options)
    (first,) = database.read(path := next(tuning_folder.glob("*.json")))
    printed = run(capsys, "1x8x16", "2x8x16", *options)
    assert "1 of 2 problems are already" in printed and "1x8x16" not in printed
    assert database.read(path)[0] == first
    assert "1x8x16" in run(capsys, "1x8x16", "--retune", *options)


@pytest.mark.parametrize(
    "named",
    [
        Problem(7, 600, 128, scaling="block"),
        Problem(1, 1, 400),
        Problem(7, 600, 400, "bf16", "bf16"),
        Problem(7, 600, 32, scaling="mx", groups=3),
        Problem(7, 600, 400, scaling="block", gated=True),
        Problem(7, 600, 416, "bf16", "int4", scaling="block"),
        Problem(7, 601, 400, row_major_b=True),
        Problem(7, 600, 400, "bf16", "bf16", taps=4),
    ],
    ids=str,
)
def test_a_problem_that_is_stored_under_another_name_counts_as_tuned(tuning_folder, named):
    target, seen = target_of("cpu"), steering.observe_one(Operands.make(named, CPU).run)
    assert seen.problem != named
    entry = database.Entry(seen.problem, target.compute_units, seen.config, 1.0)
    database.update(tuning_folder, target.name, [entry])
    other = named._replace(k=2 * named.k)
    assert session.untuned([named, other], CPU, tuning_folder) == [other]


@pytest.mark.slow
def test_the_vendor_competes_even_if_the_override_is_asked_for(tuning_folder, capsys, monkeypatch):
    monkeypatch.setenv("TORCH_FP8_OVERRIDE_SCALED_MM", "1")
    printed = run(capsys, "16x32x64", "--scaling", "tensor", "--trials", 1, "--device", "cpu")
    (entry,) = database.read(next(tuning_folder.glob("*.json")))
    assert "vendor, us" in printed and f"{entry.vendor_us:.2f}" in printed


def test_the_order_of_the_search_and_its_pruning():
    modelled = {Config(f"kernel_{i}", split): i + split for i in range(20) for split in (1, 2)}
    space, sampled = search.Space(modelled, has_tile_order=True), []
    incumbent, neighbour = Config("kernel_9", 2, 4), Config("kernel_7")

    def sample(config):
        sampled.append(config)
        return modelled[config._replace(tile_order=8)] - 0.01 * (config.tile_order == 16)

    study = optuna.create_study(sampler=search.new_sampler())
    first = [incumbent, Config("gone"), neighbour]
    costs = search.minimize(study, space, sample, search.Budget(30), first)
    assert list(dict.fromkeys(sampled))[:3] == [incumbent, neighbour, Config("kernel_0")]
    assert all(config in space for config in sampled) and len(costs) <= 30
    assert min(costs, key=costs.get) == Config("kernel_0", 1, 16)
    assert (sampled.count(Config("kernel_0")), sampled.count(Config("kernel_5"))) == (3, 1)


@pytest.mark.parametrize(
    ("best_us", "usual_us", "vendor_us", "winner"),
    [
        (20, 20.5, 30, "usual"),
        (20, 20.5, 20.2, "other"),
        (20, 20.7, 30, "other"),
        (200, 200.9, 300, "usual"),
        (200, 201.1, 300, "other"),
    ],
)
def test_the_usual_kernel_wins_a_near_tie(best_us, usual_us, vendor_us, winner):
    times = {Config(f"other_{i}"): best_us + i / 100 for i in range(30)}
    times[Config("usual_0")] = usual_us
    candidates = Mock(
        device=CPU,
        explanation=steering.Explanation(Problem(1, 1, 1), Config("other_9"), "", False, times),
        sample_us=times.get,
        median_times_us=lambda configs: {each: times.get(each, vendor_us) for each in configs},
        admit_vendor=lambda: True,
    )
    result = search.tune(candidates, optuna.create_study(), search.Budget(8), (), "usual_0")
    assert result.config.kernel == f"{winner}_0" and result.time_us == times[result.config]


def test_show_and_merge(tuning_folder, tmp_path, capsys):
    for folder, time_us in [(tuning_folder, 2.0), (tmp_path / "other", 3.0)]:
        entries = [
            database.Entry(Problem(m, 8, 16), 1, Config("[red]k"), time_us)
            for m in (1, int(time_us))
        ]
        database.update(folder, "gfx942", entries)
    run(capsys, "--merge", tmp_path / "other")
    assert [entry.time_us for entry in database.read(tuning_folder / "gfx942.json")] == [2, 2, 3]
    assert run(capsys, "--show").count("[red]k") == 3


def test_problems_that_share_an_entry_are_tuned_and_estimated_once(monkeypatch):
    def candidates(library, target, problem, facts):
        """A target with a kernel for lists of FP8 alone."""
        return [(Config("k"), 1.0)] * (problem.a == "e4m3fn")

    monkeypatch.setattr(_C, "model_candidates", candidates)
    monkeypatch.setattr(libraries, "path_of", str)
    row, wide = Problem(8, 256, 128, scaling="row"), Problem(8, 64, 64, "bf16", "bf16")
    fine, in_list = row._replace(scaling="fine"), {"listed": True, "batch": 3}
    problems = [fine, wide, row, fine._replace(**in_list), wide._replace(**in_list)]
    expected = [row, wide._replace(scaling="tensor"), row._replace(**in_list)]
    assert estimate.distinct(problems, target_of(CPU)) == expected
    assert session.distinct(problems[:3], CPU) == [fine, wide]


def test_all_devices_needs_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(SystemExit):
        tune.main(["1x2x3", "--device", "all"])
    assert "every GPU, but torch sees none" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "text", "cause"),
    [
        (["16x32"], "", "neither MxNxK nor a file"),
        (["0x2x3"], "", "m is 0"),
        (["1x2x3", "--dtype", "fp4"], "", "'fp4' is not a type"),
        (["1x2x3", "--dtype", "fp32"], "", "fp32 cannot be multiplied"),
        (["1x2x3", "--device", "gpu"], "", "'gpu' is not a device"),
        (["1x2x3", "--device", "cuda:99"], "", "there is no cuda:99"),
        (["1x2x3", "--trials", "0"], "", "0 is less than 1"),
        (["1x2x3", "--db", "FILE"], "", "cannot write"),
        (["1x2x3", "--groups", "1048577"], "", "a whole number from 0 to 1048576"),
        (["1x2x3", "--tp", "2"], "", "they need --model"),
        (["--batch-sizes", "9-1"], "", "'9-1' is not a size or a range"),
        (["--model", "FILE"], '{"model_type": "new"}', "model_type 'new'"),
        (["1x2x3", "--storage", "nosuch://user:secret@/x"], "", "in the nosuch database"),
        (["FILE"], '{"version": 2}', "format version 2"),
        (["FILE"], "ScaledGemmTunableOp_Float8_e4m3fn,tn_1", "line 1: it names a ScaledGemm"),
        (["--estimate", "gfx803"], "", "gfx803 is not among the AMD targets"),
        (["FILE"], "", "it has no line MxNxK"),
        (["FILE"], "1,2,3", "line 1: '1,2,3' is not MxNxK, and no header"),
        (["FILE"], "1x2x3\n4x5", "line 2: '4x5' is not MxNxK"),
        (["FILE"], "M,N,K\n#REF!,2,3", "line 2: M is '#REF!'"),
        (["FILE"], "M;N;K\n1;4.096;3", "line 2: N is '4.096'"),
    ],
)
def test_bad_input_is_one_line_and_status_2(
    tmp_path, tuning_folder, capsys, arguments, text, cause
):
    (path := tmp_path / "file").write_text(text)
    with pytest.raises(SystemExit) as stop:
        tune.main([argument.replace("FILE", str(path)) for argument in arguments])
    (line,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == 2 and cause in line
