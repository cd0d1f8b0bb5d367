"""`nn.Conv2d` on a GPU, with its quantisation, beside bf16's, and the pools beside a copy."""

import copy
import statistics
from collections.abc import Iterator
from functools import partial

import torch
from layers import FP8, GPU, Row, compare, random
from torch import Tensor

import torch_fp8
from torch_fp8 import devices, window_reference
from torch_fp8.cli.common import print_table

# Images, channels, and the side of an image: those of ResNets, and of Stable Diffusion's UNets.
LAYERS = [(64, 256, 14), (64, 512, 7), (2, 320, 128), (2, 640, 64), (2, 1280, 32), (1, 512, 128)]


def images(count: int, channels: int, side: int) -> Tensor:
    return random(count, side, side, channels).movedim(-1, 1)


def convolutions() -> Iterator[Row]:
    for count, channels, side in LAYERS:
        wide = torch.nn.Conv2d(channels, channels, 3, padding=1, device=GPU, dtype=torch.bfloat16)
        wide.weight.data = wide.weight.contiguous(memory_format=torch.channels_last)
        layer = torch_fp8.convert(copy.deepcopy(wide), convolutions=True, verbose=False)
        x, name = images(count, channels, side), f"{count} x {channels} x {side} x {side}"
        if not (layer(x) - wide(x)).float().norm() <= 0.06 * wide(x).float().norm():
            raise RuntimeError(f"our result for {name} is wrong")
        yield compare(name, [partial(layer, x)] * 8, [partial(wide, x)] * 8)


def pools() -> Iterator[Row]:
    x = images(256, 64, 112).to(FP8)
    for name, window in (("max_pool", ([3], [2], [1])), ("avg_pool", ([2], [2], [0]))):
        call = partial(getattr(torch_fp8, name), x, *window)
        if not torch.equal(call().float(), getattr(window_reference, name)(x, *window).float()):
            raise RuntimeError(f"our result for {name} is wrong")
        half_the_bytes = torch.empty((x.numel() + call().numel()) // 2, dtype=FP8, device=GPU)
        yield compare(name, [call] * 4, [half_the_bytes.clone] * 4)


if __name__ == "__main__":
    print(f"{devices.describe(GPU)}, torch {torch.__version__}")
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    with torch.inference_mode():
        for work, rows in (("3x3", list(convolutions())), ("pools", list(pools()))):
            print_table([work, "ours, us", "peer, us", "ratio"], rows)
            print(f"{work}: mean ratio {statistics.geometric_mean(row[3] for row in rows):.2f}")
