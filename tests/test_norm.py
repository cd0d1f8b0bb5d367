import itertools
import re

import oracle
import pytest
import samples
import torch
from oracle import BF16, E4M3, E8M0, FP8, FP16, FP32, WIDE, assert_same_bits, exact, name, tensor
from samples import embedded, integers, normal
from test_quantize import expected_quantize

from torch_fp8 import native_dtype, norm_quantize, reference

SCALINGS = ["row", "1x128", "mx"]
NORMS = ["rms", "layer"]


def expected_within(h, weight, bias, eps, norm):
    """The float64 result, and how far an fp32 one may lie from it.

    A mean loses at most 2^-24 of its terms' magnitudes for each term, in any order, and 16 more
    roundings allow for the other steps. A mean that is off by d moves each element by d, and adds
    d^2 to the variance.
    """
    h, weight = exact(h), exact(weight)
    unbiased = oracle.normalized(h, weight, None, eps, norm)
    rounding = (h.shape[-1] + 16) * 2.0**-24
    error = rounding * unbiased.abs()
    if norm == "layer":
        deviation = (h.var(-1, keepdim=True, correction=0) + eps).sqrt()
        shift = rounding * h.abs().mean(-1, keepdim=True) / deviation
        error = error + shift * weight.abs() + shift**2 * unbiased.abs()
    expected = unbiased + (0 if bias is None else exact(bias))
    return expected, error + 2.0**-24 * expected.abs()


def check(
    x, weight, residual=None, scaling="row", bias=None, norm="rms", eps=1e-6, dtype=E4M3, run=None
):
    results = (run or norm_quantize)(x, weight, eps, residual, scaling, dtype, bias, norm)
    data, scale, *new_residual = results
    h = x
    if residual is not None:
        h = oracle.rounded((exact(x) + exact(residual)).float().numpy(), x.dtype)
        assert_same_bits(*new_residual, h)
    assert len(new_residual) == (residual is not None)
    assert (data.dtype, scale.dtype) == (dtype, E8M0 if scaling == "mx" else FP32)
    assert all(result.is_contiguous() for result in results)
    expected, error = expected_within(h, weight, bias, eps, norm)
    oracle.assert_quantized_within(data, scale, expected, error, samples.COVERS[scaling][1])


def check_random(shape, device, wide=BF16, **options):
    x, residual = normal(shape, wide, device), normal(shape, wide, device)
    weight, bias = normal(shape[-1:], wide, device), normal(shape[-1:], wide, device)
    check(x, weight, **options)
    check(x, weight, residual, bias=bias, **options)


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("norm", NORMS)
def test_shapes(device, scaling, norm):
    for shape in [(1, 1), (40,), (3, 7), (9, 128), (2, 3, 264), (3, 1031), (2, 4096)]:
        check_random(shape, device, scaling=scaling, norm=norm)


@pytest.mark.parametrize("k", [16384, 16392, 20001, 40000])
def test_long_rows(device, k):
    for scaling, norm, wide in zip(SCALINGS, ["layer", "rms", "layer"], WIDE, strict=True):
        check_random((2, k), device, wide, scaling=scaling, norm=norm)


@pytest.mark.parametrize("wide", WIDE, ids=name)
def test_every_type(device, wide):
    x, residual = normal((3, 200), wide, device), normal((3, 200), wide, device)
    types = itertools.product(WIDE, WIDE)
    for (of_weight, of_bias), dtype in zip(types, itertools.cycle(FP8)):
        weight, bias = normal((200,), of_weight, device), normal((200,), of_bias, device)
        check(x, weight, residual, "1x128", bias, dtype=dtype)


def test_the_defaults(device):
    x, weight = normal((3, 40), BF16, device) / 1024, normal((40,), BF16, device)
    explicit = norm_quantize(x, weight, 1e-6, None, "row", native_dtype(device), None, "rms")
    for ours, right in zip(norm_quantize(x, weight), explicit, strict=True):
        assert_same_bits(ours, right)


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("norm", NORMS)
def test_an_exact_norm_is_quantised_as_quantize_would(device, scaling, norm):
    """Each row is half -4 and half 4, once its mean is gone, so the norm only divides by 4."""
    signs = torch.stack([torch.randperm(256) % 2 * 2.0 - 1 for _ in range(3)])
    residual = integers((3, 256), BF16, device)
    x = (4 * signs + 8 * (norm == "layer")).to(device, BF16) - residual
    weight, bias = normal((256,), BF16, device), normal((256,), BF16, device)
    expected = (signs * exact(weight) + exact(bias)).float()
    results = norm_quantize(x, weight, 0.0, residual, scaling, E4M3, bias, norm)
    for ours, right in zip(results, expected_quantize(expected, E4M3, scaling), strict=False):
        assert_same_bits(ours, right)


def test_the_sum_is_rounded_before_it_is_normalised(device):
    x, residual = (tensor([[value] * 16], BF16, device) for value in (256, 0))
    residual[0, ::2] = 0.5  # Lost in bf16, so nothing is left once the mean is gone.
    data, _, new_residual = norm_quantize(x, x[0], residual=residual, norm="layer")
    assert_same_bits(new_residual, x)
    assert not exact(data).any()


def test_eps_and_extreme_rows(device):
    weight = normal((136,), FP32, device)
    check(normal((2, 136), FP32, device) / 100, weight, eps=0.01)
    check(normal((2, 136), FP16, device) * 8192, weight)  # The squares overflow fp16.
    # The variance is lost if it is taken as mean(h^2) - mean(h)^2.
    check(normal((2, 136), FP32, device) + 2000, weight, norm="layer")


@pytest.mark.parametrize("layout", ["columns", "padded", "odd", "sparse"])
def test_layouts(device, layout):
    for shape, scaling in zip([(5, 136), (2, 3, 75), (4, 64)], SCALINGS, strict=True):
        x, residual = normal(shape, BF16, device), normal(shape, BF16, device)
        weight, bias = embedded(normal((2, shape[-1]), FP16, device), layout)
        check(embedded(x, layout), weight, residual, scaling, bias)
        check(x, weight, embedded(residual, layout), scaling, norm="layer")


def test_permuted_expanded_and_aliased_inputs(device):
    x, weight = normal((2, 3, 2, 3, 48), BF16, device), normal((48,), BF16, device)
    permuted = x.permute(3, 2, 1, 0, 4)
    check(permuted, weight, permuted.contiguous(), "mx")
    check(x[0, 0], weight[:1].expand(48), weight.expand(2, 3, 48))
    check(x, weight, x)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_empty_sizes(device, scaling):
    for shape in [(0, 40), (2, 0, 40), (3, 0), (0,)]:
        x, weight = torch.ones(shape, device=device), torch.ones(shape[-1], device=device)
        data, scale, new_residual = norm_quantize(x, weight, residual=x, scaling=scaling)
        blocks = 1 if scaling == "row" else -(-shape[-1] // samples.COVERS[scaling][1])
        assert (data.shape, new_residual.shape) == (shape, shape)
        assert scale.shape == (*(shape[:-1] or (1,)), blocks)
        assert (exact(scale) == 2.0**-126).all()


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("norm", NORMS)
def test_nan_infinity_and_zero_stay_in_their_rows(device, scaling, norm):
    x, weight = normal((5, 264), BF16, device), normal((264,), BF16, device)
    x[0], x[1, 200], x[3, 200] = 0, torch.nan, torch.inf
    data, scale = norm_quantize(x, weight, scaling=scaling, norm=norm)
    assert not exact(data)[0].any() and (exact(scale)[0] == 2.0**-126).all()
    assert exact(scale)[1].isnan().all()
    # An infinite mean square turns the row's finite elements into 0, and an infinite mean into NaN.
    block = samples.COVERS[scaling][1] or 264
    spoiled = [norm == "layer" or index == 200 // block for index in range(scale.shape[1])]
    assert exact(scale)[3].isnan().tolist() == spoiled
    expected, error = expected_within(x[2::2], weight, None, 1e-6, norm)
    oracle.assert_quantized_within(data[2::2], scale[2::2], expected, error, block)


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("norm", NORMS)
def test_the_reference_agrees(real_device, scaling, norm):
    for shape in [(40,), (2, 3, 264)]:
        check_random(shape, real_device, scaling=scaling, norm=norm, run=reference.norm_quantize)


X, WEIGHT = torch.ones(8, 64), torch.ones(64)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"x": X.double()}, ["x is float64", "bfloat16"]),
        ({"x": X[0, 0], "weight": WEIGHT[:1]}, ["x is []", "dimension"]),
        ({"weight": WEIGHT[:8]}, ["weight is [8]", "[64]"]),
        ({"weight": WEIGHT.int()}, ["weight is int32"]),
        ({"bias": X}, ["bias is [8, 64]", "[64]"]),
        ({"residual": WEIGHT}, ["residual is", "[64]", "[8, 64]"]),
        ({"residual": X.half()}, ["residual is", "float16", "float32"]),
        ({"scaling": "tensor"}, ["scaling is 'tensor'", "row", "1x128", "mx"]),
        ({"scaling": "128x128"}, ["scaling is '128x128'", "row", "1x128", "mx"]),
        ({"dtype": BF16}, ["dtype is bfloat16", "float8_e4m3fn"]),
        ({"norm": "group"}, ["norm is 'group'", "rms", "layer"]),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_errors(arguments, words):
    with pytest.raises(RuntimeError, match="fp8::norm_quantize") as raised:
        norm_quantize(**{"x": X, "weight": WEIGHT} | arguments)
    assert all(word in str(raised.value) for word in words), raised.value


def test_errors_while_tracing():
    with pytest.raises(RuntimeError, match=re.escape("it must be one of row, 1x128, mx")):
        norm_quantize(X.to("meta"), WEIGHT.to("meta"), scaling="tensor")


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("exponent", [-100, 70, 125])
@pytest.mark.parametrize("run", [None, reference.norm_quantize], ids=["kernels", "reference"])
def test_on_the_cpu_the_squares_may_leave_the_range_of_fp32(norm, exponent, run):
    x = (torch.randn(3, 50).clamp(-3, 3) + 1) * 2.0**exponent
    check(x, torch.randn(50), norm=norm, eps=0.0, run=run)
