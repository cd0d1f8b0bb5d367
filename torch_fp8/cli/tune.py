"""torch_fp8-tune: finds the fastest configuration for each problem, and stores it."""

import argparse
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch

from torch_fp8 import devices, files
from torch_fp8.checkpoints import hugging_face
from torch_fp8.cli import common, progress
from torch_fp8.formats import DTYPES, HALF_DTYPES, NAMES, half_like, short_name
from torch_fp8.nn.scaled_tensor import WIDE_DTYPES
from torch_fp8.tuning import database, estimate, model_shapes, search, session, workloads
from torch_fp8.tuning.canonical import canonical
from torch_fp8.tuning.problem import MAX_EXTENT, VENDOR, Problem
from torch_fp8.tuning.worker import Outcome
from torch_fp8.verification import report

Item = TypeVar("Item", Outcome, database.Entry)

# For a model's attention. More sequences fill any card without a split.
_USUAL_SEQUENCES = (1, 2, 4, 8, 16, 32, 64, 128)
_MOST_SEQUENCES = 256


def _batch_sizes(text: str) -> list[int]:
    """`1-64` is its ends and the powers of two between them."""
    sizes = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d+)(?:(?:-|:|\.\.)(\d+))?\s*", part)
        if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]) <= MAX_EXTENT:
            raise argparse.ArgumentTypeError(f"{part!r} is not a size or a range such as 1-256")
        low, high = int(match[1]), int(match[2] or match[1])
        sizes |= {low, high, *(1 << i for i in range(31) if low < 1 << i < high)}
    return sorted(sizes)


def make_parser() -> common.Parser:
    parser = common.Parser(
        prog="torch_fp8-tune",
        description="Finds the fastest kernel for each problem, and stores it for later calls. "
        "With no problems, it takes the layers of common models.",
    )
    common.add_problem_arguments(parser)
    add = parser.add_argument
    add(
        "--model",
        type=os.path.expanduser,
        metavar="NAME",
        help="a Hugging Face model's name, folder or config.json",
    )
    add(
        "--tp",
        type=common.at_least(1),
        default=1,
        metavar="N",
        help="the model's tensor-parallel size",
    )
    add(
        "--fused",
        action="store_true",
        help="join q, k and v, and gate and up, as serving engines do",
    )
    add(
        "--batch-sizes",
        type=_batch_sizes,
        metavar="LIST",
        help="tokens in a call of the model, such as 1-256,2048 (default: "
        f"{workloads.GPU_ROWS} on a GPU, {workloads.CPU_ROWS} on a CPU)",
    )
    add(
        "--keys",
        type=_batch_sizes,
        metavar="LIST",
        help="also tune the model's attention, for decoding with so many keys, such as 1024-8192",
    )
    add(
        "--device",
        metavar="D",
        help="cpu, cuda, cuda:N, a list of them, or all for every GPU; each gets a worker "
        "(default: the GPU, if there is one)",
    )
    add(
        "--storage",
        metavar="FILE|URL",
        help="where tuners on several hosts share their studies "
        "(default: a journal in the database)",
    )
    add("--retune", action="store_true", help="also tune what the database already has")
    add(
        "--hang-timeout",
        type=common.at_least(0.1, float),
        default=session.Settings.hang_seconds,
        metavar="SECONDS",
        help="when a candidate counts as hung (default: %(default)g)",
    )
    add(
        "--db",
        type=files.user_path,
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
        type=files.user_path,
        metavar="DIR|FILE",
        help="add another database or a report of torch_fp8-check, keeping the faster entries",
    )
    return parser


def _database_in(folder: Path) -> dict[str, list[database.Entry]]:
    if not (entries := database.read_folder(folder)):
        raise ValueError(f"{folder} has no tuning files")
    return entries


def _route(entry: database.Entry) -> str:
    return VENDOR.kernel if entry.vendor_wins else str(entry.config)


def show(folder: Path) -> None:
    rows = [
        (target, e.compute_units, e.problem, e.time_us or "estimated", e.vendor_us, _route(e))
        for target, entries in _database_in(folder).items()
        for e in entries
    ]
    common.print_table(["target", "units", "problem", "us", "vendor, us", "configuration"], rows)


def merge(source: Path, folder: Path) -> None:
    found = _database_in(source) if source.is_dir() else dict([report.read_tuning(source)])
    for target, entries in found.items():
        path = database.update(folder, target, entries, keep_faster=True)
        print(f"Merged {len(entries)} entries into {path}")


def _with_progress(results: Iterable[Item], total: int) -> Iterator[Item]:
    with progress.shown("Tuning", total) as step:
        for result in results:
            step(result.problem)
            yield result


def _devices(text: str | None) -> list[torch.device]:
    if text and text.strip().lower() == "all":
        if not torch.cuda.device_count():
            raise ValueError("--device all means every GPU, but torch sees none. Try --device cpu.")
        text = ",".join(f"cuda:{index}" for index in range(torch.cuda.device_count()))
    chosen = [devices.resolve(name.strip() or None) for name in (text or "").split(",")]
    kinds = {"CPU" if d.type == "cpu" else torch.cuda.get_device_name(d) for d in chosen}
    if len(kinds) > 1:
        raise ValueError(f"the devices differ ({', '.join(sorted(kinds))}): tune each kind apart")
    return chosen


def _cache_template(out: str, target: devices.Target, page_size: int | None) -> Problem:
    """vLLM's paged cache has static scales, and `Fp8Cache` has one for each token."""
    half, scaling = "fp16" if out == "fp16" else "bf16", "tensor" if page_size else "row"
    out = "fp32" if out == "fp32" else half
    return Problem(1, 1, 1, half, target.native_type, out, scaling, page_size=page_size or 0)


def _in_models_type(template: Problem, config: Any, options: argparse.Namespace) -> Problem:
    """`load` and `from_pretrained` give a model the type in its config, which its layers return."""
    named = [DTYPES[short_name(x)] for x in (options.dtype, options.input_dtype) if x]
    if options.out_dtype or config.dtype not in WIDE_DTYPES or set(named) & set(HALF_DTYPES):
        return template
    if DTYPES[template.a] in HALF_DTYPES:
        template = template._replace(a=NAMES[half_like(config.dtype)])
    return template if options.out_scaling else template._replace(out=NAMES[config.dtype])


def _problems(options: argparse.Namespace, target: devices.Target) -> list[Problem]:
    if options.model and options.heads:
        raise ValueError("a model has heads of its own. For its attention, pass --keys")
    if options.model and options.page_size and not options.keys:
        raise ValueError("--page-size describes a model's attention, so it needs --keys")
    # With --keys, the size of a page is the model's, and no part of the other problems.
    others = argparse.Namespace(**vars(options) | {"page_size": None}) if options.keys else options
    template = common.template_of(others, target.native_type)
    workload = common.named_workload(options, template, has_model=bool(options.model))
    on_cpu = not target.is_gpu
    rows = options.batch_sizes or (workloads.CPU_ROWS if on_cpu else workloads.GPU_ROWS)
    if options.model:
        config = hugging_face.read_config(options.model)
        served = not options.scaling and not options.input_dtype
        template = _in_models_type(template, config, options)
        workload += model_shapes.derive(config, template, rows, options.tp, options.fused, served)
        if not workload:
            raise ValueError(f"{options.model} has no linear layers")
        if options.keys:
            cache = _cache_template(template.out, target, options.page_size)
            sequences = options.batch_sizes or _USUAL_SEQUENCES
            if not (sequences := [m for m in sequences if m <= _MOST_SEQUENCES]):
                raise ValueError(f"--keys needs a batch size of at most {_MOST_SEQUENCES}")
            workload += model_shapes.decoding(config, cache, sequences, options.keys, options.tp)
    elif options.tp > 1 or options.fused or options.keys or (workload and options.batch_sizes):
        raise ValueError(
            "--tp, --fused, --keys and --batch-sizes describe a model, so they need --model"
        )
    banded = workloads.Workload()
    for problem, calls in workload.items():
        banded[canonical(problem) if problem.heads else problem] += calls
    return workloads.costliest_first(banded or workloads.usual(template, rows, on_cpu))


def _with_cost_model(problems: list[Problem]) -> list[Problem]:
    if not (products := [problem for problem in problems if not problem.heads]):
        raise ValueError("attention has no cost model, so it can be tuned only on the card")
    if len(products) < len(problems):
        print("Attention has no cost model, so it is left out.", file=sys.stderr)
    return products


def measure(problems: list[Problem], options: argparse.Namespace, folder: Path) -> int:
    chosen = _devices(options.device)
    target = devices.target_of(chosen[0])
    path = folder / f"{target.name}.json"
    problems = session.distinct(problems, chosen[0])
    left = problems if options.retune else session.untuned(problems, chosen[0], folder)
    if len(left) < len(problems):
        done = f"{len(problems) - len(left)} of {len(problems)} problems"
        print(f"{done} are already in {path}. --retune measures them again.")
    budget = search.Budget(options.trials, options.timeout)
    settings = session.Settings(budget, options.storage, options.hang_timeout)
    rows = []
    try:
        outcomes = session.tune_all(left, chosen, settings, folder) if left else iter(())
        for outcome in _with_progress(outcomes, len(left)):
            for config, reason in outcome.rejected.items():
                print(f"{outcome.problem}: skipped {config}: {reason}", file=sys.stderr)
            if entry := outcome.entry:
                after = entry.vendor_us if entry.vendor_wins else entry.time_us
                rows.append(
                    (entry.problem, outcome.before_us, after, entry.vendor_us, _route(entry))
                )
            else:
                print(f"{outcome.problem} was not tuned: {outcome.failure}", file=sys.stderr)
    finally:
        if rows:
            header = ["problem", "before, us", "after, us", "vendor, us", "configuration"]
            common.print_table(header, rows)
            print(f"Saved in {path}")
    if rows and folder != database.user_folder():
        print(f"Programs use it when TORCH_FP8_TUNING_DB is {folder.resolve()}")
    return int(len(rows) < len(left))


@common.command(make_parser)
def main(options: argparse.Namespace) -> int:
    folder = options.db or database.user_folder()
    if options.show or options.merge:
        if options.problems or options.model:
            raise ValueError("--show and --merge take no problems")
        show(folder) if options.show else merge(options.merge, folder)
        return 0

    if options.estimate:
        target = devices.absent_amd_target(options.estimate)
    else:
        target = devices.target_of(_devices(options.device)[0])
    problems = _problems(options, target)
    if options.list:
        print(*problems, sep="\n")
    elif options.estimate:
        problems = estimate.distinct(_with_cost_model(problems), target)
        budget = search.Budget(options.trials, options.timeout)
        entries = list(
            _with_progress(estimate.estimate_all(problems, target, budget), len(problems))
        )
        common.print_table(["problem", "estimated best"], [(e.problem, e.config) for e in entries])
        print(f"Saved in {database.update(folder, target.name, entries)}")
    else:
        return measure(problems, options, folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
