"""Checks one GEMM kernel with each feature, scaling, activation and type that it takes."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch

from torch_fp8.bench import measure
from torch_fp8.devices import Kernel, Target
from torch_fp8.formats import FLOAT_DTYPES, FP8_DTYPES, NAMES, ceil_div
from torch_fp8.recipes import CONV_SCALINGS, EPILOGUE_LAYOUTS, RECIPES
from torch_fp8.tuning.operands import Operands
from torch_fp8.tuning.problem import CONV_TYPES, Config, Problem
from torch_fp8.tuning.steering import forced, observe
from torch_fp8.verification import samples

_FP8, _HALVES = [NAMES[dtype] for dtype in FP8_DTYPES], ["fp16", "bf16"]
_FOUR_BIT = ["e2m1", "int4"]
# The types of a and b that can be multiplied.
PAIRS = [
    ("e2m1", "e2m1"),
    *itertools.product([*_FP8, *_HALVES], _FOUR_BIT),
    ("int8", "int8"),
    *zip(_HALVES, _HALVES, strict=True),
    *itertools.product([*_FP8, "int8"], _HALVES),
    *itertools.product(_FP8, _FP8),
    *itertools.product(_HALVES, [*_FP8, "int8"]),
]
_OUTPUTS = [NAMES[dtype] for dtype in FLOAT_DTYPES]

# A kernel is checked once with each of these, as far as it has them. scale_out has an FP8 output.
_FEATURE_SETS = [
    {"fast_accum", "row_major_b"},
    {"list"},
    {"bias", "activation", "addend", "alpha"},
    {"bias", "scale_out"},
    *({"gated", "bias", f"out_scales_{name}"} for name in EPILOGUE_LAYOUTS),
    {"gated", "bias"},
]
# These change only where a tile lies, so a narrow problem will do.
_SCHEDULES = [{"batch", "bias"}, {"groups", "bias", "activation"}]
# What the operator that reaches such a kernel has no argument for.
_REFUSED_BY = {
    "list": {feature for each in _FEATURE_SETS + _SCHEDULES for feature in each} - {"list"},
    "gated": {"list", "alpha", "addend", "scale_out"},
    "im2col": {"groups", "row_major_b"},
}


class _Case(NamedTuple):
    features: frozenset[str]
    kind: Problem
    activation: str = "relu"
    # Integers leave most bits of an operand at zero, and on gfx11 its sign too.
    is_random: bool = False


def kinds_taken(target: Target, device: torch.device) -> dict[str, list[Problem]]:
    """Every scaling and pair of types that each kernel takes, with the finest scales last."""
    kinds = defaultdict(list)
    requirements = {kernel.name: kernel.required for kernel in target.kernels}
    for required, scaling, (a, b) in itertools.product(set(requirements.values()), RECIPES, PAIRS):
        if b in _FOUR_BIT and required & {"list", "row_major_b", "transposed_b"}:
            continue
        if a in _FOUR_BIT and scaling != "mx":
            continue
        if "im2col" in required and not (scaling in CONV_SCALINGS and {a, b} <= {*CONV_TYPES}):
            continue
        kind = Problem(2, 256, 256, a, b, "fp32", scaling)
        problem = samples.problem_with(required, kind, device)
        operands = samples.laid_out_for(required, Operands.make(problem, device, "zeros"))
        explanation = observe(operands.run)[0]
        if explanation.problem.scaling == scaling:  # A 16-bit operand has no scale.
            for name in {config.kernel for config in explanation.candidates}:
                if requirements[name] == required:
                    kinds[name].append(kind)
    return kinds


def _cases(kernel: Kernel, kinds: list[Problem]) -> Iterator[_Case]:
    usable = kernel.features | _FEATURE_SETS[0]  # A kernel that lacks these still takes the call.
    is_packed = kinds[-1].b in _FOUR_BIT
    usable -= {"row_major_b"} if is_packed else set()
    for operator, refused in _REFUSED_BY.items():
        usable -= refused if operator in kernel.required else set()

    def having(*wanted: set[str]) -> list[frozenset[str]]:
        return list(dict.fromkeys(kernel.required | (usable & each) for each in wanted))

    m, n, k = kernel.tile
    tail = (96 if "mxfp4_b" in kernel.required else 48) if "ragged_k" in kernel.features else 0
    ragged = kinds[-1]._replace(m=m + 3, n=n + 8, k=2 * max(k, 128) + tail)
    whole = ragged._replace(n=128 * ceil_div(n, 128), k=4 * max(k, 128), out="bf16")
    small = ragged._replace(m=5, n=24, k=max(2 * min(k, 128), 128) + tail)

    # Across the edges of its tiles, and with whole blocks of scales along N and K.
    yield from (_Case(features, ragged) for features in having(*_FEATURE_SETS))
    yield _Case(having(_FEATURE_SETS[0])[0], whole)
    # A whole tile of 16-bit results has code of its own, with and without scales left to apply.
    plainest = next(kind for kind in kinds if is_packed or kind.b not in _FOUR_BIT)
    for features in having({"bias", "alpha"}) if "gated" not in kernel.required else []:
        yield _Case(features, plainest._replace(m=m, n=n, k=128, out="fp16"))
        yield _Case(features, whole._replace(m=m, k=128))
    for features in having(*_SCHEDULES):
        if features & {"batch", "groups"}:
            yield _Case(features, small._replace(m=ragged.m))
    for scaling, kind in {kind.scaling: kind for kind in kinds}.items():
        if scaling != ragged.scaling:
            yield _Case(kernel.required, kind._replace(m=5, n=136, k=256 + tail))
    yield from (
        _Case(kernel.required, small._replace(out=out)) for out in _OUTPUTS if out != "fp32"
    )
    for features in having({"activation", "alpha", "bias"}, {"gated", "bias", "activation"}):
        if features & {"activation", "gated"}:
            yield from (_Case(features, small, name) for name in samples.SMOOTH_ACTIVATIONS)
    if "integer_sums" in kernel.required and "gated" not in kernel.required:
        yield _Case(kernel.required, ragged._replace(out="int32", scaling="tensor"))
    # The scaling decides what kind of scales a 4-bit b has.
    for kind in {(x.a, x.b, x.b in _FOUR_BIT and x.scaling == "row"): x for x in kinds}.values():
        yield _Case(kernel.required, kind._replace(m=5, n=24, k=small.k), is_random=True)


def _prepare(kernel: Kernel, case: _Case, device: torch.device) -> tuple[Operands, list[Config]]:
    """A kernel may need whole blocks of scales along N, as a gated one does for each half. A
    4-bit a needs them along K. TMA needs rows of whole vectors, and at times whole steps."""
    least = case.kind.k + (case.kind.k % 32 if case.kind.a in _FOUR_BIT else 0)
    depths = [step * ceil_div(least, step) for step in (1, 32, max(kernel.tile[2], 128))]
    for k, n in itertools.product(depths, (case.kind.n, 128 * ceil_div(case.kind.n, 128))):
        kind = case.kind._replace(n=n, k=k)
        if case.is_random:
            problem = samples.problem_with(case.features, kind, device)
            operands = samples.laid_out_for(case.features, Operands.make(problem, device))
        else:
            operands = samples.operands_with(case.features, kind, device, case.activation)
        candidates = observe(operands.run)[0].candidates
        if configs := [c for c in candidates if c.kernel == kernel.name and c.split_k <= 2]:
            break
    return operands, configs


def _check_case(kernel: Kernel, case: _Case, device: torch.device) -> str | None:
    operands, configs = _prepare(kernel, case, device)
    if not configs:
        return f"no configuration ran for {samples.describe(operands)}"
    if case.is_random:
        share = measure.checker(operands)(configs[0])
        fault = f"{share:.3g} times the bound on random data for {operands.problem}"
        return f"{fault} with {configs[0]}" if share > 1 else None
    for config in configs:
        if wrong := samples.fault_in(forced(config)(operands.run_poisoned)(), operands):
            return f"{wrong} with {config}"
    return None


def check(kernel: Kernel, kinds: list[Problem], device: torch.device) -> str | None:
    if not kinds:
        return "it takes no problem"
    faults = (_check_case(kernel, case, device) for case in _cases(kernel, kinds))
    return next(filter(None, faults), None)
