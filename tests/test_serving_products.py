"""The plugins' shared product, without a server. On a GPU it is replayed from a graph, as a server
would: captured on padding, and then given each batch in the same buffer."""

from functools import partial

import oracle
import pytest
import torch
from oracle import BF16, E8M0, FP32, assert_equal
from samples import embedded, four_bit, integers, scale_for
from test_gpu import captured
from test_moe import native

import torch_fp8
from torch_fp8.integrations.serving import products

N, K = 256, 512
# What a weight's scale covers, and the input's scaling.
SCALINGS = [
    ("tensor", "static"),
    ("row", "row"),
    ("128x128", "1x128"),
    ("mx", "mx"),
    ("row", None),
    ("128x128", None),
    ("row", "int8"),
]


def replayable(call, device):
    if device.type == "cpu":
        return call
    graph, result = captured(call)

    def replay():
        graph.replay()
        return result

    return replay


def assert_follows_its_input(layer, values, device, largest=1):
    """Every block of x has `largest` times a power of two, so its dynamic scale is exact."""
    for tokens, invariant in ((1, False), (24, True), (300, False)):
        x = torch.full((1, tokens, K), torch.nan, dtype=BF16, device=device)
        with torch_fp8.batch_invariant(invariant):
            run = replayable(partial(layer, x), device)
            for size in (1, 2):
                x.copy_(integers(x.shape, BF16, device))
                x[..., ::32] = largest
                x *= size
                assert_equal(run(), oracle.exact(x) @ values.T)


@pytest.mark.parametrize(("cover", "inputs"), SCALINGS, ids=str)
def test_8_bit_weights(real_device, cover, inputs):
    dtype = torch.int8 if inputs == "int8" else native(real_device)
    codes = integers((N, K), FP32, real_device)
    codes[:, ::32] = 0  # The input's largest values then add nothing.
    weight, scale = embedded(codes.to(dtype), "padded"), scale_for((N, K), cover, real_device)
    stored = scale.view(torch.uint8) if scale.dtype == E8M0 else scale
    static = torch.tensor([0.5], device=real_device) if inputs == "static" else None

    def layer(x):
        of_weight = products.as_e8m0(stored).t()
        return products.linear(x, weight.t(), of_weight, None, inputs, static, FP32)

    values = oracle.exact(codes) * oracle.spread(scale, codes.shape)
    largest = 127 if inputs == "int8" else torch.finfo(dtype).max
    assert_follows_its_input(layer, values, real_device, largest)


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4", "int4-zero-points"])
def test_4_bit_weights(real_device, kind):
    weight, scale, values = four_bit((N, K), kind, BF16, real_device)
    factor = 0.25 if kind == "nvfp4" else 1
    outer = torch.tensor(factor, device=real_device) if kind == "nvfp4" else None

    def layer(x):
        return products.linear(x, weight.t(), scale.t(), None, None, None, FP32, global_scale=outer)

    assert_follows_its_input(layer, factor * oracle.exact(values), real_device)
