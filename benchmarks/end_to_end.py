"""A model of Llama 3 8B's shape with random weights, in graphs: bf16, _scaled_mm and ours.

All three share compiled norms, rotations and activations, PyTorch's attention and a bf16 head.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from layers import FP8, GPU, quantize_in_torch, random
from torch import Tensor

import torch_fp8
from torch_fp8 import devices
from torch_fp8.cli.common import print_table
from torch_fp8.tuning import timing

WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD, VOCABULARY = 4096, 14336, 32, 8, 128, 128256
WEIGHTS = [
    ((HEADS + 2 * KV_HEADS) * HEAD, WIDTH),
    (WIDTH, WIDTH),
    (2 * HIDDEN, WIDTH),
    (WIDTH, HIDDEN),
]
# Sequences, new tokens in each, and tokens that are already in the cache.
CASES = {
    "decode, batch 1": (1, 1, 1024),
    "decode, batch 32": (32, 1, 1024),
    "prefill, 2048 tokens": (1, 2048, 0),
}

Layer = Callable[[Tensor], Tensor]
compiled = partial(torch.compile, dynamic=False, fullgraph=True)
compiled_quantize = compiled(quantize_in_torch)


@compiled
def add_and_normalize(x: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
    x = x + update
    return x, F.rms_norm(x, (WIDTH,))


@compiled
def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


@compiled
def gate(x: Tensor) -> Tensor:
    return F.silu(x[:, :HIDDEN]) * x[:, HIDDEN:]


def in_bf16(weight: Tensor) -> Layer:
    return partial(F.linear, weight=weight)


def on_scaled_mm(weight: Tensor) -> Layer:
    data, scale = torch_fp8.quantize(weight, FP8)

    def layer(x: Tensor) -> Tensor:
        a, scale_a = compiled_quantize(x)
        return torch._scaled_mm(a, data.t(), scale_a, scale.t(), out_dtype=x.dtype)

    return layer


def forward(
    blocks: list[list[Layer]], x: Tensor, caches: Tensor, angles: Tensor, head: Tensor
) -> Tensor:
    (batch, tokens), update = x.shape[:2], torch.zeros_like(x).flatten(0, 1)
    x = x.flatten(0, 1)
    for (qkv, out, gate_up, down), cache in zip(blocks, caches, strict=True):
        x, normal = add_and_normalize(x, update)
        heads = qkv(normal).view(batch, tokens, -1, HEAD)
        turned = rotate(heads[:, :, :-KV_HEADS], *angles)
        cache[0, :, -tokens:], cache[1, :, -tokens:] = turned[:, :, HEADS:], heads[:, :, -KV_HEADS:]
        q, k, v = (each.transpose(1, 2) for each in (turned[:, :, :HEADS], *cache))
        seen = F.scaled_dot_product_attention(q, k, v, is_causal=tokens > 1, enable_gqa=True)
        x, normal = add_and_normalize(x, out(seen.transpose(1, 2).reshape(-1, WIDTH)))
        update = down(gate(gate_up(normal)))
    return F.linear(add_and_normalize(x, update)[1].view(batch, tokens, -1)[:, -1], head)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    count = parser.parse_args().layers
    print(f"{devices.describe(GPU)}, torch {torch.__version__}")
    weights = [[random(n, k) * (0.5 / k**0.5) for n, k in WEIGHTS] for _ in range(count)]
    makers: list[Callable[[Tensor], Layer]] = [
        in_bf16,
        on_scaled_mm,
        torch_fp8.nn.Linear.from_weight,
    ]
    models = [[list(map(make, block)) for block in weights] for make in makers]
    head, rows = random(VOCABULARY, WIDTH), []
    for name, (batch, tokens, cached) in CASES.items():
        caches = random(count, 2, batch, cached + tokens, KV_HEADS, HEAD)
        phases = random(tokens, 1, HEAD // 2)
        inputs = (
            random(batch, tokens, WIDTH),
            caches,
            torch.stack([phases.cos(), phases.sin()]),
            head,
        )
        wide, *narrow = (forward(model, *inputs).float() for model in models)
        if (error := max(float((each - wide).norm() / wide.norm()) for each in narrow)) > 0.2:
            raise SystemExit(f"In {name}, an FP8 model's logits are {error:.0%} off.")
        timers = [timing.Timer([partial(forward, model, *inputs)], GPU) for model in models]
        bf16, peer, ours = (us / 1e3 for us in timing.median_times_us(timers, 9, 2))
        rows.append((name, bf16, peer, ours, bf16 / ours, peer / ours))
    print_table(
        ["work", "bf16, ms", "_scaled_mm, ms", "ours, ms", "vs bf16", "vs _scaled_mm"], rows
    )


if __name__ == "__main__":
    with torch.inference_mode():
        main()
