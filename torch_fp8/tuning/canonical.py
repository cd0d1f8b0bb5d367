"""A problem as calls look it up, which is also how the tuner stores it."""

import functools

import torch

from torch_fp8.tuning.operands import Operands
from torch_fp8.tuning.problem import Problem
from torch_fp8.tuning.steering import observe_one

_BANDS_PER_DOUBLING = 4
_CPU = torch.device("cpu")


def _in_bands(problem: Problem) -> Problem:
    """As the binding rounds the lengths of attention."""
    keys = 1 << (max(problem.n, problem.page_size) - 1).bit_length()
    band = max((1 << problem.queries.bit_length() - 1) // _BANDS_PER_DOUBLING, 1)
    return problem._replace(
        n=keys,
        scaling=problem.scaling if keys > 1 else "tensor",
        queries=problem.queries + -problem.queries % band,
        causal=problem.causal and problem.queries > 1,
    )


@functools.cache
def _as_observed(problem: Problem, device: torch.device) -> Problem:
    try:
        return observe_one(Operands.make(problem, device, "zeros").run).problem
    except RuntimeError:  # Its worker will say why it cannot be tuned.
        return problem


def few(count: int) -> int:
    """A single row has a single scale, which changes a problem's kind. Two stand for any more."""
    return min(count, 2)


def shrunk(size: int, block: int) -> int:
    """A size that has as much left over, and several blocks if this one has."""
    return min(size, 2 * block + size % block)


def canonical(problem: Problem, device: torch.device = _CPU) -> Problem:
    """A call sees only its tensors' shapes, which may fit a simpler kind than the one that was
    named: block scales over a K of 128 are row scales, and 16-bit operands have none. Only a list
    depends on the device, which runs its problems one by one if it has no kernel for them."""
    if problem.heads:
        return _in_bands(problem)
    small = problem._replace(
        m=few(problem.m),
        n=shrunk(problem.n, 256),
        k=shrunk(problem.tap_columns, 128) * max(problem.taps, 1),
        batch=few(problem.batch),
        groups=few(problem.groups),
    )
    seen = _as_observed(small, device if problem.listed else _CPU)
    if problem.listed and not seen.listed:
        problem = problem._replace(listed=False, batch=1)
    return problem._replace(scaling=seen.scaling, row_major_b=seen.row_major_b)
