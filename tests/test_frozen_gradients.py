"""The backward pass through an 8-bit weight, and through groups."""

import oracle
import pytest
import torch
from oracle import BF16, E4M3, FP16, FP32
from samples import integers, normal, scale_for
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torch_fp8
from torch_fp8 import gemm, grouped_gemm, input_gradient
from torch_fp8.nn import functional
from torch_fp8.recipes import WEIGHT_LAYOUTS


class Calls(TorchDispatchMode):
    """Lists the operators, and finds the largest wide tensor that one of them makes."""

    def __init__(self):
        super().__init__()
        self.names, self.largest = [], 0

    @property
    def waits(self):
        """Whether the host would wait for a GPU, to read a value or to learn a size."""
        return any(
            name
            in ("aten::_local_scalar_dense", "aten::nonzero", "aten::equal", "aten::is_nonzero")
            for name in self.names
        )

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(issubclass(each, torch_fp8.ScaledTensor) for each in types):
            return NotImplemented  # Its own operators then come here.
        results = func(*args, **kwargs or {})
        self.names.append(func.name())
        sizes = [
            x.numel()
            for x in tree_leaves(results)
            if isinstance(x, torch.Tensor) and x.itemsize > 1
        ]
        self.largest = max([self.largest, *sizes])
        return results


ROUTES = {
    "layer": lambda x, w, scale, ends: functional.linear(
        x, functional.Frozen(w, scale, None, None), None, ends
    ),
    "operator": lambda x, w, scale, ends: (
        gemm(x, w.mT, None, scale.mT)
        if ends is None
        else grouped_gemm(x, w.mT, ends, None, scale.mT)
    ),
}


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=oracle.name)
@pytest.mark.parametrize("cover", ["tensor", "row", "128x128", "1x128", "128xK", "mx"])
@pytest.mark.parametrize("groups", [0, 3])
@pytest.mark.parametrize("route", ROUTES)
def test_no_wide_copy_of_the_weight_is_made(real_device, monkeypatch, route, groups, cover, dtype):
    monkeypatch.setattr(input_gradient, "_SLAB_BYTES", 1)
    dtype = BF16 if (route, dtype) == ("operator", FP32) else dtype
    weight = normal((*[groups] * (groups > 0), 200, 300), E4M3, real_device)
    scale = scale_for(weight.shape, cover, real_device, pow2=False)
    ends = torch.tensor([2, 2, 4], device=real_device) if groups else None
    x, upstream = (
        normal((5, 300), dtype, real_device).requires_grad_(),
        normal((5, 200), dtype, real_device),
    )
    y = ROUTES[route](x, weight, scale, ends)
    with Calls() as calls:
        y.backward(upstream)
    assert calls.largest < weight.numel() / 2 and not calls.waits

    wide = oracle.exact(weight) * oracle.spread(scale, weight.shape)
    wide = torch.cat([wide[[0, 0, 2, 2]], 0 * wide[:1]]) if groups else wide
    rows = oracle.exact(upstream)[:, None]
    magnitudes = (rows.abs() @ wide.abs())[:, 0]
    # A scale that moves to the gradient, or into a slab, is rounded with it once.
    rounding = {
        BF16: 2.0**-8,
        FP16: 2.0**-11,
        FP32: 2.0**-8 if groups and cover == "1x128" else 2.0**-15,
    }[dtype]
    error = rounding * magnitudes + oracle.sum_error(200, magnitudes, real_device)
    oracle.assert_within(x.grad, (rows @ wide)[:, 0], error)


PRODUCTS = {
    "mm": lambda x, w: x[0] @ w[0].t(),
    "mm from the left": lambda x, w: (w[0] @ x[0].t()).t(),
    "addmm": lambda x, w: torch.addmm(x.new_zeros(w.shape[1]), x[0], w[0].t()),
    "bmm": lambda x, w: torch.bmm(x, w.mT),
    "grouped_mm": lambda x, w: torch._grouped_mm(
        x.flatten(0, 1), w.mT, torch.tensor([3, 8], dtype=torch.int32, device=x.device)
    ),
}


@pytest.mark.parametrize("scaling", WEIGHT_LAYOUTS)
@pytest.mark.parametrize("name", PRODUCTS)
def test_torchs_own_backward_passes_make_none_either(real_device, monkeypatch, name, scaling):
    """These are what GPT-2's layers, Llama 4's experts and compiled models call."""
    monkeypatch.setattr(input_gradient, "_SLAB_BYTES", 1)
    weight = torch_fp8.ScaledTensor.from_float(normal((2, 200, 320), BF16, real_device), scaling)
    x = normal((2, 4, 320), BF16, real_device).requires_grad_()
    y = PRODUCTS[name](x, weight)
    upstream = normal(y.shape, BF16, real_device)
    with Calls() as calls:
        y.backward(upstream)
    assert calls.largest < 200 * 320 / 2 and not calls.waits

    def gradient(values, upstream):
        rows = torch.zeros(x.shape, dtype=torch.float64, requires_grad=True)
        if name != "grouped_mm":
            return torch.autograd.grad(PRODUCTS[name](rows, values), rows, upstream)[0]
        return (upstream[:, None] @ values[[0] * 3 + [1] * 5]).view(x.shape)

    values, rows = oracle.exact(weight.dequantize(FP32)), oracle.exact(upstream)
    magnitudes = gradient(values.abs(), rows.abs())
    error = 2.0**-8 * magnitudes + oracle.sum_error(200, magnitudes, real_device)
    oracle.assert_within(x.grad, gradient(values, rows), error)


@pytest.mark.parametrize("scaling", ["tensor", "row", "block", "mx"])
def test_nor_does_a_gated_mlps(real_device, monkeypatch, scaling):
    monkeypatch.setattr(input_gradient, "_SLAB_BYTES", 1)
    layers = [torch.nn.Linear(*sizes) for sizes in [(256, 384), (256, 384), (384, 256)]]
    mlp = torch_fp8.nn.GatedMLP.from_layers(torch.nn.RMSNorm(256), *layers, scaling=scaling)
    y = mlp.to(real_device)(x := normal((3, 256), FP32, real_device).requires_grad_())
    with Calls() as calls:
        y.sum().backward()
    assert x.grad.any() and calls.largest < 256 * 384 / 2


@pytest.mark.parametrize("scaling", WEIGHT_LAYOUTS)
def test_the_backward_pass_of_groups_reads_no_value_on_the_host(monkeypatch, scaling):
    """A meta tensor has no values to read."""
    monkeypatch.setattr(input_gradient, "_SLAB_BYTES", 1)
    weight = torch_fp8.ScaledTensor.from_float(torch.randn(3, 200, 320), scaling).to("meta")
    x = torch.empty(5, 320, dtype=BF16, device="meta", requires_grad=True)
    ends = torch.empty(3, dtype=torch.int32, device="meta")
    functional.linear(x, weight.frozen, None, ends).sum().backward()
    assert x.grad.shape == x.shape


@pytest.mark.parametrize("scaling", WEIGHT_LAYOUTS)
def test_autocast_around_a_backward_pass_changes_nothing(real_device, scaling):
    weight = torch_fp8.ScaledTensor.from_float(normal((24, 64), FP32, real_device), scaling)
    y = torch.nn.functional.linear(x := normal((3, 64), FP32, real_device).requires_grad_(), weight)
    upstream = torch.full_like(y, 1e6)
    (expected,) = torch.autograd.grad(y, x, upstream, retain_graph=True)
    with torch.autocast(real_device.type, FP16):
        assert torch.equal(*torch.autograd.grad(y, x, upstream), expected)


def test_infinity_in_fp32_stays_infinite_along_n(real_device):
    weight = torch_fp8.ScaledTensor.from_float(torch.ones(16, 32, device=real_device))
    x = torch.ones(3, 16, device=real_device)
    x[:, 0] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    torch.testing.assert_close(x @ weight, x[:, :1].expand(3, 32), equal_nan=True)


def test_small_scales_do_not_flush_an_fp16_gradient(real_device):
    weight = integers((16, 32), E4M3, real_device)
    scale = scale_for(weight.shape, "row", real_device) * 2.0**-16
    upstream = torch.full((2, 16), 2.0**-10, dtype=FP16, device=real_device)
    actual = input_gradient.input_gradient(upstream, weight, scale, None, FP32)
    oracle.assert_equal(
        actual, oracle.exact(upstream) @ (oracle.exact(weight) * oracle.exact(scale))
    )


@pytest.mark.parametrize("cover", [None, "row", "128x128", "mx"])
def test_the_weight_may_be_the_first_operand(real_device, cover):
    a, b = (
        integers((200, 144), E4M3, real_device),
        integers((144, 5), BF16, real_device).requires_grad_(),
    )
    scale, upstream = scale_for(a.shape, cover, real_device), integers((200, 5), BF16, real_device)
    gemm(a, b, scale[:, 0] if cover == "row" else scale).backward(upstream)
    oracle.assert_equal(
        b.grad, (oracle.exact(a) * oracle.spread(scale, a.shape)).T @ oracle.exact(upstream)
    )


@pytest.mark.parametrize("scaling", ["mx", "mxfp4"])
def test_one_weight_may_have_a_batch_of_scales(real_device, scaling):
    weight, scale = torch_fp8.quantize(
        torch.full((8, 64), 3.0, device=real_device), scaling=scaling
    )
    factors = torch.tensor([1.0, 4.0], device=real_device).view(2, 1, 1)
    scales = (scale.float() * factors).to(scale.dtype)
    x = torch.ones(2, 5, 64, dtype=BF16, device=real_device, requires_grad=True)
    gemm(x, weight.mT, None, scales.mT).sum().backward()
    oracle.assert_equal(x.grad, (8 * 3 * factors).expand(x.shape).cpu())


def test_the_backward_pass_of_groups_is_two_products_for_any_number_of_them(real_device):
    a, b = (
        integers(shape, BF16, real_device).requires_grad_() for shape in [(70, 16), (64, 16, 8)]
    )
    y = grouped_gemm(a, b, torch.arange(1, 65, device=real_device))
    upstream = integers(y.shape, BF16, real_device)
    with Calls() as calls:
        torch.autograd.grad(y, (a, b), upstream)
    assert calls.names.count("fp8::grouped_gemm") == 2 and len(calls.names) < 10


def test_an_fp16_gradient_keeps_the_rows_that_have_small_scales():
    codes, scale = torch.ones(2, 16).to(torch.float8_e4m3fn), torch.tensor([[2.0**10], [2.0**-4]])
    x = torch.ones(1, 16, dtype=torch.float16, requires_grad=True)
    y = torch_fp8.gemm(x, codes.t(), None, scale.t())
    layer = torch_fp8.nn.functional.linear(
        x, torch_fp8.nn.functional.Frozen(codes, scale, None, None), None
    )
    for each in (y, layer):
        (grad,) = torch.autograd.grad(each, x, torch.tensor([[0, 2.0**-14]], dtype=torch.float16))
        assert (grad == 2.0**-18).all()
