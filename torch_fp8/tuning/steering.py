"""Shows which configuration a call would use, and makes it use another."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from torch_fp8 import _C, ops
from torch_fp8.tuning import advice
from torch_fp8.tuning.problem import VENDOR, Config, Problem


@dataclass(frozen=True)
class Explanation:
    problem: Problem
    config: Config  # Of our kernel, which runs unless `vendor` is set.
    # measured, nearest (measured for another M or number of compute units), estimated or default.
    source: str
    vendor: bool  # The vendor's library runs the call.
    # Every configuration that can run the problem, with the cost model's time in microseconds.
    # Attention has no model, so its times are 0.
    candidates: dict[Config, float] = field(repr=False, compare=False)
    # The tensors that our kernel reads a copy of, each with the cause.
    copies: dict[str, str] = field(default_factory=dict, repr=False, compare=False)
    # From `explain`: what keeps the call off the fastest path, and what would put it back.
    advice: tuple[str, ...] = ()

    @property
    def kernel(self) -> str:
        return (VENDOR if self.vendor else self.config).kernel

    def __str__(self) -> str:
        choice = f"{self.problem}: {self.kernel if self.vendor else self.config} ({self.source})"
        return "\n  ".join([choice, *self.advice])


def observe(action: Callable[[], object]) -> list[Explanation]:
    """Calls `action`, in which GEMMs and attention compute nothing, and explains each of them."""
    with torch.no_grad():
        reports = _C.observe(action)
    return [
        Explanation(
            Problem(*problem),
            Config(*config),
            source,
            vendor,
            {Config(*other): us for other, us in others},
            copies,
        )
        for problem, config, source, vendor, others, copies in reports
    ]


def observe_one(action: Callable[[], object]) -> Explanation:
    """For the call of one problem."""
    if not (explanations := observe(action)):
        raise RuntimeError("a depthwise convolution has a kernel of its own, and no configurations")
    return explanations[0]


def explain(*arguments: Any, gated: bool = False, **keywords: Any) -> Explanation:
    """Says what `gemm`, or with `gated` `gated_gemm`, would run for these arguments, and why. Its
    `advice` says what would make the call faster. It leaves out a type, a scaling or batch
    invariance that costs less than 15% in the cost model.

    A `nearest` entry is passed over if the cost model says that it suits this problem 20% less well
    than its own. Entries are tuned on an `a` that runs along K, so a call with a transposed `a`
    ignores them if the cost model's best kernel reads it in place.
    """
    operator = ops.gated_gemm if gated else ops.gemm
    explanations = observe(lambda: operator(*arguments, **keywords))
    if not explanations:
        raise ValueError("no kernel runs: the result is empty, or TORCH_FP8_BACKEND is reference.")
    given = inspect.signature(operator).bind(*arguments, **keywords).arguments
    first, device = explanations[0], given["a"].device
    if first.vendor or first.source == "forced":
        return first
    # Once b is copied, the kernel sees the usual layout.
    problem = first.problem._replace(row_major_b=False) if "b" in first.copies else first.problem
    found = (
        *advice.on_copies(first.copies),
        *advice.on_output(given.get("out")),
        *advice.on_kernel(problem, device),
        *advice.on_batch_invariance(first.config, first.candidates, device),
    )
    return replace(first, advice=found)


class _Forced(threading.local):
    """Mirrors the binding's own setting, which is for one thread and cannot be read."""

    config: Config | None = None

    def set(self, config: Config | None) -> None:
        _C.force(config)
        self.config = config


_forced = _Forced()


@contextmanager
def forced(config: Config) -> Iterator[None]:
    """GEMMs on this thread use `config`, and raise if it cannot run them. Attention does so for
    a split of `ATTENTION`, and passes over any other.

    `forced(config)(call)` is `call` with the same effect whenever it runs. Uses may nest.
    """
    outer = _forced.config
    _forced.set(config)
    try:
        yield
    finally:
        _forced.set(outer)
