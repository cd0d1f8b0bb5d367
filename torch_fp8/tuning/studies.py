"""Where workers share their optuna studies: a journal file, or a database named by its URL."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import optuna
from filelock import FileLock
from optuna.storages.journal import BaseJournalBackend, JournalFileBackend


def _journal(path: str) -> BaseJournalBackend:
    # optuna's own lock outlives a killed process, and the kernel releases this one.
    return JournalFileBackend(path, lock_obj=FileLock(f"{path}.lock"))  # type: ignore[arg-type]


def connect(location: str) -> optuna.storages.BaseStorage:
    try:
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
        with suppress(FileNotFoundError), FileLock(f"{path}.lock"):
            # A full disk can leave half a line, which would spoil all that followed it.
            if not (lines := path.read_bytes()).endswith(b"\n"):
                with path.open("r+b") as journal:
                    journal.truncate(lines.rfind(b"\n") + 1)
        yield str(path)
        with suppress(BlockingIOError):
            fcntl.flock(tuners, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink(missing_ok=True)
