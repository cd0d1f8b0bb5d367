"""Logs the problems that a program runs, and how often, for the tuner."""

import atexit
import math
import os
import threading
import warnings
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from torch_fp8 import _C, files
from torch_fp8.tuning.endings import Endings
from torch_fp8.tuning.problem import Problem

_HEADER = {"version": 1, "kind": "torch_fp8 workload"}
_SAVE_EVERY_SECONDS = 5.0
_MOST_BATCH_SIZES = 32
_BANDS_PER_DOUBLING = 4


def _decode(fields: dict[str, Any]) -> tuple[Problem, int]:
    if type(calls := fields["calls"]) is not int or not 0 < calls < 1 << 63:
        raise ValueError(f"calls is {calls!r}, but it must be a positive whole number of 63 bits")
    return Problem(**fields["problem"]).check(), calls


def _summed(rows: list[tuple[Problem, int]]) -> Counter[Problem]:
    calls: Counter[Problem] = Counter()
    for problem, count in rows:
        calls[problem] += count
    return calls


def read(path: Path) -> Counter[Problem]:
    """A missing or empty file has no calls."""
    if path.is_file() and path.stat().st_size == 0:
        return Counter()
    return _summed(files.read(path, _HEADER, "problems", _decode))


def parse(path: Path, content: bytes) -> Counter[Problem]:
    return _summed(files.parse(path, content, _HEADER, "problems", _decode)[1])


def thinned(calls: Counter[Problem]) -> Counter[Problem]:
    """A server's prompts give a layer thousands of batch sizes, which would take days to tune.

    Where there are many, the most called size in each narrow band takes the band's calls. The
    others then run on the entry with the nearest M.
    """
    layers = defaultdict(list)
    for problem, _ in calls.most_common():
        layers[problem._replace(m=1)].append(problem)
    kept: Counter[Problem] = Counter()
    for problems in layers.values():
        is_crowded = len(problems) > _MOST_BATCH_SIZES
        bands: dict[int, Problem] = {}
        for each in problems:
            band = math.ceil(_BANDS_PER_DOUBLING * math.log2(each.m)) if is_crowded else each.m
            kept[bands.setdefault(band, each)] += calls[each]
    return kept


def _add(path: Path, calls: Counter[Problem]) -> None:
    with files.updating(path):
        total = (read(path) + calls).most_common()
        rows = ({"problem": problem.fields(), "calls": count} for problem, count in total)
        files.write(path, _HEADER, "problems", rows)


def _counted() -> Counter[Problem]:
    """A product over no K has nothing to tune."""
    calls = ((Problem(*problem), count) for problem, count in _C.counted_calls())
    return Counter({problem: count for problem, count in calls if problem.k})


class record:
    """While this context is open, all threads' GEMMs and attention are added to the file at `path`.

    The file is brought up to date every few seconds, so a server that is killed leaves its calls
    behind. Several processes may share it. Pass it to `torch_fp8-tune`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = files.user_path(path).resolve()

    def __enter__(self) -> None:
        _add(self._path, Counter())  # Fails now, not after the run.
        _C.start_counting()
        self._start()
        _open.add(self)
        _endings.watch()

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._saver.join()
        try:
            self._save()
        finally:
            _open.discard(self)
            _C.stop_counting()

    def _start(self) -> None:
        self._saved, self._closed = _counted(), threading.Event()
        self._saving = threading.RLock()
        self._saver = threading.Thread(target=self._keep_saving, daemon=True)
        self._saver.start()

    def _save(self) -> None:
        with self._saving:
            counted = _counted()
            if fresh := counted - self._saved:
                _add(self._path, fresh)
                self._saved = counted

    def _keep_saving(self) -> None:
        while not self._closed.wait(_SAVE_EVERY_SECONDS):
            try:
                self._save()
            except files.FileError as error:
                warnings.warn(f"torch_fp8 {error}. It will try again.", stacklevel=1)


_open: set[record] = set()


def _save_all() -> None:
    for recording in list(_open):
        try:
            recording._save()
        except files.FileError as error:
            warnings.warn(f"torch_fp8 {error}. Its last calls are lost.", stacklevel=1)


_endings = Endings(_save_all, is_needed=lambda: bool(_open))


def _continue_in_child() -> None:
    for recording in _open:
        recording._start()


os.register_at_fork(after_in_child=_continue_in_child)


def record_until_exit(path: str) -> None:
    recording = record(path)
    recording.__enter__()
    atexit.register(recording.__exit__)
    _endings.watch_sigterm()  # This may be a spawned worker of a pool.
