"""Runs every kernel of a device, and every path to them, against the reference."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from torch_fp8.devices import target_of
from torch_fp8.formats import DTYPES, FP8_DTYPES, HALF_DTYPES, NAMES
from torch_fp8.four_bit import GROUPS
from torch_fp8.verification import attention, calls, conversions, experts, kernels, windows


class Check(NamedTuple):
    name: str
    run: Callable[[], str | None]  # Returns what is wrong, if anything.


def checks(device: torch.device) -> Iterator[Check]:
    target = target_of(device)
    if not target.kernels:
        raise RuntimeError(f"this build has no kernels for {target.name}.")
    kinds = kernels.kinds_taken(target, device)
    for kernel in target.kernels:
        yield Check(kernel.name, partial(kernels.check, kernel, kinds[kernel.name], device))
    for name in calls.LAYOUTS:
        yield Check(f"gemm with {name}", partial(calls.check_layout, name, device))
    yield Check("gemm_list of several sizes", partial(calls.check_list, device))
    yield Check("groups along K", partial(experts.check_groups_along_k, device))
    for name in experts.OPTIONS:
        yield Check(f"moe with {name}", partial(experts.check_options, name, device))
    for scaling, tokens in (("tensor", 1), ("row", 9), ("block", 300)):
        yield Check(
            f"moe, {scaling} scaling", partial(experts.check_scaling, scaling, tokens, device)
        )
    for name in attention.CASES:
        yield Check(f"attention, {name}", partial(attention.check_attention, name, device))
    yield Check("paged_attention", partial(attention.check_pages, device))
    yield Check("append_to_cache", partial(attention.check_append, device))
    for name in windows.CONVOLUTIONS:
        yield Check(f"conv, {name}", partial(windows.check_conv, name, device))
    for name in ("max_pool", "avg_pool"):
        yield Check(name, partial(windows.check_pool, name, device))
    yield Check("replay", partial(calls.check_replay, device))
    for scaling in calls.vendor_scalings(device):
        yield Check(f"vendor, {scaling} scaling", partial(calls.check_vendor, scaling, device))

    wides = (*HALF_DTYPES, torch.float32)
    for wide, narrow in itertools.product(wides, FP8_DTYPES):
        run = partial(conversions.check_scalings, wide, narrow, device)
        yield Check(f"quantize and cast, {NAMES[wide]} and {NAMES[narrow]}", run)
    for narrow in FP8_DTYPES:
        run = partial(conversions.check_special_values, narrow, device)
        yield Check(f"special values, {NAMES[narrow]}", run)
        yield Check(f"seeds, {NAMES[narrow]}", partial(conversions.check_seeds, narrow, device))
    for scaling in GROUPS:
        yield Check(
            f"dequantize, {scaling}", partial(conversions.check_dequantize, scaling, device)
        )
    native = DTYPES[target.native_type]
    others = [each for each in FP8_DTYPES if each != native]
    for wide, narrow in [*((wide, native) for wide in wides), *zip(wides, others, strict=True)]:
        run = partial(conversions.check_norm, wide, narrow, device)
        yield Check(f"norm_quantize, {NAMES[wide]} to {NAMES[narrow]}", run)
