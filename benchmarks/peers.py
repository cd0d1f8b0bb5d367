"""Other kernel libraries, as peers for `measure`. Each lays out its operands beforehand."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

from torch_fp8.bench import measure
from torch_fp8.tuning import timing
from torch_fp8.tuning.operands import Operands

# A peer may round otherwise, or quantise the weight again. A wrong layout would be far beyond this.
_MOST_ERROR = 0.2


def _checked(call: Callable[[], Tensor], operands: Operands, rows: Tensor | slice) -> timing.Call:
    expected = operands.expected().float()
    if not (call()[rows] - expected).norm() <= _MOST_ERROR * expected.norm():
        raise SystemExit(f"a peer's result for {operands.problem} is wrong.")
    return call


def deep_gemm_call(operands: Operands) -> timing.Call:
    """Its groups must start on multiples of 128 rows."""
    library, a, out = import_module("deep_gemm"), operands.a, operands.out
    assert operands.scale_a is not None and operands.scale_b is not None
    scale_a, weight = operands.scale_a, (operands.b.mT, operands.scale_b.mT.contiguous())
    rows: Tensor | slice = slice(None)
    if operands.offsets is not None:
        counts = operands.offsets.diff(prepend=operands.offsets.new_zeros(1)).long()
        padded = (counts + 127) // 128 * 128
        gaps = (padded - counts).cumsum(0) - (padded - counts)
        rows = torch.arange(len(a), device=a.device) + gaps.repeat_interleave(counts)
        sources = rows.new_zeros(int(padded.sum())).index_put_((rows,), torch.argsort(rows))
        a, scale_a, out = a[sources], scale_a[sources], out[sources]
        groups = torch.arange(len(counts), device=a.device).repeat_interleave(padded).int()
    inputs = (a, library.get_mn_major_tma_aligned_tensor(scale_a))

    def call() -> Tensor:
        if operands.offsets is None:
            library.fp8_gemm_nt(inputs, weight, out, compiled_dims="nk")
        else:
            library.m_grouped_fp8_gemm_nt_contiguous(inputs, weight, out, groups)
        return out

    return _checked(call, operands, rows)


def humming_call(operands: Operands) -> timing.Call:
    """int4 in groups of 128, with zero points."""
    problem, wide = operands.problem, operands.unpacked()
    config = {"dtype": "uint4", "group_size": 128, "has_zero_point": True}
    layer = import_module("humming.layer").HummingLayer(
        problem.n, problem.k, config, torch_dtype=operands.a.dtype
    )
    weight = wide.b if wide.scale_b is None else wide.b * wide.scale_b
    layer.cuda().load_from_unquantized(weight.t().to(operands.a.dtype).contiguous())
    layer.transform()
    return _checked(lambda: layer(operands.a), operands, slice(None))


def int_mm_call(operands: Operands) -> timing.Call:
    """int32 sums with no scales, which is less work than ours."""
    return lambda: torch._int_mm(operands.a, operands.b)


def add_installed() -> None:
    measure.PEERS["int_mm"] = int_mm_call
    for name, call in (("deep_gemm", deep_gemm_call), ("humming", humming_call)):
        if find_spec(name):
            measure.PEERS[name] = call
