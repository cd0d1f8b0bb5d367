"""`fp8::linear`, and the one step in which a layer reaches it."""

import itertools
import re

import oracle
import pytest
import torch
import torch.nn.functional as F
from models import assert_near, each_route
from oracle import BF16, E4M3, FP16, FP32
from processes import output_of
from torch.autograd import forward_ad
from torch.func import grad, vmap
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import torch_fp8
from torch_fp8 import cast, gemm, quantize
from torch_fp8.linear_operator import _reference, linear
from torch_fp8.recipes import LAYER_RECIPES

K, N = 272, 144


def in_two_steps(x, weight, scale, input_scaling, static, bias):
    rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    if static is not None:
        a, scale_a = cast(rows, weight.dtype, static), static
    elif input_scaling is None:
        a, scale_a = rows.to(BF16 if x.dtype == FP32 else x.dtype), None
    else:
        a, scale_a = quantize(rows, None, input_scaling)
    return gemm(a, weight.t(), scale_a, scale.t(), bias, x.dtype).view(*x.shape[:-1], N)


def inputs(device, dtype):
    x = (torch.randn(4, 6, 2 * K, device=device) * torch.rand(4, 6, 1, device=device)).to(dtype)
    dense = x[..., :K].contiguous()
    spaced = (x[..., ::2], x[:, 2:3, 3 : K + 3], x[:, :5, :K], dense.transpose(0, 1))
    return (
        dense,
        dense[0],
        dense[0, 0],
        dense[:1, :1],
        dense[:, :0],
        dense[0].expand(2, -1, -1),
        *spaced,
    )


def operands(scaling, device):
    recipe, static = LAYER_RECIPES[scaling], torch.full((1,), 0.01, device=device)
    weight, scale = quantize(torch.randn(N, K, device=device), None, recipe.weight.name)
    bias = torch.randn(N, device=device)
    for rest in [(recipe.input.name, None, bias), (None, None, None), ("row", static, bias)]:
        yield weight, scale, *rest


@pytest.mark.parametrize("scaling", LAYER_RECIPES)
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_it_has_the_bits_of_quantize_and_gemm(real_device, scaling, dtype):
    for x, rest in itertools.product(inputs(real_device, dtype), operands(scaling, real_device)):
        expected = in_two_steps(x, *rest)
        oracle.assert_same_bits(linear(x, *rest), expected)
        weight, scale, input_scaling, static, bias = rest
        if input_scaling and static is None:
            data, own = quantize(x, None, input_scaling)
            oracle.assert_same_bits(linear(data, weight, scale, None, own, bias, dtype), expected)


@pytest.mark.parametrize("scaling", LAYER_RECIPES)
def test_the_reference_agrees(scaling):
    for x, rest in itertools.product(inputs("cpu", FP32)[:3], operands(scaling, "cpu")):
        # Both multiply the same codes, and differ in the order of K additions in fp32.
        torch.testing.assert_close(_reference(x, *rest), linear(x, *rest), rtol=0, atol=K * 2**-20)


def test_its_gradients_pass_straight_through():
    weight, scale = quantize(torch.randn(N, K))
    x, bias = torch.randn(2, 3, K, requires_grad=True), torch.randn(N, requires_grad=True)
    upstream = torch.randn(2, 3, N)
    grads = torch.autograd.grad(linear(x, weight, scale, bias=bias), (x, bias), upstream)
    torch.testing.assert_close(grads, (upstream @ (weight.float() * scale), upstream.sum((0, 1))))
    with pytest.raises(RuntimeError, match="linear offers no gradient for scale"):
        linear(x, weight, scale.requires_grad_()).sum().backward()


def test_bad_arguments_are_named():
    x, (weight, scale) = torch.ones(2, 3, K), quantize(torch.ones(N, K))
    data, own = quantize(x)
    for cause, arguments in [
        (r"x is \[2, 3, 5\] and weight", (x[..., :5], weight, scale)),
        (r"x is \[\] and weight", (x[0, 0, 0], weight, scale)),
        ("x is float64", (x.double(), weight, scale)),
        ("weight is float32", (x, weight.float(), scale)),
        (r"scale is \[1, 144\]", (x, weight, scale.t())),
        ("scaling is 'rows'", (x, weight, scale, "rows")),
        ("for a wide x it must have one element", (x, weight, scale, None, own)),
        (r"bias is float32 \[3\]", (x, weight, scale, "row", None, torch.ones(3))),
        ("as out_dtype", (data, weight, scale, None, own)),
        ("as out_dtype", (x, weight, scale, "row", None, None, E4M3)),
        ("needs an input_scale", (data, weight, scale, None, None, None, FP32)),
        ("a row for each row", (data, weight, scale, None, own[:1], None, FP32)),
    ]:
        with pytest.raises(RuntimeError, match=f"fp8::linear: .*{cause}"):
            linear(*arguments)


def one_layer(route, device, **options):
    model = torch.nn.Sequential(torch.nn.Linear(K, N, device=device, dtype=BF16))
    return route(model, verbose=False, **options)[0].requires_grad_(False)


@each_route
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_layers_call_is_one_operator(real_device, route, mode):
    layer, x = one_layer(route, real_device), torch.randn(2, 3, K, device=real_device, dtype=BF16)
    with (
        mode(),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
    ):
        layer(x)
    names = [each.name for each in profile.events() if each.cpu_parent is None]
    assert [name for name in names if "::" in name] == ["torch_fp8::linear"]


@pytest.mark.parametrize("scaling", LAYER_RECIPES)
def test_a_call_allocates_its_output_and_one_temporary(real_device, scaling):
    layer = one_layer(torch_fp8.quantize_model, real_device, scaling=scaling)
    x = torch.randn(1, 1, K, device=real_device, dtype=BF16)
    cpu = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=cpu, profile_memory=True) as profile:
        layer(x)
    events = profile.profiler.kineto_results.events()
    taken = [each.nbytes() for each in events if each.name() == "[memory]" and each.nbytes() > 0]
    assert 2 <= len(taken) <= 3  # The product's kernel may have a workspace, as the CPU's does.


@each_route
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_modes_and_tracers_see_the_operator_that_has_a_gradient(route):
    layer, x = one_layer(route, "cpu"), torch.randn(3, K, dtype=BF16)
    seen = []

    class Dispatched(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    class Called(TorchFunctionMode):
        __torch_function__ = Dispatched.__torch_dispatch__

    expected, public = layer(x), torch.ops.fp8.linear.default
    with Dispatched():
        y = layer(x)
    with Called():
        z = layer(x)
    assert seen == [public, F.linear if route is torch_fp8.quantize_model else public]
    assert torch.equal(y, expected) and torch.equal(z, expected)
    if route is torch_fp8.convert:
        assert torch.jit.trace(layer, x)(x.requires_grad_()).requires_grad


def test_a_weight_that_learns_gets_its_gradient():
    layer, x = one_layer(torch_fp8.quantize_model, "cpu"), torch.ones(3, K, dtype=BF16)
    layer.weight.requires_grad_()
    layer(x).sum().backward()
    assert torch.equal(layer.weight.grad, torch.full((N, K), 3, dtype=BF16))


@each_route
def test_autocast_and_gradients_give_the_same_values(real_device, route):
    layer, x = one_layer(route, real_device), torch.randn(2, 3, K, device=real_device)
    with torch.no_grad():
        expected = layer(x.bfloat16())
        with torch.autocast(real_device.type, FP16):
            assert layer(x.bfloat16()).dtype == FP16
    with torch.autocast(real_device.type, BF16):
        oracle.assert_same_bits(layer(x), expected)
    y = layer(x.bfloat16().requires_grad_())
    assert y.requires_grad and torch.equal(y, expected)


def test_what_the_operator_refuses_gets_torchs_answer():
    weight, x = torch_fp8.ScaledTensor.from_float(torch.randn(N, K)), torch.randn(3, K)
    with torch.no_grad():
        bias = torch.ones(())
        assert torch.equal(F.linear(x, weight, bias), F.linear(x, weight.dequantize(), bias))
        with pytest.raises(RuntimeError, match="same dtype"):
            F.linear(x.half(), weight)


def test_a_tangent_is_never_dropped():
    x, tangent = torch.randn(2, 3, K, dtype=BF16)
    swapped, converted = (
        one_layer(x, "cpu") for x in (torch_fp8.quantize_model, torch_fp8.convert)
    )
    with forward_ad.dual_level():
        y = swapped(dual := forward_ad.make_dual(x, tangent))
        oracle.assert_same_bits(
            forward_ad.unpack_dual(y).tangent, F.linear(tangent, swapped.weight)
        )
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            converted(dual)


@each_route
def test_torch_func_finds_the_gradient_in_any_nesting(route):
    layer, x = one_layer(route, "cpu"), torch.randn(3, 2, K, dtype=BF16, requires_grad=True)
    expected = torch.autograd.grad(layer(x).sum(), x)[0]
    for found in (
        grad(lambda x: vmap(layer)(x).sum())(x),
        vmap(grad(lambda x: layer(x).sum()))(x),
        torch.autograd.grad(vmap(layer)(x).sum(), x)[0],
    ):
        assert_near(found.float(), expected.float(), 2**-6)  # Each rounds to bf16 twice.


@each_route
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_every_write_between_two_calls_is_seen(route, mode):
    layer = one_layer(route, "cpu")
    with mode():
        x = torch.randn(3, K, dtype=BF16)
        bits = x.view(torch.int16).numpy()
        for write in (x.neg_, x.data.neg_, lambda: bits.fill(0), lambda: layer.bias.add_(1)):
            before = layer(x)
            write()
            assert torch.equal(layer(x), layer(x.clone())) and not torch.equal(layer(x), before)


def test_a_converted_layer_reads_tensors_that_a_wrapper_supplies():
    layer, x = one_layer(torch_fp8.convert, "cpu"), torch.randn(3, K, dtype=BF16)
    bias = layer.bias.tanh() * 30
    expected = linear(x, layer.weight, layer.weight_scale, bias=bias.tanh())
    assert torch.equal(torch.func.functional_call(layer, {"bias": bias.tanh()}, x), expected)
    layer.bias.copy_(bias)
    parametrize.register_parametrization(layer, "bias", torch.nn.Tanh())
    assert torch.equal(layer(x), expected)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["reference", "vendor"])
def test_other_back_ends_run_a_layer(backend):
    script = """
import torch, torch_fp8
layer, x = torch_fp8.nn.Linear(64, 32, False, scaling="tensor"), torch.randn(2, 8, 64)
with torch.profiler.profile() as profile:
    y = layer(x)
data, scale = torch_fp8.quantize(x, None, "tensor")
wide = (data.float() * scale) @ (layer.weight.float() * layer.weight_scale).t()
torch.testing.assert_close(y, wide)
image = torch.randn(1, 8, 5, 5, requires_grad=True)
for each in (torch_fp8.nn.Linear(5, 8), torch_fp8.nn.Conv2d(torch.nn.Conv2d(8, 8, 3))):
    each(image).relu_().sum().backward()
print(*{each.name for each in profile.events()})"""
    names = output_of("-c", script, TORCH_FP8_BACKEND=backend).split()
    assert {"torch_fp8::linear", "aten::_scaled_mm" if backend == "vendor" else "aten::mm"} <= set(
        names
    )


@pytest.mark.slow
def test_the_benchmark_times_a_layer_and_generate():
    printed = output_of("benchmarks/generate.py", "--tiny", "--cases=eager", "--rounds=1")
    rows = re.findall(
        r"^(?:host time|eager generate).*?([\d.]+) +([\d.]+) +([\d.]+) *$", printed, re.M
    )
    assert len(rows) == 3
    for wide, ours, ratio in (map(float, row) for row in rows):
        assert ratio == pytest.approx(wide / ours, abs=0.02)


@pytest.mark.parametrize("rows", [1, 33])
@pytest.mark.parametrize(("n", "offset"), [(3, 0), (1700, 0), (1700, 1)])
def test_a_weight_of_any_size_and_alignment_may_be_prefetched(real_device, rows, n, offset):
    """A GPU fetches the start of a dense weight while it quantises a few rows."""
    x = torch.randn(rows, 4096, device=real_device).bfloat16()
    data, scale = quantize(torch.randn(n, 4096, device=real_device))
    weight = data.new_empty(offset + data.numel())[offset:].view_as(data).copy_(data)
    codes, scale_x = quantize(x)
    expected = gemm(codes, data.t(), scale_x, scale.t())
    assert torch.equal(linear(x, weight, scale), expected)
