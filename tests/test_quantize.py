import numpy as np
import oracle
import pytest
import samples
import torch
from oracle import (
    BF16,
    E4M3,
    E4M3Z,
    E8M0,
    FP8,
    FP16,
    FP32,
    WIDE,
    assert_equal,
    assert_same_bits,
    name,
    tensor,
)

from torch_fp8 import cast, native_dtype, quantize, reference

SCALINGS = ["tensor", "row", "1x128", "128x128", "mx"]


def expected_quantize(x, dtype, scaling, pow2=False, max_value=None):
    values = oracle.to_numpy(x).astype(np.float32)
    amax = np.abs(values.reshape(1, -1) if scaling == "tensor" else np.atleast_2d(values))
    for axis, each in zip((-2, -1), samples.COVERS[scaling], strict=True):
        amax = np.maximum.reduceat(
            amax, np.arange(0, amax.shape[axis], each or amax.shape[axis]), axis
        )
    scale = np.maximum(
        amax / np.float32(max_value or torch.finfo(dtype).max), np.float32(2.0**-126)
    )
    if pow2 or scaling == "mx":
        scale = np.exp2(np.ceil(np.log2(scale.astype(np.float64)))).astype(np.float32)
    scale = oracle.rounded(scale, E8M0 if scaling == "mx" else FP32)
    data = oracle.rounded(values / oracle.spread(scale, x.shape).float().numpy(), dtype)
    return data.reshape(x.shape), scale


def check(x, dtype, scaling, function=quantize, **options):
    results = function(x, dtype, scaling, **options)
    for actual, expected in zip(
        results, expected_quantize(x, dtype, scaling, **options), strict=True
    ):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("source", [FP16, BF16], ids=name)
def test_every_finite_16_bit_value(device, source, scaling):
    x = oracle.from_numpy(np.arange(65536).astype(np.uint16), source)
    x = torch.where(x.isfinite(), x, 0).view(256, 256).to(device)
    for dtype in FP8:
        check(x, dtype, scaling)


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("source", WIDE, ids=name)
def test_shapes(device, source, scaling):
    for shape in [(), (7,), (300,), (3, 1), (130, 264), (2, 3, 5, 44), (2, 576), (2, 40008)]:
        check(samples.normal(shape, source, device), E4M3, scaling)


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("source", WIDE, ids=name)
def test_transposed_inputs(device, source, scaling):
    for shape in [(8, 8), (2, 264, 136), (2200, 16)]:
        x = samples.normal(shape, source, device)
        x[..., 0], x[..., 1], x[..., 2] = (
            0,
            x[..., 1] * 1e-30,
            x[..., 2] * (torch.finfo(source).max / 8),
        )
        for dtype in (E4M3, E4M3Z):
            check(x.mT, dtype, scaling)
            data, scale = quantize(x.mT, dtype, scaling)
            assert_same_bits(cast(x.mT, dtype, scale), data)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_layouts(device, scaling):
    for layout in ["columns", "padded", "odd", "sparse"]:
        check(samples.embedded(samples.normal((2, 131, 140), BF16, device), layout), E4M3Z, scaling)
    check(samples.normal((2, 3, 2, 3, 2, 8), FP32, device).permute(3, 1, 4, 0, 2, 5), E4M3, scaling)
    check(samples.normal((1, 64), FP16, device).expand(3, 5, 64), E4M3, scaling)


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("options", [{"pow2": True}, {"max_value": 224.0}], ids=str)
def test_options(device, scaling, options):
    check(samples.normal((5, 200), FP32, device), E4M3, scaling, **options)


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("dtype", FP8, ids=name)
def test_the_reference_agrees(real_device, scaling, dtype):
    for shape in [(300,), (2, 130, 264)]:
        check(samples.normal(shape, BF16, real_device), dtype, scaling, reference.quantize)


def test_the_maximum_is_the_types_own(device):
    data, scale = quantize(tensor([480, 240], FP32, device), E4M3Z)
    assert_equal(data, [240, 120])
    assert_equal(scale, [[2]])


def test_a_zero_row_makes_the_round_trip(device):
    x = tensor([[0, 0], [448, 1]], FP32, device)
    data, scale = quantize(x, E4M3)
    assert_equal(scale, [[2.0**-126], [1]])
    assert_same_bits(cast(data, FP32, scale), x)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("scaling", SCALINGS)
def test_a_block_that_is_not_finite_spoils_only_itself(device, scaling, bad):
    x = samples.normal((130, 256), BF16, device)
    data, scale = quantize(x, E4M3, scaling)
    expected = oracle.exact(cast(data, FP32, scale))
    rows, columns = samples.COVERS[scaling]
    expected[: rows or None, : columns or None] = torch.nan
    x[0, 3] = bad
    data, scale = quantize(x, E4M3, scaling)
    assert_equal(cast(data, FP32, scale), expected)


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("shape", [(0, 40), (3, 0), (0,)])
def test_empty_tensors(device, scaling, shape):
    x = torch.empty(shape, device=device)
    data, scale = quantize(x, E4M3, scaling)
    assert data.shape == shape
    assert_equal(scale, torch.full(quantize(x.to("meta"), E4M3, scaling)[1].shape, 2.0**-126))


def test_a_seed_rounds_as_in_cast(device):
    x, seed = samples.normal((9, 256), BF16, device), torch.tensor(3, device=device)
    data, scale = quantize(x, E4M3, "1x128", seed=seed)
    assert_same_bits(data, cast(x, E4M3, scale, seed=seed))
    assert not torch.equal(oracle.bits(data), oracle.bits(cast(x, E4M3, scale)))


def test_the_default_type_is_the_native_one(real_device):
    assert quantize(torch.ones(4, device=real_device))[0].dtype == native_dtype(real_device)
