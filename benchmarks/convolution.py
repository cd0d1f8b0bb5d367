"""`nn.Conv2d` on a GPU, with its quantisation, beside bf16's, and the pools beside a copy."""

import copy
import statistics
from collections.abc import Iterator
from functools import partial

import torch
from layers import GPU, Row, compare, random
from torch import Tensor

import torch_fp8
from torch_fp8 import devices
from torch_fp8.bench import measure
from torch_fp8.bench.pools import PoolProblem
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
    settings, fp8 = measure.Settings(peers=["copy"]), devices.target_of(GPU).native_type
    for pool, window in {"max": (3, 2, 1), "avg": (2, 2, 0)}.items():
        problem = PoolProblem(pool, (256, 64, 112, 112), fp8, fp8, *window)
        (result,) = measure.measure(measure.make_operands(problem, GPU, settings), settings)
        if not (ratio := result.ratio("copy")):
            raise RuntimeError(f"our result for {problem} is wrong")
        yield f"{pool}_pool", result.time_us, result.peer_us["copy"], ratio


if __name__ == "__main__":
    print(f"{devices.describe(GPU)}, torch {torch.__version__}")
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    with torch.inference_mode():
        for work, rows in (("3x3", list(convolutions())), ("pools", list(pools()))):
            print_table([work, "ours, us", "peer, us", "ratio"], rows)
            print(f"{work}: mean ratio {statistics.geometric_mean(row[3] for row in rows):.2f}")
