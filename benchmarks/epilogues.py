"""Each fused epilogue's time over the plain product's on a GPU, for shapes that nobody tuned."""

import argparse
import itertools
import math
import statistics
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from shapes import MODELS, ROWS

from torch_fp8 import devices, reference
from torch_fp8.cli.common import print_table
from torch_fp8.tuning import timing
from torch_fp8.tuning.operands import Operands
from torch_fp8.tuning.problem import Problem

PLAIN = "plain"


def with_epilogues(plain: Operands, gated: bool) -> dict[str, Operands]:
    """The plain product, and the same operands with each epilogue."""
    problem, device = plain.problem, plain.out.device
    fp8 = devices.native_dtype(device)
    if gated:
        half = plain.out[:, : problem.n // 2]
        quantized = problem._replace(gated=True, out=problem.a)
        return {
            PLAIN: plain,
            "gated": replace(plain, problem=problem._replace(gated=True), out=half.clone()),
            **{
                f"gated, {scaling} output": replace(
                    plain, problem=quantized._replace(out_scaling=scaling), out=half.to(fp8)
                )
                for scaling in ("1x128", "mx")
            },
        }
    wide = torch.randint_like(plain.out, -9, 10)
    arguments: dict[str, dict[str, Any]] = {
        PLAIN: {},
        "bias": {"bias": wide[0].clone()},
        **{name: {"activation": name} for name in reference.ACTIVATIONS if name != "none"},
        "addend": {"addend": wide},
    }
    return {
        **{name: replace(plain, epilogue=each) for name, each in arguments.items()},
        "FP8 output": replace(
            plain,
            out=plain.out.to(fp8),
            epilogue={"scale_out": torch.tensor(3.0, device=device)},
        ),
    }


def check(name: str, operands: Operands) -> None:
    """The integers' product is exact, so only an activation can move a result by one rounding."""
    if operands.problem.gated:
        operands = replace(operands, epilogue={"activation": "relu"})
    rounds = operands.epilogue.get("activation", "relu") != "relu"
    torch.testing.assert_close(
        operands.run_poisoned().float(),
        operands.expected().float(),
        rtol=rounds * torch.finfo(torch.bfloat16).eps,
        atol=rounds * 1e-5,
        msg=lambda message: f"{operands.problem} with {name}: {message}",
    )


def ratios(problem: Problem, gated: bool, device: torch.device) -> dict[str, float]:
    for name, exact in with_epilogues(Operands.exact(problem, device), gated).items():
        check(name, exact)
    first = Operands.make(problem, device)
    copies = timing.copies_to_leave_cache(first.b.nbytes, device, problem.operations)
    weights = [first.b, *(first.with_own_weights().b for _ in range(copies - 1))]
    weights *= math.ceil(8 / copies)
    variants = with_epilogues(first, gated)
    timers = [
        timing.Timer([replace(each, b=b).run for b in weights], device)
        for each in variants.values()
    ]
    times = dict(zip(variants, timing.median_times_us(timers, 7, 1), strict=True))
    return {name: us / times[PLAIN] for name, us in times.items() if name != PLAIN}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--scalings", nargs="+", default=["row", "block"])
    parser.add_argument("--each", action="store_true", help="also print each shape's ratios")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU.")
    device = devices.resolve()
    fp8 = devices.target_of(device).native_type

    results: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for size, scaling, (hidden, width) in itertools.product(
        options.sizes, options.scalings, MODELS.values()
    ):
        layers = [(width, hidden, False), (hidden, width, False), (2 * width, hidden, True)]
        for m, (n, k, gated) in itertools.product(ROWS[size], layers):
            problem = Problem(m, n, k, fp8, fp8, scaling=scaling)
            measured = ratios(problem, gated, device)
            for name, ratio in measured.items():
                results[name][size].append(ratio)
            if options.each:
                print(problem, *(f"{ratio:.2f}" for ratio in measured.values()), flush=True)

    print(f"{devices.describe(device)}, torch {torch.__version__}")
    summaries = (statistics.geometric_mean, max)
    print_table(
        ["epilogue", *(title for size in options.sizes for title in (size, "worst"))],
        [
            (name, *(summary(each) for each in by_size.values() for summary in summaries))
            for name, by_size in results.items()
        ],
    )


if __name__ == "__main__":
    with torch.inference_mode():
        main()
