"""`max_pool` and `avg_pool` against torch's own in float64."""

import oracle
import pytest
import torch
import torch.nn.functional as F
from drawing import drawn
from oracle import E4M3, E5M2, FP8, FP32, WIDE
from samples import integers

from torch_fp8 import avg_pool, max_pool, window_reference


@pytest.mark.parametrize("dtype", FP8, ids=oracle.name)
@pytest.mark.parametrize("channels", [64, 40, 61])
def test_the_maximum_of_any_codes(device, dtype, channels):
    x = torch.randint(256, (2, channels, 6, 7), dtype=torch.uint8).view(dtype).to(device)
    y = max_pool(x, (2, 4), 2, 1)
    expected = F.max_pool2d(oracle.exact(x), (2, 4), 2, 1)
    assert y.dtype == dtype and expected.isnan().any()
    torch.testing.assert_close(oracle.exact(y), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", FP8, ids=oracle.name)
def test_the_maximum_of_every_pair_of_codes(device, dtype):
    pairs = torch.cartesian_prod(*[torch.arange(256)] * 2).byte().view(dtype).to(device)
    x = pairs.view(16, 4096, 2)
    torch.testing.assert_close(
        oracle.exact(max_pool(x, 2)), oracle.exact(x).amax(2, True), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("out_dtype", [None, E5M2, *WIDE], ids=oracle.name)
def test_the_mean(device, out_dtype):
    for channels, counts_padding in [(32, True), (24, True), (24, False), (5, False)]:
        x, window = (
            integers((2, channels, 4, 6, 8), E4M3, device, 8),
            (3, 2, 1, True, counts_padding),
        )
        y = avg_pool(x, *window, out_dtype=out_dtype)
        assert y.dtype == (out_dtype or E4M3)
        oracle.assert_equal(y, F.avg_pool3d(oracle.exact(x), *window))


def test_a_window_of_many_taps(device):
    x = integers((2, 16, 9, 8), E4M3, device, 8)
    oracle.assert_equal(max_pool(x, 6, 2, 1), F.max_pool2d(oracle.exact(x), 6, 2, 1))
    oracle.assert_equal(avg_pool(x, 6, 2, 1), F.avg_pool2d(oracle.exact(x), 6, 2, 1))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (([3], [1], [1], False, True), [36 / 27] * 8),
        (([3], [1], [1], False, False), [36 / 8] * 8),
        (([3], [1], [1], False, True, -2), [-18] * 8),
        (([3, 1, 3], [2, 1, 2], [0], True, True), [14 / 4, 22 / 4]),
    ],
)
def test_the_mean_of_a_volume_that_is_smaller_than_the_window(real_device, options, expected):
    x = torch.arange(1.0, 9).view(1, 1, 2, 2, 2).to(real_device, E4M3)
    for pool in (avg_pool, window_reference.avg_pool):
        y = pool(x, *options, out_dtype=FP32).flatten()
        torch.testing.assert_close(y.cpu(), torch.tensor(expected, dtype=FP32))


def draw_window(draw, dilates):
    axes, pick = draw.choice([1, 2, 3]), draw.random.randint
    taps = [pick(1, 4) for _ in range(axes)]
    window = {"kernel_size": taps, "padding": [pick(0, each // 2) for each in taps]}
    window |= {"stride": draw.maybe([pick(1, 3) for _ in taps]), "ceil_mode": draw.chance(0.5)}
    window |= {"dilation": [pick(1, 2) for _ in taps]} if dilates else {}
    images = [draw.choice([0, *[1, 2] * 8])] * draw.chance(0.8)
    extents = [(1 + dilates) * each + pick(0, 4) for each in taps]
    return draw.tensor((*images, draw.size(20) or 1, *extents), draw.choice(FP8)), window


def assert_as_reference_and_fake(operator, y, x, window):
    # The reference takes them in order, as the dispatcher passes them.
    names = [
        each.name for each in getattr(torch.ops.fp8, operator.__name__).default._schema.arguments
    ]
    options = [
        [] if name == "stride" and window[name] is None else window[name] for name in names[1:]
    ]
    expected = getattr(window_reference, operator.__name__)(x, *options)
    for other in (expected, operator(x.to("meta"), **window)):
        assert (other.shape, other.dtype) == (y.shape, y.dtype)
        assert other.stride() == y.stride() or not y.numel()
    return expected


@drawn
def test_any_max_pool(draw):
    x, window = draw_window(draw, dilates=True)
    y, axes = max_pool(x, **window), len(window["kernel_size"])
    oracle.assert_equal(y, getattr(F, f"max_pool{axes}d")(oracle.exact(x), **window))
    oracle.assert_equal(y, oracle.exact(assert_as_reference_and_fake(max_pool, y, x, window)))


@drawn
def test_any_avg_pool(draw):
    x, window = draw_window(draw, dilates=False)
    axes = len(window["kernel_size"])
    window["count_include_pad"] = draw.chance(0.5)
    divisor = draw.maybe(draw.choice([1, 5, -2])) if axes > 1 else None
    options = window | ({"divisor_override": divisor} if divisor else {})
    pool, values = getattr(F, f"avg_pool{axes}d"), oracle.exact(x)
    error = (4**axes + 1) * 2.0**-24 * pool(values.abs(), **options).abs()
    window |= {"divisor_override": divisor, "out_dtype": draw.choice([None, FP32, *FP8])}
    y = avg_pool(x, **window)
    for result in (y, assert_as_reference_and_fake(avg_pool, y, x, window)):
        oracle.assert_within(result, pool(values, **options), error)


def test_errors():
    x = integers((1, 2, 5, 5), E4M3, "cpu")
    for message, call in {
        "x is float32, but it must have an FP8 type": lambda: max_pool(x.float(), 2),
        "at most half of kernel_size": lambda: max_pool(x, 3, padding=2),
        "the window spans 6": lambda: avg_pool(x, 6),
        "kernel_size is .0., but it must be from 1": lambda: avg_pool(x, 0),
        "kernel_size is .., but the window has 2 axes": lambda: avg_pool(x, ()),
        "a window has at most 3 axes": lambda: max_pool(x[None, None], 2),
        "must have 4 dimensions, or 3": lambda: max_pool(x[None], (2, 2)),
        "divisor_override is 0": lambda: avg_pool(x, 2, divisor_override=0),
        "the output would be int8": lambda: avg_pool(x, 2, out_dtype=torch.int8),
    }.items():
        with pytest.raises(RuntimeError, match=f"fp8::..._pool: .*{message}"):
            call()
