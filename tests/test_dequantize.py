"""`dequantize`, which writes the values of 4-bit weights."""

import oracle
import pytest
import torch
from oracle import BF16, E2M1, E4M3, E8M0, FP16, FP32, WIDE
from samples import FOUR_BIT, four_bit

from torch_fp8 import dequantize, quantize
from torch_fp8 import four_bit as codec


@pytest.mark.parametrize("dtype", WIDE, ids=oracle.name)
@pytest.mark.parametrize("kind", FOUR_BIT)
def test_every_weight_is_rounded_once(device, kind, dtype):
    data, scale, weight = four_bit((2, 5, 400), kind, dtype, device, pow2=False)
    oracle.assert_equal(dequantize(data, scale, None, dtype), oracle.exact(weight))
    part = dequantize(data, scale, None, dtype, 48, 272)
    oracle.assert_equal(part, oracle.exact(weight)[..., 48:272])


@pytest.mark.parametrize("dtype", WIDE, ids=oracle.name)
@pytest.mark.parametrize("scale_type", [E8M0, E4M3], ids=oracle.name)
def test_every_code_with_every_scale_is_the_references(device, scale_type, dtype):
    data = codec.pack(torch.arange(16).repeat(256, 1), E2M1)
    scale = torch.arange(256, dtype=torch.uint8).view(scale_type)[:, None]
    arguments = data, scale, 1000 * torch.rand(256, 1)
    result = dequantize(*(each.to(device) for each in arguments), dtype).cpu()
    expected = codec.dequantize(*arguments, dtype)
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
    assert dtype == FP32 or not result.isinf().any()


def test_any_strides_and_scales_that_broadcast(device):
    data, scale, _ = four_bit((2, 3, 2, 5, 64), "int4-zero-points", BF16, device)
    outer = torch.rand(3, 1, 1, 1, device=device)
    expected = codec.dequantize(data, scale[:1], outer)
    shifted = torch.cat([data[..., :1], data], -1)[..., 1:]
    for laid_out in (shifted, data.mT.contiguous().mT):
        oracle.assert_same_bits(dequantize(laid_out, scale[:1], outer), expected)


@pytest.mark.parametrize("scaling", codec.GROUPS)
def test_it_takes_what_quantize_returns(real_device, scaling):
    x = torch.randn(8, 256, device=real_device)
    assert (dequantize(*quantize(x, scaling=scaling)) - x).norm() < 0.15 * x.norm()
    assert dequantize(*quantize(x[:0], scaling=scaling)).shape == (0, 256)


def test_errors_name_the_cause():
    data, scale, _ = four_bit((4, 64), "mxfp4", FP16, "cpu")
    for message, arguments in {
        "must be 4-bit .* For FP8, use cast": (torch.ones(4, 64).to(E4M3), scale),
        "dtype is float8_e4m3fn": (data, scale, None, E4M3),
        "scale is .4, 1.": (data, scale[:, :1]),
        "first is 8 and end is 64": (data, scale, None, FP32, 8),
        "end is 80, .* K, which is 64": (data, scale, None, FP32, 0, 80),
        "first is 32 and end is 16": (data, scale, None, FP32, 32, 16),
    }.items():
        with pytest.raises(RuntimeError, match=f"fp8::dequantize: .*{message}"):
            dequantize(*arguments)
