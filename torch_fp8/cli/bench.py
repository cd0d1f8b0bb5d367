"""torch_fp8-bench: the profiler."""

import argparse
import importlib.util
import sys
from collections.abc import Sequence

import torch

from torch_fp8 import backend, devices, files
from torch_fp8.bench import measure, pools, report
from torch_fp8.cli import common, progress
from torch_fp8.formats import short_name
from torch_fp8.override import end_overrides
from torch_fp8.tuning.operands import FILLS
from torch_fp8.tuning.problem import Problem

_DEFAULT_SHAPES = ["1x4096x4096", "16x4096x4096", "256x4096x4096"]


def _splits(text: str) -> list[int]:
    return [int(word) for word in text.split(",")]


def make_parser() -> common.Parser:
    parser = common.Parser(
        prog="torch_fp8-bench",
        description="Checks and times products, attention and pools, beside PyTorch's FP8 and bf16 "
        "paths. It exits with status 1 if a result is wrong or a time has regressed.",
    )
    common.add_problem_arguments(parser)
    add, defaults, count = parser.add_argument, measure.Settings(), common.at_least(1)
    add("--pool", choices=pools.POOLS, help="run a pool on shapes such as 8x64x56x56")
    add("--pool-size", type=count, metavar="N", help="its window along each axis (default: 2)")
    add("--pool-stride", type=count, metavar="N", help="default: its size")
    add("--pool-padding", type=common.at_least(0), metavar="N", help="default: 0")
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
    add(
        "--split-k",
        type=_splits,
        default=[],
        metavar="N,N",
        help="one or several splits of K or of the keys",
    )
    add(
        "--rotate",
        type=count,
        metavar="N",
        help="copies of b, the keys or a pool's input to take turns with "
        "(default: enough to exceed the cache)",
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
        peers=() if options.no_peers else measure.Settings.peers,
    )


def _pools(options: argparse.Namespace, native_type: str) -> list[pools.PoolProblem]:
    others = argparse.Namespace(**vars(options) | {"dtype": None, "out_dtype": None})
    if common.template_of(others, native_type) != Problem(1, 2, 32, native_type, native_type):
        raise ValueError("of the options for problems, a pool takes only --dtype and --out-dtype")
    if not options.problems:
        raise ValueError("--pool needs the shape of an input, such as 8x64x56x56")
    a, size = short_name(options.dtype or native_type), options.pool_size or 2
    kind = (a, short_name(options.out_dtype or a), size, options.pool_stride or size)
    return [
        pools.PoolProblem(options.pool, shape, *kind, options.pool_padding or 0).check()
        for shape in map(pools.shape_in, options.problems)
    ]


def _problems(options: argparse.Namespace, native_type: str) -> Sequence[measure.AnyProblem]:
    if options.pool:
        return _pools(options, native_type)
    if options.pool_size or options.pool_stride or options.pool_padding:
        raise ValueError("--pool-size, --pool-stride and --pool-padding need --pool")
    options.problems = options.problems or _DEFAULT_SHAPES * (not options.heads)
    return list(common.named_workload(options, common.template_of(options, native_type)))


def _check_outputs(options: argparse.Namespace) -> None:
    """Before the measurements, which would otherwise be lost."""
    for path in filter(None, (options.json, options.plot)):
        if not path.parent.is_dir() or path.is_dir():
            raise ValueError(f"cannot write {path}: it must name a file in a folder that exists")
        if path.resolve() in (files.user_path(each).resolve() for each in options.problems):
            raise ValueError(f"cannot write {path}: it holds the problems")
        files.check_replaceable(path)
    if options.plot and options.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"cannot draw {options.plot}: it must end in .png, .svg or .pdf")
    if options.plot and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib: pip install matplotlib")


def _print_tensors(operands: measure.AnyOperands) -> None:
    tensors = vars(operands)
    for name, tensor in (
        tensors if "out" in tensors else tensors | {"out": operands.run()}
    ).items():
        if isinstance(tensor, torch.Tensor):
            print(f"{name} =\n{tensor.float().cpu().numpy()}")


def print_results(results: Sequence[measure.Result]) -> None:
    def check(error: float | None) -> str | None:
        return None if error is None else "ok" if error <= 1 else "WRONG"

    has_copy = any("copy" in result.peer_us for result in results)
    peers = ["FP8", "bf16", *["copy"] * has_copy]
    rows = [
        (
            r.problem,
            r.time_us,
            r.tflops,
            r.gigabytes_per_second,
            *(r.ratio(peer.lower()) for peer in peers),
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
            *(f"vs {peer}" for peer in peers),
            "check",
            "source",
            "configuration",
        ],
        rows,
    )


def _has_regressed(
    results: Sequence[measure.Result], earlier: dict[measure.AnyProblem, float], tolerance: float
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
    problems = _problems(options, devices.target_of(device).native_type)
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
    except BaseException:
        if results and options.json and files.holds_content(options.json):
            options.json = options.json.with_name(f"{options.json.name}.partial")
            print(f"The results so far go to {options.json}.", file=sys.stderr)
        raise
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
