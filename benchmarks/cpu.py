"""The CPU kernels beside PyTorch's fp32 product and convolution, and its own cast."""

from functools import partial
from itertools import starmap

import torch

import torch_fp8
from torch_fp8 import devices
from torch_fp8.cli.common import print_table
from torch_fp8.tuning import timing
from torch_fp8.tuning.operands import Operands
from torch_fp8.tuning.problem import Problem

CPU = torch.device("cpu")
DECODE = Problem(1, 4096, 4096)
PRODUCTS = [
    ("e4m3", DECODE),
    ("MXFP8", DECODE._replace(scaling="mx")),
    ("int8 weights", DECODE._replace(a="bf16", b="int8", scaling="row")),
    ("int4 weights", DECODE._replace(a="bf16", b="int4", scaling="row")),
    ("MXFP4 weights", DECODE._replace(a="bf16", b="e2m1", scaling="tensor")),
    ("NVFP4 weights", DECODE._replace(a="bf16", b="e2m1", scaling="row")),
    ("e4m3", Problem(512, 2048, 2048)),
]


def compare(name: str, ours: list[timing.Call], peer: list[timing.Call]) -> tuple[object, ...]:
    timers = [timing.Timer(calls, CPU) for calls in (ours, peer)]
    ours_us, peer_us = timing.median_times_us(timers, rounds=15, warmup=2)
    return name, ours_us / 1e3, peer_us / 1e3, peer_us / ours_us


def product(name: str, problem: Problem) -> tuple[object, ...]:
    first = Operands.make(problem._replace(out="fp32"), CPU)
    torch.testing.assert_close(first.run(), first.expected(), rtol=0, atol=0.01)
    copies = [first.with_own_weights() for _ in range(6)]
    plain = first.unpacked()
    wide = [(plain.a.float(), plain.b.float()) for _ in copies]
    peer: list[timing.Call] = [partial(torch.mm, a, b) for a, b in wide]
    title = f"{problem.m}x{problem.n}x{problem.k}, {name}, beside fp32 torch.mm"
    return compare(title, [each.run for each in copies], peer)


def depthwise() -> tuple[object, ...]:
    x = torch.randn(1, 384, 28, 28).to(torch.bfloat16, memory_format=torch.channels_last)
    weight = torch.randn(384, 1, 7, 7).to(torch.float8_e4m3fn)
    ours = partial(torch_fp8.conv, x, weight, padding=3, groups=384, out_dtype=torch.float32)
    peer = partial(torch.conv2d, x.float(), weight.float(), padding=3, groups=384)
    torch.testing.assert_close(ours(), peer(), rtol=0, atol=1e-4)
    return compare("depthwise 7x7 over 384x28x28, beside fp32 torch.conv2d", [ours], [peer])


def cast() -> tuple[object, ...]:
    x, dtype = torch.randn(4096, 4096), torch.float8_e4m3fn
    assert torch.equal(torch_fp8.cast(x, dtype).float(), x.to(dtype).float())
    name = "cast 4096x4096 from fp32, beside Tensor.to"
    return compare(name, [lambda: torch_fp8.cast(x, dtype)], [lambda: x.to(dtype)])


if __name__ == "__main__":
    print(f"{devices.describe(CPU)}, torch {torch.__version__}")
    with torch.inference_mode():
        rows = [*starmap(product, PRODUCTS), depthwise(), cast()]
    print_table(["work", "ours, ms", "peer, ms", "ratio"], rows)
