"""The CPU's loops for a few rows, which widen the weights in registers."""

from functools import partial

import oracle
import pytest
import torch
from conftest import CPUS, serve_cpu_tensors_with
from oracle import BF16, E2M1, E4M3, E4M3Z, E5M2Z, E8M0, FP16, FP32, INT4
from samples import FOUR_BIT, four_bit, normal

from torch_fp8 import batch_invariant, gemm

EVERY_CODE = torch.arange(16, dtype=torch.uint8).view(8, 2) @ torch.tensor([1, 16]).byte()


@pytest.fixture(params=CPUS, autouse=True)
def _each_library(request):
    serve_cpu_tensors_with(request.param)


def assert_rows_do_not_depend_on_the_batch(call, a):
    with batch_invariant():
        together = call(a)
        assert together.isfinite().all()
        for rows in range(1, 6):
            oracle.assert_same_bits(call(a[:rows]), together[:rows])


@pytest.mark.parametrize("half", [FP16, BF16], ids=oracle.name)
@pytest.mark.parametrize(
    ("dtype", "scale_type"), [(E2M1, E8M0), (E2M1, E4M3), (INT4, FP16)], ids=oracle.name
)
def test_every_4_bit_code_with_every_scale(dtype, scale_type, half):
    count = 256**scale_type.itemsize
    codes = torch.arange(count).to(torch.uint8 if count == 256 else torch.int16)
    data, scale = EVERY_CODE.repeat(count, 1).view(dtype), codes.view(scale_type)[:, None]
    weight = oracle.exact(oracle.unpacked(data, scale, 16, half))
    rows = [
        gemm(a[None], data.t(), None, scale.t(), out_dtype=FP32) for a in torch.eye(16).to(half)
    ]
    result, is_finite = torch.cat(rows).t(), weight.isfinite().all(1)
    oracle.assert_equal(result[is_finite], weight[is_finite])
    assert not result[~is_finite].isfinite().all(1).any()


@pytest.mark.parametrize("half", [FP16, BF16], ids=oracle.name)
@pytest.mark.parametrize("kind", FOUR_BIT)
def test_4_bit_weights_add_in_the_same_order(kind, half):
    k = 4096 + 144  # Longer than any block of K, and its last group is short.
    data, scale, weight = four_bit((11, k), kind, half, "cpu", pow2=False)
    a = normal((13, k), half, "cpu")
    call = partial(gemm, b=data.t(), scale_b=scale.t(), out_dtype=FP32)
    expected, magnitudes = oracle.product(a[:1], weight.t())
    oracle.assert_within(call(a[:1]), expected, oracle.sum_error(k, magnitudes, a.device))
    assert_rows_do_not_depend_on_the_batch(call, a)


@pytest.mark.parametrize(("block", "scale_type"), [(32, E8M0), (128, FP32), (128, BF16)], ids=str)
@pytest.mark.parametrize("dtype", [E4M3, E5M2Z, torch.int8], ids=oracle.name)
def test_scales_along_k_add_in_the_same_order(dtype, block, scale_type):
    k = 4096 + 160
    weight = (20 * torch.randn(11, k)).to(dtype)
    scale = (torch.rand(11, -(-k // block)) + 0.1).to(scale_type)
    a = normal((13, k), BF16, "cpu")
    call = partial(gemm, b=weight.t(), scale_b=scale.t(), out_dtype=FP32)
    expected, magnitudes = oracle.product(a[:1], weight.t(), None, scale.t())
    oracle.assert_within(call(a[:1]), expected, oracle.sum_error(k, magnitudes, a.device))
    assert_rows_do_not_depend_on_the_batch(call, a)


@pytest.mark.parametrize("dtype", [E4M3, E4M3Z], ids=oracle.name)
def test_sums_underflow_and_overflow_whatever_the_batch(dtype):
    tiny = (torch.randn(13, 256) * 1e-39).to(BF16)
    call = partial(gemm, b=torch.randn(11, 256).to(dtype).t(), out_dtype=FP32)
    assert_rows_do_not_depend_on_the_batch(call, tiny)
    huge = torch.zeros(13, 256, dtype=BF16)
    huge[:, 0], huge[:, 32] = 2.0**127, -(2.0**127)
    call = partial(gemm, b=torch.full((11, 256), 4).to(dtype).t(), out_dtype=FP32)
    with batch_invariant():
        oracle.assert_same_bits(call(huge[:1]), call(huge)[:1])
