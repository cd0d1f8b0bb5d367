import pytest
import torch
from processes import output_of

from torch_fp8 import nn
from torch_fp8.cli import tune
from torch_fp8.devices import target_of
from torch_fp8.tuning import database, search, steering, workloads
from torch_fp8.tuning.operands import Operands
from torch_fp8.tuning.problem import Problem


def run(capsys, *arguments):
    assert tune.main(list(map(str, arguments))) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--scaling", "block"],
        ["--scaling", "mx", "--dtype", "float8_e5m2"],
        ["--input-dtype", "bf16", "--groups", "3"],
        ["--batch", "2", "--out-dtype", "e4m3fn"],
    ],
    ids=" ".join,
)
def test_dispatch_uses_what_was_tuned(real_device, tuning_folder, capsys, options):
    printed = run(
        capsys, "1x96x512", "300x136x400", "--trials", 5, "--device", real_device, *options
    )
    path = tuning_folder / f"{target_of(real_device).name}.json"
    entries = database.read(path)
    assert len(entries) == 2 and str(path) in printed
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


def test_a_wrong_or_failing_candidate_cannot_win(monkeypatch):
    honest = Operands.run

    def faulty(operands):
        (explanation,) = steering.observe(lambda: honest(operands))
        if explanation.source == "forced" and explanation.kernel.startswith("skinny"):
            raise RuntimeError("a launch failed")
        wrong = explanation.source == "forced" and not explanation.kernel.startswith("tiled_24")
        return operands.out if wrong else honest(operands)

    monkeypatch.setattr(
        Operands, "run_poisoned", lambda self: (self.out.fill_(torch.nan), faulty(self))[1]
    )
    outcome = search.tune(Problem(8, 64, 64), torch.device("cpu"), search.Budget(40))
    assert outcome.config.kernel.startswith("tiled_24")
    assert set(outcome.rejected.values()) == {"its result is wrong", "a launch failed"}


def test_an_interrupted_run_keeps_what_it_finished(tuning_folder, monkeypatch):
    real = search.tune

    def until_second(problem, *arguments):
        if problem.m == 2:
            raise KeyboardInterrupt
        return real(problem, *arguments)

    monkeypatch.setattr(search, "tune", until_second)
    assert tune.main(["1x8x16", "2x8x16", "--trials", "1", "--device", "cpu"]) == 130
    assert [entry.problem.m for entry in database.read(next(tuning_folder.glob("*.json")))] == [1]


def test_show_and_merge(tuning_folder, tmp_path, capsys):
    for folder, time_us in [(tuning_folder, 2.0), (tmp_path / "other", 3.0)]:
        entries = [
            database.Entry(Problem(m, 8, 16), 1, search.Config("[red]k"), time_us)
            for m in (1, int(time_us))
        ]
        database.update(folder, "gfx942", entries)
    run(capsys, "--merge", tmp_path / "other")
    assert [entry.time_us for entry in database.read(tuning_folder / "gfx942.json")] == [2, 2, 3]
    assert run(capsys, "--show").count("[red]k") == 3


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
    assert [line.split()[0] for line in run(capsys, path, "--list").splitlines()] == [
        "1x2x3",
        "4x5x6",
    ]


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
        (["--estimate", "gfx803"], "", "gfx803 is not among the AMD targets"),
        (["FILE"], "", "it has no line MxNxK"),
        (["FILE"], "1,2,3", "line 1: '1,2,3' is not MxNxK, and no header"),
        (["FILE"], "1x2x3\n4x5", "line 2: '4x5' is not MxNxK"),
        (["FILE"], "M,N,K\n#REF!,2,3", "line 2: M is '#REF!'"),
        (["FILE"], "M;N;K\n1;4.096;3", "line 2: N is '4.096'"),
    ],
)
def test_bad_input_is_one_line_and_status_2(tmp_path, capsys, arguments, text, cause):
    (path := tmp_path / "file").write_text(text)
    with pytest.raises(SystemExit) as stop:
        tune.main([argument.replace("FILE", str(path)) for argument in arguments])
    (line,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == 2 and cause in line


@pytest.mark.parametrize(
    "options", [{"scaling": "block"}, {"scaling": "mx"}, {"weight_only": True}], ids=str
)
def test_a_models_problems_are_the_ones_that_it_runs(options):
    layer = nn.Linear(256, 160, **options)
    seen = steering.observe(lambda: [layer(torch.ones(m, 256)) for m in (1, 9)])
    assert workloads.of_model(layer, (1, 9), torch.float32) == [each.problem for each in seen]
