"""Runs every kernel of a device against the reference."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from torch_fp8 import ops, reference
from torch_fp8.devices import Kernel, target_of
from torch_fp8.formats import DTYPES, FP8_DTYPES, NAMES
from torch_fp8.recipes import LAYOUTS
from torch_fp8.tuning.operands import Operands
from torch_fp8.tuning.problem import Problem
from torch_fp8.tuning.steering import forced, observe

_FP8 = [NAMES[dtype] for dtype in FP8_DTYPES]
_PAIRS = [*itertools.product(_FP8, _FP8), *itertools.product(["fp16", "bf16"], [*_FP8, "int8"])]


class Check(NamedTuple):
    name: str
    run: Callable[[], str | None]  # Returns what is wrong, if anything.


def _kinds(device: torch.device) -> dict[str, Problem]:
    """For each kernel, a kind of problem that it takes, with the finest scales that it can."""
    base = Problem(2, 132, 256, out="fp32")
    forms = [base._replace(fast_accum=True, row_major_b=True), base._replace(batch=2, listed=True)]
    kinds = {}
    for scaling, (a, b), form in itertools.product(["row", "block", "mx"], _PAIRS, forms):
        problem = form._replace(a=a, b=b, scaling=scaling)
        for config in observe(Operands.make(problem, device, "ones").run)[0].candidates:
            kinds[config.kernel] = problem
    return kinds


def _check_gemm(kernel: Kernel, kind: Problem | None, device: torch.device) -> str | None:
    """On small integers, whose sums are exact in any order, and across the edges of its tiles."""
    if kind is None:
        return "it takes no problem"
    m, n, k = kernel.tile
    for depth, out in ((2 * max(k, 128) + 48, "fp32"), (4 * max(k, 128), "bf16")):
        operands = Operands.make(
            kind._replace(m=m + 3, n=n + 8, k=depth, out=out), device, "integers"
        )
        expected = operands.expected()
        for config in observe(operands.run)[0].candidates:
            if config.kernel == kernel.name and config.split_k <= 2:
                result = forced(config)(operands.run_poisoned)()
                if wrong := int((result != expected).sum()):
                    return f"{wrong} of {result.numel()} wrong for {operands.problem} with {config}"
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


def checks(device: torch.device) -> Iterator[Check]:
    kinds = _kinds(device)
    for kernel in target_of(device).kernels:
        yield Check(kernel.name, partial(_check_gemm, kernel, kinds.get(kernel.name), device))
    for wide, narrow in itertools.product(["fp16", "bf16", "fp32"], _FP8):
        run = partial(_check_conversions, DTYPES[wide], DTYPES[narrow], device)
        yield Check(f"quantize and cast, {wide} and {narrow}", run)
