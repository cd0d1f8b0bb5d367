"""Quantisation, whole layers and host time on a GPU, each beside its peer."""

import statistics
import time
from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from gemm import TUNED_ROWS, TUNED_WEIGHTS
from torch import Tensor

import torch_fp8
from torch_fp8 import devices
from torch_fp8.cli.common import print_table
from torch_fp8.tuning import timing, vendor
from torch_fp8.tuning.operands import Operands
from torch_fp8.tuning.problem import Problem

GPU = devices.resolve("cuda")
FP8 = torch_fp8.native_dtype(GPU)
Row = tuple[str, float | None, float | None, float]


def compare(name: str, ours: Sequence[timing.Call], peer: Sequence[timing.Call]) -> Row:
    ours_us, peer_us = timing.median_times_us(
        [timing.Timer(ours, GPU), timing.Timer(peer, GPU)], 9, 2
    )
    return name, ours_us, peer_us, peer_us / ours_us


def random(*shape: int) -> Tensor:
    return torch.randn(shape, device=GPU, dtype=torch.bfloat16)


def quantize_in_torch(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(1, keepdim=True).float() / torch.finfo(FP8).max
    return (x / scale).to(FP8), scale


def norm_quantize_in_torch(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor
) -> tuple[Tensor, ...]:
    h = x + residual
    return *quantize_in_torch(F.rms_norm(h.float(), weight.shape, weight.float(), eps)), h


def conversions() -> Iterator[Row]:
    inputs = [random(4096, 4096) for _ in range(6)] * 4
    compiled = torch.compile(quantize_in_torch)
    name = "quantize 4096x4096 by row, beside torch.compile"
    yield compare(
        name,
        [partial(torch_fp8.quantize, x) for x in inputs],
        [partial(compiled, x) for x in inputs],
    )

    x = random(16384, 14336)
    as_many_bytes = torch.empty(x.numel() * 3 // 2, dtype=torch.uint8, device=GPU)
    calls: dict[str, timing.Call] = {
        scaling: partial(torch_fp8.quantize, x, FP8, scaling)
        for scaling in ("row", "1x128", "128x128", "mx")
    }
    calls["cast"] = partial(torch_fp8.cast, x, FP8)
    calls["transposing 1x128"] = partial(torch_fp8.quantize, x.t(), FP8, "1x128")
    for kind, call in calls.items():
        yield compare(f"{kind} 16384x14336, beside a copy", [call] * 4, [as_many_bytes.clone] * 4)


def norms() -> Iterator[Row]:
    """RMS norm and quantisation in one pass. A residual adds one read and one write of a row."""
    norm_quantize = torch.ops.fp8.norm_quantize
    for k in (4096, 16384):
        x, weight = random(16384, k), random(k)
        for residual in (None, random(16384, k)):
            kind, bytes_moved = ("", 3) if residual is None else (" with a residual", 7)
            as_many_bytes = torch.empty(x.numel() * bytes_moved // 2, dtype=torch.uint8, device=GPU)
            for scaling in ("row", "1x128", "mx"):
                call = partial(norm_quantize, x, weight, 1e-6, residual, scaling)
                name = f"norm_quantize {scaling} 16384x{k}{kind}, beside a copy"
                yield compare(name, [call] * 4, [as_many_bytes.clone] * 4)

    compiled = torch.compile(norm_quantize_in_torch, dynamic=False)
    for m in (1, 64):
        arguments = random(m, 4096), random(4096), 1e-6, random(m, 4096)
        yield compare(
            f"norm_quantize {m}x4096 with a residual, beside torch.compile",
            [partial(norm_quantize, *arguments)] * 32,
            [partial(compiled, *arguments)] * 32,
        )


def linear_layers() -> Iterator[Row]:
    ratios: dict[str, list[float]] = {size: [] for size in TUNED_ROWS}
    for n, k in TUNED_WEIGHTS:
        wide = [
            torch.nn.Linear(k, n, False, GPU, torch.bfloat16)
            for _ in range(timing.copies_to_leave_cache(n * k, GPU, 2 * n * k))
        ]
        ours = [torch_fp8.nn.Linear.from_float(layer) for layer in wide]
        for size, rows in TUNED_ROWS.items():
            for x in (random(m, k) for m in rows):
                count = timing.copies_to_leave_cache(n * k, GPU, 2 * len(x) * n * k)
                peer = [partial(F.linear, x, layer.weight) for layer in wide[:count]]
                ratios[size].append(
                    compare("", [partial(layer, x) for layer in ours[:count]], peer)[3]
                )
    for size, each in ratios.items():
        yield (
            f"nn.Linear, {size}, beside bf16 F.linear",
            None,
            None,
            statistics.geometric_mean(each),
        )


def training_steps() -> Iterator[Row]:
    """The forward and backward passes of 8192 tokens through a 4096x14336 layer."""
    wide = torch.nn.Linear(4096, 14336, False, GPU, torch.bfloat16)
    x, upstream = random(8192, 4096).requires_grad_(), random(8192, 14336)

    def step(layer: torch.nn.Linear) -> object:
        return torch.autograd.grad(layer(x), (x, layer.weight), upstream)

    for scaling in ("tensor", "row", "block"):
        ours = torch_fp8.nn.Linear.from_float(wide, scaling, training=True)
        name = f"a training step with {scaling} scaling, beside bf16"
        yield compare(name, [partial(step, ours)], [partial(step, wide)])


def host_time() -> Row:
    name = devices.target_of(GPU).native_type
    small = Operands.make(Problem(16, 256, 256, name, name), GPU)

    def host_us(call: timing.Call) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(300):
            call()
        return (time.perf_counter() - start) / 300 * 1e6

    calls: list[timing.Call] = [
        partial(torch.ops.fp8.gemm, small.a, small.b, small.scale_a, small.scale_b),
        vendor.fp8_call(small),
    ]
    ours_us, peer_us = map(
        statistics.median, zip(*([host_us(call) for call in calls] for _ in range(9)), strict=True)
    )
    return "host time of an eager call, beside _scaled_mm", ours_us, peer_us, peer_us / ours_us


if __name__ == "__main__":
    print(f"{devices.describe(GPU)}, torch {torch.__version__}")
    with torch.inference_mode():
        rows = [*conversions(), *norms(), *linear_layers(), host_time()]
    print_table(["work", "ours, us", "peer, us", "ratio"], [*rows, *training_steps()])
