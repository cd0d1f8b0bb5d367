"""Runs every kernel of a device against the reference."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from torch_fp8 import ops, reference
from torch_fp8.devices import Kernel, Target, target_of
from torch_fp8.formats import DTYPES, FP8_DTYPES, NAMES, ceil_div
from torch_fp8.recipes import EPILOGUE_LAYOUTS, LAYOUTS, NORM_LAYOUTS
from torch_fp8.tuning.operands import Operands
from torch_fp8.tuning.problem import Problem
from torch_fp8.tuning.steering import forced, observe

_FP8 = [NAMES[dtype] for dtype in FP8_DTYPES]
_PAIRS = [*itertools.product(_FP8, _FP8), *itertools.product(["fp16", "bf16"], [*_FP8, "int8"])]

# A kernel is checked once with each of these, as far as it has them. scale_out has an FP8 output.
_FEATURE_SETS = [
    {"fast_accum", "row_major_b"},
    {"list"},
    {"bias", "activation", "addend", "alpha"},
    {"bias", "scale_out"},
    *({"gated", "bias", f"out_scales_{name}"} for name in EPILOGUE_LAYOUTS),
    {"gated", "bias"},
]
# What the operator that reaches such a kernel has no argument for.
_REFUSED_BY = {
    "list": {feature for each in _FEATURE_SETS for feature in each} - {"list"},
    "gated": {"list", "alpha", "addend", "scale_out"},
}


class Check(NamedTuple):
    name: str
    run: Callable[[], str | None]  # Returns what is wrong, if anything.


def _operands(
    kind: Problem, features: frozenset[str], target: Target, device: torch.device
) -> Operands:
    """Small integers with these features, on which every step is exact in any order."""
    scaling = next((name for name in EPILOGUE_LAYOUTS if f"out_scales_{name}" in features), "none")
    problem = kind._replace(
        n=kind.n * (2 if "gated" in features else 1),
        out=target.native_type if scaling != "none" or "scale_out" in features else kind.out,
        fast_accum="fast_accum" in features,
        batch=2 if features & {"list", "batch"} else 1,
        row_major_b="row_major_b" in features,
        listed="list" in features,
        gated="gated" in features,
        out_scaling=scaling,
    )
    operands = Operands.exact(problem, device)
    generator = torch.Generator().manual_seed(0)

    def integers(*shape: int) -> torch.Tensor:
        return torch.randint(-9, 10, shape, generator=generator).to(device, torch.bfloat16)

    arguments: dict[str, Any] = {
        "alpha": 0.5,
        "bias": integers(problem.n),
        "addend": integers(problem.m, problem.n),
        "activation": "relu",
        "scale_out": torch.tensor(4.0, device=device),
    }
    epilogue = {name: value for name, value in arguments.items() if name in features}
    return replace(operands, epilogue=operands.epilogue | epilogue)


def _kinds(target: Target, device: torch.device) -> dict[str, Problem]:
    """For each kernel, types that it takes, with the finest scales that it can."""
    kinds = {}
    requirements = {kernel.name: kernel.required for kernel in target.kernels}
    for required, scaling, (a, b) in itertools.product(
        set(requirements.values()), ["row", "block", "mx"], _PAIRS
    ):
        kind = Problem(2, 256, 256, a, b, scaling=scaling)
        for config in observe(_operands(kind, required, target, device).run)[0].candidates:
            if requirements[config.kernel] == required:
                kinds[config.kernel] = kind
    return kinds


def _feature_sets(kernel: Kernel) -> list[frozenset[str]]:
    features = kernel.features | _FEATURE_SETS[0]  # A kernel that lacks these still takes the call.
    for operator, refused in _REFUSED_BY.items():
        features -= refused if operator in kernel.required else set()
    sets = (kernel.required | (features & wanted) for wanted in _FEATURE_SETS)
    return list(dict.fromkeys(sets))


def _check_gemm(
    kernel: Kernel, kind: Problem | None, target: Target, device: torch.device
) -> str | None:
    """Across the edges of its tiles, and then with whole blocks of scales along N and K."""
    if kind is None:
        return "it takes no problem"
    m, n, k = kernel.tile
    tail = 48 if "ragged_k" in kernel.features else 0
    ragged = kind._replace(m=m + 3, n=n + 8, k=2 * max(k, 128) + tail, out="fp32")
    whole = kind._replace(m=m + 3, n=128 * ceil_div(n, 128), k=4 * max(k, 128), out="bf16")
    for index, features in enumerate(_feature_sets(kernel)):
        ran = False
        for sized in (ragged, whole):
            if ran and index:  # The first set has shown that the main loop is right for both.
                break
            operands = _operands(sized, features, target, device)
            expected = operands.expected().float()
            for config in observe(operands.run)[0].candidates:
                if config.kernel == kernel.name and config.split_k <= 2:
                    result, ran = forced(config)(operands.run_poisoned)().float(), True
                    if wrong := int((result != expected).sum()):
                        problem = " ".join([str(operands.problem), *operands.epilogue])
                        return f"{wrong} of {result.numel()} wrong for {problem} with {config}"
        if not ran:
            return f"no configuration ran with {', '.join(sorted(features)) or 'a plain product'}"
    return None


def _check_conversions(wide: torch.dtype, narrow: torch.dtype, device: torch.device) -> str | None:
    values = torch.randn(136, 264, generator=torch.Generator().manual_seed(0)).to(wide)
    layouts = {"plain": lambda x: x, "transposed": torch.t, "unaligned": lambda x: x[:, 1:]}
    for layout, scaling in itertools.product(layouts, LAYOUTS):
        # A maximum beyond the type's own makes some values saturate.
        options = (narrow, scaling, False, 1.5 * torch.finfo(narrow).max)
        data, scale = ops.quantize(layouts[layout](values.to(device)), *options)
        expected = reference.quantize(layouts[layout](values), *options)
        results = (data, scale, ops.cast(data, wide, scale))
        for result, right in zip(
            results, (*expected, reference.cast(expected[0], wide, expected[1])), strict=True
        ):
            if not torch.equal(result.cpu().float(), right.float()):
                return f"wrong with {scaling} scaling of a {layout} input"
    return None


def _check_norm(wide: torch.dtype, narrow: torch.dtype, device: torch.device) -> str | None:
    """The order of a row's additions is free, so the norm may be off by K roundings of fp32."""
    generator, info = torch.Generator().manual_seed(0), torch.finfo(narrow)
    for k, norm, scaling in itertools.product([264, 4099, 16520], ["rms", "layer"], NORM_LAYOUTS):
        x, residual = torch.randn(2, 5, k, generator=generator).to(wide)
        weight, bias = torch.randn(2, k, generator=generator).to(wide)
        of_x, of_weight, of_residual, of_bias = (t.to(device) for t in (x, weight, residual, bias))
        results = ops.norm_quantize(
            of_x, of_weight, 1e-6, of_residual, scaling, narrow, of_bias, norm
        )
        data, scale, new_residual = (each.cpu() for each in results)
        expected = reference.normalize(x + residual, weight, bias, 1e-6, norm)
        error = (k + 16) * 2.0**-23 * (expected.abs() + weight.abs() + bias.abs())
        least, most = (
            reference.quantize(limit.clamp(min=0), narrow, scaling)[1].float()
            for limit in (expected.abs() - error, expected.abs() + error)
        )
        subnormal = info.smallest_normal * reference.expand_scale(scale, data)
        bound = error + info.eps / 2 * (expected.abs() + error + subnormal)
        if not (
            torch.equal(new_residual, x + residual)
            and ((least <= scale.float()) & (scale.float() <= most)).all()
            and ((reference.dequantize(data, scale) - expected).abs() <= bound).all()
        ):
            return f"wrong for {norm} norm with {scaling} scaling of rows of {k}"
    return None


def checks(device: torch.device) -> Iterator[Check]:
    target = target_of(device)
    kinds = _kinds(target, device)
    for kernel in target.kernels:
        run = partial(_check_gemm, kernel, kinds.get(kernel.name), target, device)
        yield Check(kernel.name, run)
    for wide, narrow in itertools.product(["fp16", "bf16", "fp32"], _FP8):
        run = partial(_check_conversions, DTYPES[wide], DTYPES[narrow], device)
        yield Check(f"quantize and cast, {wide} and {narrow}", run)
    for wide in ("fp16", "bf16", "fp32"):
        run = partial(_check_norm, DTYPES[wide], DTYPES[target.native_type], device)
        yield Check(f"norm_quantize, {wide}", run)
