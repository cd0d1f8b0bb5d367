"""The tuning database: one JSON file for each target. docs/tuning.md has the format."""

import functools
import gc
import math
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from torch_fp8 import _C, devices, files
from torch_fp8.tuning.problem import ATTENTION, Config, Problem, check_count, checked_problem

FORMAT_VERSION = 1
SHIPPED = Path(__file__).parent.parent / "tuning_db"

# The vendor's route costs more on the host, so it must win by more than noise.
_VENDOR_MARGIN = 0.98


class Entry(NamedTuple):
    problem: Problem
    compute_units: int
    config: Config  # The fastest of our kernels.
    time_us: float | None  # None for an estimate.
    versions: str = ""  # Of what made the entry.
    vendor_us: float | None = None  # None if the vendor's library does not take the problem.

    @property
    def key(self) -> tuple[Any, ...]:
        """Identifies the entry, and sorts problems that differ only in M together."""
        m, n, k, *kind = self.problem
        return (self.compute_units, *kind, n, k, m)

    @property
    def vendor_wins(self) -> bool:
        return self.vendor_us is not None and self.vendor_us < _VENDOR_MARGIN * (self.time_us or 0)


def user_folder() -> Path:
    if named := os.getenv("TORCH_FP8_TUNING_DB"):
        return files.user_path(named)
    from platformdirs import user_data_path

    return user_data_path("torch_fp8") / "tuning_db"


@functools.lru_cache(maxsize=4096, typed=True)
def _config(**fields: Any) -> Config:
    return Config(**fields).check()


def time_in(fields: dict[str, Any], name: str) -> float:
    value = fields[name]
    if type(value) not in (int, float) or not 0 < value < 1e30:
        raise ValueError(f"{name} is {value!r}, but it must be a positive number")
    return value


def decode(fields: dict[str, Any]) -> Entry:
    origin, units = fields["origin"], fields["compute_units"]
    if origin not in ("measured", "estimated"):
        raise ValueError(f"origin is {origin!r}, but it must be measured or estimated")
    check_count("compute_units", units)
    problem, config = checked_problem(**fields["problem"]), _config(**fields["config"])
    if bool(problem.heads) != (config.kernel == ATTENTION.kernel):
        raise ValueError(f"the kernel {config.kernel!r} does not run {problem}")
    if problem.heads and "vendor_us" in fields:
        raise ValueError("attention has no vendor_us, as it never runs on the vendor's library")
    return Entry(
        problem,
        units,
        config,
        time_in(fields, "time_us") if origin == "measured" else None,
        fields.get("versions", ""),
        time_in(fields, "vendor_us") if "vendor_us" in fields else None,
    )


def encode(entry: Entry) -> dict[str, Any]:
    times = {"time_us": entry.time_us, "vendor_us": entry.vendor_us}
    return {
        "problem": entry.problem.fields(),
        "compute_units": entry.compute_units,
        "config": entry.config._asdict(),
        "origin": "estimated" if entry.time_us is None else "measured",
        **{name: time for name, time in times.items() if time is not None},
        "versions": entry.versions,
    }


@contextmanager
def _without_collection() -> Iterator[None]:
    """Looking for cycles among so many new objects would double the time to load them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _header(path: Path) -> dict[str, Any]:
    return {"version": FORMAT_VERSION, "target": path.stem}


@_without_collection()
def read(path: Path) -> list[Entry]:
    """A missing file is empty."""
    return files.read(path, _header(path), "entries", decode)


def read_folder(folder: Path) -> dict[str, list[Entry]]:
    """The entries of each target. Recordings and benchmark results may share the folder."""
    entries = {}
    for path in sorted(folder.glob("*.json")):
        with suppress(files.OtherKindError):
            entries[path.stem] = read(path)
    return entries


def fastest(entries: Iterable[Entry]) -> dict[tuple[Any, ...], Entry]:
    """One entry for each key. Any measurement beats an estimate."""
    ranked = sorted(entries, key=lambda entry: entry.time_us or math.inf, reverse=True)
    return {entry.key: entry for entry in ranked}


def update(folder: Path, target: str, entries: Iterable[Entry], keep_faster: bool = False) -> Path:
    """Replaces the entries with the same keys, except that an estimate replaces no measurement.

    With `keep_faster`, nor does a slower measurement.
    """
    path = folder / f"{target}.json"
    with files.updating(path):
        merged = fastest(read(path))
        for entry in entries:
            replaces = entry.time_us and not keep_faster
            merged.update(fastest([entry] if replaces else [merged.get(entry.key, entry), entry]))
        files.write(path, _header(path), "entries", (encode(merged[key]) for key in sorted(merged)))
    return path


def kernel_names(target: devices.Target) -> set[str]:
    """Those that an entry may have."""
    return {ATTENTION.kernel, *(kernel.name for kernel in target.kernels)}


def _usable_entries(path: Path, target: devices.Target) -> list[Entry]:
    try:
        entries = read(path)
    except files.FileError as error:
        warnings.warn(f"torch_fp8 {error}. Calls run without it.", stacklevel=2)
        return []
    names = kernel_names(target)
    if gone := sorted({entry.config.kernel for entry in entries} - names):
        more = f" and {len(gone) - 3} more" * (len(gone) > 3)
        warnings.warn(
            f"torch_fp8: {path} names kernels that this build lacks: {', '.join(gone[:3])}{more}. "
            "Calls pass over those entries, and torch_fp8-tune replaces them.",
            stacklevel=2,
        )
    return [entry for entry in entries if entry.config.kernel in names] if gone else entries


@_without_collection()
def activate(folder: Path | None = None) -> None:
    """Makes calls use the entries in `folder` (by default the user's) and the shipped ones."""
    rows = []
    for origin, source in (("user", folder or user_folder()), ("shipped", SHIPPED)):
        for path in sorted(source.glob("*.json")):
            if not (target := devices.usable_target(path.stem)):
                continue
            rows += [
                (
                    target.name,
                    origin if entry.time_us else "estimated",
                    entry.compute_units,
                    entry.time_us or 0,
                    entry.vendor_wins,
                    tuple(entry.problem),  # pybind11 reads a NamedTuple far more slowly.
                    tuple(entry.config),
                )
                for entry in _usable_entries(path, target)
            ]
    _C.set_tuning_entries(rows)
