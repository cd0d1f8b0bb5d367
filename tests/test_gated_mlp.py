import copy

import oracle
import pytest
import torch
from oracle import BF16, FP32, assert_same_bits, exact
from test_nn import QUANTISATION_ERROR, relative_error
from torch import nn
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity
from torch.utils._python_dispatch import TorchDispatchMode

from torch_fp8 import gated_gemm, norm_quantize
from torch_fp8.nn import GatedMLP, Linear
from torch_fp8.recipes import LAYER_RECIPES
from torch_fp8.tuning import workloads
from torch_fp8.tuning.steering import observe

K = 160

# Three quantised products, each with two rounded operands, feed the output.
MLP_ERROR = 3**0.5 * QUANTISATION_ERROR


def wide_layers(device="cpu", dtype=FP32, hidden=200, norm=nn.RMSNorm, bias=True):
    layers = nn.ModuleList(
        [
            norm(K, eps=1e-5),
            nn.Linear(K, hidden, bias),
            nn.Linear(K, hidden, bias),
            nn.Linear(hidden, K, bias),
        ]
    )
    with torch.no_grad():
        for parameter in layers[0].parameters():
            parameter.uniform_(0.5, 1.5)
        layers[2].weight *= 4  # So that gate and up cannot share a scale unnoticed.
    return layers.to(device, dtype)


def wide_mlp(layers, h, activation="silu"):
    norm, gate, up, down = layers
    return down(oracle.ACTIVATIONS[activation](gate(norm(h))) * up(norm(h)))


def dequantized(data, scale):
    return exact(data) * oracle.spread(scale, data.shape)


def weight_of(layer):
    return dequantized(layer.weight, layer.weight_scale)


@pytest.mark.parametrize("scaling", LAYER_RECIPES)
@pytest.mark.parametrize(("hidden", "norm"), [(200, nn.RMSNorm), (128, nn.LayerNorm)])
def test_it_follows_the_wide_layers(device, scaling, hidden, norm):
    layers = wide_layers(device, hidden=hidden, norm=norm)
    mlp = GatedMLP.from_layers(*layers, scaling=scaling)
    x, residual = torch.randn(2, 2, 3, K, device=device)
    with torch.no_grad():
        y, new_residual = mlp(x, residual)
        assert_same_bits(new_residual, x + residual)
        assert_same_bits(mlp(new_residual), y)
        assert relative_error(y, wide_mlp(layers, new_residual)) < MLP_ERROR


@pytest.mark.parametrize("scaling", LAYER_RECIPES)
@pytest.mark.parametrize("hidden", [72, 128, 200])
def test_fp8_layers_keep_their_values(real_device, scaling, hidden):
    norm, *wide = wide_layers(real_device, hidden=hidden)
    gate, up, down = (Linear.from_float(layer, scaling) for layer in wide)
    for mlp in (
        GatedMLP.from_layers(norm, gate, up, down),
        GatedMLP.from_layers(norm, *wide, scaling=scaling),
    ):
        assert torch.equal(weight_of(mlp.gate_up_proj), torch.cat([weight_of(gate), weight_of(up)]))
        assert torch.equal(weight_of(mlp.down_proj), weight_of(down))
        assert mlp.norm_weight is norm.weight


def test_a_joined_layer_whose_block_spans_gate_and_up(real_device):
    norm, gate, up, down = layers = wide_layers(real_device, bias=False)
    gate_up = nn.Linear(K, 400, False, real_device)
    gate_up.weight.data = torch.cat([gate.weight, up.weight]).detach()
    x = torch.randn(5, K, device=real_device)
    y = GatedMLP(norm, gate_up, down, "gelu_tanh", "block")(x)
    assert relative_error(y, wide_mlp(layers, x, "gelu_tanh")) < MLP_ERROR


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.names += [operator.name()] * (not operator.is_view)
        return operator(*arguments, **keywords or {})


@pytest.mark.parametrize("scaling", LAYER_RECIPES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_it_is_three_operator_calls(real_device, scaling, mode):
    mlp = GatedMLP.from_layers(*wide_layers(real_device, BF16), scaling=scaling)
    x, residual = torch.randn(2, 3, 2, K, device=real_device, dtype=BF16).transpose(1, 2)
    for arguments in [(x,), (x, residual)]:
        with mode(), Calls() as calls:
            mlp(*arguments)
        assert calls.names == ["fp8::norm_quantize", "fp8::gated_gemm", "fp8::gemm"]


def straight_through(mlp, x, residual, norm_weight, norm_bias, gate_up_bias, down_bias):
    """The layer in float64, with the values that it quantised and a slope of 1 at both places."""
    h = x + residual
    own = mlp.norm_weight.detach(), mlp.eps, None, mlp.input_scaling, None
    own_bias = None if norm_bias is None else mlp.norm_bias.detach()
    data, scale = norm_quantize(h.detach().to(own[0]), *own, own_bias, mlp.norm)
    normalized = oracle.normalized(h, norm_weight, norm_bias, mlp.eps, mlp.norm)
    normalized = normalized + (dequantized(data, scale) - normalized).detach()
    first = mlp.gate_up_proj
    hidden = oracle.gated(normalized @ weight_of(first).t() + gate_up_bias, mlp.activation)
    operands = data, first.weight.t(), scale, first.weight_scale.t(), first.bias.detach()
    seen = gated_gemm(*operands, mlp.activation, None, mlp.hidden_scaling)
    hidden = hidden + (dequantized(*seen) - hidden).detach()
    return hidden @ weight_of(mlp.down_proj).t() + down_bias, h


@pytest.mark.parametrize("scaling", ["row", "block", "mx"])
@pytest.mark.parametrize(("norm", "activation"), [(nn.RMSNorm, "silu"), (nn.LayerNorm, "gelu")])
@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_pass_straight_through(real_device, scaling, norm, activation, compiled):
    mlp = GatedMLP.from_layers(*wide_layers(real_device, norm=norm), activation, scaling)
    x, residual = (torch.randn(2, 3, K, device=real_device, requires_grad=True) for _ in range(2))
    leaves = [
        x,
        residual,
        mlp.norm_weight,
        mlp.norm_bias,
        mlp.gate_up_proj.bias,
        mlp.down_proj.bias,
    ]
    copies = [None if leaf is None else exact(leaf).requires_grad_() for leaf in leaves]
    upstream = torch.randn(2, 2, 3, K)
    torch.compiler.reset()
    run = torch.compile(mlp, fullgraph=True, backend="aot_eager") if compiled else mlp
    results, expected = run(x, residual), straight_through(mlp, *copies)
    torch.autograd.backward(results, list(upstream.to(real_device)))
    torch.autograd.backward(expected, list(upstream.double()))

    # Three fp32 products of up to 400 terms each, measured against the largest element.
    share = 3 * oracle.sum_error(400, 1, real_device)
    pairs = [
        (leaf.grad, own.grad) for leaf, own in zip(leaves, copies, strict=True) if own is not None
    ]
    for ours, right in [(results[0], expected[0].detach()), *pairs]:
        oracle.assert_within(ours, right, share * right.abs().max())


@pytest.mark.parametrize("used", ["output", "new residual", "output, with no residual"])
def test_gradients_in_16_bits_follow_the_wide_layers(real_device, used):
    layers = wide_layers(real_device, BF16, bias=False)
    mlp = GatedMLP.from_layers(*copy.deepcopy(layers))
    x, residual, upstream = torch.randn(3, 20, K, device=real_device, dtype=BF16)
    x.requires_grad_()
    ours, wide = {
        "output": lambda: (mlp(x, residual)[0], wide_mlp(layers, x + residual)),
        "new residual": lambda: (mlp(x, residual)[1], x + residual),
        "output, with no residual": lambda: (mlp(x), wide_mlp(layers, x)),
    }[used]()
    grad, expected = (torch.autograd.grad(y, x, upstream)[0] for y in (ours, wide))
    assert grad.dtype == BF16 and relative_error(grad, expected) < MLP_ERROR


def test_any_leading_dimensions_and_autocast():
    mlp = GatedMLP.from_layers(*wide_layers())
    for shape in [(K,), (0, K), (2, 1, 3, K)]:
        x = torch.ones(shape, requires_grad=True)
        mlp(x).sum().backward()
        assert mlp(x).shape == x.grad.shape == shape
    with torch.autocast("cpu", BF16):
        y, new_residual = mlp(x.bfloat16(), x)
    assert (y.dtype, new_residual.dtype) == (BF16, FP32)
    assert torch.autograd.grad(y.sum(), x)[0].isfinite().all()
    with pytest.raises(RuntimeError, match=r"the input is \[2, 8\], but its last size must be 160"):
        mlp(torch.ones(2, 8))


@pytest.mark.parametrize("scaling", LAYER_RECIPES)
def test_it_survives_being_copied_saved_and_compiled(real_device, scaling):
    mlp, restored = (GatedMLP.from_layers(*wide_layers(), scaling=scaling) for _ in range(2))
    restored.load_state_dict(mlp.state_dict())
    torch.compiler.reset()
    compiled = torch.compile(mlp, fullgraph=True, dynamic=True, backend="aot_eager")
    x = torch.randn(3, K, device=real_device)
    with torch.no_grad():
        expected = mlp.to(real_device)(x)
        for other in (restored, copy.deepcopy(mlp), compiled):
            assert_same_bits(other.to(real_device)(x), expected)


def test_the_tuner_finds_its_products():
    mlp = GatedMLP.from_layers(*wide_layers(dtype=BF16))
    called = [each.problem for each in observe(lambda: mlp(torch.ones(7, K, dtype=BF16)))]
    assert [(each.gated, each.out_scaling) for each in called] == [(True, "1x128"), (False, "none")]
    assert list(workloads.of_model(nn.Sequential(mlp), [7], BF16)) == called


def test_other_norms_are_right_or_refused():
    from transformers.models.cohere.modeling_cohere import CohereLayerNorm
    from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    _, *linears = wide_layers()
    x = torch.randn(4, K) + 1
    for norm in [
        LlamaRMSNorm(K, 0.5),
        CohereLayerNorm(K),
        nn.RMSNorm(K),
        nn.LayerNorm(K, elementwise_affine=False),
    ]:
        y = GatedMLP.from_layers(norm, *linears)(x)
        assert relative_error(y, wide_mlp([norm, *linears], x)) < MLP_ERROR
    gemma = GemmaRMSNorm(K)
    for outlier in (0, 40):  # A large weight must not hide the 1 that Gemma adds to each.
        gemma.weight.data[-1] = outlier
        with pytest.raises(ValueError, match="GemmaRMSNorm computes neither RMS norm nor layer"):
            GatedMLP.from_layers(gemma, *linears)


@pytest.mark.parametrize(("index", "name"), list(enumerate(["norm", "gate", "up", "down"])))
def test_a_given_layer_with_a_hook_is_refused(index, name):
    layers = wide_layers()
    layers[index].register_forward_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match=f"^{name} has a hook"):
        GatedMLP.from_layers(*layers)


def test_a_given_layer_with_a_forward_of_its_own_is_refused():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    with pytest.raises(RuntimeError, match=r"down .* a forward of its own"):
        GatedMLP.from_layers(*wide_layers()[:3], Doubling(200, K))


def test_a_hook_or_an_adapter_on_a_layer_is_refused():
    hooked, adapted = (GatedMLP.from_layers(*wide_layers()) for _ in range(2))
    hooked.gate_up_proj.register_forward_hook(lambda *_: None)
    adapted.down_proj = nn.Sequential(adapted.down_proj)
    for mlp, name in [(hooked, "gate_up_proj"), (adapted, "down_proj")]:
        with pytest.raises(RuntimeError, match=f"{name} has a hook or an adapter"):
            mlp(torch.ones(2, K))


@pytest.mark.parametrize("scaling", LAYER_RECIPES)
def test_state_dicts_of_joined_and_separate_layers_load_into_either(scaling):
    norm, *_, down = layers = wide_layers()
    gate_up, x = nn.Linear(K, 400), torch.randn(3, K)
    apart, joined = (
        GatedMLP.from_layers(*layers, scaling=scaling),
        GatedMLP(norm, gate_up, down, scaling=scaling),
    )
    for source, target in [(apart, copy.deepcopy(joined)), (joined, copy.deepcopy(apart))]:
        target.load_state_dict(source.state_dict())
        assert_same_bits(target(x), source(x))
    apart.load_state_dict(
        {"gate_up_proj.weight": gate_up.weight, "gate_up_proj.bias": gate_up.bias}, strict=False
    )
    assert relative_error(apart(x), joined(x)) < MLP_ERROR


def test_saved_tensors_may_be_offloaded():
    mlp, x = GatedMLP.from_layers(*wide_layers()), torch.randn(3, K, requires_grad=True)
    (expected,) = torch.autograd.grad(mlp(x).sum(), x)
    with torch.autograd.graph.save_on_cpu():
        mlp(x).sum().backward()
    assert_same_bits(x.grad, expected)


@pytest.mark.parametrize("scaling", ["row", "block"])
@pytest.mark.parametrize("rows", [1, 2048])
def test_it_is_three_launches(gpu, scaling, rows):
    mlp = GatedMLP.from_layers(*wide_layers(gpu, BF16, hidden=1024), scaling=scaling)
    x = torch.randn(rows, K, device=gpu, dtype=BF16)
    with torch.no_grad(), torch.profiler.profile(activities=[ProfilerActivity.CUDA]) as profile:
        mlp(x, x)
        torch.cuda.synchronize()
    assert [event.device_type for event in profile.events()].count(DeviceType.CUDA) == 3


def test_layers_that_do_not_fit_are_refused():
    norm, gate, up, down = wide_layers()
    weight_only = Linear.from_float(gate, weight_only=True)
    cases = {
        "The order is gate, up, down": (norm, gate, down, up),
        "row scaling and a bias, and up is .* mx": (norm, gate, Linear.from_float(up, "mx"), down),
        "gate has weight_only=True": (norm, weight_only, up, down),
        "down has training=True": (norm, gate, up, Linear.from_float(down, training=True)),
        r"the norm is over \[8\], but the next layer takes 160": (nn.RMSNorm(8), gate, up, down),
        "activation is 'swiglu', but it must be one of": (norm, gate, up, down, "swiglu"),
        "scaling is '1x128', but it must be one of": (norm, gate, up, down, "silu", "1x128"),
    }
    for message, arguments in cases.items():
        with pytest.raises(ValueError, match=message):
            GatedMLP.from_layers(*arguments)
    with pytest.raises(ValueError, match=r"they must give 400\. .* use GatedMLP\.from_layers"):
        GatedMLP(norm, gate, down)
    with pytest.raises(TypeError, match="the norm is a Linear, but it must be an RMS or layer"):
        GatedMLP.from_layers(gate, gate, up, down)
