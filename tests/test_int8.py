"""int8 by int8, and quantising to int8."""

from functools import partial

import numpy as np
import oracle
import pytest
import torch
from forcing import forced
from oracle import BF16, FP16, FP32, INT8
from samples import SHAPES, integers, scale_for, transposed

from torch_fp8 import cast, gated_gemm, gemm, gemm_list, grouped_gemm, quantize, reference
from torch_fp8.tuning.steering import observe

INT32 = torch.int32


def codes(shape, device, low=-128):
    return torch.randint(low, 128, shape, dtype=INT8).to(device)


def sums(a, b):
    return a.cpu().long() @ b.cpu().long()


@pytest.mark.parametrize("shape", SHAPES[:5], ids=str)
def test_an_int32_output(device, shape):
    m, n, k = shape
    a, b = codes((m, k), device), codes((n, k), device).t()
    for function in (gemm, reference.gemm):
        assert torch.equal(function(a, b, out_dtype=INT32).cpu().long(), sums(a, b))


def test_every_kernel_is_exact_beyond_fp32(device):
    """The sums pass 2^25, and those of each half of K pass 2^24."""
    a, b = codes((3, 2576), device, 110), codes((20, 2576), device, 110).t()
    expected = sums(a, b)
    assert expected.min() > 1 << 25
    for config in observe(partial(gemm, a, b))[0].candidates:
        if config.split_k <= 2:
            with forced(config):
                assert torch.equal(gemm(a, b, out_dtype=INT32).cpu().long(), expected), config
                assert torch.equal(gemm(a, b, out_dtype=FP32).cpu(), expected.float()), config


@pytest.mark.parametrize(
    "covers", [("row", "row"), ("tensor", None), ("1x128", "128x128")], ids=str
)
def test_scales_and_epilogues(device, covers):
    a, w = integers((21, 272), INT8, device, 9), integers((136, 272), INT8, device, 9)
    scale_a, scale_b = scale_for(a.shape, covers[0], device), scale_for(w.shape, covers[1], device)
    operands = (a, w.t(), scale_a, transposed(scale_b))
    bias, addend = integers((136,), BF16, device), integers((21, 136), FP16, device)
    both = oracle.product(*operands)[0] + oracle.exact(bias)
    result = gemm(*operands, bias, None, "relu", addend)
    assert result.dtype == BF16
    oracle.assert_equal(result, (both + oracle.exact(addend)).relu())
    oracle.assert_equal(gated_gemm(*operands, bias, "relu", FP32), oracle.gated(both, "relu"))


def test_groups_batches_and_lists(device):
    a, b = codes((9, 48), device), codes((2, 48, 24), device)
    offsets = torch.tensor([2, 7], device=device)
    out = torch.full((9, 24), -1, dtype=INT32, device=device)
    expected = torch.cat([sums(a[:2], b[0]), sums(a[2:7], b[1]), torch.zeros(2, 24).long()])
    assert torch.equal(grouped_gemm(a, b, offsets, out=out).cpu().long(), expected)
    assert torch.equal(gemm(a, b, out_dtype=INT32).cpu().long(), sums(a, b))
    results = gemm_list([a, a], list(b), out_dtype=INT32)
    assert torch.equal(torch.stack(results).cpu().long(), sums(a, b))
    along_k = grouped_gemm(a, b[0], torch.tensor([5, 48], device=device), out_dtype=FP32)
    expected = torch.stack([sums(a[:, :5], b[0, :5]), sums(a[:, 5:], b[0, 5:])])
    oracle.assert_equal(along_k, expected)


def test_the_longest_sums(real_device):
    """Past the limit, a float output is summed in fp32, so that it cannot wrap round."""
    for k in ((1 << 17) - 16, 1 << 18):
        a = torch.full((1, k), -128, dtype=INT8, device=real_device)
        assert gemm(a, a.t(), out_dtype=FP32).item() == k << 14
    with pytest.raises(RuntimeError, match="above 131056 an int32 output could overflow"):
        gemm(a, a.t(), out_dtype=INT32)


def test_an_int32_output_takes_nothing_else():
    a, one = torch.ones(2, 2, dtype=INT8), torch.ones(1)
    for more in [{"scale_a": one}, {"bias": torch.ones(2)}, {"alpha": 2.0}, {"activation": "relu"}]:
        with pytest.raises(RuntimeError, match="an int32 output takes no"):
            gemm(a, a, out_dtype=INT32, **more)
    with pytest.raises(RuntimeError, match="an int32 output takes no"):
        gated_gemm(a, a, activation="none", out_dtype=INT32)
    with pytest.raises(RuntimeError, match="only a product of two int8"):
        gemm(a.half(), a, out_dtype=INT32)


@pytest.mark.parametrize("layout", ["rows", "transposed", "unaligned"])
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=oracle.name)
def test_quantize(device, dtype, layout):
    x = torch.randn(72, 264).to(device, dtype)
    x = {"rows": x, "transposed": x.t(), "unaligned": x[:, 1:]}[layout]
    values = oracle.exact(x).numpy().astype(np.float32)
    scale = np.abs(values).max(1, keepdims=True) / np.float32(127)
    expected = torch.from_numpy(np.rint(values / scale).astype(np.int8))
    for data, found in (quantize(x, scaling="int8"), reference.quantize(x.cpu(), INT8)):
        oracle.assert_same_bits(data, expected)
        oracle.assert_same_bits(found, torch.from_numpy(scale))


def test_cast_saturates_and_rounds_to_even(device):
    x = torch.tensor([0.5, 1.5, -2.5, 126.5, 127.5, -128.5, 1e9, -0.0], device=device)
    assert cast(x, INT8).tolist() == [0, 2, -2, 126, 127, -128, 127, 0]
    x = torch.tensor([torch.inf, -torch.inf, torch.nan, 6], device=device)
    assert cast(x, INT8, torch.tensor(2.0, device=device)).tolist() == [127, -128, 0, 3]
    assert quantize(x[None], INT8)[1].isnan().all()
