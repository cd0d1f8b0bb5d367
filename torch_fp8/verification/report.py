"""One file with a card's checks, timings and tuning, for its owner to send. docs/tuning.md has the
format."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch_fp8 import files
from torch_fp8.bench.measure import Result
from torch_fp8.bench.report import record_of
from torch_fp8.tuning import database

_HEADER = {"version": 1, "kind": "torch_fp8 report"}
PASSED = "passed"
UNFINISHED = "unfinished"


@dataclass
class Report:
    device: dict[str, Any]
    verdict: str = UNFINISHED
    checks: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # What was not tuned or timed, and why.
    timings: list[Result] = field(default_factory=list)
    entries: list[database.Entry] = field(default_factory=list)

    def write(self, path: Path) -> None:
        document = {
            **_HEADER,
            "device": self.device,
            "verdict": _without_paths(self.verdict),
            "checks": {name: _without_paths(text) for name, text in self.checks.items()},
            "skipped": {name: _without_paths(text) for name, text in self.skipped.items()},
            "timings": [record_of(result) for result in self.timings],
            "entries": [database.encode(entry) for entry in self.entries],
        }
        with files.replacing(path) as file:
            file.write(f"{json.dumps(document, indent=1)}\n".encode())


def _without_paths(message: str) -> str:
    """An error may name a file, and any part of its path may name its user."""
    return re.sub(r"(?<![\w/])/[^:'\"]+", "(a file)", message)


def read_tuning(path: Path) -> tuple[str, list[database.Entry]]:
    """The target and its entries, if they can be trusted."""
    try:
        content = files.content_of(path, files.MAX_FILE_BYTES)
        document, entries = files.parse(path, content, _HEADER, "entries", database.decode)
        device, checks = document["device"], dict(document["checks"])
        # It becomes a file's name.
        if not re.fullmatch(r"[a-z][a-z0-9_]*", target := device["target"]):
            raise ValueError(f"{target!r} is not a target")
        if failed := [name for name, outcome in checks.items() if outcome != PASSED]:
            raise ValueError(f"the device did not pass {failed[0]}: {checks[failed[0]]}")
        if document["verdict"] != PASSED:
            raise ValueError(f"its verdict is: {document['verdict']}")
        if override := device.get("HSA_OVERRIDE_GFX_VERSION"):
            raise ValueError(f"HSA_OVERRIDE_GFX_VERSION was {override}, so the card may be another")
        if not checks or not entries:
            raise ValueError(f"it has no {'tuning results' if checks else 'checks'}")
    except files.OtherKindError as error:
        raise files.FileError(
            f"cannot merge {path}: it is not a report. To merge a database, name its folder."
        ) from error
    except files.FileError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise files.FileError(f"cannot merge {path}: {cause}") from error
    return target, entries
