import json

import pytest

from torch_fp8.cli import bench
from torch_fp8.tuning.operands import Operands

QUICK = ["--rotate", "2", "--warmup", "0", "--iterations", "2"]


def run(tmp_path, *arguments, status=0):
    path = tmp_path / "results.json"
    assert bench.main([*map(str, arguments), *QUICK, "--json", str(path)]) == status
    return json.loads(path.read_text())["results"]


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--batch 3 --scaling block --init uniform",
        "--groups 4 --input-dtype bf16 --dtype int8 --layout-b row",
        "--layout-a col --stride-a 77 --stride-b 300 --stride-out 99",
        "--out-dtype e5m2fnuz --fast-accum",
    ],
)
def test_problems_are_checked_and_timed(real_device, tmp_path, options):
    (result,) = run(tmp_path, "32x48x272", "--device", real_device, *options.split())
    assert result["error"] <= 1
    flops = 2 * 32 * 48 * 272 * result["problem"]["batch"]
    assert result["tflops"] == pytest.approx(flops / result["time_us"] / 1e6)


def test_chosen_kernels_and_splits(real_device, tmp_path):
    results = run(
        tmp_path, "16x64x1024", "--device", real_device, "--kernel", "all", "--split-k", "1,2"
    )
    assert len({result["config"]["kernel"] for result in results}) > 5
    assert {result["config"]["split_k"] for result in results} == (
        {1} if real_device.type == "cpu" else {1, 2}
    )
    assert "bf16" in results[0]["peer_us"] and ("fp8" in results[0]["peer_us"]) == (
        real_device.type != "cpu"
    )


def test_one_wrong_element_fails_and_is_not_timed(tmp_path, monkeypatch, capsys):
    honest = Operands.run

    def wrong(operands):
        honest(operands)[3, 3] += 10
        return operands.out

    monkeypatch.setattr(Operands, "run", wrong)
    assert run(tmp_path, "8x8x64", "--device", "cpu", status=1)[0]["time_us"] is None
    assert "WRONG" in capsys.readouterr().out


def test_each_problem_is_announced_before_it_is_measured(tmp_path, monkeypatch, capsys):
    honest, announced = bench.measure.make_operands, []

    def make_operands(*arguments):
        announced.append(capsys.readouterr().err.split()[:2])
        return honest(*arguments)

    monkeypatch.setattr(bench.measure, "make_operands", make_operands)
    run(tmp_path, "2x8x16", "3x8x16", "--device", "cpu")
    assert announced == [["1/2", "2x8x16"], ["2/2", "3x8x16"]]


def test_a_terminals_bar_leaves_redirected_output_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    run(tmp_path, "2x8x16", "--device", "cpu", "--print")
    out, err = capsys.readouterr()
    assert "scale_a =" in out and "Measuring" in err and "2x8x16" in err


def test_printing_plotting_and_comparing(tmp_path, capsys):
    common = ["2x2x16", "--device", "cpu", "--init", "ones"]
    run(tmp_path, *common, "--print", "--plot", tmp_path / "plot.png")
    assert "a =\n[[1. 1." in capsys.readouterr().out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    document = json.loads((tmp_path / "results.json").read_text())
    for time_us, status in [(1e9, 0), (1e-3, 1)]:
        document["results"][0]["time_us"] = time_us
        (earlier := tmp_path / "earlier.json").write_text(json.dumps(document))
        run(tmp_path, *common, "--compare", earlier, status=status)
        assert ("REGRESSION" in capsys.readouterr().out) == bool(status)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--stride-a 3", "the stride of a is 3, but it must be at least 16"),
        ("--kernel nothing", "no kernel 'nothing' runs"),
        ("--split-k 5", "it allows split-K [1]"),
        ("--json /no/such/folder/x.json", "cannot write"),
        ("--plot x.doc", "must end in .png"),
        (f"--compare {__file__}", "is not a benchmark's JSON"),
    ],
    ids=lambda text: text[:12],
)
def test_bad_input(capsys, options, cause):
    with pytest.raises(SystemExit) as stop:
        bench.main(["2x2x16", "--device", "cpu", *options.split(" ", 1)])
    assert stop.value.code == 2 and cause in capsys.readouterr().err


def test_an_unfinished_run_leaves_the_earlier_results(tmp_path, monkeypatch):
    earlier = run(tmp_path, "1x16x16", "2x16x16", "--device", "cpu")
    measure = bench.measure.measure

    def interrupted(operands, settings):
        if operands.problem.m == 2:
            raise ValueError("stopped")
        return measure(operands, settings)

    monkeypatch.setattr(bench.measure, "measure", interrupted)
    with pytest.raises(SystemExit):
        run(tmp_path, "1x16x16", "2x16x16", "--device", "cpu")
    assert json.loads((tmp_path / "results.json").read_text())["results"] == earlier
    assert len(json.loads((tmp_path / "results.json.partial").read_text())["results"]) == 1


def test_a_list_of_problems_is_not_overwritten(tmp_path, capsys):
    (path := tmp_path / "results.json").write_text("1x16x16")
    with pytest.raises(SystemExit):
        run(tmp_path, path, "--device", "cpu")
    assert "it holds the problems" in capsys.readouterr().err and path.read_text() == "1x16x16"
