"""grouped_gemm and gemm_list."""

import oracle
import pytest
import torch
from oracle import BF16, E4M3, E4M3Z, E5M2, FP16, FP32, assert_equal, tensor
from samples import embedded, integers, poisoned, scale_for, transposed

from torch_fp8 import gemm_list, grouped_gemm, reference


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
