"""Layers of experts on a GPU: `moe` over the hardware's floor, and training beside bf16."""

import itertools
import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from layers import GPU, Row, compare, random
from torch import Tensor

import torch_fp8
from torch_fp8 import devices, reference
from torch_fp8.cli.common import print_table
from torch_fp8.nn import expert_layers, functional
from torch_fp8.recipes import RECIPES
from torch_fp8.tuning import timing
from torch_fp8.tuning.operands import uneven_offsets

# An H100's.
BYTES_PER_US, OPERATIONS_PER_US = 3.0e6, 1.6e9


class Layer(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    width: int

    def weights(self) -> tuple[Tensor, Tensor]:
        up, down = (
            random(self.experts, 2 * self.width, self.hidden),
            random(self.experts, self.hidden, self.width),
        )
        return up.mul_(self.hidden**-0.5), down.mul_(self.width**-0.5)

    def routing(self, tokens: int) -> tuple[Tensor, Tensor]:
        """Some experts are more popular than others."""
        scores = torch.randn(tokens, self.experts, device=GPU) + 0.3 * torch.randn(
            self.experts, device=GPU
        )
        weights, ids = scores.softmax(1).topk(self.top_k)
        return ids, weights

    def floor_us(self, ids: Tensor) -> float:
        each = 3 * self.hidden * self.width
        nbytes = len(ids.unique()) * each + 4 * len(ids) * self.hidden
        return max(nbytes / BYTES_PER_US, 2 * ids.numel() * each / OPERATIONS_PER_US)


LAYERS = {
    "Mixtral 8x7B": Layer(8, 2, 4096, 14336),
    "OLMoE": Layer(64, 8, 2048, 1024),
    "Qwen3 30B": Layer(128, 8, 2048, 768),
    "GLM-4.5": Layer(160, 8, 5120, 1536),
}


def serving() -> Iterator[tuple[str, float, float, float]]:
    """Each call has its own routing, so that a few tokens do not find their experts in L2."""
    for (name, layer), scaling in itertools.product(LAYERS.items(), ("row", "block")):
        recipe = RECIPES[scaling]
        (up, scale_up), (down, scale_down) = (
            torch_fp8.quantize(w, None, recipe.weight.name) for w in layer.weights()
        )
        options: Any = ("silu", scale_up, scale_down, None, None, recipe.input.name)
        for tokens in (1, 32, 512, 4096):
            x, routings = (
                random(tokens, layer.hidden),
                [layer.routing(tokens) for _ in range(16 if tokens < 512 else 3)],
            )
            calls = [partial(torch_fp8.moe, x, up, down, *each, *options) for each in routings]
            expected = reference.moe(x, up, down, *routings[0], *options).float()
            if not ((calls[0]() - expected).norm(dim=1) <= 0.02 * expected.norm(dim=1)).all():
                raise RuntimeError(f"{name} is wrong with {scaling} scaling and {tokens} tokens")
            (us,) = timing.median_times_us([timing.Timer(calls, GPU)], 9, 2)
            floor = statistics.mean(layer.floor_us(ids) for ids, _ in routings)
            yield f"{name}, {scaling}, {tokens} tokens", us, floor, us / floor


def grouped_backward() -> Row:
    layer, count = LAYERS["OLMoE"], 32768
    up = layer.weights()[0].requires_grad_()
    rows = random(count, layer.hidden).requires_grad_()
    offsets, upstream = uneven_offsets(count, layer.experts).to(GPU), random(count, 2 * layer.width)
    ours, peer = (
        [
            lambda product=product: torch.autograd.grad(
                product(rows, up.mT, offsets), (rows, up), upstream
            )
        ]
        for product in (torch_fp8.grouped_gemm, torch._grouped_mm)
    )
    return compare("bf16 grouped_gemm, forward and backward, beside _grouped_mm", ours, peer)


def training(name: str, tokens: int) -> Iterator[Row]:
    """The peer has our routing and gate, so that only the products differ."""
    layer = LAYERS[name]
    up, down = (weight.requires_grad_() for weight in layer.weights())
    x, routing = random(tokens, layer.hidden).requires_grad_(), layer.routing(tokens)

    def step(scaling: str | None) -> object:
        def project(weight: Tensor, inputs: Tensor, ends: Tensor) -> Tensor:
            if scaling is None:
                return torch._grouped_mm(inputs, weight.mT, ends.int())
            return functional.TrainedWeight.apply(inputs, weight, None, scaling, ends)

        gate = partial(reference.gate, activation="silu")
        y = expert_layers.by_projections(
            x, *routing, layer.experts, partial(project, up), gate, partial(project, down)
        )
        return torch.autograd.grad(y, (x, up, down), x)

    for scaling in ("row", "block"):
        torch.cuda.empty_cache()  # Each graph leaves a pool of its own.
        yield compare(
            f"a training step of {name}, {scaling}, {tokens} tokens, beside bf16",
            [partial(step, scaling)],
            [partial(step, None)],
        )


if __name__ == "__main__":
    print(f"{devices.describe(GPU)}, torch {torch.__version__}")
    torch.manual_seed(0)
    with torch.inference_mode():
        results = list(serving())
    print_table(["layer", "us", "floor, us", "over the floor"], results)
    ratios = [each[3] for each in results]
    print(f"Over the floor: mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}")
    cases = itertools.product(("Mixtral 8x7B", "OLMoE"), (4096, 16384))
    steps = [row for case in cases for row in training(*case)]
    print_table(["work", "ours, us", "peer, us", "ratio"], [grouped_backward(), *steps])
