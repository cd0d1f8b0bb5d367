"""torch_fp8-tune: finds the fastest configuration for each problem, and stores it."""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from torch_fp8 import devices
from torch_fp8.cli import common
from torch_fp8.tuning import database, estimate, search, session, workloads
from torch_fp8.tuning.problem import Problem

Item = TypeVar("Item")


def make_parser() -> common.Parser:
    parser = common.Parser(
        prog="torch_fp8-tune",
        description="Finds the fastest kernel for each problem, and stores it for later calls. "
        "With no problems, it takes the layers of common models.",
    )
    common.add_problem_arguments(parser)
    add = parser.add_argument
    add(
        "--db",
        type=Path,
        metavar="DIR",
        help=f"the database folder (default: {database.user_folder()})".replace("%", "%%"),
    )
    add(
        "--trials",
        type=common.at_least(1),
        default=search.Budget.trials,
        metavar="N",
        help="configurations to try for each problem (default: %(default)s)",
    )
    add(
        "--timeout",
        type=common.at_least(0.001, float),
        metavar="SECONDS",
        help="the longest search for one problem",
    )
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--list", action="store_true", help="print the distinct problems and exit")
    mode(
        "--estimate",
        metavar="TARGET",
        help="search on a cost model, for an AMD target that was built but is not present",
    )
    mode("--show", action="store_true", help="print the database and exit")
    mode(
        "--merge",
        type=Path,
        metavar="DIR",
        help="add another database, keeping the faster of two entries",
    )
    return parser


def _files_in(folder: Path) -> list[Path]:
    if not (files := sorted(folder.glob("*.json"))):
        raise ValueError(f"{folder} has no tuning files")
    return files


def show(folder: Path) -> None:
    rows = [
        (path.stem, entry.compute_units, entry.problem, entry.time_us or "estimated", entry.config)
        for path in _files_in(folder)
        for entry in database.read(path)
    ]
    common.print_table(["target", "units", "problem", "us", "configuration"], rows)


def merge(source: Path, folder: Path) -> None:
    for target, entries in {path.stem: database.read(path) for path in _files_in(source)}.items():
        path = database.update(folder, target, entries, keep_faster=True)
        print(f"Merged {len(entries)} entries into {path}")


def _with_progress(results: Iterable[Item], problems: list[Problem]) -> Iterable[Item]:
    console = Console(stderr=True)
    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task("Tuning", total=len(problems))
        for number, (result, problem) in enumerate(zip(results, problems, strict=True), 1):
            bar.advance(task)
            if not console.is_terminal:
                console.print(f"{number}/{len(problems)} {problem}", markup=False, soft_wrap=True)
            yield result


def measure(
    problems: list[Problem], options: argparse.Namespace, budget: search.Budget, folder: Path
) -> None:
    device, rows = devices.resolve(options.device), []
    try:
        for outcome in _with_progress(session.tune_all(problems, device, budget, folder), problems):
            for config, reason in outcome.rejected.items():
                print(f"{outcome.problem}: rejected {config}: {reason}", file=sys.stderr)
            rows.append((outcome.problem, outcome.before_us, outcome.time_us, outcome.config))
    finally:
        if rows:
            common.print_table(["problem", "before, us", "after, us", "configuration"], rows)
            print(f"Saved in {folder / devices.target_of(device).name}.json")


@common.command(make_parser)
def main(options: argparse.Namespace) -> int:
    folder = options.db or database.user_folder()
    if options.show or options.merge:
        if options.problems:
            raise ValueError("--show and --merge take no problems")
        show(folder) if options.show else merge(options.merge, folder)
        return 0

    target = (
        devices.absent_amd_target(options.estimate)
        if options.estimate
        else devices.target_of(options.device)
    )
    template = common.template_of(options, target.native_type)
    problems = common.named_problems(options, template) or workloads.usual_problems(template)
    budget = search.Budget(options.trials, options.timeout)
    if options.list:
        print(*problems, sep="\n")
    elif options.estimate:
        entries = list(_with_progress(estimate.estimate_all(problems, target, budget), problems))
        common.print_table(["problem", "estimated best"], [(e.problem, e.config) for e in entries])
        print(f"Saved in {database.update(folder, target.name, entries)}")
    else:
        measure(problems, options, budget, folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
