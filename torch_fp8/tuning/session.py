"""Tunes a list of problems in worker processes, replaces those that crash or hang, and saves each
result as it comes."""

import multiprocessing
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from multiprocessing.connection import wait
from pathlib import Path

import torch

from torch_fp8 import backend
from torch_fp8.devices import Target, target_of
from torch_fp8.tuning import database, search, studies, worker
from torch_fp8.tuning.candidates import Candidates
from torch_fp8.tuning.canonical import canonical
from torch_fp8.tuning.problem import Problem
from torch_fp8.tuning.worker import Job, Outcome, Status

# A problem that has brought down this many workers is given up.
_MOST_FAULTS = 8


@dataclass(frozen=True)
class Settings:
    budget: search.Budget = search.Budget()  # noqa: RUF009
    storage: str | None = None  # By default, a journal in the database's folder.
    hang_seconds: float = 60.0
    candidates: type[Candidates] = Candidates


class _Process:
    """One worker, as its supervisor sees it."""

    def __init__(self, job: Job, device: torch.device) -> None:
        context = multiprocessing.get_context("spawn")
        self.device = device
        self.reports, sender = context.Pipe(duplex=False)
        self._process = context.Process(target=worker.main, args=(job, device, sender), daemon=True)
        self._process.start()
        sender.close()
        self.status: Status | None = None
        self._heard = time.monotonic()

    def next_outcome(self, hang_seconds: float) -> Outcome | None:
        """Reads the waiting reports up to an outcome. Raises ChildProcessError for a fault."""
        while self.reports.poll():
            try:
                report = self.reports.recv()
            except EOFError:
                self._process.join()
                code = self._process.exitcode or 0
                how = signal.strsignal(-code) if code < 0 else f"status {code}"
                raise ChildProcessError(f"it crashed ({how})") from None
            if isinstance(report, Exception):
                raise report
            if isinstance(report, str):
                raise ChildProcessError(report)
            self._heard = time.monotonic()
            self.status = report if isinstance(report, Status) else None
            if isinstance(report, Outcome):
                return report
        if self.status and self.status.config and time.monotonic() - self._heard > hang_seconds:
            raise ChildProcessError(f"it hung for {hang_seconds:g} s")
        return None

    def end(self) -> None:
        self._process.kill()
        self._process.join(10)  # A process that is stuck in the driver may never go.
        self.reports.close()


def _blame(job: Job, status: Status | None, reason: str) -> Outcome | None:
    """Bars the candidate that was running. Returns an outcome if the problem is to be given up."""
    if status is None:
        raise RuntimeError(f"a worker failed between problems: {reason}")
    faults = job.faults.setdefault(status.problem, {})
    if status.config:
        faults[status.config] = reason
    if status.config and len(faults) < _MOST_FAULTS:
        return None
    return Outcome(status.problem, rejected=faults, failure=f"its worker failed: {reason}")


def _supervise(job: Job, devices: Sequence[torch.device], hang_seconds: float) -> Iterator[Outcome]:
    left = dict.fromkeys(job.problems)
    processes: list[_Process] = []
    try:
        processes.extend(_Process(job, device) for device in devices[: len(left)])
        while left:
            wait([process.reports for process in processes], timeout=min(hang_seconds, 1))
            for index, process in enumerate(processes):
                try:
                    outcome = process.next_outcome(hang_seconds)
                except ChildProcessError as fault:
                    process.end()
                    outcome = _blame(job, process.status, str(fault))
                    rest = [p for p in left if not outcome or p != outcome.problem]
                    processes[index] = _Process(replace(job, problems=rest), process.device)
                if outcome and outcome.problem in left:
                    del left[outcome.problem]
                    outcome.rejected.update(job.faults.get(outcome.problem, {}))
                    yield outcome
                if not left:
                    break
    finally:
        for process in processes:
            process.end()


def measured(target: Target, folder: Path) -> list[database.Entry]:
    """The measurements in `folder` for this card and a kernel that still exists."""
    kernels = database.kernel_names(target)
    return [
        entry
        for entry in database.read(folder / f"{target.name}.json")
        if entry.time_us
        and entry.compute_units == target.compute_units
        and entry.config.kernel in kernels
    ]


def distinct(problems: Sequence[Problem], device: torch.device) -> list[Problem]:
    """The first of those that would share an entry."""
    first: dict[Problem, Problem] = {}
    for problem in problems:
        first.setdefault(canonical(problem, device), problem)
    return list(first.values())


def untuned(problems: Sequence[Problem], device: torch.device, folder: Path) -> list[Problem]:
    tuned = {entry.problem for entry in measured(target_of(device), folder)}
    return [problem for problem in problems if canonical(problem, device) not in tuned]


def tune_all(
    problems: Sequence[Problem],
    devices: Sequence[torch.device],
    settings: Settings,
    folder: Path | None = None,
) -> Iterator[Outcome]:
    """Each entry is on disk before it is yielded. Afterwards, this process uses them all.

    The devices are of one kind, and each gets a worker.
    """
    backend.require_kernels()
    folder, target = folder or database.user_folder(), target_of(devices[0])
    database.update(folder, target.name, [])  # Fails now, not after the first search.
    with ExitStack() as stack:
        stack.callback(database.activate, folder)
        storage = settings.storage or stack.enter_context(
            studies.scratch_journal(folder, target.name)
        )
        studies.connect(storage)  # Workers would race to make a new database's tables.
        names = worker.study_names(problems, devices[0], folder)
        job = Job(list(problems), names, settings.budget, folder, storage, torch.get_num_threads())
        job.candidates = settings.candidates
        for outcome in _supervise(job, devices, settings.hang_seconds):
            if outcome.entry:
                database.update(folder, target.name, [outcome.entry])
            yield outcome
