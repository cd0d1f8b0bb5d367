"""`quantize_model` and `dequantize_model`, and the tools of torch and accelerate on the result."""

import copy
import io

import accelerate
import oracle
import pytest
import torch
from models import FP8_ERROR, TOKENS, assert_near, each_route, is_quantized, logits, tiny
from safetensors.torch import load, save
from transformers import AutoModelForSequenceClassification

import torch_fp8
from torch_fp8 import ScaledTensor
from torch_fp8.nn import report
from torch_fp8.tuning.steering import observe


def mlp():
    return torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.ReLU(), torch.nn.Linear(96, 32))


def scaled_names(model):
    return {name for name, each in model.named_parameters() if isinstance(each, ScaledTensor)}


def test_modules_hooks_and_ties_stay():
    class Doubling(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = torch.nn.Sequential(Doubling(64, 64), torch.nn.Linear(64, 64), torch.nn.Linear(64, 8))
    model[1].weight = model[0].weight
    model[1].register_forward_hook(lambda layer, inputs, y: -y)
    modules, x = list(model.modules()), torch.randn(4, 64)
    expected = model(x)
    assert torch_fp8.quantize_model(model, skip="2") is model
    assert list(model.modules()) == modules and scaled_names(model) == {"0.weight"}
    assert model.half().float()[1].weight is model[0].weight
    assert_near(model(x), expected, FP8_ERROR)


@each_route
def test_torchs_own_transformer(route):
    wide = torch.nn.Transformer(64, 2, 1, 1, 96, batch_first=True).eval()
    x = torch.randn(2, 5, 64)
    with torch.no_grad():
        assert_near(route(copy.deepcopy(wide))(x, x), wide(x, x), FP8_ERROR)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_oss"])
def test_a_converted_model_is_not_quantised_twice_and_becomes_wide_again(family):
    wide = tiny(family)
    direct = torch_fp8.quantize_model(copy.deepcopy(wide), "block")
    model = torch_fp8.quantize_model(torch_fp8.convert(copy.deepcopy(wide), "block"), "tensor")
    assert scaled_names(model) == scaled_names(direct)
    assert torch.equal(logits(model), logits(direct))

    restored = torch_fp8.dequantize_model(torch_fp8.convert(copy.deepcopy(wide), "block"))
    assert [type(each) for each in restored.modules()] == [type(each) for each in wide.modules()]
    assert not hasattr(restored, "hf_quantizer")
    for name, weight in restored.named_parameters():
        assert type(weight) is torch.nn.Parameter and weight.requires_grad
        assert torch.equal(weight, direct.get_parameter(name))


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_oss"])
def test_a_converted_models_state_dict_fills_scaled_tensors(family):
    converted, model = torch_fp8.convert(tiny(family)), torch_fp8.quantize_model(tiny(family))
    model.load_state_dict(state := converted.state_dict())
    assert torch.equal(logits(model), logits(torch_fp8.quantize_model(converted)))
    with pytest.raises(ValueError, match="with block scaling"):
        torch_fp8.quantize_model(tiny(family), "block").load_state_dict(state)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_transformers_experts_run_as_grouped_products(real_device, family):
    model = torch_fp8.quantize_model(tiny(family).to(real_device))
    model.set_experts_implementation("grouped_mm")  # On a GPU it would batch so few tokens.
    groups = [each.problem.groups for each in observe(lambda: logits(model))]
    assert groups == [0, 0, 0, 0, 4, 4]


def test_convert_leaves_the_layers_that_it_replaces_wide():
    model = mlp()
    first, weight = model[0], model[0].weight
    torch_fp8.convert(model)
    assert first.weight is weight and isinstance(model[0], torch_fp8.nn.Linear)


def test_a_converted_convolution_has_torchs_attributes():
    names = ["in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation"]
    names += ["groups", "padding_mode", "transposed", "output_padding", "bias"]
    for options in ({"padding": (1, 2), "stride": 2}, {"padding": "same"}, {"bias": False}):
        wide = torch.nn.Conv2d(4, 8, 3, **options)
        layer = torch_fp8.convert(wide, convolutions=True)
        assert [getattr(layer, name) for name in names] == [getattr(wide, name) for name in names]


@each_route
@pytest.mark.parametrize("fault", ["NaN", "float64"])
def test_a_failure_leaves_the_model_as_it_was(route, fault):
    model = mlp()
    if fault == "NaN":
        model[2].weight.data[3, 4] = torch.nan
    else:
        model[2].double()
    before = [*model.modules(), *model.parameters()]
    with pytest.raises((ValueError, TypeError), match=rf"2\.weight .*{fault}"):
        route(model)
    assert all(x is y for x, y in zip(before, [*model.modules(), *model.parameters()], strict=True))


def test_the_report_promises_no_memory_in_training(capsys):
    torch_fp8.convert(torch.nn.Sequential(torch.nn.Linear(16, 16)), training=True)
    assert "1 weight of Sequential will train with FP8 products" in capsys.readouterr().err


def test_the_report_names_a_scaling_that_is_kept(capsys):
    model = torch_fp8.quantize_model(torch.nn.Sequential(torch.nn.Linear(32, 16)), "block")
    assert "Kept" not in capsys.readouterr().err
    assert torch_fp8.quantize_model(model, "int4")[0].weight.scaling == "block"
    assert "Kept as block: 1 weight, already quantised" in capsys.readouterr().err


@each_route
def test_the_report(route, capsys, monkeypatch):
    model = torch.nn.ModuleDict(
        {"words": torch.nn.Embedding(512, 256), "body": torch.nn.Linear(256, 1024, bias=False)}
    )
    route(copy.deepcopy(model), verbose=False)
    assert capsys.readouterr() == ("", "")
    route(copy.deepcopy(model))
    assert capsys.readouterr().err.splitlines() == [
        "torch_fp8: quantised 1 weight of ModuleDict. Memory: 1.5 MiB before, 772.0 KiB after.",
        "  Left wide: words.weight (512.0 KiB): an embedding",
    ]
    monkeypatch.setattr(report, "_SLOW_BYTES", 1)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    route(model)
    assert "Quantising" in capsys.readouterr().err


@pytest.mark.parametrize("wrap", [torch.compile, torch.nn.Sequential])
def test_the_head_of_a_wrapped_model_stays_wide(wrap):
    model = AutoModelForSequenceClassification.from_config(tiny("llama").config)
    torch_fp8.quantize_model(wrap(model))
    assert is_quantized(model.model.layers[0].mlp.up_proj.weight)
    assert not is_quantized(model.score.weight)


@each_route
def test_a_lazy_layer_that_has_no_weight_yet_stays_as_it_is(route):
    model = route(torch.nn.Sequential(torch.nn.LazyLinear(16), torch.nn.Linear(16, 8)))
    assert model(torch.randn(2, 4)).shape == (2, 8)
    assert [is_quantized(layer.weight) for layer in model] == [False, True]


@each_route
@pytest.mark.parametrize("name", ["weight_only", "verbose"])
def test_a_flag_in_quotes_is_refused_before_any_change(route, name):
    with pytest.raises(ValueError, match=f"{name} is 'false', but it must be True or False"):
        route(model := mlp(), **{name: "false"})
    assert not is_quantized(model[0].weight)


def test_skip_takes_names():
    with pytest.raises(TypeError, match="skip holds a Linear"):
        torch_fp8.quantize_model(model := mlp(), skip=[model[0]])


def test_a_model_on_the_meta_device_quantises_the_state_that_it_is_assigned():
    wide, x = mlp(), torch.randn(4, 64)
    model = torch_fp8.quantize_model(mlp().to("meta"), "block")
    model.load_state_dict(wide.state_dict(), assign=True)
    oracle.assert_same_bits(model(x), torch_fp8.quantize_model(wide, "block")(x))


def test_fsdp_on_one_rank(tmp_path, monkeypatch):
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/meeting", world_size=1, rank=0)
    try:
        model, x = torch_fp8.quantize_model(mlp()), torch.randn(4, 64)
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        sharded = fully_shard(copy.deepcopy(model), mesh=mesh, reshard_after_forward=True)
        for _ in range(2):
            oracle.assert_same_bits(sharded(x), model(x))
    finally:
        torch.distributed.destroy_process_group()


def test_state_dicts_load_in_every_form():
    wide, x = mlp(), torch.randn(4, 64)
    model = torch_fp8.calibrate(torch_fp8.quantize_model(copy.deepcopy(wide), "block"), [x])
    torch.save(model.state_dict(), file := io.BytesIO())
    pickled = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for state in (pickled, load(save(torch_fp8.flatten(model.state_dict())))):
        other = torch_fp8.quantize_model(mlp())
        other.load_state_dict(state)
        oracle.assert_same_bits(other(x), model(x))
    empty = mlp().to("meta")
    empty.load_state_dict(pickled, assign=True)
    oracle.assert_same_bits(empty(x), model(x))

    other = torch_fp8.quantize_model(mlp())
    other.load_state_dict(wide.state_dict())
    oracle.assert_same_bits(other(x), torch_fp8.quantize_model(copy.deepcopy(wide))(x))
    wide.load_state_dict(pickled)
    assert torch.equal(wide[0].weight, model[0].weight.dequantize())


@pytest.mark.parametrize("offload", ["cpu", "disk"])
def test_accelerate_offloads_a_quantised_model(real_device, tmp_path, offload):
    model = torch_fp8.quantize_model(mlp().to(real_device))
    x = torch.randn(4, 64, device=real_device)
    expected = model(x)
    if offload == "cpu":
        accelerate.cpu_offload(model, real_device)
    else:
        accelerate.disk_offload(model, tmp_path, real_device)
    for _ in range(2):
        assert model[0].weight.is_meta
        # accelerate's files hold wide values, whose inputs are then not quantised.
        assert_near(model(x), expected, 0 if offload == "cpu" else FP8_ERROR)


@each_route
def test_an_offloaded_layer_is_refused_by_name(route, tmp_path):
    model = accelerate.dispatch_model(mlp(), {"0": "cpu", "2": "disk"}, offload_dir=tmp_path)
    expected = model(x := torch.randn(4, 64))
    with pytest.raises(ValueError, match=r"2\.weight is offloaded"):
        route(model)
    assert torch.equal(model(x), expected)


@pytest.mark.slow
def test_a_compiled_model_runs_the_same_kernels(real_device):
    model = tiny("mixtral", torch.bfloat16, use_cache=False).to(real_device)
    torch_fp8.quantize_model(model, "block").set_attn_implementation("eager")
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (TOKENS.to(real_device), TOKENS[:, :7].contiguous().to(real_device)):
            assert torch.equal(compiled(tokens).logits, model(tokens).logits)


@pytest.mark.slow
def test_inductor_compiles_both_passes_and_export_agrees(real_device):
    model = torch_fp8.quantize_model(torch.nn.Linear(64, 48, device=real_device))
    x = torch.randn(24, 64, device=real_device, requires_grad=True)
    torch.compiler.reset()
    outputs = [run(x) for run in (torch.compile(model, fullgraph=True), model)]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, outputs[1])[0] for y in outputs))
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), outputs[1])


def test_a_graph_replays_with_new_inputs(gpu):
    model = torch_fp8.quantize_model(mlp().to(gpu))
    x, graph = torch.randn(4, 64, device=gpu), torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(x)
        with torch.cuda.graph(graph):
            y = model(x)
        x.normal_()
        graph.replay()
        oracle.assert_same_bits(y, model(x))
