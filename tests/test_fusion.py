"""What Inductor makes of a quantised model's norms, shared inputs and gated MLPs."""

import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from models import FP8_ERROR, assert_near, each_route, logits, tiny
from safetensors.torch import load_model, save_model
from torch._dynamo.utils import counters
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.compile_fx import compile_fx
from torch._inductor.fx_passes.post_grad import post_grad_passes, view_to_reshape
from torch._inductor.virtualized import V
from torch.nn import Linear, Module

import torch_fp8
from torch_fp8.nn import pairing

pytestmark = pytest.mark.slow
K, N = 256, 384
OURS = ("fp8::", "torch_fp8::linear")


def without_code_generation(graph, inputs):
    """All of Inductor's passes. Their result is then run as it is, which saves the C++ compiler."""

    def inner(module, examples, **_):
        view_to_reshape(module)
        with V.set_fake_mode(torch._guards.detect_fake_mode(examples)):
            post_grad_passes(module, is_inference=True)
        return make_boxed_func(module)

    with torch._functorch.config.patch(enable_autograd_cache=False):
        return compile_fx(graph, inputs, inner)


def compiled(model, backend=without_code_generation, **options):
    torch.compiler.reset()
    return torch.compile(model, backend=backend, fullgraph=True, **options)


def run(function, *arguments):
    """The result, and how often each of our operators ran for it."""
    function(*arguments)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = function(*arguments)
    ours = [each for each in profile.events() if each.name.startswith(OURS)]
    outer = [each for each in ours if getattr(each.cpu_parent, "name", "") != each.name]
    return result, Counter(each.name.partition("::")[2] for each in outer)


def unsettled(model):
    """A norm's parameters start as ones and zeros, which would hide their loss."""
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model.requires_grad_(False)


def assert_same_codes(actual, expected):
    """In fp32, the fused kernels round the same values to FP8 but for the last place. That flips
    about one code in 2^20, and one flipped code moves a row by less than 1/16 of its element."""
    assert_near(actual, expected, 2**-6)


@pytest.mark.parametrize(
    ("family", "route", "scaling", "others"),
    [
        ("llama", torch_fp8.quantize_model, "row", {"linear": 5}),
        ("gemma", torch_fp8.convert, "block", {"linear": 5}),
        ("phi3", torch_fp8.quantize_model, "mx", {"linear": 3}),
    ],
)
def test_a_model_is_fused_unchanged(real_device, family, route, scaling, others):
    wide = unsettled(tiny(family, use_cache=False)).to(real_device)
    model = route(copy.deepcopy(wide), scaling)
    actual, calls = run(logits, compiled(model))
    assert calls == {"norm_quantize": 2, "gated_gemm": 1, **others}
    assert_same_codes(actual, logits(model))
    assert_near(actual, logits(wide), FP8_ERROR)


def rms(x, dim=-1):
    return x * (x.pow(2).mean(dim, keepdim=True) + 1e-3).rsqrt()


class Block(Module):
    def __init__(self, norm=rms, activation=F.silu, bias=False):
        super().__init__()
        self.norm, self.activation = norm, activation
        self.w1, self.w2, self.w3 = Linear(K, N, bias), Linear(N, K, bias), Linear(K, N, bias)

    def forward(self, x, residual):
        total = x + residual
        n = self.norm(total)
        return self.w2(self.activation(self.w1(n)) * self.w3(n)), total


def block(device, scaling="row", weight_only=False, dtype=torch.float32, **options):
    model = unsettled(Block(**options)).to(device, dtype)
    return torch_fp8.quantize_model(model, scaling, weight_only, verbose=False)


def operands(device, dtype=torch.float32, tokens=5):
    return [torch.randn(2, tokens, K, device=device, dtype=dtype) + 1 for _ in range(2)]


def centered(x):
    return x - x.mean(-1, keepdim=True)


FUSED = {"norm_quantize": 1, "gated_gemm": 1, "linear": 1}
NO_NORM = {"quantize": 1, "gated_gemm": 1, "linear": 1}
NO_GATE = {"norm_quantize": 1, "linear": 3}
NEITHER = {"quantize": 1, "linear": 3}
BLOCKS = {
    "torch's layer norm": (
        lambda: {"norm": torch.nn.LayerNorm(K), "activation": F.gelu, "bias": True},
        FUSED,
    ),
    "torch's RMS norm": (lambda: {"norm": torch.nn.RMSNorm(K), "activation": F.relu}, FUSED),
    "a layer norm by hand": (lambda: {"norm": lambda x: rms(centered(x))}, FUSED),
    "tensor scales": (lambda: {"scaling": "tensor"}, NO_NORM),
    "over the tokens, and a clamp": (
        lambda: {"norm": lambda x: rms(x, 1), "activation": lambda x: F.silu(x.clamp(max=1e3))},
        NEITHER,
    ),
    "an unbiased variance, and nearly SiLU": (
        lambda: {
            "norm": lambda x: centered(x) * (torch.var_mean(x, -1, keepdim=True)[0] + 1).rsqrt(),
            "activation": lambda x: x * (1.001 * x).sigmoid(),
        },
        NEITHER,
    ),
    "only one side centred": (
        lambda: {"norm": lambda x: x * (centered(x).pow(2).mean(-1, True) + 1e-3).rsqrt()},
        NO_NORM,
    ),
    "a clamped gate": (lambda: {"activation": lambda x: F.silu(x.clamp(max=1))}, NO_GATE),
    "a weight for each token": (lambda: {"norm": lambda x: rms(x) * x[..., :1]}, NO_NORM),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_only_what_the_kernels_compute_is_fused(real_device, name):
    options, expected_calls = BLOCKS[name]
    model, inputs = block(real_device, **options()), operands(real_device)
    (y, total), calls = run(compiled(model), *inputs)
    assert calls == expected_calls
    assert_same_codes(y, model(*inputs)[0])
    assert torch.equal(total, sum(inputs))


def test_a_weight_only_mlp_is_fused(real_device):
    model = block(real_device, weight_only=True, dtype=torch.bfloat16, norm=torch.neg)
    inputs = operands(real_device, torch.bfloat16)
    (y, _), calls = run(compiled(model), *inputs)
    assert calls == {"gated_gemm": 1, "linear": 1}
    assert_near(y.float(), model(*inputs)[0].float(), 4 * 2**-8)  # Eager mode rounds four times.


def test_what_the_backward_pass_needs_is_kept(real_device):
    model, (x, residual) = block(real_device), operands(real_device)
    x.requires_grad_()
    (y, _), calls = run(compiled(model), x, residual)
    assert calls == {"norm_quantize": 1, "linear": 3}
    grads = [torch.autograd.grad(each, x, residual)[0] for each in (y, model(x, residual)[0])]
    assert_same_codes(*grads)


def test_a_compiled_model_follows_new_weights_and_scales(real_device):
    model, inputs = block(real_device), operands(real_device)
    function, wide = compiled(model), Block().to(real_device).requires_grad_(False)
    for change in (
        lambda: None,
        lambda: model.load_state_dict(wide.state_dict()),
        lambda: model.w3.weight.mul_(3),
        lambda: setattr(model.w1.weight, "data", -wide.w1.weight),
        lambda: torch_fp8.calibrate(model, [[each.sign() for each in inputs]]),
    ):
        change()
        assert_same_codes(function(*inputs)[0], model(*inputs)[0])


def test_a_write_between_two_layers_is_seen(real_device):
    model = block(real_device)

    def both(x):
        return model.w1(x), model.w3(x.mul_(2).add_(1))

    x = operands(real_device)[0]
    torch.testing.assert_close(compiled(both)(x.clone()), both(x.clone()), rtol=0, atol=0)


def test_inductor_serves_any_length_any_place_of_the_weights_and_its_cache(
    real_device, tmp_path, monkeypatch
):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    model = block(real_device, "block", norm=torch.nn.RMSNorm(K))
    for is_cached in (False, True):
        counters.clear()
        function = compiled(model, "inductor", dynamic=True)
        for tokens in (5, 9):
            inputs = operands(real_device, tokens=tokens)
            (y, _), calls = run(function, *inputs)
            assert calls == FUSED
            assert_same_codes(y, model(*inputs)[0])
        assert counters["stats"]["unique_graphs"] == 1
        assert counters["inductor"]["fxgraph_cache_hit"] == is_cached
    model.w1, model.w3 = model.w3, model.w1
    (y, _), calls = run(function, *inputs)
    assert calls == {"norm_quantize": 1, "gemm": 2, "quantize": 1, "linear": 1}
    assert_same_codes(y, model(*inputs)[0])
    assert counters["stats"]["unique_graphs"] == 1


def test_the_cache_tells_a_square_weight_from_its_transpose(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    weight, x = torch_fp8.ScaledTensor.from_float(torch.randn(K, K)), torch.randn(5, K)
    for view in (weight.t(), weight):
        torch.testing.assert_close(compiled(lambda x, w: x @ w, "inductor")(x, view), x @ view)


def test_inductors_cache_key_covers_the_pass():
    from torch._inductor.codecache import FxGraphHashDetails
    from torch._inductor.codegen.common import custom_backend_passes

    key = custom_backend_passes["torch_fp8"].uuid()
    assert key in FxGraphHashDetails(None, [], {}, []).custom_backend_passes


def are_paired(model):
    mlp = model.model.layers[0].mlp
    weights = [getattr(each.weight, "codes", each.weight) for each in (mlp.gate_proj, mlp.up_proj)]
    whole = pairing.joined(*weights)
    assert all(each.untyped_storage().nbytes() == each.nbytes for each in weights)
    return whole is not None and torch.equal(whole.float(), torch.cat([x.float() for x in weights]))


@each_route
def test_every_route_pairs_gate_and_up(route, tmp_path):
    from torch_fp8.integrations.transformers import Fp8Config

    wide = tiny("llama")
    wide.save_pretrained(tmp_path / "wide")
    loaded = type(wide).from_pretrained(tmp_path / "wide", quantization_config=Fp8Config())
    torch_fp8.save(model := route(wide), tmp_path / "fp8")
    assert are_paired(model) and are_paired(loaded) and are_paired(torch_fp8.load(tmp_path / "fp8"))
    moved = copy.deepcopy(model)
    assert not are_paired(moved) and are_paired(torch_fp8.quantize_model(moved))


def test_a_pair_saves_loads_and_is_freed_as_two_weights(tmp_path):
    blocks = len(pairing._blocks)
    model, other = (torch_fp8.convert(unsettled(Block()), verbose=False) for _ in range(2))
    save_model(model, tmp_path / "model.safetensors")
    load_model(other, tmp_path / "model.safetensors")
    inputs = operands("cpu")
    assert torch.equal(other(*inputs)[0], model(*inputs)[0])
    assert len(pairing._blocks) == blocks + 4
    del model, other
    assert len(pairing._blocks) == blocks


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_call_reads_every_part_of_the_weights_that_it_is_given(dynamic):
    def through(x, *weights):
        return [F.linear(x, each) for each in weights]

    function, x = compiled(through, "aot_eager", dynamic=dynamic), torch.randn(3, K)
    for _ in range(2):
        scalings = ("row", "nvfp4", "tensor", "row")
        weights = [torch_fp8.ScaledTensor.from_float(torch.randn(N, K), each) for each in scalings]
        weights[2].input_scale = torch.rand(1) / 64 + 0.01
        weights[3].scale = torch.nn.Parameter(weights[3].scale, requires_grad=False)
        weights.insert(1, torch.randn(N, K))
        assert all(map(torch.equal, function(x, *weights), through(x, *weights)))
