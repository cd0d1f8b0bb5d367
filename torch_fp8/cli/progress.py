"""Shows on stderr how far a command has come."""

import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)


@contextmanager
def shown(title: str, total: int, before: bool = False) -> Iterator[Callable[[object], None]]:
    """Gives a function to call after each item, or `before` it. A terminal gets a bar, and a log
    gets a line for each."""
    console, numbers = Console(stderr=True), itertools.count(1)
    bar = Progress(
        title,
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        refresh_per_second=1,  # Drawing takes time from what is being measured.
        redirect_stdout=sys.stdout.isatty(),
    )
    task = bar.add_task("", total=total)

    def step(item: object) -> None:
        number = next(numbers)
        bar.update(task, completed=number - before, description=str(item), refresh=True)
        if not console.is_terminal:
            print(f"{number}/{total} {item}", file=sys.stderr, flush=True)

    with bar:
        yield step
