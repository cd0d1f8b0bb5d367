"""The CPU kernels beside PyTorch's fp32 product and its own cast."""

from functools import partial

import torch

import torch_fp8
from torch_fp8 import devices
from torch_fp8.cli.common import print_table
from torch_fp8.tuning import timing
from torch_fp8.tuning.operands import Operands
from torch_fp8.tuning.problem import Problem

CPU = torch.device("cpu")


def compare(name: str, ours: list[timing.Call], peer: list[timing.Call]) -> tuple[object, ...]:
    timers = [timing.Timer(calls, CPU) for calls in (ours, peer)]
    ours_us, peer_us = timing.median_times_us(timers, rounds=15, warmup=2)
    return name, ours_us / 1e3, peer_us / 1e3, peer_us / ours_us


def product(m: int, n: int, k: int) -> tuple[object, ...]:
    first = Operands.make(Problem(m, n, k, out="fp32"), CPU)
    torch.testing.assert_close(first.run(), first.expected(), rtol=0, atol=0.01)
    copies = [first.with_own_weights() for _ in range(6)]
    wide = [(each.a.float(), each.b.float()) for each in copies]
    peer: list[timing.Call] = [partial(torch.mm, a, b) for a, b in wide]
    return compare(f"{m}x{n}x{k}, beside fp32 torch.mm", [each.run for each in copies], peer)


def cast() -> tuple[object, ...]:
    x, dtype = torch.randn(4096, 4096), torch.float8_e4m3fn
    assert torch.equal(torch_fp8.cast(x, dtype).float(), x.to(dtype).float())
    name = "cast 4096x4096 from fp32, beside Tensor.to"
    return compare(name, [lambda: torch_fp8.cast(x, dtype)], [lambda: x.to(dtype)])


if __name__ == "__main__":
    print(f"{devices.describe(CPU)}, torch {torch.__version__}")
    with torch.inference_mode():
        rows = [product(1, 4096, 4096), product(512, 2048, 2048), cast()]
    print_table(["work", "ours, ms", "peer, ms", "ratio"], rows)
