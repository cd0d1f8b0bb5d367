"""Gradients where they are easy to get wrong: NaN, autocast, torch.func and `out`."""

import oracle
import pytest
import torch
from oracle import BF16, E4M3, FP16, FP32
from samples import integers, normal
from torch.autograd import forward_ad

from torch_fp8 import cast, gated_gemm, gemm, gemm_list, grouped_gemm, norm_quantize, quantize


def ends(b):
    return torch.tensor([5], device=b.device)


# Each product of a [5, 16] and b [16, 8], and the same in plain torch.
PRODUCTS = {
    "gemm": (lambda a, b: gemm(a, b, out_dtype=FP32), lambda a, b: a @ b),
    "relu": (lambda a, b: gemm(a, b, None, None, None, FP32, "relu"), lambda a, b: (a @ b).relu()),
    "gated": (
        lambda a, b: gated_gemm(a, b, activation="relu", out_dtype=FP32),
        lambda a, b: (a @ b[:, :4]).relu() * (a @ b[:, 4:]),
    ),
    "grouped": (lambda a, b: grouped_gemm(a, b[None], ends(b), out_dtype=FP32), lambda a, b: a @ b),
    "along K": (
        lambda a, b: grouped_gemm(a, b, ends(b), out_dtype=FP32)[0],
        lambda a, b: a[:, :5] @ b[:5],
    ),
    "gated groups": (
        lambda a, b: gated_gemm(a, b[None], activation="relu", out_dtype=FP32, offsets=ends(b)),
        lambda a, b: (a @ b[:, :4]).relu() * (a @ b[:, 4:]),
    ),
    "list": (lambda a, b: gemm_list([a], [b], out_dtype=FP32)[0], lambda a, b: a @ b),
}
OUT_FORMS = {
    "gemm": lambda a, b, out: torch.ops.fp8.gemm.out(a, b, out=out),
    "grouped": lambda a, b, out: grouped_gemm(a, b[None], ends(b), out=out),
    "list": lambda a, b, out: gemm_list([a], [b], out=[out]),
}


def operands(device, dtype=BF16):
    return integers((5, 16), dtype, device, 1), integers((16, 8), dtype, device, 1)


@pytest.mark.parametrize("name", PRODUCTS)
def test_torch_func_grad_and_vjp(real_device, name):
    (ours, plain), (a, b) = PRODUCTS[name], operands(real_device)
    expected = torch.func.grad(lambda *x: plain(*x).sum(), (0, 1))(*map(oracle.exact, (a, b)))
    y, pull_back = torch.func.vjp(ours, a, b)
    for grads in (torch.func.grad(lambda *x: ours(*x).sum(), (0, 1))(a, b), pull_back(y * 0 + 1)):
        for grad, right in zip(grads, expected, strict=True):
            oracle.assert_equal(grad, right)


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_gradient_of_a_gradient(real_device, name):
    def second(product, a, b):
        first = torch.func.grad(lambda a, b: product(a, b).square().sum() / 2)
        return torch.func.grad(lambda b: first(a, b)[0, 0])(b)

    (ours, plain), (a, b) = PRODUCTS[name], operands(real_device)
    oracle.assert_equal(second(ours, a, b), second(plain, *map(oracle.exact, (a, b))))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_jacobians_and_gradients_of_each_sample():
    a, b = operands("cpu")
    jacobian = torch.func.jacrev(lambda a: gemm(a, b))(a)
    oracle.assert_equal(jacobian, torch.func.jacrev(lambda a: a @ b.double())(a.double()))
    each = torch.func.vmap(torch.func.grad(lambda b, row: gemm(row[None], b).sum()), (None, 0))
    oracle.assert_equal(each(b, a), a.double()[:, :, None].expand(5, 16, 8))
    residual = torch.func.grad(lambda x: norm_quantize(x, b[:, 0], residual=a)[2].sum())(a)
    oracle.assert_equal(residual, torch.ones(5, 16))


def test_a_tangent_is_refused_and_never_dropped():
    a, b = operands("cpu")
    calls = [
        *(lambda a, ours=ours: ours(a, b) for ours, _ in PRODUCTS.values()),
        *(lambda a, form=form: form(a, b, torch.empty(5, 8)) for form in OUT_FORMS.values()),
        lambda x: gemm(a, b, x[:, :1]),
        lambda x: gemm(a, b, bias=x[0, :8]),
        lambda x: cast(x, E4M3),
        quantize,
        lambda x: norm_quantize(x, b[:, 0]),
        torch.func.grad(lambda a: gemm(a, b).square().sum()),
    ]
    for call in calls:
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            torch.func.jvp(call, (a,), (a,))
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode"):
            call(forward_ad.make_dual(a, a))
    tangent = torch.func.jvp(lambda x: x * gemm(a, b), (torch.ones(()),), (torch.ones(()),))[1]
    oracle.assert_equal(tangent, oracle.product(a, b)[0])


@pytest.mark.parametrize("name", PRODUCTS)
def test_backward_inside_fp16_autocast_keeps_its_range(real_device, name):
    ours, plain = PRODUCTS[name]
    leaves = [x.requires_grad_() for x in operands(real_device)]
    copies = [oracle.exact(x).requires_grad_() for x in leaves]
    with torch.autocast(real_device.type, FP16):
        (ours(*leaves) * 2.0**20).sum().backward()
    (plain(*copies) * 2.0**20).sum().backward()
    for x, copy in zip(leaves, copies, strict=True):
        oracle.assert_equal(x.grad, copy.grad)


@pytest.mark.parametrize("activation", ["none", "relu"])
def test_nan_reaches_only_the_gradients_of_its_own_group(real_device, activation):
    """Rows 0 and 1 are the first group, 2 to 4 the second, and 5 and 6 are in none."""
    a, b, bias = (integers(shape, BF16, real_device, 1) for shape in [(7, 16), (2, 16, 8), (2, 8)])
    scale, upstream = torch.ones(7, 1, device=real_device), torch.ones(7, 8, device=real_device)
    a[1] = a[5:] = scale[5:] = upstream[5:] = torch.nan
    leaves = [x.requires_grad_() for x in (a, b, bias)]
    offsets = torch.tensor([2, 5], device=real_device)
    grouped_gemm(a, b, offsets, scale, None, bias, FP32, activation).backward(upstream)
    copies = [oracle.exact(x).requires_grad_() for x in leaves]
    y = copies[0][2:5] @ copies[1][1] + copies[2][1]
    (y.relu() if activation == "relu" else y).sum().backward()
    for x, copy, first in zip(leaves, copies, (2, 1, 1), strict=True):
        oracle.assert_equal(x.grad[first:], copy.grad[first:])


def test_a_scale_in_a_list_is_refused_its_gradient():
    (a, b), scale = operands("cpu"), torch.ones(1, requires_grad=True)
    with pytest.raises(RuntimeError, match="gemm_list offers no gradient for scale_a"):
        gemm_list([a, a], [b, b], [None, scale])[1].sum().backward()
    with pytest.raises(RuntimeError, match="out offers no gradients"):
        gemm_list([a, a], [b, b], [None, scale], out=torch.empty(2, 5, 8).unbind())
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(lambda x: gemm_list([a, a], [b, b], [None, x]), (scale,), (scale,))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", OUT_FORMS)
def test_writing_to_a_saved_tensor_is_noticed(real_device, name, mode):
    x, saved = (
        torch.ones(5, 8, device=real_device, requires_grad=True),
        torch.ones(6, 8, device=real_device),
    )
    y = (x * saved[1:]).sum()
    with mode():
        OUT_FORMS[name](*operands(real_device), saved[:5])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_an_inference_tensor_is_written_only_in_inference_mode():
    with torch.inference_mode():
        (a, b), out = operands("cpu"), torch.empty(5, 8)
        oracle.assert_equal(gemm(a, b, out=out), oracle.product(a, b)[0])
    with pytest.raises(RuntimeError, match="out is an inference tensor"):
        gemm(a, b, out=out)


@pytest.mark.parametrize("operator", [gemm, gated_gemm])
def test_saved_tensors_may_be_offloaded(operator):
    a, b = normal((5, 32), BF16, "cpu").requires_grad_(), normal((32, 8), BF16, "cpu")
    (expected,) = torch.autograd.grad(operator(a, b, activation="silu").sum(), a)
    with torch.autograd.graph.save_on_cpu():
        operator(a, b, activation="silu").sum().backward()
    assert torch.equal(a.grad, expected)
