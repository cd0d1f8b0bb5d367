import itertools
import re

import oracle
import pytest
import samples
import torch
from forcing import forced
from oracle import BF16, E4M3, E4M3Z, E5M2, E8M0, FP8, FP16, FP32, WIDE, assert_equal, name, tensor
from samples import embedded, integers, normal, scale_for
from test_gemm import ones, operands
from test_quantize import expected_quantize

from torch_fp8 import explain, gated_gemm, native_dtype, quantize, reference
from torch_fp8.devices import target_of

OUT_SCALINGS = ["1x128", "mx"]


def gated_operands(shape, device, **options):
    """N is the width of the result."""
    m, n, k = shape
    return operands((m, 2 * n, k), device, **options)


def expected_relu(arguments, bias=None):
    """On small integers, only the last multiplication may round, and it does so once."""
    both = oracle.product(*arguments)[0] + (0 if bias is None else oracle.exact(bias))
    return oracle.gated(both, "relu").float()


def check_exact(arguments, bias=None, dtype=FP32, out_scaling=None, function=gated_gemm, **options):
    expected = expected_relu(arguments, bias)
    actual = function(*arguments, bias, "relu", dtype, out_scaling, **options)
    if out_scaling is None:
        actual = actual[0] if isinstance(actual, list) else actual
        assert actual.dtype == dtype and actual.is_contiguous()
        return assert_equal(actual, expected)
    # Values and not bits, since 0 times a negative number may be either zero.
    for ours, right in zip(actual, expected_quantize(expected, dtype, out_scaling), strict=True):
        assert ours.dtype == right.dtype
        torch.testing.assert_close(oracle.exact(ours), oracle.exact(right), rtol=0, atol=0)


def check_every_output(arguments, bias=None, **options):
    check_exact(arguments, bias, BF16, **options)
    for out_scaling in OUT_SCALINGS:
        check_exact(arguments, bias, E4M3, out_scaling, **options)


def expected_within(arguments, bias, activation):
    """The float64 result, and how far an fp32 one may lie from it.

    Every activation's slope is below 1.2, and it is no larger than its argument. The bias, the
    activation and the last multiplication take a few fp32 steps, each losing 2^-23 at most.
    """
    both, magnitudes = oracle.product(*arguments)
    error = oracle.sum_error(arguments[0].shape[-1], magnitudes, arguments[0].device)
    error = error + 8 * 2.0**-23 * (both.abs() + oracle.exact(bias).abs())
    both = both + oracle.exact(bias)
    (gate, up), (gate_error, up_error) = both.chunk(2, -1), error.chunk(2, -1)
    bound = 1.2 * gate_error * (up.abs() + up_error) + gate.abs() * up_error
    return oracle.gated(both, activation), bound


def test_the_gate_comes_first(device):
    a, b = tensor([[1, 2]], E4M3, device), tensor([[1, -1, 3, 5], [1, -1, 2, 5]], E4M3, device)
    assert_equal(gated_gemm(a, b, activation="relu"), [[21, 0]])
    bias = tensor([1, 4, 0, -5], FP32, device)
    assert_equal(gated_gemm(a, b, bias=bias, activation="relu"), [[28, 10]])


@pytest.mark.parametrize("activation", oracle.ACTIVATIONS)
def test_every_activation(device, activation):
    for shape, wide in [((3, 41, 64), FP16), ((70, 136, 80), BF16)]:
        a, b, scale_a, scale_b = gated_operands(shape, device, covers=("row", "row"), data=normal)
        arguments, bias = (a, b, scale_a / 4, scale_b), normal((2 * shape[1],), wide, device)
        expected, error = expected_within(arguments, bias, activation)
        for dtype in (FP32, BF16):
            oracle.assert_within(gated_gemm(*arguments, bias, activation, dtype), expected, error)
        for out_scaling in OUT_SCALINGS:
            results = gated_gemm(*arguments, bias, activation, None, out_scaling)
            block = samples.COVERS[out_scaling][1]
            oracle.assert_quantized_within(*results, expected, error, block)


def test_the_defaults(device):
    for types, dtype in [((E4M3, E5M2), BF16), ((FP16, E4M3), FP16)]:
        arguments = gated_operands((2, 8, 16), device, types=types)
        oracle.assert_same_bits(
            gated_gemm(*arguments), gated_gemm(*arguments, None, "silu", out_dtype=dtype)
        )
    data, scale = gated_gemm(*arguments, out_scaling="mx")
    assert (data.dtype, scale.dtype) == (native_dtype(device), E8M0)


@pytest.mark.parametrize("out_scaling", OUT_SCALINGS)
@pytest.mark.parametrize("dtype", FP8, ids=name)
def test_a_quantised_result_has_the_bits_that_quantize_gives(device, out_scaling, dtype):
    """The accumulators are exact here, so the two calls may run different kernels."""
    for shape in [(3, 160, 32), (40, 133, 32)]:
        a, b, scale_a, scale_b = gated_operands(shape, device, covers=("row", "row"))
        arguments = (a, b, scale_a / 8, scale_b, normal((2 * shape[1],), FP32, device), "silu")
        expected = quantize(gated_gemm(*arguments, FP32), dtype, out_scaling)
        for ours, right in zip(gated_gemm(*arguments, dtype, out_scaling), expected, strict=True):
            oracle.assert_same_bits(ours, right)


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (1, 200, 400), (5, 33, 16), (67, 131, 75), (131, 264, 48)], ids=str
)
def test_ragged_shapes(device, shape):
    bias = integers((2 * shape[1],), BF16, device)
    check_every_output(gated_operands(shape, device, covers=("row", "row")), bias)


@pytest.mark.parametrize("cover_b", [None, *samples.COVERS])
def test_every_scaling(device, cover_b):
    """With a gate of 72 or 200 columns, a block of 128 spans the gate's end and up's start."""
    shapes = itertools.cycle([(2, 72, 176), (20, 200, 144), (5, 128, 256)])
    for cover_a, shape in zip([None, *samples.COVERS], shapes, strict=False):
        check_exact(gated_operands(shape, device, covers=(cover_a, cover_b)))


@pytest.mark.parametrize("n", [64, 128, 136, 192, 201])
def test_block_weights_whatever_the_gates_width(device, n):
    for m in (3, 70):
        check_every_output(gated_operands((m, n, 160), device, covers=("1x128", "128x128")))


@pytest.mark.parametrize(
    "types",
    [(E4M3Z, E4M3Z), (E5M2, E4M3), (E4M3Z, E4M3), (BF16, E4M3), (FP16, torch.int8), (BF16, BF16)],
    ids=lambda pair: "-".join(map(name, pair)),
)
def test_operand_types(device, types):
    for shape, covers in [((3, 40, 48), ("row", "row")), ((40, 24, 64), ("mx", "mx"))]:
        check_every_output(gated_operands(shape, device, types=types, covers=covers))


@pytest.mark.parametrize("dtype", [*WIDE, *FP8], ids=name)
def test_output_types(device, dtype):
    """Many results are beyond e4m3's range, where they saturate."""
    for shape in [(3, 40, 32), (40, 37, 32)]:
        check_exact(gated_operands(shape, device), dtype=dtype)


@pytest.mark.parametrize("layout_b", ["rows", "columns", "padded", "odd", "sparse"])
def test_layouts(device, layout_b):
    for layout_a, shape in [
        ("columns", (2, 22, 96)),
        ("padded", (19, 36, 48)),
        ("odd", (4, 9, 75)),
    ]:
        a, b, scale_a, scale_b = gated_operands(shape, device, covers=("row", "row"))
        a, b = embedded(a, layout_a), embedded(b.mT, layout_b).mT
        bias = embedded(integers((1, 2 * shape[1]), FP16, device), "sparse")[0]
        check_every_output((a, b, embedded(scale_a, "sparse"), embedded(scale_b, "sparse")), bias)


@pytest.mark.parametrize(
    ("leading_a", "leading_b"), [((3,), ()), ((), (3,)), ((2, 1), (3,)), ((2, 3), (2, 1))], ids=str
)
def test_batches_broadcast(device, leading_a, leading_b):
    for m, covers in [(1, ("row", "row")), (5, ("1x128", "128x128"))]:
        a = integers((*leading_a, m, 144), E4M3, device)
        b = integers((*leading_b, 80, 144), E4M3, device)
        scales = scale_for(a.shape, covers[0], device), scale_for(b.shape, covers[1], device).mT
        check_every_output((embedded(a, "padded"), b.mT, *scales), integers((80,), FP32, device))


def test_fast_accumulation_and_splits_of_k(device):
    arguments = gated_operands((3, 40, 4096), device, covers=("row", "row"))
    bias = integers((80,), FP32, device)
    check_exact(gated_operands((20, 40, 64), device), fast_accum=True)
    for dtype, out_scaling in [(FP32, None), (E4M3, "1x128")]:
        candidates = explain(*arguments, bias, "relu", dtype, out_scaling, gated=True).candidates
        fastest = {c.split_k: c for c in sorted(candidates, key=candidates.get, reverse=True)}
        for split in fastest.keys() & {1, 3, 8}:
            with forced(fastest[split]):
                check_exact(arguments, bias, dtype, out_scaling)


def test_empty_sizes(device):
    for shape_a, shape_b, expected, scale_shape in [
        ((0, 16), (16, 6), (0, 3), (0, 1)),
        ((2, 16), (16, 0), (2, 0), (2, 0)),
        ((0, 2, 16), (16, 6), (0, 2, 3), (0, 2, 1)),
    ]:
        a, b = ones(shape_a, device), ones(shape_b, device)
        assert gated_gemm(a, b).shape == expected
        assert [x.shape for x in gated_gemm(a, b, out_scaling="mx")] == [expected, scale_shape]
    no_k = (ones((40, 0), device), ones((0, 4), device), None, None)
    check_every_output(no_k, tensor([3, -1, 2, 5], FP32, device))


@pytest.mark.parametrize("out_scaling", OUT_SCALINGS)
@pytest.mark.parametrize("m", [4, 40])
def test_nan_infinity_and_zero_stay_in_their_blocks(device, out_scaling, m):
    a, b, scale_a, _ = gated_operands((m, 264, 16), device, covers=("row", None))
    a[0], scale_a[1] = 0, torch.nan
    bias = torch.zeros(528, device=device)
    bias[130], bias[264 + 130] = torch.inf, 1000
    arguments = (a, b, scale_a, None, bias, "none")
    expected = oracle.gated(oracle.product(a, b, scale_a)[0] + oracle.exact(bias), "none")
    wide = gated_gemm(*arguments, FP32)
    assert_equal(wide, expected)

    data, scale = gated_gemm(*arguments, E4M3, out_scaling)
    spoiled = torch.zeros(scale.shape, dtype=torch.bool)
    spoiled[1] = spoiled[:, 130 // samples.COVERS[out_scaling][1]] = True
    assert torch.equal(oracle.exact(scale).isnan(), spoiled)
    assert oracle.exact(scale)[0, 0] == 2.0**-126
    for ours, right in zip((data, scale), quantize(wide, E4M3, out_scaling), strict=True):
        torch.testing.assert_close(
            *map(oracle.exact, (ours, right)), rtol=0, atol=0, equal_nan=True
        )


def test_the_reference_agrees(real_device):
    arguments = gated_operands((5, 200, 144), real_device, covers=("1x128", "128x128"))
    bias = integers((400,), BF16, real_device)
    check_every_output(arguments, bias, function=reference.gated_gemm)
    (actual,) = reference.gated_gemm(*arguments, bias, out_dtype=FP32)
    oracle.assert_within(actual, *expected_within(arguments, bias, "silu"))


def test_explain_names_a_kernel_that_gates(device):
    arguments = gated_operands((5, 40, 32), device, covers=("row", "row"))
    explanation = explain(*arguments, out_scaling="mx", gated=True)
    problem = explanation.problem
    assert (problem.n, problem.gated, problem.out_scaling) == (80, True, "mx")
    kernels = {kernel.name: kernel for kernel in target_of(device).kernels}
    for config in explanation.candidates:
        assert {"gated", "out_scales_mx"} <= kernels[config.kernel].features
    assert not any("gated" in kernels[c.kernel].required for c in explain(*arguments).candidates)


A, B = torch.empty(8, 64, dtype=E4M3), torch.empty(64, 48, dtype=E4M3)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"b": B[:, :47]}, ["47", "even|odd"]),
        ({"b": B.t()}, ["b needs 64 rows"]),
        ({"bias": torch.empty(24)}, [re.escape("bias is [24]"), "48"]),
        ({"scale_b": torch.empty(1, 24)}, [re.escape("scale_b is [1, 24]"), "48"]),
        ({"out_scaling": "row"}, ["out_scaling is 'row'", "1x128", "mx"]),
        ({"out_scaling": "mx", "out_dtype": BF16}, ["bfloat16", "FP8|float8"]),
        ({"activation": "swiglu"}, ["activation is 'swiglu'", "silu"]),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_errors(arguments, words):
    with pytest.raises(RuntimeError, match="fp8::gated_gemm") as raised:
        gated_gemm(**{"a": A, "b": B} | arguments)
    assert all(re.search(word, str(raised.value)) for word in words), raised.value


def test_errors_while_tracing():
    a, b = A.to("meta"), B.to("meta")
    with pytest.raises(RuntimeError, match=r"b is \[64, 47\], but its width must be even"):
        gated_gemm(a, b[:, :47])
    with pytest.raises(RuntimeError, match="out_scaling is 'row', but it must be one of 1x128, mx"):
        gated_gemm(a, b, out_scaling="row")
