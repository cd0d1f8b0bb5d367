"""Seeded random calls: shapes, strides, offsets, formats, scalings and special values."""

import numpy as np
import oracle
import pytest
import test_norm
import torch
from drawing import drawn, seeded, widened
from forcing import forced
from hypothesis import given
from hypothesis import strategies as st
from oracle import BF16, E2M1, FP8, FP16, FP32, INT4, WIDE
from samples import COVERS, embedded, integers, poisoned, scale_for
from test_cast import every_code
from test_grouped import expected_groups
from test_quantize import SCALINGS, check, expected_quantize

from torch_fp8 import cast, gated_gemm, gemm, gemm_list, grouped_gemm, norm_quantize, quantize
from torch_fp8.tuning.steering import observe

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


# The tests below draw every argument. Each call gives the float64 answer, or a clear error.


def linear(x, device):
    """alpha * product + bias + beta * addend, and how far an fp32 one may lie from it."""
    b, scale_b, of_b = x["b"], x["scale_b"], x["b"].shape
    if b.dtype in (E2M1, INT4):
        b = widened(b.mT, torch.atleast_2d(scale_b).mT, x["a"].dtype).mT
        scale_b, of_b = x["global_scale_b"], (*of_b[:-2], *b.shape[-2:])
    values, magnitudes = oracle.product(x["a"], b, x["scale_a"], scale_b)
    alpha = x.get("alpha", 1)
    values = alpha * values
    error = abs(alpha) * oracle.sum_error(x["a"].shape[-1], magnitudes, device)
    for name, factor in (("bias", 1), ("addend", x.get("beta", 1))):
        if x.get(name) is not None and factor:
            term = factor * oracle.exact(x[name])
            values = values + term
            error = error + 2.0**-22 * (values.abs() + term.abs())
    # Only the operands give the result its shape. The others may have more leading ones.
    shape = (torch.empty(x["a"].shape, device="meta") @ torch.empty(of_b, device="meta")).shape
    return values.reshape(shape), error.reshape(shape)


def activated(values, error, activation):
    """No activation is steeper than 1.13, and each is within a few last places of its input."""
    return oracle.ACTIVATIONS[activation](values), 1.13 * error + 2.0**-21 * values.abs()


def assert_result(result, x, expected, error):
    """A wide type overflows to infinity, so results are compared at its largest value."""
    assert result.dtype == (x["out_dtype"] or result.dtype) and result.shape == expected.shape
    largest = torch.finfo(result.dtype).max
    if result.dtype in WIDE:
        result, expected = result.clamp(-largest, largest), expected.clamp(-largest, largest)
    oracle.assert_within(result, expected, error)


def dense_operands(draw, parts=1):
    leading, m, n, k = draw.leading(), draw.size(20), parts * draw.size(140), draw.size(270)
    of_a, of_b = (*draw.broadcasting_to(leading), m, k), (*draw.broadcasting_to(leading), n, k)
    x = draw.any_operands(of_a, of_b) | {
        "bias": draw.maybe(draw.wide((n,))),
        "activation": draw.choice(list(oracle.ACTIVATIONS)),
        "out_dtype": draw.choice([None, FP32, FP32, *WIDE, *FP8]),
    }
    return x, (*torch.broadcast_shapes(of_a[:-2], of_b[:-2]), m, n)


@drawn
def test_any_call_of_gemm(draw):
    x, shape = dense_operands(draw)
    x["addend"] = draw.maybe(draw.wide(draw.broadcasting_to(shape)))
    x["alpha"], x["beta"] = draw.choice([1.0, -0.3, 0.0, 5.0]), draw.choice([1.0, -2.5, 0.0])
    x["scale_out"] = draw.maybe(draw.scale((1, 1), "tensor"))
    if draw.chance(0.15):
        x["out"] = x["addend"] = draw.placed(torch.randn(shape).to(draw.choice(WIDE)), False)
        x["out_dtype"] = None
    elif draw.chance(0.5):
        x["out"] = draw.out(shape, x["out_dtype"] or BF16, x)
    if called := draw.call(gemm, x):
        x, result = called
        values, error = activated(*linear(x, draw.device), x["activation"])
        divisor = oracle.spread(x["scale_out"], shape)
        assert_result(result, x, values / divisor, error / divisor)


@drawn
def test_any_call_of_gated_gemm(draw):
    x, _ = dense_operands(draw, parts=2)
    if draw.chance(0.4):
        x |= {"out_scaling": draw.choice(["1x128", "mx"]), "out_dtype": draw.choice([None, *FP8])}
    if called := draw.call(gated_gemm, x):
        x, result = called
        (gate, up), (of_gate, of_up) = (y.tensor_split(2, -1) for y in linear(x, draw.device))
        gate, of_gate = activated(gate, of_gate, x["activation"])
        expected, error = gate * up, of_gate * (up.abs() + of_up) + gate.abs() * of_up
        if "out_scaling" not in x:
            assert_result(result, x, expected, error)
        elif expected.numel():
            oracle.assert_quantized_within(*result, expected, error, COVERS[x["out_scaling"]][1])
        else:
            assert result[0].shape == expected.shape and not result[1].numel()


def check_grouped(draw, arguments):
    """The dimensions of `b` say whether the groups lie along the rows or along K."""
    if not (called := draw.call(grouped_gemm, arguments)):
        return
    x, result = called
    ends, (m, k) = x["offsets"].cpu().long().contiguous(), x["a"].shape
    if x["b"].dim() == 2:
        group = torch.searchsorted(ends, torch.arange(k), right=True)
        own = oracle.exact(x["a"]) * (group == torch.arange(len(ends))[:, None, None])
        each = linear(x | {"a": oracle.rounded(own.float().numpy(), x["a"].dtype)}, draw.device)
        assert_result(result, x, *activated(*each, x.get("activation", "none")))
        return
    bias = None if x.get("bias") is None else x["bias"][:, None]
    each = activated(*linear(x | {"bias": bias}, draw.device), x.get("activation", "none"))
    group = torch.searchsorted(ends, torch.arange(m), right=True)
    padded = (torch.nn.functional.pad(y, (0, 0, 0, 0, 0, 1)) for y in each)
    assert_result(result, x, *(y[group, torch.arange(m)] for y in padded))


@drawn
def test_any_call_of_grouped_gemm(draw):
    groups, m, n, k = draw.choice([0, 1, 2, 3, 5]), draw.size(40), draw.size(140), draw.size(270)
    x = draw.any_operands((m, k), (groups, n, k))
    for name in ("scale_b", "global_scale_b"):
        if x.get(name) is not None and x[name].dim() == 2:
            x[name] = x[name][None]
    x |= {
        "offsets": draw.offsets(groups, m),
        "bias": draw.maybe(draw.wide((groups, n))),
        "activation": draw.choice(list(oracle.ACTIVATIONS)),
        "out_dtype": draw.choice([None, FP32, FP32, *WIDE, *FP8]),
    }
    x["out"] = draw.maybe(draw.out((m, n), x["out_dtype"] or BF16, x))
    check_grouped(draw, x)


@drawn
def test_any_call_with_groups_along_k(draw):
    groups, m, n, k = draw.choice([0, 1, 2, 5]), draw.size(40), draw.size(140), draw.size(270)
    x = draw.operands((m, k), (n, k)) | {"offsets": draw.offsets(groups, k)}
    x["out_dtype"] = draw.choice([None, FP32, FP32, *WIDE, *FP8])
    x["out"] = draw.maybe(draw.out((groups, m, n), x["out_dtype"] or BF16, x))
    check_grouped(draw, x)


@drawn
def test_any_call_of_gemm_list(draw):
    sizes = [(draw.size(20), draw.size(70), draw.size(270)) for _ in range(draw.choice(range(5)))]
    problems = [draw.operands((m, k), (n, k)) for m, n, k in sizes]
    names = ("a", "b", "scale_a", "scale_b")
    x = {name: [problem[name] for problem in problems] for name in names}
    x["out_dtype"] = draw.choice([None, None, FP32, *WIDE, *FP8])
    if draw.chance(0.5):
        x["out"] = []
        for m, n, _ in sizes:
            x["out"].append(draw.out((m, n), x["out_dtype"] or draw.choice([*WIDE, *FP8]), x))
    if called := draw.call(gemm_list, x):
        x, results = called
        assert len(results) == len(sizes)
        for i, result in enumerate(results):
            assert_result(result, x, *linear({name: x[name][i] for name in names}, draw.device))


def any_shape(draw):
    return (*draw.leading(), draw.size(140), draw.size(140))[draw.choice([0, 0, 0, 1, 2]) :][-4:]


@drawn
def test_any_call_of_cast(draw):
    shape, source = any_shape(draw), draw.choice([*WIDE, *FP8])
    dtype = draw.choice(FP8 if source in WIDE else [*WIDE, *WIDE, *FP8])
    magnitude = draw.magnitude(FP32 if source in FP8 else source)
    x = {"x": draw.tensor(shape, source, magnitude if source in WIDE else 100), "dtype": dtype}
    x["saturate"], x["scale"] = draw.chance(0.5), None
    if source in WIDE or dtype in WIDE:
        exponent = max(np.log2(magnitude), -120)
        x["scale"] = draw.maybe(
            draw.scale((1, 1, *shape)[-max(len(shape), 2) :], draw.choice(list(COVERS)), exponent)
        )
    if dtype in FP8 and draw.chance(0.2):
        x |= {"seed": draw.placed(torch.randint(1 << 62, (1,))), "saturate": True}
    if called := draw.call(cast, x):
        x, result = called
        values, factor = oracle.exact(x["x"]), oracle.spread(x["scale"], x["x"].shape)
        values = (values / factor if dtype in FP8 else values * factor).reshape(values.shape)
        if x["saturate"]:
            values = values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
        if "seed" in x:
            grid = oracle.exact(every_code(dtype)).nan_to_num(0, 0, 0).unique()
            values = values.float().double().contiguous()
            below, above = (
                torch.bucketize(values, grid, right=True) - 1,
                torch.bucketize(values, grid),
            )
            assert (
                (oracle.exact(result) == grid[below]) | (oracle.exact(result) == grid[above])
            ).all()
        else:
            expected = oracle.rounded(values.float().numpy(), dtype, x["saturate"])
            torch.testing.assert_close(
                oracle.exact(result), oracle.exact(expected), rtol=0, atol=0, equal_nan=True
            )


@drawn
def test_any_call_of_quantize(draw):
    source = draw.choice(WIDE)
    x = {
        "x": draw.tensor(any_shape(draw), source, draw.magnitude(source)),
        "dtype": draw.choice(FP8),
        "scaling": draw.choice(SCALINGS),
        "pow2": draw.chance(0.5),
        "max_value": draw.choice([None, None, 3.0, 1e6]),
    }
    if called := draw.call(quantize, x):
        x, results = called
        if x["x"].numel():
            for actual, expected in zip(results, expected_quantize(**x), strict=True):
                oracle.assert_same_bits(actual, expected)
        else:
            assert results[0].shape == x["x"].shape
            assert (oracle.exact(results[1]) == 2.0**-126).all()


@drawn
def test_any_call_of_norm_quantize(draw):
    shape, source = (*draw.leading(), draw.size(300)), draw.choice(WIDE)
    # A GPU's sum of squares has the range of fp32.
    magnitude = draw.magnitude(FP16 if draw.device.type == "cuda" else source) / 2
    x = {
        "x": draw.tensor(shape, source, magnitude),
        "weight": draw.wide(shape[-1:]),
        "eps": draw.choice([1e-6, 1e-6, 0.5, 2.0**-133 if draw.device.type == "cpu" else 1e-20]),
        "residual": draw.maybe(draw.tensor(shape, source, magnitude)),
        "scaling": draw.choice(test_norm.SCALINGS),
        "dtype": draw.choice(FP8),
        "bias": draw.maybe(draw.wide(shape[-1:])),
        "norm": draw.choice(test_norm.NORMS),
    }
    if called := draw.call(norm_quantize, x):
        x, results = called
        if x["x"].numel():
            test_norm.check(**x, run=lambda *_: results)
        else:
            assert results[0].shape == x["x"].shape
            assert (oracle.exact(results[1]) == 2.0**-126).all()
