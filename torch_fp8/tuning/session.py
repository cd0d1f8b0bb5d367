"""Tunes a list of problems, saving each result as it comes."""

from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path

import torch

from torch_fp8.devices import target_of
from torch_fp8.tuning import database, search
from torch_fp8.tuning.problem import Problem


def versions() -> str:
    try:
        own = metadata.version("torch_fp8")
    except metadata.PackageNotFoundError:
        own = "(not installed)"
    return f"torch_fp8 {own}, torch {torch.__version__}"


def tune_all(
    problems: Sequence[Problem],
    device: torch.device,
    budget: search.Budget,
    folder: Path | None = None,
) -> Iterator[search.Outcome]:
    """Each outcome is on disk before it is yielded. Afterwards, this process uses them all."""
    folder = folder or database.user_folder()
    target, made_with = target_of(device), versions()
    database.update(folder, target.name, [])  # Fails now, not after the first search.
    database.activate(folder)
    try:
        for problem in problems:
            outcome = search.tune(problem, device, budget)
            entry = database.Entry(
                outcome.problem,
                target.compute_units,
                outcome.config,
                round(outcome.time_us, 2),
                made_with,
            )
            database.update(folder, target.name, [entry])
            yield outcome
    finally:
        database.activate(folder)
