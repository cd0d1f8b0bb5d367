"""The tuning database: one JSON file for each target. docs/tuning.md has the format."""

import json
import math
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from torch_fp8 import _C, libraries
from torch_fp8.tuning.problem import MAX_EXTENT, Config, Problem

FORMAT_VERSION = 1
MAX_FILE_BYTES = 256 << 20
SHIPPED = Path(__file__).parent.parent / "tuning_db"


class DatabaseError(ValueError):
    """A file that cannot be read or written. The message names it."""


class Entry(NamedTuple):
    problem: Problem
    compute_units: int
    config: Config
    time_us: float | None  # None for an estimate.
    versions: str = ""  # Of what made the entry.

    @property
    def key(self) -> tuple[Any, ...]:
        """Identifies the entry, and sorts problems that differ only in M together."""
        m, n, k, *kind = self.problem
        return (self.compute_units, *kind, n, k, m)


def user_folder() -> Path:
    if named := os.getenv("TORCH_FP8_TUNING_DB"):
        return Path(named).expanduser()
    from platformdirs import user_data_path

    return user_data_path("torch_fp8") / "tuning_db"


def _decode(fields: dict[str, Any]) -> Entry:
    origin, time_us, units = fields["origin"], fields.get("time_us"), fields["compute_units"]
    if origin not in ("measured", "estimated"):
        raise ValueError(f"origin is {origin!r}, but it must be measured or estimated")
    if origin == "measured" and not (isinstance(time_us, int | float) and 0 < time_us < math.inf):
        raise ValueError(f"time_us is {time_us!r}, but it must be a positive number")
    if type(units) is not int or not 1 <= units <= MAX_EXTENT:
        raise ValueError(f"compute_units is {units!r}, but it must be a positive whole number")
    problem, config = Problem(**fields["problem"]).check(), Config(**fields["config"]).check()
    return Entry(
        problem,
        units,
        config,
        time_us if origin == "measured" else None,
        fields.get("versions", ""),
    )


def _encode(entry: Entry) -> dict[str, Any]:
    measured = {"origin": "measured", "time_us": entry.time_us}
    return {
        "problem": entry.problem._asdict(),
        "compute_units": entry.compute_units,
        "config": entry.config._asdict(),
        **({"origin": "estimated"} if entry.time_us is None else measured),
        "versions": entry.versions,
    }


def read(path: Path) -> list[Entry]:
    """A missing file is empty."""
    entries: list[Entry] = []
    where = ""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
        document = json.loads(path.read_bytes())
        if (version := document["version"]) != FORMAT_VERSION:
            raise ValueError(
                f"it has format version {version!r}, and this release reads {FORMAT_VERSION}"
            )
        if document["target"] != path.stem:
            raise ValueError(f"it is for target {document['target']!r}")
        for fields in document["entries"]:
            where = f"in entry {len(entries) + 1}, "
            entries.append(_decode(fields))
    except FileNotFoundError:
        pass
    except KeyError as error:
        raise DatabaseError(f"cannot read {path}: {where}{error} is missing") from error
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise DatabaseError(f"cannot read {path}: {where}{error}") from error
    return entries


def fastest(entries: Iterable[Entry]) -> dict[tuple[Any, ...], Entry]:
    """One entry for each key. Any measurement beats an estimate."""
    ranked = sorted(entries, key=lambda entry: entry.time_us or math.inf, reverse=True)
    return {entry.key: entry for entry in ranked}


def update(folder: Path, target: str, entries: Iterable[Entry], keep_faster: bool = False) -> Path:
    """Replaces the entries with the same keys, except that an estimate replaces no measurement.

    With `keep_faster`, nor does a slower measurement. Other writers wait for the lock, and the
    file is replaced whole or not at all.
    """
    from filelock import FileLock

    path = folder / f"{target}.json"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f".{target}.lock"):
            merged = fastest(read(path))
            for entry in entries:
                old = merged.get(entry.key, entry)
                replaces = entry.time_us and not keep_faster
                merged.update(fastest([entry] if replaces else [old, entry]))
            lines = ",\n".join(f"  {json.dumps(_encode(merged[key]))}" for key in sorted(merged))
            header = f'"version": {FORMAT_VERSION}, "target": {json.dumps(target)}'
            _replace(path, f'{{{header}, "entries": [\n{lines}\n]}}\n')
    except OSError as error:
        raise DatabaseError(f"cannot write {path}: {error}") from error
    return path


def _replace(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.new")
    try:
        with draft.open("w") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def activate(folder: Path | None = None, targets: Iterable[str] | None = None) -> None:
    """Makes calls use the entries in `folder` (by default the user's) and the shipped ones."""
    rows = []
    for target in targets or [libraries.cpu_target(), *libraries.gpu_targets()]:
        for origin, source in (("user", folder or user_folder()), ("shipped", SHIPPED)):
            try:
                entries = read(source / f"{target}.json")
            except DatabaseError as error:
                warnings.warn(f"torch_fp8 {error}. Calls run without it.", stacklevel=2)
                continue
            rows += [
                (target, origin if time_us else "estimated", units, time_us or 0, problem, config)
                for problem, units, config, time_us, _ in entries
            ]
    _C.set_tuning_entries(rows)
