"""Tuning with candidates that misbehave, workers that die, and several tuners at once."""

import ctypes
import itertools
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import optuna
import pytest
import torch
from processes import ROOT

from torch_fp8.devices import target_of
from torch_fp8.tuning import database, search, session, studies
from torch_fp8.tuning.candidates import Candidates
from torch_fp8.tuning.problem import Problem

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")


class Faulty(Candidates):
    """The cost model's four favourites each fail in their own way."""

    def __init__(self, problem, *arguments):
        if problem.m == 13:
            raise torch.OutOfMemoryError("out of memory")
        super().__init__(problem, *arguments)

    def is_right(self, config):
        modelled = self.explanation.candidates
        place = sorted(modelled, key=modelled.get).index(config) if config in modelled else None
        if place == 0:
            ctypes.string_at(0)
        if place == 1:
            time.sleep(3600)
        if place == 2:
            raise RuntimeError("a launch failed")
        return place != 3 and super().is_right(config)


def test_candidates_that_crash_hang_fail_or_are_wrong_are_skipped(tuning_folder):
    settings = session.Settings(search.Budget(12), hang_seconds=5, candidates=Faulty)
    problems = [Problem(13, 64, 64), Problem(96, 64, 64)]
    failed, tuned = session.tune_all(problems, [CPU], settings)
    assert (failed.entry, failed.failure) == (None, "out of memory")
    assert sorted(tuned.rejected.values()) == [
        "a launch failed",
        "it crashed (Segmentation fault)",
        "it hung for 5 s",
        "its result is wrong",
    ]
    assert tuned.entry.config not in tuned.rejected
    assert database.read(next(tuning_folder.glob("*.json"))) == [tuned.entry]


@pytest.mark.parametrize("location", ["{}/studies.log", "sqlite:///{}/studies.db"])
def test_workers_and_hosts_share_studies(tmp_path, tuning_folder, location):
    problems, storage = [Problem(m, 32, 64) for m in range(1, 7)], location.format(tmp_path)
    settings = session.Settings(search.Budget(3), storage)

    def trials():
        shared = studies.connect(storage)
        names = optuna.get_all_study_names(shared)
        return [len(optuna.load_study(study_name=name, storage=shared).trials) for name in names]

    outcomes = list(session.tune_all(problems, [CPU] * 3, settings))
    assert sorted(outcome.entry.problem for outcome in outcomes) == problems
    assert len(counts := trials()) == len(problems)

    # Another host, with its own database, takes the results without searching again.
    adopted = list(session.tune_all(problems, [CPU], settings, tmp_path / "other"))
    assert len(database.read(next((tmp_path / "other").glob("*.json")))) == len(adopted) == 6
    assert trials() == counts


@pytest.mark.parametrize("location", ["{}/studies.log", "sqlite:///{}/studies.db"])
def test_a_queued_trial_goes_to_one_worker(tmp_path, location):
    storages = [studies.connect(location.format(tmp_path)) for _ in range(3)]
    study = optuna.create_study(storage=storages[0], study_name="shared")
    for index in range(30):
        study.enqueue_trial({"index": index})

    def take_ten(storage):
        own = optuna.load_study(study_name="shared", storage=storage)
        return [own.ask().number for _ in range(10)]

    with ThreadPoolExecutor(3) as pool:
        assert sorted(itertools.chain(*pool.map(take_ten, storages))) == list(range(30))


def test_a_worker_that_starts_after_a_result_is_saved_joins_the_same_study(
    tmp_path, tuning_folder, monkeypatch
):
    def one_after_another(*arguments, supervise=session._supervise):
        yield from supervise(*arguments)
        yield from supervise(*arguments)

    monkeypatch.setattr(session, "_supervise", one_after_another)
    settings = session.Settings(search.Budget(3), str(tmp_path / "studies.log"))
    first, second = session.tune_all([Problem(1, 32, 64)], [CPU], settings)
    assert second.entry == first.entry
    assert len(optuna.get_all_study_names(studies.connect(settings.storage))) == 1


class Stuck(Candidates):
    def is_right(self, config):
        print(os.getpid(), flush=True)
        ctypes.PyDLL(None).sleep(120)  # It holds the GIL, so no thread of its own can end it.


def test_a_hung_worker_ends_with_its_tuner(tuning_folder):
    script = """
from test_tuner_faults import CPU, Problem, Stuck, session
list(session.tune_all([Problem(8, 8, 16)], [CPU], session.Settings(candidates=Stuck)))"""
    environment = {**os.environ, "PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"}
    tuner = subprocess.Popen(
        [sys.executable, "-c", script], env=environment, stdout=subprocess.PIPE
    )
    worker = int(tuner.stdout.readline())
    tuner.kill()
    try:
        assert tuner.communicate(timeout=20)[0] == b""  # The pipe closes when the worker has gone.
    except subprocess.TimeoutExpired:
        os.kill(worker, signal.SIGKILL)
        raise


def start(shapes):
    command = [sys.executable, "-m", "torch_fp8.cli.tune", *shapes, "--trials=3", "--device=cpu"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell's background jobs ignore SIGINT, and their children would too.
    command = ["env", "--default-signal=INT", *command]
    return subprocess.Popen(command, cwd=ROOT, start_new_session=True, **pipes)


def stop_after_two_results(tuner, how):
    shapes = {tuner.stderr.readline().split()[1] for _ in range(2)}
    os.killpg(tuner.pid, how)
    return shapes


def test_two_tuners_that_are_killed_keep_every_finished_result_and_resume(tuning_folder):
    lists = [[f"{m}x{n}x64" for m in range(1, 31)] for n in (32, 48)]
    tuners, signals = list(map(start, lists)), (signal.SIGKILL, signal.SIGINT)
    with ThreadPoolExecutor() as threads:
        reported = set().union(*threads.map(stop_after_two_results, tuners, signals))
    assert "Traceback" not in "".join(tuner.communicate()[1] for tuner in tuners)
    assert tuners[0].returncode == -signal.SIGKILL and tuners[1].returncode != 0

    path = tuning_folder / f"{target_of(CPU).name}.json"
    kept = database.read(path)
    assert len(kept) < 60 and reported <= {str(entry.problem).split()[0] for entry in kept}
    with (journal := next(tuning_folder.glob(".*.journal"))).open("a") as file:
        file.write('{"op_code": ')  # As a full disk would leave it.

    resumed = start(lists[0] + lists[1])
    assert f"{len(kept)} of 60 problems are already" in resumed.communicate()[0]
    assert resumed.returncode == 0 and not journal.exists()
    assert len(entries := database.read(path)) == 60 and set(kept) <= set(entries)
