"""MXFP4 weights against e4m3 and MXFP4 inputs, which gfx950 multiplies as they are stored."""

from functools import partial

import oracle
import pytest
import torch
from conftest import serve_cpu_tensors_with
from oracle import BF16, E2M1, E4M3, E8M0, FP32, INT4
from samples import embedded, four_bit, integers, poisoned, scale_for
from test_four_bit import one_of_each_kernel

from torch_fp8 import explain, gated_gemm, gemm, gemm_list, grouped_gemm, quantize, reference
from torch_fp8.tuning.problem import Problem


def mxfp4(shape, device):
    return four_bit(shape, "mxfp4", BF16, device)


def inputs(kind, shape, device):
    """Data, their scale, and their exact values."""
    if kind == "mxfp4":
        data, scale, values = mxfp4(shape, device)
        return data, scale, oracle.exact(values)
    data, scale = integers(shape, E4M3, device), scale_for(shape, kind, device)
    return data, scale, oracle.product(data, torch.eye(shape[-1]), scale)[0]


@pytest.mark.parametrize(
    ("kind", "k"), [("mxfp4", 32), ("mxfp4", 352), ("mx", 352), ("row", 32), ("tensor", 144)]
)
def test_every_kernel(device, kind, k):
    """With one block, a scale has no stride along K. 144 ends in half a block."""
    (a, scale_a, x), (b, scale_b, weight) = inputs(kind, (19, k), device), mxfp4((40, k), device)
    outer = scale_for((40, k), "row", device)
    expected = oracle.product(x, weight.t(), None, outer.t())[0]
    operands, options = (a, b.t(), scale_a, scale_b.t()), {"global_scale_b": outer.t()}
    poison = poisoned((19, 40), FP32, device)
    for each in one_of_each_kernel(lambda: gemm(*operands, out=poison.clone(), **options)):
        oracle.assert_equal(each(), expected)
    for each in one_of_each_kernel(partial(gated_gemm, *operands, None, "relu", FP32, **options)):
        oracle.assert_equal(each(), oracle.gated(expected, "relu"))
    oracle.assert_equal(reference.gemm(*operands, out_dtype=FP32, **options), expected)


def test_groups(device):
    ends = [3, 3, 21]
    (a, scale_a, x), (b, scale_b, weight) = mxfp4((24, 160), device), mxfp4((3, 24, 160), device)
    expected = torch.zeros(24, 24, dtype=torch.float64)
    for group, rows in enumerate(map(slice, [0, *ends], ends)):
        expected[rows] = oracle.product(x[rows], weight[group].t())[0]
    arguments = (a, b.mT, torch.tensor(ends, device=device), scale_a, scale_b.mT, None, FP32)
    for each in one_of_each_kernel(partial(grouped_gemm, *arguments)):
        oracle.assert_equal(each(), expected)
    oracle.assert_equal(reference.grouped_gemm(*arguments), expected)


@pytest.mark.parametrize("layout", ["rows", "columns", "padded", "odd"])
def test_batches_layouts_and_lists(device, layout):
    (a, scale_a, x), (b, scale_b, weight) = mxfp4((2, 1, 3, 64), device), mxfp4((2, 9, 64), device)
    a, b = (embedded(each.view(E4M3), layout).view(E2M1) for each in (a, b))
    expected = oracle.product(x, weight.mT)[0]
    for each in one_of_each_kernel(partial(gemm, a, b.mT, scale_a, scale_b.mT, None, FP32)):
        oracle.assert_equal(each(), expected)
    results = gemm_list([a[0, 0]] * 2, list(b.mT), [scale_a[0, 0]] * 2, list(scale_b.mT), FP32)
    oracle.assert_equal(torch.stack(results), expected[0])


def test_a_weight_whose_rows_start_on_half_a_vector(device):
    (a, scale_a, x), (b, scale_b, weight) = mxfp4((3, 64), device), mxfp4((9, 80), device)
    call = partial(gemm, a, b[:, :32].t(), scale_a, scale_b[:, :2].t(), None, FP32)
    for each in one_of_each_kernel(call):
        oracle.assert_equal(each(), oracle.product(x, weight[:, :64].t())[0])


def test_a_nan_scale_spoils_only_its_row_or_column(device):
    (a, scale_a, x), (b, scale_b, weight) = mxfp4((3, 96), device), mxfp4((9, 96), device)
    expected = oracle.product(x, weight.t())[0]
    scale_a.view(INT4)[1, 2] = scale_b.view(INT4)[4, 0] = 255
    expected[1] = expected[:, 4] = torch.nan
    for each in one_of_each_kernel(partial(gemm, a, b.t(), scale_a, scale_b.t(), None, FP32)):
        oracle.assert_equal(each(), expected)


@pytest.mark.parametrize("shape", [(0, 8, 32), (4, 0, 32), (4, 8, 0)], ids=str)
def test_empty_sizes(device, shape):
    m, n, k = shape
    (a, scale_a, _), (b, scale_b, _) = mxfp4((m, k), device), mxfp4((n, k), device)
    oracle.assert_equal(gemm(a, b.t(), scale_a, scale_b.t()), torch.zeros(m, n))


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("m", "dtype", "kernel"),
    [
        (4096, E2M1, "tiled_256x256x128_w8_mfma16_e2m1_e2m1_mx"),
        (4096, E4M3, "tiled_256x256x128_w8_mfma16_e4m3fn_e2m1_mx"),
        (1, E4M3, "skinny_16x32x1024_w4_mfma16_e4m3fn_e2m1_mx"),
    ],
)
def test_gfx950_picks_its_fp4_instruction(m, dtype, kernel):
    serve_cpu_tensors_with("gfx950")
    a = torch.empty(m, 2048 if dtype == E2M1 else 4096, dtype=dtype)
    scale_a = torch.empty(m, 128, dtype=E8M0) if dtype == E2M1 else torch.empty(m, 1)
    b, scale_b = torch.empty(4096, 2048, dtype=E2M1), torch.empty(4096, 128, dtype=E8M0)
    explanation = explain(a, b.t(), scale_a, scale_b.t())
    assert (explanation.config.kernel, explanation.advice) == (kernel, ())
    # The tuner makes MXFP4 operands for these scalings, and NVFP4 ones for rows.
    assert explanation.problem.check().scaling == ("mx" if dtype == E2M1 else "tensor")


def test_the_fake_and_what_quantize_gives():
    (a, scale_a), (b, scale_b) = (quantize(torch.randn(n, 64), scaling="mxfp4") for n in (3, 8))
    operands = (a, b.t(), scale_a, scale_b.t())
    result, fake = gemm(*operands), gemm(*(each.to("meta") for each in operands))
    assert (fake.shape, fake.dtype) == (result.shape, result.dtype) == ((3, 8), BF16)
    oracle.assert_same_bits(result, reference.gemm(*operands))


def test_errors_name_the_cause():
    (a, scale_a, _), (b, scale_b, _) = mxfp4((2, 64), "cpu"), mxfp4((8, 64), "cpu")
    b, scale_b, nvfp4 = b.t(), scale_b.t(), torch.ones(4, 8).to(E4M3)
    for arguments, message in [
        ((a, b, None, scale_b), "scale_a is None, but a has 4 bits"),
        ((a, b, torch.ones(2, 4).to(E4M3), scale_b), "must be MXFP4"),
        ((a, b, scale_a[:, :1], scale_b), r"must end in \[2, 2\]"),
        ((a, b, scale_a.expand(3, 2, 2), scale_b), "must broadcast to"),
        ((a, b, scale_a, nvfp4), "NVFP4 weights take FP8"),
        ((a[:, :24], b[:24], scale_a, scale_b), "multiple of 32"),
        ((a[:, :16], b, scale_a, scale_b), "b needs 16 rows"),
        ((a.view(INT4), b, scale_a, scale_b), "only if both are MXFP4"),
        ((a, b.view(INT4), scale_a, scale_b), "only if both are MXFP4"),
        ((a, torch.ones(64, 8).to(E4M3), scale_a), "only if both are MXFP4"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            gemm(*arguments)
    for k, scaling, message in [(48, "mx", "multiple of 32"), (64, "row", "must be mx")]:
        with pytest.raises(ValueError, match=message):
            Problem(1, 8, k, "e2m1", "e2m1", scaling=scaling).check()
