"""Every kind of product that docs/operators.md allows, beside bf16, with the worst first.

Each pair of types and scaling runs as a plain product, and the common ones run in every other form.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from rich.console import Console
from rich.progress import track
from shapes import MODELS
from torch import Tensor

import torch_fp8
from torch_fp8 import devices, recipes
from torch_fp8.bench import measure
from torch_fp8.cli import common
from torch_fp8.formats import DTYPES, FOUR_BIT_DTYPES, HALF_DTYPES, ceil_div
from torch_fp8.recipes import EPILOGUE_LAYOUTS, RECIPES, ScaleLayout
from torch_fp8.tuning import timing
from torch_fp8.tuning.operands import Operands, uneven_offsets
from torch_fp8.tuning.problem import Problem
from torch_fp8.verification import kernels, samples
from torch_fp8.verification.calls import LAYOUTS

# M for decoding, a middle size and prefill, and the weight's N and K.
DEFAULT_ROWS = {"cuda": (13, 333, 3001), "cpu": (3, 111, 555)}
DEFAULT_WEIGHT = {"cuda": MODELS["Qwen3-8B"][::-1], "cpu": (1024, 2048)}
GROUPS = 8
# PyTorch's bf16 product needs each group along K to start on a vector.
GROUP_MULTIPLE = 16


def _off_by_one(x: Tensor) -> Tensor:
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def _with_epilogue(operands: Operands) -> Operands:
    addend = torch.ones_like(operands.out)
    return replace(operands, epilogue={"bias": addend[0], "addend": addend, "activation": "relu"})


@dataclass(frozen=True)
class Form:
    """A way to call a product."""

    problem: Callable[[Problem], Problem] = lambda problem: problem
    operands: Callable[[Operands], Operands] = lambda operands: operands
    applies: Callable[[Problem], bool] = lambda _: True


def _as_weight_gradient(problem: Problem) -> Problem:
    """Of the "grouped" form's weights, whose rows are now K."""
    k = GROUP_MULTIPLE * ceil_div(2 * problem.m, GROUP_MULTIPLE)
    return problem._replace(m=problem.n // GROUPS, n=problem.k, k=k)


def _in_groups_along_k(operands: Operands) -> Operands:
    ends = GROUP_MULTIPLE * uneven_offsets(operands.problem.k // GROUP_MULTIPLE, GROUPS)
    out = operands.out.new_empty(GROUPS, *operands.out.shape)
    return replace(operands, offsets=ends.to(out.device), out=out)


def _with_out_scaling(name: str) -> Form:
    return Form(lambda p: p._replace(gated=True, out="e4m3fn", out_scaling=name))


def _with_scales_of_a(layout: ScaleLayout) -> Form:
    """b keeps the problem's scaling, so the two are mixed."""

    def scaled(operands: Operands) -> Operands:
        generator = torch.Generator().manual_seed(0)
        exponents = torch.randint(-1, 2, layout.scale_shape(operands.a.shape), generator=generator)
        scale = exponents.float().exp2().to(layout.dtype)
        return replace(operands, scale_a=scale.to(operands.a.device))

    def applies(problem: Problem) -> bool:
        a, b = DTYPES[problem.a], DTYPES[problem.b]
        if a in HALF_DTYPES:
            return layout.block_k is None or b not in FOUR_BIT_DTYPES
        return a not in FOUR_BIT_DTYPES and layout is not RECIPES[problem.scaling].input

    return Form(operands=scaled, applies=applies)


FORMS = {
    "plain": Form(),
    "row-major b": Form(lambda p: p._replace(row_major_b=True)),
    "column-major a": Form(operands=LAYOUTS["a column-major a"]),
    "column-major out": Form(operands=LAYOUTS["a column-major output"]),
    "misaligned a": Form(operands=lambda x: replace(x, a=_off_by_one(x.a))),
    "odd K": Form(lambda p: p._replace(k=p.k + 1)),
    "odd N": Form(lambda p: p._replace(n=p.n + 1)),
    "epilogue": Form(operands=_with_epilogue),
    "fp32 out": Form(lambda p: p._replace(out="fp32")),
    "FP8 out": Form(lambda p: p._replace(out="e4m3fn")),
    "gated": Form(lambda p: p._replace(gated=True)),
    **{f"gated to {name}": _with_out_scaling(name) for name in EPILOGUE_LAYOUTS},
    **{f"a scaled by {name}": _with_scales_of_a(each) for name, each in recipes.LAYOUTS.items()},
    "batched": Form(lambda p: p._replace(batch=GROUPS, n=p.n // GROUPS)),
    "grouped": Form(lambda p: p._replace(groups=GROUPS, n=p.n // GROUPS, m=2 * p.m)),
    "groups along K": Form(
        _as_weight_gradient, _in_groups_along_k, lambda p: DTYPES[p.b] not in FOUR_BIT_DTYPES
    ),
    "list": Form(lambda p: p._replace(batch=GROUPS, n=p.n // GROUPS, listed=True)),
    "backward": Form(applies=lambda p: DTYPES[p.a] in HALF_DTYPES),
}


def every_kind() -> Iterator[tuple[str, str, str]]:
    """The types of a and b, and the scaling."""
    for a, b in kernels.PAIRS:
        scalings = list(RECIPES)
        if DTYPES[a] in FOUR_BIT_DTYPES:
            scalings = ["mx"]
        elif DTYPES[b] in FOUR_BIT_DTYPES:
            # tensor stands for MXFP4 and plain int4, and row for NVFP4 and zero points.
            # block and mx give an FP8 a scales along K, as the hidden rows of moe have.
            scalings = ["tensor", "row", *["block", "mx"] * (DTYPES[a] not in HALF_DTYPES)]
        elif a == b and DTYPES[a] in HALF_DTYPES:
            scalings = ["tensor"]
        yield from ((a, b, scaling) for scaling in scalings)


def common_kinds(native: str) -> list[tuple[str, str, str]]:
    return [
        *((native, native, scaling) for scaling in ("row", "block", "fine", "mx")),
        *(("bf16", "e4m3fn", scaling) for scaling in ("row", "block", "mx")),
        ("int8", "int8", "row"),
        ("bf16", "int4", "row"),
    ]


def cases(sizes: Problem, native: str, everything: bool) -> Iterator[tuple[str, Problem]]:
    for name, form in FORMS.items():
        for a, b, scaling in (
            every_kind() if everything or name == "plain" else common_kinds(native)
        ):
            kind = sizes._replace(a=a, b=b, scaling=scaling)
            try:
                problem = form.problem(kind).check()
            except ValueError:
                continue  # The operators do not allow it.
            if form.applies(problem):
                yield name, problem


def _backward_us(exact: Operands, timed: Operands) -> list[float]:
    """Of the forward and the backward pass together, which a graph has to capture as one."""

    def ours(x: Operands) -> Callable[[Tensor], Tensor]:
        return partial(torch_fp8.gemm, b=x.b, scale_b=x.scale_b, global_scale_b=x.global_scale_b)

    def wide(x: Operands, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        plain = x.unpacked()
        weight = torch_fp8.reference.dequantize(plain.b, plain.scale_b).to(dtype)
        return lambda a: a.to(dtype) @ weight

    def step(product: Callable[[Tensor], Tensor], a: Tensor, upstream: Tensor) -> Tensor:
        a = a.detach().requires_grad_()
        result = product(a)
        return torch.autograd.grad(result, a, upstream.to(result.dtype))[0]

    upstream = torch.randint_like(exact.out, 2)
    torch.testing.assert_close(
        *(step(each, exact.a, upstream) for each in (ours(exact), wide(exact, torch.float32)))
    )
    products = ours(timed), wide(timed, torch.bfloat16)
    calls = [partial(step, each, timed.a, upstream) for each in products]
    return timing.median_times_us([timing.Timer([call], timed.a.device) for call in calls], 5, 1)


def run_case(
    name: str, problem: Problem, device: torch.device, rounds: int
) -> tuple[str | None, float | None, float | None]:
    """Our kernel, its time, and bf16's if PyTorch has such a product."""
    exact, timed = (
        FORMS[name].operands(make(problem, device)) for make in (Operands.exact, Operands.make)
    )
    if name == "backward":
        ours, bf16 = _backward_us(exact, timed)
        return None, ours, bf16
    if fault := samples.fault_in(exact.run_poisoned(), exact):
        raise RuntimeError(f"{name}: {fault}")
    settings = measure.Settings(warmup=1, iterations=rounds, verify=False, peers=["bf16"])
    (result,) = measure.measure(timed, settings)
    return result.config.kernel, result.time_us, result.peer_us.get("bf16")


def make_parser() -> common.Parser:
    parser = common.Parser(description=__doc__)
    add = parser.add_argument
    add("words", nargs="*", help="run only the cases whose names have all of these words")
    add("--device", help="default: the GPU, if there is one")
    add("--rows", nargs="+", type=common.at_least(1), metavar="M")
    add("--weight", nargs=2, type=common.at_least(16), metavar=("N", "K"))
    add("--everything", action="store_true", help="run every kind in every form")
    add("--rounds", type=common.at_least(1), default=5)
    return parser


@common.command(make_parser)
def main(options: argparse.Namespace) -> int:
    device = devices.resolve(options.device)
    n, k = options.weight or DEFAULT_WEIGHT[device.type]
    native = devices.target_of(device).native_type
    chosen = [
        (name, problem)
        for m in options.rows or DEFAULT_ROWS[device.type]
        for name, problem in cases(Problem(m, n, k), native, options.everything)
        if all(word in f"{name} {problem}" for word in options.words)
    ]
    if not chosen:
        raise ValueError(f"no case has all of these in its name: {options.words}")
    rows = []
    for name, problem in track(chosen, "Timing", console=Console(stderr=True), transient=True):
        try:
            kernel, ours, bf16 = run_case(name, problem, device, options.rounds)
        except (RuntimeError, AssertionError) as error:
            kernel, ours, bf16 = "FAILED: " + str(error).partition("\n")[0], None, None
        rows.append((bf16 / ours if ours and bf16 else None, ours, name, problem, kernel))
    print(f"{devices.describe(device)}, torch {torch.__version__}")
    rows.sort(key=lambda row: row[0] or 0)
    common.print_table(["ratio to bf16", "ours, us", "form", "problem", "kernel"], rows)
    return int(any(row[1] is None for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())
