"""`torch_fp8-check --report`, and merging what it writes."""

import getpass
import json
import re
import socket

import pytest

from torch_fp8 import verification
from torch_fp8.cli import check, survey, tune
from torch_fp8.devices import target_of
from torch_fp8.tuning import database, session
from torch_fp8.tuning.problem import Config, Problem
from torch_fp8.tuning.worker import Outcome
from torch_fp8.verification.report import PASSED, Report

PROBLEM = Problem(4, 32, 64)
ENTRY = database.Entry(PROBLEM, 304, Config("a_kernel"), 5.0, "torch 2.13.0+rocm7.2", 6.0)


@pytest.fixture
def path(tmp_path, tuning_folder):
    return tmp_path / "report.json"


def report_with(monkeypatch, path, **checks):
    """The exit status, and the report."""
    named = [verification.Check(*pair) for pair in checks.items()]
    monkeypatch.setattr(verification, "checks", lambda _: named)
    monkeypatch.setattr(survey, "problems_for", lambda _: [PROBLEM])
    return check.main(["--device", "cpu", "--report", str(path)]), json.loads(path.read_text())


@pytest.mark.slow
def test_a_report_reaches_another_database(monkeypatch, path, tmp_path, tuning_folder):
    status, report = report_with(monkeypatch, path, one=lambda: None)
    assert (status, report["verdict"], report["checks"]) == (0, "passed", {"one": "passed"})
    ((timing,), (entry,)) = report["timings"], report["entries"]
    assert timing["problem"] == entry["problem"] == PROBLEM.fields()
    assert timing["config"] == entry["config"] and timing["peer_us"]["bf16"] > 0
    words = set(re.findall(r"[\w.-]+", path.read_text()))
    assert "/" not in path.read_text() and not words & {getpass.getuser(), socket.gethostname()}

    assert tune.main(["--merge", str(path), "--db", str(tmp_path / "shipped")]) == 0
    assert database.read_folder(tmp_path / "shipped") == database.read_folder(tuning_folder)
    path.rename(tuning_folder / path.name)
    assert list(database.read_folder(tuning_folder)) == [target_of("cpu").name]


def test_a_failure_is_reported_without_its_paths(monkeypatch, path):
    def fails():
        raise RuntimeError("cannot load /home/a user: 3/4 is missing")

    status, report = report_with(monkeypatch, path, one=lambda: None, two=fails)
    assert report["checks"] == {"one": "passed", "two": "cannot load (a file): 3/4 is missing"}
    assert status == 1 and report["verdict"].startswith("FAILED") and not report["entries"]


def test_the_file_names_a_check_while_it_runs(monkeypatch, path):
    """That is what an abort would leave."""
    report = report_with(
        monkeypatch, path, one=lambda: json.loads(path.read_text())["checks"]["one"]
    )[1]
    assert report["checks"] == {"one": "unfinished"}


def test_a_candidate_that_the_tuner_rejects_fails_the_report(monkeypatch, path):
    outcome = Outcome(PROBLEM, rejected={Config("a_kernel"): "it hung"}, failure="none is left")
    monkeypatch.setattr(session, "tune_all", lambda *_: [outcome])
    status, report = report_with(monkeypatch, path, one=lambda: None)
    assert status == 1 and "a_kernel" in report["verdict"] and report["timings"]
    assert report["skipped"] == {f"tuning {PROBLEM}": "none is left"}


def test_a_file_that_cannot_be_written_is_refused_before_any_work(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        check.main(["--report", str(tmp_path / "missing/report.json")])
    printed = capsys.readouterr()
    assert printed.out == "" and "missing or not writable" in printed.err


def write(path, **changes):
    Report({"target": "gfx942"}, PASSED, {"one": PASSED}, entries=[ENTRY]).write(path)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_measurement_replaces_an_estimate_but_not_a_faster_one(path, tuning_folder):
    write(path)
    faster = ENTRY._replace(time_us=4.0)
    for before, after in [(ENTRY._replace(time_us=None, vendor_us=None), ENTRY), (faster, faster)]:
        database.update(tuning_folder, "gfx942", [before])
        assert tune.main(["--merge", str(path)]) == 0
        assert database.read(tuning_folder / "gfx942.json") == [after]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"checks": {"one": "3 of 9 wrong"}}, "did not pass one: 3 of 9 wrong"),
        ({"checks": {}}, "it has no checks"),
        ({"checks": 3}, "cannot merge"),
        ({"verdict": "unfinished"}, "its verdict is: unfinished"),
        ({"device": {"target": "../gfx942"}}, "'../gfx942' is not a target"),
        ({"device": {}}, "'target' is missing"),
        ({"device": {"target": "gfx1030", "HSA_OVERRIDE_GFX_VERSION": "10.3.0"}}, "may be another"),
        ({"entries": []}, "no tuning results"),
        ({"entries": [database.encode(ENTRY) | {"time_us": -1}]}, "in entry 1, time_us is -1"),
        ({"version": 2}, "format version 2"),
        ({"kind": "torch_fp8 workload"}, "its kind is"),
    ],
)
def test_a_doubtful_report_is_not_merged(path, tmp_path, capsys, changes, cause):
    write(path, **changes)
    with pytest.raises(SystemExit, match="2"):
        tune.main(["--merge", str(path)])
    assert cause in capsys.readouterr().err and list(tmp_path.iterdir()) == [path]


def test_one_file_of_a_database_is_not_taken_for_a_report(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        tune.main(["--merge", str(database.update(tmp_path, "gfx942", [ENTRY]))])
    assert "To merge a database, name its folder" in capsys.readouterr().err
