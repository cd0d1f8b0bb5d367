"""Seeded random calls of `linear`, `dequantize` and products with MXFP4 inputs."""

import oracle
import pytest
import torch
from drawing import drawn
from oracle import BF16, E2M1, E4M3, FP8, FP16, FP32, INT4, WIDE
from samples import FOUR_BIT, four_bit
from test_properties import assert_result
from test_properties import linear as expected_product
from test_quantize import expected_quantize

from torch_fp8 import cast, dequantize, gemm, native_dtype, quantize
from torch_fp8.linear_operator import linear

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def group_of(weight, scale):
    k, groups = 2 * weight.shape[-1], torch.atleast_2d(scale).shape[-1]
    return next(1 << i for i in range(4, 31) if -(-k // (1 << i)) <= groups)


@drawn
def test_any_call_of_dequantize(draw):
    shape = (*draw.leading(), draw.size(40), 16 * draw.size(20))
    data, scale, _ = four_bit(shape, draw.choice(list(FOUR_BIT)), BF16, "cpu", pow2=False)
    outer = draw.scale(shape, draw.choice(["tensor", "row"]), draw.choice([0, 0, 20, -100, 100]))
    first, end = sorted(16 * draw.random.randint(0, shape[-1] // 16) for _ in range(2))
    x = {
        "weight": draw.placed(data),
        "scale": draw.placed(scale),
        "global_scale": draw.maybe(outer),
        "dtype": draw.choice(WIDE),
        "first": first,
        "end": draw.maybe(end),
    }
    if called := draw.call(dequantize, x):
        x, result = called
        weight, scale = x["weight"], torch.atleast_2d(x["scale"])
        values = oracle.exact(oracle.unpacked(weight, scale, group_of(weight, scale), FP32))
        values = values * oracle.spread(x["global_scale"], values.shape, -2)
        largest = torch.finfo(x["dtype"]).max
        values = values.reshape(*weight.shape[:-1], 2 * weight.shape[-1]).clamp(-largest, largest)
        expected = values[..., first : x["end"]]
        assert (result.dtype, result.shape) == (x["dtype"], expected.shape)
        oracle.assert_within(result, expected, 2.0**-23 * expected.abs())


@drawn
def test_any_product_of_mxfp4_inputs(draw):
    leading, m, n, k = draw.leading(), draw.size(20), draw.size(140), 32 * draw.size(9)
    (a, scale_a, _), (b, scale_b, _) = (
        four_bit((*draw.broadcasting_to(leading), rows, k), "mxfp4", BF16, "cpu") for rows in (m, n)
    )
    x = {
        "a": draw.placed(a),
        "b": draw.placed(b).mT,
        "scale_a": draw.placed(scale_a),
        "scale_b": draw.placed(scale_b).mT,
        "bias": draw.maybe(draw.wide((n,))),
        "out_dtype": draw.choice([None, FP32, *WIDE, *FP8]),
        "global_scale_b": None,
    }
    shape = (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), m, n)
    x["out"] = draw.maybe(draw.out(shape, x["out_dtype"] or BF16, x))
    if called := draw.call(gemm, x):
        x, result = called
        # e4m3 holds every code.
        codes = oracle.unpacked(x["a"], torch.ones(1), max(2 * x["a"].shape[-1], 1), E4M3)
        assert_result(result, x, *expected_product(x | {"a": codes}, draw.device))


def multiplied_input(x, device):
    """The rows and the scale that `linear` says that it multiplies."""
    weight, static = x["weight"], x["input_scale"]
    rows = x["x"].reshape(x["x"].shape[:-1].numel(), x["x"].shape[-1]).cpu()
    if weight.dtype == torch.int8 and (static is not None or x["input_scaling"]) and rows.numel():
        # test_int8.py checks these two on their own.
        if static is None:
            return quantize(rows, torch.int8, x["input_scaling"])
        return cast(rows, torch.int8, static.cpu()), static
    if static is not None:
        dtype = torch.float8_e4m3fnuz if "fnuz" in str(weight.dtype) else E4M3
        return oracle.rounded((rows.float() / static.float().item()).numpy(), dtype), static
    if x["input_scaling"] and rows.numel():
        return expected_quantize(rows, native_dtype(device), x["input_scaling"])
    return rows.to(FP16 if rows.dtype == FP16 else BF16), None


@drawn
def test_any_call_of_linear(draw):
    n, k, source = draw.size(140), draw.size(270), draw.choice(WIDE)
    x = {"x": draw.tensor((*draw.leading(), k), source, draw.choice([1, 1, 2.0**-10, 2.0**10]))}
    if k % 16 == 0 and draw.chance(0.4):
        data, scale, _ = four_bit((n, k), draw.choice(list(FOUR_BIT)), BF16, "cpu", pow2=False)
        x |= {"weight": draw.placed(data), "scale": draw.placed(scale)}
        x["global_scale"] = draw.maybe(draw.scale((n, k), draw.choice(["tensor", "row"])))
    else:
        x["weight"] = draw.tensor((n, k), draw.choice([*FP8, torch.int8]))
        cover = draw.choice(["tensor", "row", "128x128", "mx"])
        x["scale"] = draw.scale((n, k), cover, draw.choice([0, 0, 30, -60]))
    x |= {
        "input_scaling": draw.choice([None, "tensor", "row", "1x128", "mx"]),
        "input_scale": draw.scale((1, 1), "tensor") if draw.chance(0.2) else None,
        "bias": draw.maybe(draw.wide((n,))),
        "out_dtype": draw.choice([None, FP32, *WIDE]),
    }
    if called := draw.call(linear, x):
        x, result = called
        a, scale_a = multiplied_input(x, draw.device)
        scale_b, outer = (
            each if each is None or each.dim() < 2 else each.mT
            for each in (x["scale"], x.get("global_scale"))
        )
        if x["weight"].dtype in (E2M1, INT4) and scale_b.dim() < 2:
            scale_b = scale_b.reshape(-1, 1)
        operands = {"a": a, "b": x["weight"].mT, "scale_a": scale_a, "scale_b": scale_b}
        expected = expected_product(x | operands | {"global_scale_b": outer}, draw.device)
        shape = (*x["x"].shape[:-1], len(x["weight"]))
        assert result.dtype == (x["out_dtype"] or x["x"].dtype)
        assert_result(result, x, *(each.reshape(shape) for each in expected))
