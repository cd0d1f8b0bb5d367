"""Where workers share their optuna studies: a journal file, or a database named by its URL."""

import fcntl
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import optuna
from filelock import FileLock
from optuna.storages.journal import BaseJournalBackend, JournalFileBackend

from torch_fp8 import files

# How optuna begins every line of a journal.
_RECORD_START = b'{"op_code":'
# How long a worker waits for the others' writes to SQLite.
_BUSY_SECONDS = 60


def _is_record(line: bytes) -> bool:
    try:
        return line.endswith(b"\n") and line.startswith(_RECORD_START) and bool(json.loads(line))
    except ValueError:
        return False


def _cut_at_damage(path: Path) -> None:
    """optuna reads nothing past a damaged line, and later records may depend on the lost one. Whole
    lines that are cut off are kept in another file. The caller holds the journal's lock."""
    with path.open("r+b") as journal:
        end = 0
        for number, line in enumerate(journal, 1):
            if _is_record(line):
                end += len(line)
                continue
            if line.endswith(b"\n"):
                with (kept := path.with_name(f"{path.name}.damaged")).open("ab") as file:
                    file.write(line + journal.read())
                logging.getLogger(__name__).warning(
                    "%s is damaged at line %d. The rest of it was moved to %s.", path, number, kept
                )
            journal.truncate(end)
            return


class _JournalLock:
    """optuna holds it to append. Its own lock outlives a killed process, and the kernel releases
    this one."""

    def __init__(self, journal: Path) -> None:
        self._journal, self.lock = journal, FileLock(f"{journal}.lock")

    def acquire(self) -> bool:
        """A full disk or a killed writer leaves half a line, which would spoil the next."""
        self.lock.acquire()
        try:
            with self._journal.open("rb") as journal:
                journal.seek(max(journal.seek(0, os.SEEK_END) - 1, 0))
                is_whole = journal.read(1) in (b"", b"\n")
            if not is_whole:
                _cut_at_damage(self._journal)
        except BaseException:
            self.release()
            raise
        return True

    def release(self) -> None:
        self.lock.release()


def _journal(location: str) -> BaseJournalBackend:
    path = files.user_path(location).resolve()
    if path.exists() and not path.is_file():
        raise ValueError("it is not a file")
    with path.open("a+b") as file:
        file.seek(0)
        if not _RECORD_START.startswith(file.read(len(_RECORD_START))):
            raise ValueError(
                "it is not an optuna journal. Name a new file, or a database as sqlite:///FILE"
            )
    lock = _JournalLock(path)
    with lock.lock:
        _cut_at_damage(path)
    return JournalFileBackend(str(path), lock_obj=lock)  # type: ignore[arg-type]


class _SqliteStorage(optuna.storages.RDBStorage):
    """optuna gives a queued trial to one worker by locking its row, which SQLite cannot do."""

    def __init__(self, url: str) -> None:
        super().__init__(url, engine_kwargs={"connect_args": {"timeout": _BUSY_SECONDS}})
        self._lock = FileLock(f"{self.engine.url.database}.lock")

    def set_trial_state_values(self, *arguments: Any, **keywords: Any) -> bool:
        with self._lock:
            return super().set_trial_state_values(*arguments, **keywords)


def connect(location: str) -> optuna.storages.BaseStorage:
    try:
        if location.startswith("sqlite") and "://" in location:
            return _SqliteStorage(location)
        if "://" in location:
            return optuna.storages.RDBStorage(location)
        return optuna.storages.JournalStorage(_journal(location))
    except Exception as error:  # Each database driver has its own exceptions.
        scheme, is_url, _ = location.partition("://")
        where = f"the {scheme} database" if is_url else location  # A URL may hold a password.
        cause = str(error).partition("\n")[0].replace(location, "its URL")
        raise ValueError(f"cannot keep studies in {where}: {cause}") from error


@contextmanager
def scratch_journal(folder: Path, target: str) -> Iterator[str]:
    """The journal of all tuners of one database. It stays behind for an interrupted run to resume
    from, and the last tuner to finish removes it."""
    path = folder / f".{target}.journal"
    with (folder / f".{target}.tuners").open("a+") as tuners:
        fcntl.flock(tuners, fcntl.LOCK_SH)
        # This file is ours, so even one that no longer looks like a journal is repaired.
        with suppress(FileNotFoundError), _JournalLock(path).lock:
            _cut_at_damage(path)
        yield str(path)
        with suppress(BlockingIOError):
            fcntl.flock(tuners, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink(missing_ok=True)
