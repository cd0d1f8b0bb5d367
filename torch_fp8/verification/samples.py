"""Operands on which every step but a smooth activation is exact, and the test of their results."""

from collections.abc import Set
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torch_fp8 import reference
from torch_fp8.bench.measure import laid_out
from torch_fp8.devices import target_of
from torch_fp8.formats import ceil_div
from torch_fp8.recipes import EPILOGUE_LAYOUTS
from torch_fp8.tuning.operands import Operands
from torch_fp8.tuning.problem import Problem

SMOOTH_ACTIVATIONS = [name for name in reference.ACTIVATIONS if name not in ("none", "relu")]


def problem_with(features: Set[str], kind: Problem, device: torch.device) -> Problem:
    scaling = next((name for name in EPILOGUE_LAYOUTS if f"out_scales_{name}" in features), "none")
    is_narrow = scaling != "none" or "scale_out" in features
    channels = 128 if "batch" in features and kind.k % 128 == 0 else 16  # TMA's groups need 128.
    return kind._replace(
        m=kind.m + 5 * ("groups" in features),
        n=kind.n * (2 if "gated" in features else 1),
        out=target_of(device).native_type if is_narrow else kind.out,
        fast_accum="fast_accum" in features,
        batch=2 if features & {"list", "batch"} else 1,
        groups=3 * ("groups" in features),
        row_major_b=bool(features & {"row_major_b", "transposed_b"}),
        listed="list" in features,
        gated="gated" in features,
        out_scaling=scaling,
        taps=kind.k // channels * ("im2col" in features),
    )


def laid_out_for(features: Set[str], operands: Operands) -> Operands:
    """A problem does not say how a lies."""
    if "transposed_a" not in features:
        return operands
    return replace(
        operands, a=laid_out(operands.a, "a", "col", 8 * ceil_div(operands.problem.m, 8))
    )


def operands_with(
    features: Set[str], kind: Problem, device: torch.device, activation: str = "relu"
) -> Operands:
    problem = problem_with(features, kind, device)
    operands = laid_out_for(features, Operands.exact(problem, device))
    generator = torch.Generator().manual_seed(0)

    def integers(*shape: int) -> Tensor:
        """Large enough to make some of gfx11's sums negative."""
        return torch.randint(-40, 41, shape, generator=generator).to(device, torch.bfloat16)

    arguments: dict[str, dict[str, Any]] = {
        "alpha": {"alpha": 0.5},
        "bias": {"bias": integers(*[problem.groups] * (problem.groups > 0), problem.n)},
        "addend": {"addend": integers(problem.m, problem.n), "beta": -0.25},
        "activation": {"activation": activation},
        "gated": {"activation": activation},
        "scale_out": {"scale_out": torch.tensor(4.0, device=device)},
    }
    epilogue = {k: v for name in arguments if name in features for k, v in arguments[name].items()}
    # The second group is empty, the third has the rows of `kind`, and three rows belong to none.
    ends = torch.tensor([2, 2, problem.m - 3], dtype=torch.int32, device=device)
    return replace(operands, epilogue=epilogue, offsets=ends if problem.groups else None)


def _activation_error(operands: Operands) -> Tensor | float:
    """The kernel's activation and torch's are each within four last places of their input."""
    if operands.epilogue.get("activation") not in SMOOTH_ACTIVATIONS:
        return 0.0
    linear = replace(operands, epilogue=operands.epilogue | {"activation": "none"})
    return 2.0**-20 * linear.expected().abs()


def is_same(result: Tensor, expected: Tensor) -> bool:
    return torch.allclose(result.cpu().float(), expected.float(), 0, 0, equal_nan=True)


def fault_in(result: Tensor, operands: Operands) -> str | None:
    result, expected = result.float(), operands.expected().float()
    right = (result == expected) | ((result - expected).abs() <= _activation_error(operands))
    if wrong := int((~right).sum()):
        return f"{wrong} of {result.numel()} wrong for {describe(operands)}"
    return None


def describe(operands: Operands) -> str:
    words = (f"{k}={v}" if isinstance(v, str) else k for k, v in operands.epilogue.items())
    return " ".join([str(operands.problem), *words])
