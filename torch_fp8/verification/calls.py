"""Checks of what lies between an operator and its kernel: packing, lists, graphs and the vendor."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from torch_fp8 import ops
from torch_fp8.devices import target_of
from torch_fp8.recipes import RECIPES
from torch_fp8.tuning import timing, vendor
from torch_fp8.tuning.operands import Operands
from torch_fp8.tuning.problem import VENDOR, Problem
from torch_fp8.tuning.steering import forced
from torch_fp8.verification import samples


def _operands(
    device: torch.device, scaling: str, *features: str, m: int = 19, n: int = 136, k: int = 288
) -> Operands:
    native = target_of(device).native_type
    kind = Problem(m, n, k, native, native, scaling=scaling)
    return samples.operands_with(set(features), kind, device)


def _by_columns(x: Tensor) -> Tensor:
    return x.mT.contiguous().mT


def _unaligned(x: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-1], x.shape[-1] + 1)[..., 1:].copy_(x)


def _narrowed(scale: Tensor | None) -> Tensor | None:
    return scale.bfloat16() if scale is not None and scale.dtype == torch.float32 else scale


def _first(x: Tensor | None) -> Tensor | None:
    return None if x is None else x[0]


# Each changes a batch of two products.
LAYOUTS: dict[str, Callable[[Operands], Operands]] = {
    "a column-major a": lambda x: replace(x, a=_by_columns(x.a)),
    "a row-major b": lambda x: replace(x, b=x.b.contiguous()),
    "unaligned operands": lambda x: replace(x, a=_unaligned(x.a), b=_unaligned(x.b.mT).mT),
    "an odd K": lambda x: replace(x, a=x.a[..., :-3], b=x.b[..., :-3, :]),
    "a column-major output": lambda x: replace(x, out=_by_columns(x.out)),
    "an unaligned output": lambda x: replace(x, out=_unaligned(x.out)),
    "16-bit scales": lambda x: replace(
        x, scale_a=_narrowed(x.scale_a), scale_b=_narrowed(x.scale_b)
    ),
    "one b for a batch": lambda x: replace(x, b=x.b[0], scale_b=_first(x.scale_b)),
}


def check_layout(name: str, device: torch.device) -> str | None:
    for scaling in RECIPES:
        operands = LAYOUTS[name](_operands(device, scaling, "batch", "bias", "addend"))
        if fault := samples.fault_in(operands.run_poisoned(), operands):
            return fault
    return None


def check_list(device: torch.device) -> str | None:
    """More products than one launch holds, with every scaling and some that need packing."""
    items = [
        _operands(device, scaling, m=1 + 11 * i, n=8 + 21 * i, k=16 + 40 * i)
        for i in range(7)
        for scaling in RECIPES
    ]
    results = ops.gemm_list(
        [each.a for each in items],
        [each.b for each in items],
        [each.scale_a for each in items],
        [each.scale_b for each in items],
        out=[each.out.fill_(torch.nan) for each in items],
    )
    return next(filter(None, map(samples.fault_in, results, items)), None)


def check_replay(device: torch.device) -> str | None:
    """On a GPU the timer replays a graph, which must read the offsets as they are then."""
    operands = _operands(device, "block", "groups", "bias")
    timer = timing.Timer([operands.run], device)
    assert operands.offsets is not None
    operands.offsets.add_(1)
    operands.out.fill_(torch.nan)
    timer.sample_us()
    return samples.fault_in(operands.out, operands)


def _for_vendor(scaling: str, device: torch.device) -> Operands:
    return _operands(device, scaling, m=32, n=256, k=512)


def vendor_scalings(device: torch.device) -> list[str]:
    """Those with which a call can go to the vendor's library. On a CPU that is only a stand-in."""
    if device.type == "cpu":
        return []
    return [each for each in ("tensor", "row", "block") if vendor.takes(_for_vendor(each, device))]


def check_vendor(scaling: str, device: torch.device) -> str | None:
    operands = _for_vendor(scaling, device)
    return samples.fault_in(forced(VENDOR)(operands.run_poisoned)(), operands)
