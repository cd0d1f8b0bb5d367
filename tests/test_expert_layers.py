"""Hugging Face's experts on moe, and learning in FP8."""

import copy

import pytest
import torch
from models import FP8_ERROR, TOKENS, assert_near, each_route, error_of, logits, tiny
from test_frozen_gradients import Calls

import torch_fp8
from torch_fp8.nn.expert_layers import Gate, recognize_gate


def experts_of(model):
    return model.model.layers[0].mlp.experts


def operators_of(model):
    with Calls() as calls:
        result = logits(model)
    return result, [name for name in calls.names if name in ("fp8::moe", "fp8::grouped_gemm")]


@each_route
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize(
    "options", [{"scaling": "block"}, {"scaling": "mx"}, {"weight_only": True}], ids=str
)
def test_a_quantised_model_calls_moe(real_device, route, family, options):
    wide = tiny(family).to(real_device)
    for name, parameter in experts_of(wide).named_parameters():
        torch.nn.init.normal_(
            parameter, std=1 if "up_proj" in name else 0.03
        )  # To reach the limit.
    model = route(copy.deepcopy(wide), skip=["*_proj", "lm_head"], **options)
    result, operators = operators_of(model)
    assert operators == ["fp8::moe"]
    assert_near(result, logits(wide), FP8_ERROR)


def test_a_loaded_model_calls_moe(tmp_path):
    torch_fp8.save(torch_fp8.convert(wide := tiny("mixtral")), tmp_path / "converted")
    torch_fp8.quantize_model(wide).save_pretrained(tmp_path / "quantised")
    for model in (
        torch_fp8.load(tmp_path / "converted"),
        type(wide).from_pretrained(tmp_path / "quantised"),
    ):
        assert operators_of(model)[1] == ["fp8::moe"]


def test_gates_are_recognised_by_their_results():
    assert recognize_gate(experts_of(tiny("gpt_oss")), 384) == Gate("gelu_sigmoid", 7.0, 1.0, True)
    for name, ours in {
        "silu": "silu",
        "gelu": "gelu",
        "gelu_new": "gelu_tanh",
        "relu": "relu",
    }.items():
        assert recognize_gate(experts_of(tiny("mixtral", hidden_act=name)), 384) == Gate(ours)
    for name in ("gelu_10", "relu6", "mish"):
        assert recognize_gate(experts_of(tiny("mixtral", hidden_act=name)), 384) is None


@each_route
def test_another_gate_runs_between_two_products(route):
    wide = tiny("mixtral", hidden_act="relu2")
    result, operators = operators_of(route(copy.deepcopy(wide), skip=["*_proj", "lm_head"]))
    assert operators == ["fp8::grouped_gemm"] * 2
    assert_near(result, logits(wide), FP8_ERROR)


def test_wide_experts_beside_quantised_ones_stay_with_transformers():
    wide = tiny("mixtral", num_hidden_layers=2)
    before = wide.config._experts_implementation
    model = torch_fp8.quantize_model(
        copy.deepcopy(wide), skip=["*_proj", "lm_head", "*.1.mlp.experts"]
    )
    result, operators = operators_of(model)
    assert operators == ["fp8::moe"] and error_of(result, logits(wide)) < FP8_ERROR
    assert torch_fp8.dequantize_model(model).config._experts_implementation == before


@each_route
@pytest.mark.parametrize("grad", [False, True])
def test_an_index_out_of_range_adds_nothing(route, grad):
    experts = experts_of(route(tiny("mixtral")))
    x, weights = torch.randn(3, 256, requires_grad=grad), torch.ones(3, 2)
    result = experts(x, torch.tensor([[-1, 4], [2, 4], [-1, 1]]), weights)
    weights[0] = weights[1, 1] = weights[2, 0] = 0
    assert torch.equal(result, experts(x, torch.tensor([[0, 0], [2, 0], [0, 1]]), weights))


@pytest.mark.slow
def test_a_quantised_model_compiles_whole():
    model = torch_fp8.quantize_model(tiny("mixtral", use_cache=False))
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(
        model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    with torch.no_grad():
        assert torch.equal(compiled(TOKENS).logits, model(TOKENS).logits)
    assert "fp8.moe" in graphs[0].code


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("scaling", ["tensor", "row", "block", "mx"])
def test_experts_learn_in_fp8(real_device, family, scaling):
    wide = tiny(family).to(real_device)
    model = torch_fp8.convert(copy.deepcopy(wide), scaling, training=True)
    assert model.state_dict().keys() == wide.state_dict().keys()
    x = torch.randn(90, 256, device=real_device, requires_grad=True)
    scores, index = torch.rand(90, 3, device=real_device).topk(2)  # The fourth expert is idle.
    scores.requires_grad_()
    upstream, grads = torch.randn_like(x), []
    for layer in map(experts_of, (wide, model)):
        with Calls() as calls:
            grads.append(
                torch.autograd.grad(
                    layer(x, index, scores), [x, scores, *layer.parameters()], upstream
                )
            )
    assert calls.names.count("fp8::grouped_gemm") == 6
    for expected, actual in zip(*grads, strict=True):
        assert 0 < error_of(actual, expected) < FP8_ERROR or torch.allclose(
            actual, expected, atol=1e-4
        )
    assert not any(grad[3].any() for grad in grads[1][2:])
