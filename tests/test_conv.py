"""`conv` against torch's own convolutions in float64."""

from functools import partial

import oracle
import pytest
import torch
import torch.nn.functional as F
from drawing import PAIRS, drawn
from forcing import forced
from oracle import BF16, E4M3, E5M2, FP8, FP16, FP32, INT8, WIDE
from samples import integers, normal
from test_kernel_table import TYPES

from torch_fp8 import batch_invariant, conv, native_dtype, window_reference
from torch_fp8.bench import measure
from torch_fp8.devices import target_of
from torch_fp8.tuning.operands import Operands
from torch_fp8.tuning.problem import Problem
from torch_fp8.tuning.steering import observe


def convolved(x, weight, scale_x=None, scale_weight=None, **options):
    """The convolution, and the sum of its terms' magnitudes."""
    operands = [
        oracle.exact(data) * (1 if scale is None else along_first(oracle.exact(scale), data))
        for data, scale in ((x, scale_x), (weight, scale_weight))
    ]
    operator = partial(getattr(F, f"conv{weight.dim() - 2}d"), **options)
    return operator(*operands), operator(*map(torch.abs, operands))


def along_first(vector, x):
    return vector.reshape(vector.numel(), *[1] * (x.dim() - 1))


def scale_of(x):
    return along_first(torch.randint(-1, 2, x.shape[:1]).float().exp2(), x).to(x.device)


WINDOWS = {
    "3x3": ((2, 32, 9, 7), (24, 32, 3, 3), {"padding": 1}),
    "stem": ((2, 3, 15, 14), (16, 3, 7, 7), {"stride": 2, "padding": 3}),
    "uneven": ((1, 20, 8, 11), (9, 20, 2, 3), {"stride": (3, 1), "dilation": (2, 3)}),
    "pointwise": ((2, 48, 5, 3), (16, 24, 1, 1), {"groups": 2}),
    "shortcut": ((2, 16, 5, 6), (8, 16, 1, 1), {"stride": 2}),
    "padding alone": ((1, 16, 2, 2), (8, 16, 1, 2), {"padding": 3}),
    "1-D": ((3, 16, 50), (8, 16, 31), {"padding": 15, "stride": 3}),
    "3-D": ((2, 32, 4, 5, 3), (10, 16, 3, 2, 3), {"padding": (1, 0, 2), "groups": 2}),
    "two filters each": ((1, 4, 6, 6), (8, 1, 3, 3), {"padding": 1, "groups": 4}),
    "depthwise": ((2, 260, 9, 8), (260, 1, 3, 2), {"padding": 1, "groups": 260}),
    "depthwise 1-D": ((8, 30), (8, 1, 4), {"padding": 3, "stride": 2, "groups": 8}),
    "same": ((1, 16, 6, 7), (8, 16, 2, 3), {"padding": "same", "dilation": (3, 2)}),
    "valid": ((16, 6, 7), (8, 16, 3, 3), {"padding": "valid"}),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", WINDOWS)
def test_windows(device, name):
    of_x, of_weight, options = WINDOWS[name]
    x, weight = (integers(shape, native_dtype(device), device) for shape in (of_x, of_weight))
    operands = (x, weight, scale_of(x) if x.dim() == weight.dim() else None, scale_of(weight))
    y = conv(*operands, out_dtype=FP32, **options)
    oracle.assert_equal(y, convolved(*operands, **options)[0])
    assert y.movedim(1 - weight.dim(), -1).is_contiguous()


def test_every_kernel(device):
    """Tiles cross images, steps cross taps, and every pass of the epilogue is on."""
    kernels = {each.name for each in target_of(device).kernels if "im2col" in each.features}
    for types in TYPES:
        if INT8 in types:
            continue
        x, weight = (
            integers((3, 48, 10, 9), types[0], device, 2),
            integers((40, 48, 3, 3), types[1], device, 2),
        )
        operands = (x, weight, scale_of(x), scale_of(weight))
        bias, addend = integers((40,), BF16, device), integers((3, 40, 1, 1), FP16, device)
        epilogue = {"activation": "relu", "addend": addend, "alpha": 0.5, "beta": -2.0}
        call = partial(conv, *operands, bias, padding=1, out_dtype=BF16, **epilogue)
        expected = convolved(*operands, padding=1)[0] / 2 + oracle.exact(bias)[:, None, None]
        expected = (expected - 2 * oracle.exact(addend)).relu()
        configs = [c for c in observe(call)[0].candidates if c.kernel in kernels and c.split_k <= 2]
        for config in configs:
            oracle.assert_equal(forced(config)(call)(), expected)
        kernels -= {config.kernel for config in configs}
    assert not kernels


def test_a_nan_reaches_only_the_windows_that_hold_it(device):
    """Padding and the end of K read the first pixel."""
    x, weight = integers((2, 16, 5, 5), BF16, device), integers((8, 16, 3, 3), E4M3, device)
    x[0, :, 0, 0] = torch.nan
    y = conv(x, weight, padding=1)
    assert y.isnan().sum() == 8 * 4
    oracle.assert_equal(y, convolved(x, weight, padding=1)[0])


def test_an_images_bits_do_not_depend_on_its_batch(device):
    x, weight = normal((5, 64, 6, 6), E4M3, device), normal((8, 64, 3, 3), E4M3, device)
    with batch_invariant():
        oracle.assert_same_bits(
            conv(x, weight, out_dtype=FP32)[3], conv(x[3], weight, out_dtype=FP32)
        )


@drawn
def test_any_call(draw):
    axes, groups, pick = draw.choice([1, 2, 3]), draw.choice([1, 1, 2, 3]), draw.random.randint

    def each(least, most):
        return [pick(least, most) for _ in range(axes)]

    taps, dilation, padding = each(1, 3), each(1, 2), each(0, 2)
    extents = [
        max((t - 1) * d + 1 - 2 * p, 1) + pick(0, 5)
        for t, d, p in zip(taps, dilation, padding, strict=True)
    ]
    images, channels, filters = (
        draw.choice([0, *[1, 2, 3] * 5]),
        draw.size(20) or 1,
        groups * pick(1, 9),
    )
    if draw.chance(0.25):  # Depthwise.
        groups = filters = 4 * pick(1, 5)
        channels = 1
    types = draw.choice([pair for pair in PAIRS if INT8 not in pair])
    window = {"stride": each(1, 3), "padding": padding, "dilation": dilation, "groups": groups}
    exponent = draw.choice([0, 0, 40, -100])

    def scale(count, power):
        values = (torch.rand(draw.choice([1, count]), *[1] * (axes + 1)) + 0.5) * 2.0**power
        return draw.placed(values) if power or draw.chance(0.7) else None

    arguments = {
        "x": draw.tensor((images, groups * channels, *extents), types[0]),
        "weight": draw.tensor((filters, channels, *taps), types[1]),
        "scale_x": scale(images, exponent),
        "scale_weight": scale(filters, -exponent),
    }
    shape = convolved(**arguments, **window)[0].shape
    arguments |= window | {
        "bias": draw.maybe(draw.wide((filters,))),
        "addend": draw.maybe(draw.wide(draw.broadcasting_to(shape))),
        "out_dtype": draw.choice([*WIDE, *FP8]),
    }
    if called := draw.call(conv, arguments):
        given, y = called
        operands = [given[name] for name in ("x", "weight", "scale_x", "scale_weight")]
        expected, magnitudes = convolved(*operands, **window)
        terms = [] if given["addend"] is None else [oracle.exact(given["addend"])]
        if given["bias"] is not None:
            terms.append(oracle.exact(given["bias"]).view(-1, *[1] * (given["weight"].dim() - 2)))
        magnitudes = magnitudes + sum(map(torch.abs, terms))
        error = oracle.sum_error(given["weight"][0].numel(), magnitudes, draw.device)
        oracle.assert_within(y, expected + sum(terms), error)
        assert (
            conv(**{k: v.to("meta") if torch.is_tensor(v) else v for k, v in given.items()}).shape
            == y.shape
        )


def test_the_reference(real_device):
    x, weight = integers((2, 6, 5, 4), E5M2, real_device), integers((4, 3, 2, 2), E4M3, real_device)
    addend, scale_out = integers((4, 3), BF16, real_device), torch.tensor(2.0, device=real_device)
    arguments = (x, weight, scale_of(x), scale_of(weight).flatten(), addend[:, 0], [1], [0], [1], 2)
    arguments += (E4M3, "relu", addend, 0.5, 2.0, scale_out)
    y, expected = conv(*arguments), window_reference.conv(*arguments)
    oracle.assert_equal(y, oracle.exact(expected))
    assert y.stride() == expected.stride()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(2, 8, 5, 5)}, "x is float32, but it must be float16"),
        ({"x": torch.ones(8, 5).to(E4M3)}, r"x is \[8, 5\], but it must have 4 dimensions, or 3"),
        ({"x": torch.ones(2, 8, 2, 5).to(E4M3)}, "the window spans 3 with a padding of 0"),
        ({"x": torch.ones(2, 8, 0, 5).to(E4M3), "padding": 2}, "no empty axis"),
        ({"x": torch.ones(1).to(E4M3).expand(1 << 12, 8, 1 << 10, 1 << 10)}, "at most 2000000000"),
        ({"weight": torch.ones(4, 8).to(E4M3)}, "then 1, 2 or 3 sizes"),
        ({"groups": 2}, "with groups=2 the second size of weight must be 4"),
        ({"groups": 3}, "groups is 3. It must divide"),
        ({"groups": 0}, "groups is 0"),
        ({"stride": 0}, r"stride is \[0\], but it must be from 1"),
        ({"padding": -1}, r"padding is \[-1\], but it must be from 0"),
        ({"dilation": (1, 1, 1)}, "the window has 2 axes"),
        ({"padding": "full"}, "must be same, valid or sizes"),
        ({"padding": "same", "stride": 2}, "with padding='same' it must be 1"),
        ({"scale_x": torch.ones(2)}, r"one element or be \[2, 1, 1, 1\]"),
        ({"scale_x": torch.ones(1, 8, 1, 1)}, r"one element or be \[2, 1, 1, 1\]"),
        ({"scale_weight": torch.ones(1, 4)}, r"one element or be \[4, 1, 1, 1\]"),
        ({"bias": torch.ones(8)}, r"bias is \[8\], but it must be \[4\]"),
        ({"addend": torch.ones(4)}, r"must broadcast to the output, \[2, 4, 3, 3\]"),
        ({"out_dtype": torch.int32}, "the output would be int32"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_errors(change, message):
    operands = {
        "x": integers((2, 8, 5, 5), E4M3, "cpu"),
        "weight": integers((4, 8, 3, 3), E4M3, "cpu"),
    }
    with pytest.raises(RuntimeError, match=f"fp8::conv: .*{message}"):
        conv(**operands | change)


def test_fake_tensors_get_errors_too():
    x, weight = (torch.empty(2, 4, 5, 5, dtype=E4M3, device="meta") for _ in range(2))
    for message, call in {
        "must have 8 channels": lambda: conv(x, weight, groups=2),
        "does not hold the window": lambda: conv(x, weight, dilation=2),
        "does not suit the window's sizes": lambda: conv(x[None], weight),
        r"options, .*\[0\]": lambda: conv(x, weight, stride=0),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            call()


def test_a_gradient_is_refused():
    x = torch.ones(1, 2, 3, dtype=BF16, requires_grad=True)
    with pytest.raises(RuntimeError, match="conv is for inference"):
        conv(x, x.detach()).sum().backward()


@pytest.mark.parametrize("scaling", ["tensor", "row"])
@pytest.mark.parametrize(("taps", "groups"), [(1, 1), (4, 2), (9, 1)])
def test_the_tuners_problem_is_the_one_that_runs(real_device, scaling, taps, groups):
    problem = Problem(21, 24, 20 * taps, scaling=scaling, batch=groups, taps=taps).check()
    operands = Operands.make(problem, real_device)
    assert observe(operands.run)[0].problem == problem
    (result,) = measure.measure(operands, measure.Settings(copies=1, iterations=1, warmup=0))
    assert result.error <= 1 and set(result.peer_us) == {"bf16"}
