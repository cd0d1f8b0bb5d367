import numpy as np
import oracle
import pytest
import samples
import torch
from oracle import (
    BF16,
    E4M3,
    E4M3Z,
    E5M2,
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

from torch_fp8 import cast, quantize, reference


def every_code(dtype):
    count = 256**dtype.itemsize
    return oracle.from_numpy(np.arange(count).astype(f"u{dtype.itemsize}"), dtype)


def as_fp32(x):
    with np.errstate(all="ignore"):
        return oracle.to_numpy(x).astype(np.float32)


def expected_cast(x, dtype, scale, saturate=True):
    factor = oracle.spread(scale, x.shape).float().numpy()
    with np.errstate(all="ignore"):
        return oracle.rounded(
            as_fp32(x) / factor if dtype in FP8 else as_fp32(x) * factor, dtype, saturate
        )


@pytest.mark.parametrize("saturate", [True, False])
@pytest.mark.parametrize("dtype", FP8, ids=name)
@pytest.mark.parametrize("source", [FP16, BF16], ids=name)
def test_every_16_bit_value(device, source, dtype, saturate):
    x = every_code(source)
    assert_same_bits(
        cast(x.to(device), dtype, saturate=saturate), oracle.rounded(as_fp32(x), dtype, saturate)
    )


@pytest.mark.parametrize("source", FP8, ids=name)
def test_every_code_to_every_type(device, source):
    # Each code fills a vector of its own, so that no NaN sends its neighbours down the scalar path.
    x = oracle.bits(every_code(source)).repeat_interleave(8).view(source)
    for dtype in WIDE + FP8:
        for saturate in (True, False):
            expected = oracle.rounded(as_fp32(x), dtype, saturate)
            assert_same_bits(cast(x.to(device), dtype, saturate=saturate), expected)


@pytest.mark.parametrize("dtype", FP8, ids=name)
def test_fp32_beside_every_tie(device, dtype):
    values = np.unique(as_fp32(every_code(dtype)))
    values = values[np.isfinite(values)]
    ties = (values[1:] + values[:-1]) / 2
    x = np.concatenate(
        [ties, np.nextafter(ties, np.float32(np.inf)), np.nextafter(ties, np.float32(-np.inf))]
    )
    for factor in np.float32([1, 3, 0.0123, 1e-30, 7e28, -5]):
        scaled, scale = torch.from_numpy(x * factor).to(device), tensor(factor, FP32, device)
        assert_same_bits(cast(scaled, dtype, scale), expected_cast(scaled, dtype, scale))


@pytest.mark.parametrize("scale_dtype", [*WIDE, E8M0], ids=name)
def test_every_shape_of_scale(device, scale_dtype):
    x = samples.normal((2, 130, 136), BF16, device)
    sizes = [1, 2, None] + [5] * (scale_dtype == E8M0)
    for rows in sizes:
        for columns in sizes:
            values = torch.rand(1 + (rows != 2), rows or 130, columns or 136) + 0.1
            scale = samples.embedded(
                oracle.rounded(values.numpy(), scale_dtype).to(device), "columns"
            )
            narrow = cast(x, E4M3, scale)
            assert_same_bits(narrow, expected_cast(x, E4M3, scale))
            assert_same_bits(cast(narrow, FP16, scale), expected_cast(narrow, FP16, scale))


@pytest.mark.parametrize("layout", ["columns", "padded", "odd", "sparse"])
@pytest.mark.parametrize(("source", "dtype"), [(FP32, E5M2), (FP16, E4M3Z), (E4M3, FP32)], ids=name)
def test_layouts(device, layout, source, dtype):
    for shape in [(3, 19, 40), (2, 8203), (9, 1)]:
        x = samples.embedded(samples.normal(shape, source, device), layout)
        assert_same_bits(cast(x, dtype), expected_cast(x, dtype, None))


def test_many_permuted_dimensions(device):
    x = samples.normal((2, 3, 2, 3, 2, 5), FP32, device).permute(3, 1, 4, 0, 2, 5)
    scale = samples.scale_for((3, 1, 2, 1, 2, 5), "row", device, pow2=False)
    assert_same_bits(cast(x, E4M3, scale), expected_cast(x, E4M3, scale))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 3, 4)])
def test_scalars_and_empty_tensors(device, shape):
    assert_equal(cast(torch.full(shape, 3.0, device=device), E4M3), torch.full(shape, 3.0))


def test_overflow(device):
    x = tensor([464, 465, -1000], FP32, device)
    assert_equal(cast(x, E4M3), [448, 448, -448])
    assert_equal(cast(x, E4M3, saturate=False), [448, torch.nan, torch.nan])


@pytest.mark.parametrize("scaling", ["mx", "row"])
@pytest.mark.parametrize("source", WIDE, ids=name)
def test_the_top_of_a_types_range_comes_back_finite(real_device, source, scaling):
    """With a scale that is a power of two, rounding to FP8 takes these up to the next one."""
    largest = torch.finfo(source).max
    row = [largest * 64000 / 65504, -largest] * 16
    data, scale = quantize(tensor([row], source, real_device), E4M3, scaling, pow2=True)
    for widen in (cast, reference.cast):
        assert_equal(widen(data, source, scale), [[largest, -largest] * 16])
        assert_equal(widen(data, source, scale, False), [[torch.inf, -torch.inf] * 16])


def test_infinity_stays_infinite_in_a_wide_type(real_device):
    x = oracle.rounded(np.float32([[np.inf], [1]]).repeat(32, 1), E5M2, False).to(real_device)
    scale = tensor([[0.5], [np.inf]], FP32, real_device)
    for widen in (cast, reference.cast):
        assert_equal(widen(x, FP16, scale), torch.full((2, 32), torch.inf))


def test_0x80_is_nan_in_fnuz(device):
    x = torch.tensor([0x80], dtype=torch.uint8, device=device)
    assert_equal(cast(x.view(E4M3Z), FP32), [torch.nan])
    assert_equal(cast(x.view(E4M3), FP32), [0])


@pytest.mark.parametrize("dtype", FP8, ids=name)
def test_stochastic_rounding_is_unbiased(device, dtype):
    count = 20003
    smallest = float(as_fp32(every_code(dtype))[1])
    step = 0.125 if dtype in (E4M3, E4M3Z) else 0.25
    seed = torch.tensor([7], device=device)
    for low, gap in [(1, step), (-1, -step), (smallest, smallest), (0, smallest)]:
        y = oracle.exact(cast(torch.full((count,), low + gap / 4, device=device), dtype, seed=seed))
        assert set(y.tolist()) == {low, low + gap}
        assert abs((y != low).double().mean() - 0.25) < 5 * (0.25 * 0.75 / count) ** 0.5


@pytest.mark.parametrize("dtype", FP8, ids=name)
def test_stochastic_rounding_keeps_exact_values_and_saturates(device, dtype):
    largest, seed = torch.finfo(dtype).max, torch.tensor(1, device=device)
    values = oracle.exact(every_code(dtype)).float().nan_to_num(1e6)
    assert_equal(cast(values.to(device), dtype, seed=seed), values.clamp(-largest, largest))


def test_a_seed_repeats_its_bits(device):
    x = samples.normal((4, 3, 2, 5, 64), BF16, device).permute(2, 0, 1, 3, 4)
    first, again, other = (cast(x, E4M3, seed=torch.tensor(s, device=device)) for s in (5, 5, 6))
    assert_same_bits(first, again)
    assert_same_bits(first, cast(x.contiguous(), E4M3, seed=torch.tensor(5, device=device)))
    assert not torch.equal(oracle.bits(first), oracle.bits(other))
