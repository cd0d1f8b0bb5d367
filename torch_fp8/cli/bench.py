"""torch_fp8-bench: the profiler."""

import argparse
import importlib.util
import sys
from collections.abc import Sequence

import torch

from torch_fp8 import backend, devices
from torch_fp8.bench import measure, report
from torch_fp8.cli import common, progress
from torch_fp8.override import end_overrides
from torch_fp8.tuning import files
from torch_fp8.tuning.operands import FILLS, Operands
from torch_fp8.tuning.problem import Problem

_DEFAULT_SHAPES = ["1x4096x4096", "16x4096x4096", "256x4096x4096"]


def _splits(text: str) -> list[int]:
    return [int(word) for word in text.split(",")]


def make_parser() -> common.Parser:
    parser = common.Parser(
        prog="torch_fp8-bench",
        description="Checks and times products, beside PyTorch's FP8 and bf16 paths. It exits with "
        "status 1 if a result is wrong or a time has regressed.",
    )
    common.add_problem_arguments(parser)
    add, defaults, count = parser.add_argument, measure.Settings(), common.at_least(1)
    add("--device", metavar="D", help="cpu, cuda or cuda:N (default: the GPU, if there is one)")
    for name, layout in zip("ab", defaults.layouts, strict=True):
        add(
            f"--layout-{name}",
            choices=["row", "col"],
            default=layout,
            help=f"{name} is row- or column-major (default: {layout})",
        )
    for name in ("a", "b", "out"):
        add(
            f"--stride-{name}",
            type=count,
            metavar="N",
            help=f"elements between the rows or columns of {name}",
        )
    add(
        "--init",
        choices=list(FILLS),
        default=defaults.fill,
        help="the operands' values (default: normal)",
    )
    add(
        "--kernel",
        metavar="NAME",
        help="a name, a glob pattern, or all (default: what dispatch chooses)",
    )
    add("--split-k", type=_splits, default=[], metavar="N,N", help="one or several splits of K")
    add(
        "--rotate",
        type=count,
        metavar="N",
        help="copies of b to take turns with (default: enough to exceed the cache)",
    )
    add(
        "--warmup",
        type=common.at_least(0),
        default=defaults.warmup,
        metavar="N",
        help="untimed passes (default: %(default)s)",
    )
    add(
        "--iterations",
        type=count,
        default=defaults.iterations,
        metavar="N",
        help="timed passes, of which the median counts (default: %(default)s)",
    )
    add("--no-verify", action="store_true", help="do not check results")
    add("--no-peers", action="store_true", help="do not time PyTorch")
    add("--print", action="store_true", help="print the tensors; large ones are abridged")
    add("--json", type=files.user_path, metavar="FILE", help="write the results")
    add(
        "--plot",
        type=files.user_path,
        metavar="FILE",
        help="draw the results, as .png, .svg or .pdf",
    )
    add(
        "--compare",
        type=files.user_path,
        metavar="FILE",
        help="flag regressions against an earlier --json",
    )
    add(
        "--tolerance",
        type=common.at_least(0, float),
        default=5.0,
        metavar="PERCENT",
        help="the slowdown that counts as one (default: 5)",
    )
    return parser


def _settings(options: argparse.Namespace) -> measure.Settings:
    return measure.Settings(
        fill=options.init,
        layouts=(options.layout_a, options.layout_b),
        strides=(options.stride_a, options.stride_b, options.stride_out),
        kernels=options.kernel,
        splits=options.split_k,
        copies=options.rotate,
        warmup=options.warmup,
        iterations=options.iterations,
        verify=not options.no_verify,
        peers=() if options.no_peers else tuple(measure.PEERS),
    )


def _check_outputs(options: argparse.Namespace) -> None:
    """Before the measurements, which would otherwise be lost."""
    for path in filter(None, (options.json, options.plot)):
        if not path.parent.is_dir() or path.is_dir():
            raise ValueError(f"cannot write {path}: it must name a file in a folder that exists")
        files.check_replaceable(path)
    if options.plot and options.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"cannot draw {options.plot}: it must end in .png, .svg or .pdf")
    if options.plot and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib: pip install matplotlib")


def _print_tensors(operands: Operands) -> None:
    for name in ("a", "scale_a", "b", "scale_b", "offsets", "out"):
        if (tensor := getattr(operands, name)) is not None:
            print(f"{name} =\n{tensor.float().cpu().numpy()}")


def print_results(results: Sequence[measure.Result]) -> None:
    def check(error: float | None) -> str | None:
        return None if error is None else "ok" if error <= 1 else "WRONG"

    rows = [
        (
            r.problem,
            r.time_us,
            r.tflops,
            r.gigabytes_per_second,
            r.ratio("fp8"),
            r.ratio("bf16"),
            check(r.error),
            r.source,
            r.config,
        )
        for r in results
    ]
    common.print_table(
        [
            "problem",
            "us",
            "TFLOP/s",
            "GB/s",
            "vs FP8",
            "vs bf16",
            "check",
            "source",
            "configuration",
        ],
        rows,
    )


def _has_regressed(
    results: Sequence[measure.Result], earlier: dict[Problem, float], tolerance: float
) -> bool:
    pairs = report.compare(results, earlier)
    if not pairs:
        raise ValueError("the earlier run has none of these problems")
    slower = {
        problem for problem, (then, now) in pairs.items() if now > then * (1 + tolerance / 100)
    }
    rows = [
        (p, then, now, f"{now / then - 1:+.1%}", "REGRESSION" * (p in slower))
        for p, (then, now) in pairs.items()
    ]
    common.print_table(["problem", "earlier, us", "now, us", "change", ""], rows)
    return bool(slower)


@common.command(make_parser)
def main(options: argparse.Namespace) -> int:
    backend.require_kernels()
    end_overrides()
    device, settings = devices.resolve(options.device), _settings(options)
    options.problems = options.problems or _DEFAULT_SHAPES
    problems = common.named_workload(
        options, common.template_of(options, devices.target_of(device).native_type)
    )
    _check_outputs(options)
    earlier_machine, earlier = report.read_times(options.compare) if options.compare else ("", {})
    machine = f"{devices.describe(device)}, torch {torch.__version__}"
    print(machine, flush=True)

    results: list[measure.Result] = []
    try:
        with progress.shown("Measuring", len(problems), before=True) as step:
            for problem in problems:
                step(problem)
                operands = measure.make_operands(problem, device, settings)
                results += measure.measure(operands, settings)
                if options.print:
                    _print_tensors(operands)
    finally:
        if results:
            print_results(results)
        if results and options.json:
            report.write_json(options.json, results, machine)
    if options.plot:
        report.plot(options.plot, results, machine)
    if options.compare and earlier_machine != machine:
        print(f"The earlier run was on {earlier_machine}.")
    regressed = options.compare and _has_regressed(results, earlier, options.tolerance)
    return int(regressed or any(result.time_us is None for result in results))


if __name__ == "__main__":
    sys.exit(main())
