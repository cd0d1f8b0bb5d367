import itertools

import oracle
import pytest
import samples
import torch
from forcing import forced
from oracle import (
    BF16,
    E4M3,
    E4M3Z,
    E5M2,
    E5M2Z,
    E8M0,
    FP8,
    FP16,
    FP32,
    WIDE,
    assert_equal,
    name,
    tensor,
)
from samples import embedded, integers, normal, poisoned, scale_for, transposed

import torch_fp8
from torch_fp8 import explain, gemm, reference

MIXED = [(half, other) for half in (FP16, BF16) for other in (*FP8, torch.int8)]
PAIRS = [
    *itertools.product(FP8, FP8),
    *MIXED,
    *[(b, a) for a, b in MIXED],
    (FP16, FP16),
    (BF16, BF16),
]


def operands(shape, device, types=(E4M3, E4M3), covers=(None, None), data=integers):
    m, n, k = shape
    pow2 = data is integers
    scale_a, scale_b = (
        scale_for((rows, k), cover, device, pow2=pow2)
        for rows, cover in zip((m, n), covers, strict=True)
    )
    return (
        data((m, k), types[0], device),
        data((n, k), types[1], device).mT,
        scale_a,
        transposed(scale_b),
    )


def check_exact(*arguments, dtype=FP32):
    expected, _ = oracle.product(*arguments)
    assert_equal(
        gemm(*arguments, out=poisoned(expected.shape, dtype, arguments[0].device)), expected
    )


def ones(shape, device, dtype=E4M3):
    return tensor(torch.ones(shape).numpy(), dtype, device)


@pytest.mark.parametrize("types", PAIRS, ids=lambda pair: "-".join(map(name, pair)))
def test_every_pair_of_types(device, types):
    for shape, covers in [
        ((3, 40, 272), ("row", "row")),
        ((70, 72, 272), ("1x128", "128x128")),
        ((9, 24, 80), ("mx", "mx")),
    ]:
        arguments = operands(shape, device, types, covers, normal)
        expected, magnitudes = oracle.product(*arguments)
        actual = gemm(*arguments, out=poisoned(expected.shape, FP32, device))
        oracle.assert_within(actual, expected, oracle.sum_error(shape[2], magnitudes, device))


@pytest.mark.parametrize("dtype", [*FP8, torch.int8], ids=name)
@pytest.mark.parametrize("other", [*FP8, FP16, BF16], ids=name)
def test_every_code_keeps_its_value(device, dtype, other):
    if dtype == torch.int8 and other in FP8:
        other = BF16
    codes = torch.zeros(256, 16, dtype=torch.uint8)
    codes[:, 5] = torch.arange(256)
    codes = codes.view(dtype).to(device)
    for rows in (1, 40):
        check_exact(ones((rows, 16), device, other), codes.t())
        check_exact(codes, ones((rows, 16), device, other).t())


@pytest.mark.parametrize("shape", samples.SHAPES, ids=str)
@pytest.mark.parametrize(
    "covers", [("tensor", "tensor"), ("row", "row"), ("1x128", "128x128")], ids=str
)
def test_ragged_shapes(device, shape, covers):
    check_exact(*operands(shape, device, covers=covers), dtype=BF16)


@pytest.mark.parametrize("cover_a", [None, *samples.COVERS])
def test_operands_choose_their_scaling_independently(device, cover_a):
    for cover_b in [None, *samples.COVERS]:
        check_exact(*operands((130, 3, 176), device, covers=(cover_a, cover_b)))
        check_exact(*operands((2, 130, 176), device, covers=(cover_a, cover_b)))


@pytest.mark.parametrize("dtype", [*WIDE, E8M0], ids=name)
def test_types_and_strides_of_scales(device, dtype):
    a, b, _, _ = operands((18, 140, 300), device)
    for covers in [("row", "row"), ("1x128", "128x128"), ("1x128", "1x128")]:
        scale_a = embedded(scale_for((18, 300), covers[0], device, dtype), "columns")
        check_exact(
            a, b, scale_a, embedded(scale_for((140, 300), covers[1], device, dtype), "sparse").mT
        )
    check_exact(
        a,
        b,
        scale_for((18, 1), "row", device, dtype)[:, 0],
        scale_for((140, 1), "row", device, dtype)[:, 0],
    )
    check_exact(a, b, tensor(2, dtype, device), tensor([[[4]]], dtype, device))


@pytest.mark.parametrize("layout_a", ["rows", "columns", "padded", "odd", "sparse"])
@pytest.mark.parametrize("types", [(E4M3, E4M3), (BF16, E4M3)], ids=["fp8", "bf16"])
def test_layouts(device, layout_a, types):
    for layout_b, shape in itertools.product(
        ["rows", "columns", "padded", "odd"], [(2, 21, 96), (19, 70, 75)]
    ):
        a, b, _, _ = operands(shape, device, types)
        check_exact(embedded(a, layout_a), embedded(b.mT, layout_b).mT)


def test_expanded_operands(device):
    a, b, _, _ = operands((1, 1, 144), device)
    check_exact(a.expand(70, 144), b.expand(144, 40))
    check_exact(a[:, :1].expand(5, 144), b)


@pytest.mark.parametrize("dtype", [*WIDE, *FP8], ids=name)
@pytest.mark.parametrize("layout", ["rows", "columns", "padded", "odd"])
def test_outputs_stay_within_their_elements(device, dtype, layout):
    for shape in [(3, 40, 32), (70, 37, 32)]:
        arguments = operands(shape, device)
        out = embedded(poisoned(shape[:2], dtype, device), layout)
        assert_equal(gemm(*arguments, out=out), oracle.product(*arguments)[0])
        assert (~oracle.exact(out._base).isnan()).sum() == out.numel()


@pytest.mark.parametrize("activation", oracle.ACTIVATIONS)
@pytest.mark.parametrize("dtype", [FP32, BF16, E4M3], ids=name)
@pytest.mark.parametrize("function", [gemm, reference.gemm], ids=["kernels", "reference"])
def test_the_whole_epilogue(device, activation, dtype, function):
    for (m, n, k), addend_shape, wide in [
        ((3, 41, 64), (41,), FP16),
        ((70, 72, 64), (70, 72), BF16),
        ((9, 8, 16), (9, 1), FP32),
    ]:
        arguments = operands((m, n, k), device, covers=("row", "row"))
        bias, addend, scale_out = (
            normal((n,), wide, device),
            normal(addend_shape, wide, device),
            tensor(0.25, wide, device),
        )
        terms = [
            oracle.product(*arguments)[0] / 16,
            oracle.exact(bias),
            -1.5 * oracle.exact(addend),
        ]
        actual = function(*arguments, bias, dtype, activation, addend, 1 / 16, -1.5, scale_out)
        # Every activation's slope is below 1.2, and each of the few fp32 steps loses 2^-23 at most.
        error = 8 * 2.0**-23 * sum(term.abs() for term in terms) / 0.25
        oracle.assert_within(actual, oracle.ACTIVATIONS[activation](sum(terms)) / 0.25, error)


def test_a_beta_of_zero_reads_no_addend(device):
    arguments = operands((3, 8, 16), device)
    actual = gemm(*arguments, addend=poisoned((3, 8), FP32, device), beta=0.0)
    assert_equal(actual, oracle.product(*arguments)[0])


def test_the_addend_may_be_the_output(device):
    arguments, total = operands((20, 22, 16), device), integers((20, 22), FP32, device)
    expected = oracle.product(*arguments)[0] + oracle.exact(total)
    assert_equal(gemm(*arguments, addend=total, out=total), expected)


@pytest.mark.parametrize(
    ("leading_a", "leading_b"),
    [
        ((3,), ()),
        ((), (3,)),
        ((3,), (3,)),
        ((2, 1), (3,)),
        ((2, 3), (2, 1)),
        ((2, 1, 2, 1), (2, 1, 2)),
    ],
    ids=str,
)
def test_batches_broadcast(device, leading_a, leading_b):
    for m, covers, layout in [
        (1, ("row", "row"), "rows"),
        (5, ("1x128", "128x128"), "padded"),
        (130, ("128xK", "tensor"), "odd"),
    ]:
        a, b = (
            integers((*leading_a, m, 144), E4M3, device),
            integers((*leading_b, 8, 144), E4M3, device),
        )
        scale_a, scale_b = (
            scale_for(a.shape, covers[0], device),
            scale_for(b.shape, covers[1], device),
        )
        check_exact(embedded(a, layout), b.mT, scale_a, scale_b.mT, dtype=BF16)
        expected = oracle.product(a, b.mT)[0]
        for addend in [integers(expected.shape, FP32, device), integers((m, 1), FP32, device)]:
            assert_equal(gemm(a, b.mT, addend=addend), expected + oracle.exact(addend))


def test_the_default_output_type(device):
    for types, dtype in [((E4M3, E5M2), BF16), ((FP16, E4M3), FP16), ((torch.int8, FP16), FP16)]:
        assert gemm(*operands((1, 1, 16), device, types)).dtype == dtype


def test_k_that_is_no_multiple_of_16(device):
    assert_equal(
        gemm(ones((2, 1368), device), ones((1368, 3), device), out_dtype=FP32),
        torch.full((2, 3), 1368),
    )


def test_row_and_column_major(device):
    a, b = tensor([[1, 2], [3, 4]], E4M3, device), tensor([[5, 6], [7, 8]], E4M3, device)
    for layouts in itertools.product(["rows", "columns"], repeat=2):
        assert_equal(gemm(*map(embedded, (a, b), layouts), out_dtype=FP32), [[19, 22], [43, 50]])


def test_a_padded_stride(device):
    buffer = tensor([[1] * 16 + [8] * 16] * 2, E4M3, device)
    assert_equal(gemm(ones((1, 16), device), buffer[:, :16].t(), out_dtype=FP32), [[16, 16]])


def test_row_scales_are_not_read_past_their_end(device):
    actual = gemm(ones((3, 16), device), ones((16, 1), device), tensor([1, 2, 4], FP32, device))
    assert_equal(actual, [[16], [32], [64]])


def test_a_short_last_block(device):
    actual = gemm(
        ones((1, 192), device),
        ones((192, 192), device),
        None,
        tensor([[1, 3], [2, 4]], FP32, device),
    )
    assert_equal(actual, [[256] * 128 + [640] * 64])


def test_splits_that_cut_scale_blocks(device):
    scale = torch.arange(1.0, 101, device=device)[None]
    arguments = (ones((1, 12800), device), ones((1, 12800), device).t(), scale, None, None, FP32)
    for config in {config.split_k: config for config in explain(*arguments).candidates}.values():
        with forced(config):
            assert_equal(gemm(*arguments), [[646400]])


def test_both_encodings_on_any_card(device):
    weights = torch.tensor([[0x7E], [0x80], [0x38]], dtype=torch.uint8, device=device).view(E4M3)
    assert_equal(gemm(ones((1, 3), device, E4M3Z), weights, out_dtype=FP32), [[449]])
    assert_equal(
        gemm(tensor([[240]], E4M3Z, device), ones((1, 1), device), out_dtype=FP32), [[240]]
    )


@pytest.mark.parametrize("dtype", [E5M2, E5M2Z], ids=name)
def test_the_ends_of_e5m2(device, dtype):
    a, b = (
        tensor([[57344] + [0] * 15], dtype, device),
        tensor([[2.0**-14] + [0] * 15], dtype, device),
    )
    assert_equal(gemm(a, b.t(), out_dtype=FP32), [[3.5]])


def test_empty_problems(device):
    assert gemm(ones((0, 16), device), ones((16, 3), device)).shape == (0, 3)
    assert gemm(ones((0, 2, 16), device), ones((16, 0), device)).shape == (0, 2, 0)
    check_exact(*operands((3, 5, 0), device, covers=("1x128", "row")))
    assert_equal(
        gemm(ones((40, 0), device), ones((0, 1), device), bias=tensor([3], FP32, device)),
        [[3]] * 40,
    )


def test_bias_and_output_scale(device):
    a, b = ones((1, 16), device), ones((16, 2), device)
    assert_equal(gemm(a, b, bias=tensor([0.5, -1], FP32, device), out_dtype=FP32), [[16.5, 15]])
    assert_equal(gemm(a, b, out_dtype=E4M3, scale_out=tensor(2, FP32, device)), [[8, 8]])
    assert_equal(gemm(a, b, out_dtype=E4M3, alpha=-100.0), [[-448, -448]])


def test_weight_only(device):
    actual = gemm(
        tensor([[1, 2]], BF16, device),
        tensor([[3], [4]], E4M3, device),
        None,
        tensor(0.5, FP32, device),
    )
    assert_equal(actual, [[5.5]])


def test_scales_that_cancel_do_not_overflow(device):
    scales = tensor(2.0**120, FP32, device), tensor(2.0**-120, FP32, device)
    assert_equal(gemm(tensor([[448] * 16], E4M3, device), ones((16, 1), device), *scales), [[7168]])


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize(
    ("of_a", "of_b"),
    [
        ([120, 120], [-120, -120]),
        ([120, -120], [-120, 120]),
        ([120, 120], [-120]),
        ([-120], [120, 120]),
    ],
    ids=str,
)
def test_block_scales_that_cancel_are_exact_on_the_cpu(rows, of_a, of_b):
    a, b = tensor([[448] * 256] * rows, E4M3, "cpu"), tensor([[448] * 2] * 256, E4M3, "cpu")
    scales = torch.tensor([of_a]).exp2(), torch.tensor([of_b]).exp2().t()
    expected, ends = torch.full((rows, 2), 448 * 448 * 256), torch.tensor([rows])
    for module in (torch_fp8, reference):
        assert_equal(module.gemm(a, b, *scales, None, FP32), expected)
        assert_equal(module.grouped_gemm(a, b[None], ends, scales[0], scales[1][None]), expected)
    assert_equal(torch_fp8.gemm_list([a], [b], scales[:1], scales[1:])[0], expected)
    assert_equal(torch_fp8.gated_gemm(a, b, *scales, None, "relu"), expected[:, :1] ** 2)


def test_a_long_positive_sum_stays_accurate(real_device):
    a, b = (
        oracle.rounded(torch.rand(rows, 16384).numpy(), E4M3).to(real_device) for rows in (200, 256)
    )
    for rows in (1, 16, 200):
        expected, magnitudes = oracle.product(a[:rows], b.t())
        oracle.assert_within(gemm(a[:rows], b.t(), out_dtype=FP32), expected, 1e-3 * magnitudes)


@pytest.mark.parametrize("small", [3.75, 2.75, 1.875, 0.9375])
def test_one_large_product_among_small_ones_keeps_the_worst_case_bound(real_device, small):
    """Hopper aligns a run of 128 products to the largest, and drops what is below 2^-13 of it."""
    row = tensor([256] + [small] * 127, E4M3, real_device).repeat(8)
    a, b = row.repeat(200, 1), row.repeat(256, 1).t()
    for rows in (1, 16, 200):
        expected, magnitudes = oracle.product(a[:rows], b)
        oracle.assert_within(gemm(a[:rows], b, out_dtype=FP32), expected, 2.0**-6 * magnitudes)
