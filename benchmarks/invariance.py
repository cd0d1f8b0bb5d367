"""The time with batch invariance over the time without it on a GPU, for shapes nobody tuned."""

import argparse
import itertools
import math
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from experts import LAYERS, Layer
from layers import GPU, random
from shapes import ROWS, WEIGHTS
from torch import Tensor

import torch_fp8
from torch_fp8 import devices, reference
from torch_fp8.cli.common import print_table
from torch_fp8.recipes import RECIPES, input_scaling_of
from torch_fp8.tuning import timing
from torch_fp8.tuning.operands import Operands
from torch_fp8.tuning.problem import Problem

# The recipe, and whether the input stays in 16 bits.
KINDS = {"row": ("row", False), "block": ("block", False), "weight-only": ("row", True)}
GEMM_KINDS: dict[str, tuple[Any, ...]] = {**KINDS, "int4": ("row", True, "int4")}
SIZES = {m: size for size, rows in ROWS.items() for m in rows}
MOST_ROWS = max(SIZES)
EXPERTS = ("Mixtral 8x7B", "Qwen3 30B")


class Case(NamedTuple):
    m: int
    is_right: bool
    is_invariant: bool  # Its rows have the bits that they have in the largest batch.
    calls: Sequence[timing.Call]


def under(invariant: bool, call: Callable[[], Any]) -> Any:
    with torch_fp8.batch_invariant(invariant):
        return call()


def first_rows(whole: Operands, m: int) -> Operands:
    scale = None if whole.scale_a is None else whole.scale_a[:m]
    problem = whole.problem._replace(m=m)
    return replace(whole, problem=problem, a=whole.a[:m], scale_a=scale, out=whole.out[:m])


def gemm_cases(n: int, k: int, scaling: str, weight_only: bool, b: str = "") -> Iterator[Case]:
    """Sums of integers are exact in any order, so only random values can show invariance."""
    fp8 = devices.target_of(GPU).native_type
    problem = Problem(MOST_ROWS, n, k, "bf16" if weight_only else fp8, b or fp8, scaling=scaling)
    integers, normal = Operands.exact(problem, GPU), Operands.make(problem, GPU)
    expected, bits = integers.expected(), under(True, normal.run_poisoned).clone()
    copies = timing.copies_to_leave_cache(normal.b.nbytes, GPU, 2 * n * k)
    weights = [normal.b, *(normal.with_own_weights().b for _ in range(copies - 1))]
    for m, size in SIZES.items():
        exact, timed = first_rows(integers, m), first_rows(normal, m)
        count = timing.copies_to_leave_cache(normal.b.nbytes, GPU, 2 * m * n * k)
        repeats = 1 if size == "prefill" else math.ceil(8 / count)
        yield Case(
            m,
            all(torch.equal(under(on, exact.run_poisoned), expected[:m]) for on in (True, False)),
            torch.equal(under(True, timed.run_poisoned), bits[:m]),
            [replace(timed, b=each).run for each in weights[:count] * repeats],
        )


def moe_cases(layer: Layer, scaling: str, weight_only: bool) -> Iterator[Case]:
    """Each timed call has its own routing, so that a few tokens do not find their experts in L2."""
    (up, scale_up), (down, scale_down) = (
        torch_fp8.quantize(w, None, RECIPES[scaling].weight.name) for w in layer.weights()
    )
    options = ("silu", scale_up, scale_down, None, None, input_scaling_of(scaling, weight_only))
    x, routings = random(MOST_ROWS, layer.hidden), [layer.routing(MOST_ROWS) for _ in range(8)]

    def call(module: Any, m: int, ids: Tensor, weights: Tensor) -> Callable[[], Tensor]:
        return partial(module.moe, x[:m], up, down, ids[:m], weights[:m], *options)

    expected = call(reference, MOST_ROWS, *routings[0])().float()
    bound = 0.02 * expected.norm(dim=1)
    bits = under(True, call(torch_fp8, MOST_ROWS, *routings[0]))
    for m, size in SIZES.items():
        calls = [call(torch_fp8, m, *each) for each in routings[: 8 if size == "decode" else 2]]
        results = [under(on, calls[0]) for on in (True, False)]
        yield Case(
            m,
            all(((y - expected[:m]).norm(dim=1) <= bound[:m]).all() for y in results),
            torch.equal(results[0], bits[:m]),
            calls,
        )


def all_cases() -> Iterator[tuple[str, str, Case]]:
    """Each comes after its row of the table and the name of its weights."""
    for (kind, recipe), (n, k) in itertools.product(GEMM_KINDS.items(), WEIGHTS):
        yield from ((f"gemm, {kind}", f"{n}x{k}", each) for each in gemm_cases(n, k, *recipe))
    for (kind, recipe), name in itertools.product(KINDS.items(), EXPERTS):
        yield from ((f"moe, {kind}", name, each) for each in moe_cases(LAYERS[name], *recipe))


def times_us(calls: Sequence[timing.Call]) -> list[float]:
    """With invariance, and without it."""
    timers = [
        timing.Timer([partial(under, on, call) for call in calls], GPU) for on in (True, False)
    ]
    return timing.median_times_us(timers, 5, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--each", action="store_true", help="also print each shape's times")
    options = parser.parse_args()

    torch.manual_seed(0)
    results: dict[str, dict[str, list[float]]] = defaultdict(lambda: {size: [] for size in ROWS})
    faults = []
    for work, weights, case in all_cases():
        label = f"{work}, {weights}, {case.m} rows"
        if not (case.is_right and case.is_invariant):
            faults.append(f"{label}: {'not invariant' if case.is_right else 'a wrong result'}")
            continue
        invariant_us, usual_us = times_us(case.calls)
        results[work][SIZES[case.m]].append(invariant_us / usual_us)
        if options.each:
            print(f"{label}: {invariant_us:.1f} us over {usual_us:.1f}", flush=True)

    print(f"{devices.describe(GPU)}, torch {torch.__version__}")
    summaries = (statistics.geometric_mean, max)
    print_table(
        ["work", *(title for size in ROWS for title in (size, "worst"))],
        [
            (work, *(of(each) if each else None for each in by_size.values() for of in summaries))
            for work, by_size in results.items()
        ],
    )
    if faults:
        sys.exit("\n".join(["These failed their check, and were not timed:", *faults]))


if __name__ == "__main__":
    with torch.inference_mode():
        main()
