"""Seeded random calls: shapes, strides, offsets, formats, scalings and special values."""

import os

import numpy as np
import oracle
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from oracle import BF16, FP8, FP16, FP32, WIDE
from samples import COVERS, embedded, integers, poisoned, scale_for
from test_grouped import expected_groups
from test_quantize import SCALINGS, check

from torch_fp8 import cast, gemm, grouped_gemm
from torch_fp8.tuning.steering import forced, observe

seeded = settings(
    max_examples=int(os.getenv("TORCH_FP8_TEST_EXAMPLES", "40")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

layouts = st.sampled_from(["rows", "columns", "padded", "odd", "sparse"])
covers = st.sampled_from([None, *COVERS])
narrow, half = st.sampled_from([*FP8, torch.int8]), st.sampled_from([FP16, BF16])
pairs = st.one_of(
    st.sampled_from(FP8).map(lambda dtype: (dtype, dtype)),
    st.tuples(st.sampled_from(FP8), st.sampled_from(FP8)),
    st.tuples(half, narrow),
    st.tuples(narrow, half),
    half.map(lambda dtype: (dtype, dtype)),
)


def sizes(most):
    """Any size, or one that a fast path takes."""
    return st.one_of(st.integers(1, most), st.integers(1, most // 16).map(lambda size: 16 * size))


def operand(data, shape, dtype, device, specials=()):
    values = integers(shape, FP32, torch.device("cpu"), 2)
    for special in specials if dtype != torch.int8 else ():
        values.view(-1)[data.draw(st.integers(0, values.numel() - 1))] = special
    x = embedded(oracle.rounded(values.numpy(), dtype, False).to(device), data.draw(layouts))
    return x, scale_for(shape, data.draw(covers), device)


def with_any_configuration(data, call):
    return forced(data.draw(st.sampled_from(list(observe(call)[0].candidates))))(call)()


@seeded
@given(data=st.data(), m=sizes(48), n=sizes(160), k=sizes(300), types=pairs)
def test_gemm(device, data, m, n, k, types):
    torch.manual_seed(m * n * k)
    specials = st.lists(st.sampled_from([-0.0, torch.nan, torch.inf, -torch.inf]), max_size=2)
    batches = st.sampled_from([(), (), (2,)])
    a, scale_a = operand(data, (*data.draw(batches), m, k), types[0], device, data.draw(specials))
    b, scale_b = operand(data, (*data.draw(batches), n, k), types[1], device, data.draw(specials))
    scales = scale_a, scale_b if scale_b is None else scale_b.mT
    bias = integers((n,), data.draw(st.sampled_from(WIDE)), device)
    expected = oracle.product(a, b.mT, *scales)[0] + oracle.exact(bias)
    out = poisoned(expected.shape, data.draw(st.sampled_from([*WIDE, *FP8])), device)
    out = embedded(out, data.draw(layouts))
    oracle.assert_equal(
        with_any_configuration(data, lambda: gemm(a, b.mT, *scales, bias, out=out)), expected
    )


@seeded
@given(data=st.data(), m=sizes(64), n=sizes(144), k=sizes(272), types=pairs)
def test_grouped_gemm(device, data, m, n, k, types):
    torch.manual_seed(m * n * k)
    ends = sorted(data.draw(st.lists(st.integers(0, m), min_size=1, max_size=4)))
    a, scale_a = operand(data, (m, k), types[0], device)
    b, scale_b = operand(data, (len(ends), n, k), types[1], device)
    scales = scale_a, scale_b if scale_b is None else scale_b.mT
    offsets, out = torch.tensor(ends, device=device), poisoned((m, n), FP32, device)
    result = with_any_configuration(data, lambda: grouped_gemm(a, b.mT, offsets, *scales, out=out))
    oracle.assert_equal(result, expected_groups(a, b.mT, ends, *scales))


def any_bits(shape, dtype):
    return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(
        dtype
    )


@seeded
@given(
    data=st.data(),
    rows=sizes(144),
    columns=sizes(288),
    to=st.sampled_from(FP8),
    saturate=st.booleans(),
)
def test_cast(device, data, rows, columns, to, saturate):
    torch.manual_seed(rows * columns)
    x = embedded(
        any_bits((rows, columns), data.draw(st.sampled_from(WIDE))).to(device), data.draw(layouts)
    )
    scale = scale_for(x.shape, data.draw(covers), device, pow2=False)
    factor = oracle.spread(scale, x.shape).float().numpy()
    result = cast(x, to, scale, saturate)
    expected = oracle.rounded(oracle.to_numpy(x).astype(np.float32) / factor, to, saturate)
    torch.testing.assert_close(
        oracle.exact(result), oracle.exact(expected), rtol=0, atol=0, equal_nan=True
    )
    oracle.assert_equal(cast(result, FP32, scale), oracle.exact(result) * torch.as_tensor(factor))


@seeded
@given(
    data=st.data(),
    rows=sizes(144),
    columns=sizes(288),
    scaling=st.sampled_from(SCALINGS),
    pow2=st.booleans(),
)
def test_quantize(device, data, rows, columns, scaling, pow2):
    torch.manual_seed(rows * columns)
    x = any_bits((2, rows, columns), data.draw(st.sampled_from(WIDE)))
    x = torch.where(x.isfinite(), x, 0) * data.draw(st.sampled_from([1, 1e-4, 1e-38]))
    check(
        embedded(x.to(device), data.draw(layouts)),
        data.draw(st.sampled_from(FP8)),
        scaling,
        pow2=pow2,
    )
