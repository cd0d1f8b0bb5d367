"""The process that tunes on one device, and reports to its supervisor before each risky step."""

import ctypes
import math
import multiprocessing
import signal
import statistics
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import optuna
import torch

from torch_fp8.devices import Target, target_of, versions
from torch_fp8.override import end_overrides
from torch_fp8.tuning import database, search, studies
from torch_fp8.tuning.candidates import AttentionCandidates, Candidates
from torch_fp8.tuning.canonical import canonical
from torch_fp8.tuning.database import Entry
from torch_fp8.tuning.problem import Config, Problem

_NEIGHBOURS = 4
_PR_SET_PDEATHSIG = 1


@dataclass
class Job:
    problems: list[Problem]
    study_names: dict[Problem, str]
    budget: search.Budget
    folder: Path
    storage: str
    threads: int
    # The candidates that have crashed or hung a worker, and how.
    faults: dict[Problem, dict[Config, str]] = field(default_factory=dict)
    candidates: type[Candidates] = Candidates


class Status(NamedTuple):
    """What the worker is doing. While it has a `config`, a crash or a hang is that one's fault."""

    problem: Problem
    config: Config | None = None


@dataclass
class Outcome:
    problem: Problem
    entry: Entry | None = None
    before_us: float | None = None
    rejected: dict[Config, str] = field(default_factory=dict)
    failure: str = ""  # Why there is no entry.


def _entries(target: Target, folder: Path) -> dict[Problem, Entry]:
    return {
        entry.problem: entry
        for source in (database.SHIPPED, folder)
        for entry in database.read(source / f"{target.name}.json")
        if entry.compute_units == target.compute_units
    }


def study_names(
    problems: Sequence[Problem], device: torch.device, folder: Path
) -> dict[Problem, str]:
    """Tuners share a study if they have the same card, build and entry to beat. Names are fixed
    before any worker starts, because each result changes the entry that a later worker reads."""
    target = target_of(device)
    entries, card = _entries(target, folder), f"{target.name} {target.compute_units}"
    build = [kernel.name for kernel in target.kernels], versions()
    to_beat = {problem: entries.get(canonical(problem, device)) for problem in problems}
    return {
        problem: f"{card} {problem} {zlib.crc32(repr((*build, entry)).encode()):08x}"
        for problem, entry in to_beat.items()
    }


class _Worker:
    def __init__(self, job: Job, device: torch.device, supervisor: Connection) -> None:
        self.job, self.device, self.supervisor = job, device, supervisor
        self.target, self.versions = target_of(device), versions()
        self.storage = studies.connect(job.storage)
        self.entries = _entries(self.target, job.folder)

    def run(self) -> None:
        """Takes the problems that no worker has begun, and then helps with the unfinished ones."""
        begun = []
        for problem in self.job.problems:
            try:
                optuna.create_study(storage=self.storage, study_name=self.job.study_names[problem])
            except optuna.exceptions.DuplicatedStudyError:
                begun.append(problem)
            else:
                self._finish(problem)
        for problem in begun:
            self._finish(problem)

    def _finish(self, problem: Problem) -> None:
        self.supervisor.send(Status(problem))
        name = self.job.study_names[problem]
        study = optuna.load_study(
            study_name=name, storage=self.storage, sampler=search.new_sampler()
        )
        if done := study.user_attrs.get("outcome"):
            outcome = Outcome(problem, database.decode(done["entry"]), done["before_us"])
        else:
            outcome = self._tune(problem, study)
        if outcome.entry:
            self.entries[outcome.entry.problem] = outcome.entry
            done = {"entry": database.encode(outcome.entry), "before_us": outcome.before_us}
            study.set_user_attr("outcome", done)
        self.supervisor.send(outcome)

    @torch.inference_mode()
    def _tune(self, problem: Problem, study: optuna.Study) -> Outcome:
        @contextmanager
        def watch(config: Config) -> Iterator[None]:
            self.supervisor.send(Status(problem, config))
            try:
                yield
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:  # A GPU that has faulted needs a new process.
                self.supervisor.send(str(error).partition("\n")[0])
                raise SystemExit from error
            self.supervisor.send(Status(problem))

        try:
            kind = AttentionCandidates if problem.heads else self.job.candidates
            candidates = kind(problem, self.device, watch)
            candidates.rejected.update(self.job.faults.get(problem, {}))
            key = candidates.explanation.problem
            result = search.tune(
                candidates, study, self.job.budget, self._neighbours(key), self._usual_kernel(key)
            )
        except (RuntimeError, MemoryError) as error:
            return Outcome(problem, failure=str(error).partition("\n")[0] or "out of memory")
        finally:
            torch.cuda.empty_cache()  # The card may be serving others.
        entry = Entry(
            candidates.explanation.problem,
            self.target.compute_units,
            result.config,
            round(result.time_us, 2),
            self.versions,
            result.vendor_us and round(result.vendor_us, 2),
        )
        return Outcome(problem, entry, result.before_us, result.rejected)

    def _neighbours(self, problem: Problem) -> list[Config]:
        def distance(other: Problem) -> float:
            return sum(abs(math.log(x / y)) for x, y in zip(problem[:3], other[:3], strict=True))

        similar = sorted(
            (other for other in self.entries if other[3:] == problem[3:]), key=distance
        )
        return [self.entries[other].config for other in similar[:_NEIGHBOURS]]

    def _usual_kernel(self, problem: Problem) -> str | None:
        """A model runs its weights' products with the same rows, types and scaling. Only on
        sm_90 was a kernel measured to gain by being shared among them."""
        if problem.heads or self.target.name != "sm_90":
            return None
        kernels = [
            entry.config.kernel
            for other, entry in self.entries.items()
            if other != problem and other.m == problem.m and other[3:] == problem[3:]
        ]
        return statistics.mode(kernels) if kernels else None


def _end_with_supervisor() -> None:
    """Has Linux kill this process, which may be too stuck to notice that its supervisor is gone."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if (supervisor := multiprocessing.parent_process()) and not supervisor.is_alive():
        raise SystemExit  # It went while this process was starting.


def main(job: Job, device: torch.device, supervisor: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The supervisor ends its workers.
    _end_with_supervisor()
    torch.set_num_threads(job.threads)
    end_overrides()
    # A supervisor that was killed shows as a broken pipe.
    with suppress(BrokenPipeError, ConnectionResetError):
        try:
            if device.type != "cpu":
                torch.cuda.set_device(device)
            database.activate(job.folder)
            _Worker(job, device, supervisor).run()
        except (ValueError, OSError) as error:
            supervisor.send(ValueError(str(error)))
