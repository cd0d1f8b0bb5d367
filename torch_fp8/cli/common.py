"""What the commands share: arguments that name problems, and the way errors are reported."""

import argparse
import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from rich.console import Console
from rich.table import Table
from rich.text import Text

from torch_fp8.formats import DTYPES, FOUR_BIT_DTYPES, short_name
from torch_fp8.recipes import EPILOGUE_LAYOUTS, RECIPES
from torch_fp8.tuning import workloads
from torch_fp8.tuning.problem import ATTENTION_FIELDS, Problem

# Unlike the options for types, these only fill in what a file leaves unsaid.
_FILLING_FLAGS = {
    "fast_accum": "--fast-accum",
    "batch": "--batch",
    "groups": "--groups",
    "listed": "--as-list",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {' '.join(message.split())}\n")


def at_least(least: float, kind: Callable[[str], float] = int) -> Callable[[str], float]:
    def number(text: str) -> float:
        value = kind(text)
        if not value >= least:
            raise argparse.ArgumentTypeError(f"{text} is less than {least}")
        return value

    return number


def add_problem_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "problems",
        nargs="*",
        metavar="MxNxK|FILE",
        help="a shape, a recording, a CSV table, or a TunableOp, AITER or hipBLASLt list",
    )
    add(
        "--scaling",
        type=str.lower,
        choices=list(RECIPES),
        help="default: what a file says, or else row",
    )
    add("--dtype", metavar="T", help="the operands' type (default: the device's own e4m3)")
    add("--input-dtype", metavar="T", help="the type of a, if it differs: bf16 for weight-only")
    add("--out-dtype", metavar="T", help="default: the 16-bit operand's type, or else bf16")
    add("--fast-accum", action="store_true", help="let the matrix unit accumulate all of K")
    add("--batch", type=at_least(1), default=1, metavar="B", help="matrices in a batch")
    add(
        "--groups",
        type=at_least(0),
        default=0,
        metavar="G",
        help="uneven groups that the M rows form",
    )
    add("--as-list", action="store_true", help="run the batch as one gemm_list")
    add("--gated", action="store_true", help="run gated_gemm; N counts the gate's and up columns")
    add(
        "--out-scaling",
        type=str.lower,
        choices=list(EPILOGUE_LAYOUTS),
        help="quantise a gated result, by default to the device's own e4m3",
    )
    add(
        "--taps",
        type=at_least(0),
        default=0,
        metavar="T",
        help="run conv with T taps in its window; K is T times the channels",
    )
    count = at_least(1)
    add(
        "--heads",
        type=count,
        metavar="H",
        help="run attention: M sequences, N keys, H heads of size K",
    )
    add("--kv-heads", type=count, metavar="H", help="the heads of keys (default: as many)")
    add("--queries", type=count, metavar="Q", help="of each sequence (default: 1, for decoding)")
    add("--page-size", type=count, metavar="P", help="run paged_attention with such pages")
    add("--causal", action="store_true", help="give attention a causal mask")


def template_of(options: argparse.Namespace, native_type: str) -> Problem:
    """The problem that the options describe, apart from its sizes."""
    b = short_name(options.dtype or native_type)
    has_wide_a = options.heads or DTYPES[b] in FOUR_BIT_DTYPES
    a = short_name(options.input_dtype or ("bf16" if has_wide_a else b))
    half = "fp16" if "fp16" in (a, b) else "bf16"
    out = short_name(options.out_dtype or (native_type if options.out_scaling else half))
    # Bare sums have no scale, and int4 layers have no global scale, which is what `row` would mean.
    usual_scaling = "tensor" if out == "int32" or b == "int4" else "mx" if a == "e2m1" else "row"
    kind = (
        options.scaling or usual_scaling,
        options.fast_accum,
        options.batch,
        options.groups,
    )
    gate = {"gated": options.gated, "out_scaling": options.out_scaling or "none"}
    attention: dict[str, Any] = {name: getattr(options, name) or 0 for name in ATTENTION_FIELDS}
    if options.heads:
        attention.update(kv_heads=options.kv_heads or options.heads, queries=options.queries or 1)
    k = 32 * max(options.taps, 1)
    product = Problem(1, 2, k, a, b, out, *kind, listed=options.as_list, taps=options.taps)
    return product._replace(**gate | attention).check()


def _warn_of_unused_flags(template: Problem, sources: Sequence[workloads.Workload]) -> None:
    for name, flag in _FILLING_FLAGS.items():
        value = getattr(template, name)
        is_taken = any(all(getattr(p, name) == value for p in source) for source in sources)
        if sources and value != Problem._field_defaults[name] and not is_taken:
            print(
                f"{flag} has no effect on problems that have their own, as a recording's do.",
                file=sys.stderr,
            )


def _overridden(problem: Problem, overrides: dict[str, Any], template: Problem) -> Problem:
    changed = problem._replace(**overrides)
    if changed != problem and problem.out == "int32":  # No other kind gives bare sums.
        changed = changed._replace(out=template.out)
    return changed.check()


def named_workload(
    options: argparse.Namespace, template: Problem, has_model: bool = False
) -> workloads.Workload:
    """Types, scalings and a gate that are given as options replace those in a file: with
    `--heads` those of attention, and otherwise those of products."""
    if template.heads and not options.problems:
        raise ValueError("--heads needs a shape: sequences x keys x the size of a head")
    given = {
        "a": options.input_dtype or options.dtype,
        "b": options.dtype,
        "out": options.out_dtype or options.out_scaling,
        "scaling": options.scaling,
        "gated": options.gated,
        "out_scaling": options.out_scaling,
        "taps": options.taps,
    }
    overrides = {name: getattr(template, name) for name, value in given.items() if value}
    workload = workloads.Workload()
    sources = [workloads.read(argument, template) for argument in options.problems]
    if not has_model:
        _warn_of_unused_flags(template, sources)
    for source in sources:
        for problem, calls in source.items():
            is_meant = bool(problem.heads) == bool(template.heads)
            workload[_overridden(problem, overrides, template) if is_meant else problem] += calls
    return workload


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*header, box=None, pad_edge=False)
    for row in rows:
        table.add_row(
            *(
                Text(
                    "-" if cell is None else f"{cell:.2f}" if isinstance(cell, float) else str(cell)
                )
                for cell in row
            )
        )
    Console(width=400).print(table)  # Lines are never cut, so that they can be copied and searched.


def command(
    make_parser: Callable[[], Parser],
) -> Callable[[Callable[[argparse.Namespace], int]], Callable[..., int]]:
    """Bad input ends with status 2 and one line, and a failure on the device with status 1."""

    def decorate(run: Callable[[argparse.Namespace], int]) -> Callable[..., int]:
        @functools.wraps(run)
        def main(arguments: Sequence[str] | None = None) -> int:
            parser = make_parser()
            try:
                return run(parser.parse_intermixed_args(arguments))
            except (ValueError, OSError) as error:
                parser.error(str(error))
            except RuntimeError as error:
                print(f"{parser.prog}: {error}", file=sys.stderr)
                return 1
            except KeyboardInterrupt:
                return 130

        return main

    return decorate
