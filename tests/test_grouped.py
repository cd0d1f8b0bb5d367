"""grouped_gemm and gemm_list."""

import oracle
import pytest
import torch
from oracle import BF16, E4M3, E4M3Z, E5M2, FP16, FP32, assert_equal, tensor
from samples import embedded, integers, poisoned, scale_for, transposed

from torch_fp8 import gated_gemm, gemm_list, grouped_gemm, reference


def expected_groups(a, b, ends, scale_a=None, scale_b=None, bias=None):
    rows = oracle.exact(a) * oracle.spread(scale_a, a.shape, -2)
    weights = oracle.exact(b) * oracle.spread(scale_b, b.shape)
    expected = torch.zeros(len(a), b.shape[2], dtype=torch.float64)
    for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        expected[start:end] = rows[start:end] @ weights[group] + (
            0 if bias is None else oracle.exact(bias)[group]
        )
    return expected


@pytest.mark.parametrize(
    "covers",
    [(None, "tensor"), ("row", "row"), ("1x128", "128x128"), ("128x128", "1x128"), ("mx", "mx")],
    ids=str,
)
@pytest.mark.parametrize(
    ("rows", "ends"),
    [(150, [0, 1, 1, 140, 143]), (64, [16, 32, 48, 64]), (9, [0, 0]), (20, list(range(1, 21)))],
    ids=str,
)
def test_uneven_groups(device, covers, rows, ends):
    a, weights = integers((rows, 144), E4M3, device), integers((len(ends), 40, 144), E4M3, device)
    scales = scale_for(a.shape, covers[0], device), scale_for(weights.shape, covers[1], device).mT
    bias, offsets = integers((len(ends), 40), BF16, device), torch.tensor(ends, device=device)
    expected = expected_groups(a, weights.mT, ends, *scales, bias)
    assert_equal(
        grouped_gemm(a, weights.mT, offsets, *scales, bias, out=poisoned((rows, 40), BF16, device)),
        expected,
    )
    assert_equal(reference.grouped_gemm(a, weights.mT, offsets, *scales, bias), expected)


@pytest.mark.parametrize(
    "types", [(E4M3, E5M2), (BF16, E4M3), (FP16, torch.int8), (BF16, BF16)], ids=str
)
@pytest.mark.parametrize("column_major", [True, False])
def test_types_and_layouts(device, types, column_major):
    a, b = integers((40, 48), types[0], device), integers((3, 48, 21), types[1], device)
    b = b.mT.contiguous().mT if column_major else b
    scale_b = scale_for((1, 21, 48), "row", device).mT
    offsets = torch.tensor([7, -1, 7, -1, 38, -1], dtype=torch.int32, device=device)[::2]
    out = embedded(poisoned((40, 21), FP32, device), "odd")
    actual = grouped_gemm(a, b, offsets, None, scale_b, activation="relu", out=out)
    assert_equal(actual, expected_groups(a, b, [7, 7, 38], None, scale_b).clamp(min=0))


def test_rows_that_no_group_covers(device):
    a = tensor([[1] * 16] * 5, E4M3, device)
    b = tensor([[[weight]] * 16 for weight in (1, 2, 3)], E4M3, device)
    assert_equal(
        grouped_gemm(a, b, torch.tensor([2, 2, 3], device=device)), [[16], [16], [48], [0], [0]]
    )
    assert_equal(
        grouped_gemm(a, b[:0], torch.zeros(0, dtype=torch.int64, device=device)), [[0]] * 5
    )


@pytest.mark.parametrize(
    "ends", [[-5, 10**12, 3], [30, 20, 10], [2**31 - 1] * 3, [-(2**63), 2**63 - 1, 0]], ids=str
)
def test_bad_offsets_stay_in_bounds(device, ends):
    a, b = integers((40, 32), E4M3, device), integers((3, 16, 32), E4M3, device).mT
    frame = poisoned((120, 16), FP32, device)
    grouped_gemm(a, b, torch.tensor(ends, device=device), out=frame[40:80])
    assert frame[:40].isnan().all() and frame[80:].isnan().all()


@pytest.mark.parametrize("covers", [("row", "row"), ("1x128", "128x128")], ids=str)
def test_a_gate_in_groups(device, covers):
    a, weights = integers((40, 144), E4M3, device, 1), integers((3, 256, 144), E4M3, device, 1)
    scales = scale_for(a.shape, covers[0], device), scale_for(weights.shape, covers[1], device).mT
    bias, ends = integers((3, 256), BF16, device), [5, 5, 38]
    offsets = torch.tensor(ends, device=device)
    actual = gated_gemm(a, weights.mT, *scales, bias, "relu", FP32, offsets=offsets)
    assert_equal(actual, oracle.gated(expected_groups(a, weights.mT, ends, *scales, bias), "relu"))


@pytest.mark.parametrize(
    ("types", "covers"),
    [
        ((BF16, BF16), (None, None)),
        ((E4M3, E4M3), ("row", "tensor")),
        ((E4M3, E4M3), ("1x128", "128x128")),
        ((E5M2, E4M3), ("mx", "mx")),
    ],
    ids=str,
)
def test_groups_along_k(device, types, covers):
    """The first group holds NaN, and so does the K that is in no group."""
    ends = [3, 3, 128, 129, 300, 300]
    a, b = integers((310, 21), types[0], device).t(), integers((310, 40), types[1], device)
    scales = (
        scale_for(a.shape, covers[0], device),
        transposed(scale_for(b.mT.shape, covers[1], device)),
    )
    x, y = (
        oracle.exact(a) * oracle.spread(scales[0], a.shape, -2),
        oracle.exact(b) * oracle.spread(scales[1], b.shape),
    )
    expected = torch.stack([x[:, part] @ y[part] for part in map(slice, [0, *ends], ends)])
    a[:, 2] = b[300:] = expected[0] = torch.nan
    offsets, out = (
        torch.tensor(ends, device=device),
        embedded(poisoned((6, 21, 40), FP32, device), "padded"),
    )
    assert_equal(grouped_gemm(a, b, offsets, *scales, out=out), expected)
    assert_equal(reference.grouped_gemm(a, b, offsets, *scales, out_dtype=FP32), expected)


@pytest.mark.parametrize(
    "ends", [[-5, 10**12, 3], [300, 20, 10], [-(2**63), 2**63 - 1, 0]], ids=str
)
def test_bad_offsets_along_k_stay_in_bounds(device, ends):
    a, b = integers((8, 300), E4M3, device), integers((300, 16), E4M3, device)
    frame, scale = poisoned((5, 8, 16), FP32, device), scale_for(a.shape, "1x128", device)
    grouped_gemm(a, b, torch.tensor(ends, device=device), scale, out=frame[1:4])
    assert frame[::4].isnan().all() and frame[1:4].isfinite().all()


@pytest.mark.parametrize(("k", "groups"), [(0, 2), (16, 0)])
def test_empty_sizes_along_k(device, k, groups):
    a, b = integers((8, k), E4M3, device), integers((k, 16), E4M3, device)
    offsets = torch.zeros(groups, dtype=torch.int32, device=device)
    assert_equal(grouped_gemm(a, b, offsets), torch.zeros(groups, 8, 16))


def random_problem(device, types=(E4M3, E4M3), covers=("row", "row"), layout="rows"):
    m, n, k = (int(torch.randint(0, most, ())) for most in (80, 80, 20))
    a, b = integers((m, 16 * k), types[0], device), integers((n, 16 * k), types[1], device)
    scale_b = transposed(scale_for(b.shape, covers[1], device))
    return embedded(a, layout), b.mT, scale_for(a.shape, covers[0], device), scale_b


def check_list(problems, **options):
    results = gemm_list(*zip(*problems, strict=True), **options)
    for result, problem in zip(results, problems, strict=True):
        assert_equal(result, oracle.product(*problem)[0])
    return results


@pytest.mark.parametrize("dtype", [E4M3, E4M3Z], ids=oracle.name)
@pytest.mark.parametrize("count", [1, 35])
def test_lists(device, dtype, count):
    check_list(
        [
            random_problem(device, (dtype, dtype), ("1x128", "128x128") if i % 2 else ("row", None))
            for i in range(count)
        ]
    )


def test_lists_of_mixed_kinds(device):
    kinds = [
        ((E4M3, E5M2), ("mx", "mx"), "odd"),
        ((BF16, E4M3), (None, "1x128"), "padded"),
        ((FP16, E5M2), (None, "row"), "rows"),
        ((FP16, FP16), (None, None), "columns"),
        ((E4M3, E4M3), ("tensor", "row"), "rows"),
    ]
    problems = [random_problem(device, *kind) for kind in kinds * 2]
    assert [result.dtype for result in check_list(problems)] == [BF16, BF16, FP16, FP16, BF16] * 2
    layouts = ["padded", "odd", "columns", "rows", "rows"] * 2
    outs = [
        embedded(poisoned((len(p[0]), p[1].shape[1]), FP32, device), layout)
        for p, layout in zip(problems, layouts, strict=True)
    ]
    check_list(problems, out=outs)


def test_an_empty_list():
    assert gemm_list([], []) == []
