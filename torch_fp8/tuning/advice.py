"""Says what keeps a product off a device's fastest path."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from torch_fp8 import _C
from torch_fp8.devices import Target, index_of, target_of
from torch_fp8.formats import DTYPES, FOUR_BIT_DTYPES, HALF_DTYPES, ceil_div
from torch_fp8.tuning.problem import Config, Problem

# The cost model cannot be trusted with a smaller difference.
_LEAST_SLOWDOWN = 1.15
_QUANTIZE_LAUNCH_US = 2.0

_COPY_REMEDIES = {
    "ragged_k": "K is not a multiple of 16. Pad both operands with zeros.",
    "layout": "it does not run along K. Pass a contiguous a, and w.t() of a contiguous w[N, K].",
    "alignment": "its rows do not start on 16 bytes, or lie too far apart. Clone it once.",
    "scale_type": "it has fewer than 32 bits. Convert it to float32 once.",
}


def on_copies(causes: Mapping[str, str]) -> Iterator[str]:
    for tensor, cause in causes.items():
        if remedy := _COPY_REMEDIES.get(cause):
            yield f"{tensor} is copied in every call, because {remedy}"


def on_output(out: Tensor | None) -> Iterator[str]:
    """A GPU stores whole vectors only in contiguous rows that start on 16 bytes."""
    if out is None or not target_of(out.device).is_gpu:
        return
    *sizes, n = out.shape
    *steps, along_n = out.stride()
    starts = [step * out.itemsize for size, step in zip(sizes, steps, strict=True) if size > 1]
    if n > 1 and along_n != 1:
        cause = "it does not run along N"
    # With such an N, an output that the call made for itself would be no better.
    elif not n * out.itemsize % 16 and any(each % 16 for each in (out.data_ptr(), *starts)):
        cause = "its rows do not start on 16 bytes"
    else:
        return
    yield f"out takes slower stores, because {cause}. Pass a new contiguous one, or none."


def _changes(problem: Problem, native: str) -> dict[str, dict[str, Any]]:
    """Each piece of advice that could apply, and the fields that it would change."""
    if DTYPES[problem.b] in FOUR_BIT_DTYPES:
        text = "A narrow a is slower against these 4-bit weights. Pass it in 16 bits, unscaled."
        return {} if DTYPES[problem.a] in HALF_DTYPES else {text: {"a": "bf16", "scaling": "row"}}
    changes: dict[str, dict[str, Any]] = {}
    if problem.row_major_b:
        changes["b is row-major. Pass w.t() of a contiguous w[N, K]."] = {"row_major_b": False}
    if problem.a == problem.b == "int8":
        text = "int8 with scales along K is widened. Give both operands row scales."
        return changes | {text: {"scaling": "row"}}
    for name, own in (("a", problem.a), ("b", problem.b)):
        verb = "Quantise" if DTYPES[own] in HALF_DTYPES else "Requantise"
        changes[f"{name} is {own}. {verb} it to {DTYPES[native]}."] = {name: native}
    if problem.scaling in ("fine", "mx"):
        text = "Scales this fine take a slower kernel. Use 1x128 for a and 128x128 for b"
        text += ", with N a multiple of 128" * problem.gated + "."
        # A gated problem's n counts the gate's columns and the up columns.
        n = 256 * ceil_div(problem.n, 256) if problem.gated else problem.n
        changes[text] = {"scaling": "block", "n": n}
    return changes


def _quantize_us(problem: Problem, target: Target) -> float:
    """What every call would pay to read a 16-bit a and write it in 8 bits."""
    if DTYPES[problem.a] not in HALF_DTYPES:
        return 0
    elements = problem.batch * problem.m * problem.k
    return _QUANTIZE_LAUNCH_US + 3 * elements / target.memory_bytes_per_us


def on_kernel(problem: Problem, device: torch.device) -> Iterator[str]:
    """One change may gain nothing until another is made. So all are made, and each is then undone
    in turn to see whether it mattered. It stays undone if not, since either of two may do."""
    target = target_of(device)
    if not target.is_gpu:  # A CPU's kernels widen every type alike.
        return
    changes = _changes(problem, target.native_type)

    def modelled_us(*undone: str) -> float:
        fields = {k: v for text in changes if text not in undone for k, v in changes[text].items()}
        candidates = _C.device_candidates(index_of(device), problem._replace(**fields))
        extra_us = _quantize_us(problem, target) if "a" in fields else 0
        return min((us for _, us in candidates), default=float("inf")) + extra_us

    # A change that loses time would hide what the others gain.
    best_us = modelled_us()
    for text in list(changes):
        if (undone_us := modelled_us(text)) < best_us:
            del changes[text]
            best_us = undone_us
    noticeable_us = _LEAST_SLOWDOWN * best_us
    needless: list[str] = []
    for text in changes if modelled_us(*changes) > noticeable_us else ():
        if modelled_us(*needless, text) > noticeable_us:
            yield text
        else:
            needless.append(text)


def on_batch_invariance(
    chosen: Config, candidates: Mapping[Config, float], device: torch.device
) -> Iterator[str]:
    if not _C.is_batch_invariant():
        return
    summations = {each.name: each.summation for each in target_of(device).kernels}
    allowed_us = min(
        us
        for config, us in candidates.items()
        if config.split_k == chosen.split_k
        and summations[config.kernel] == summations[chosen.kernel]
    )
    if allowed_us > _LEAST_SLOWDOWN * min(candidates.values()):
        yield "Batch invariance rules out a faster kernel. Turn it off where it is not needed."
