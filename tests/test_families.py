"""Families whose own code reads a weight, or whose checkpoints have a layout of their own."""

import copy
import json

import architectures
import oracle
import pytest
import torch
from architectures import output
from models import FP8_ERROR, each_route, error_of, is_quantized
from oracle import E4M3
from safetensors.torch import load_file, save_file

import torch_fp8
from torch_fp8 import reference


def rewrite(folder, config, quantized):
    """`quantized` gives the tensors that replace a wide one, or None."""
    state = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    for key, value in list(state.items()):
        state.update(quantized(key, value) or {})
    save_file(state, folder / "model.safetensors")
    fields = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(fields | {"quantization_config": config}))


@each_route
@pytest.mark.parametrize("model_type", ["mamba", "deepseek_v32", "t5"])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_parent_that_reads_a_weight_gets_its_values(tmp_path, route, model_type, autocast):
    wide, inputs = architectures.build(model_type, tmp_path)
    model = route(copy.deepcopy(wide))
    with torch.autocast("cpu", torch.bfloat16, autocast):
        assert error_of(output(model, inputs), output(wide, inputs)) < FP8_ERROR


@each_route
def test_a_dotted_name_keeps_a_layer_in_fp32(route):
    inner = {name: torch.nn.Linear(8, 8) for name in ("weights_proj", "key_proj")}
    model = torch.nn.ModuleDict({"indexer": torch.nn.ModuleDict(inner)})
    model._keep_in_fp32_modules = ["indexer.weights_proj"]
    assert [is_quantized(each.weight) for each in route(model).indexer.values()] == [False, True]


@each_route
def test_llama4s_experts_are_quantised(tmp_path, route):
    model = route(architectures.build("llama4_text", tmp_path)[0])
    stacks = [each for each in model.parameters() if each.dim() == 3]
    assert stacks and all(map(is_quantized, stacks))


@pytest.mark.parametrize(
    ("model_type", "config", "scaling", "suffix"),
    [
        ("t5", {"quant_method": "fp8"}, "tensor", "_scale_inv"),
        ("llama", {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, "row", "_scale"),
        ("llama", {"quant_method": "mxfp8"}, "mx", "_scale_inv"),
        (
            "qwen3_vl_moe",
            {"quant_method": "fp8", "weight_block_size": [128, 128]},
            "",
            "_scale_inv",
        ),
    ],
)
def test_a_checkpoint_with_every_matrix_in_fp8(tmp_path, model_type, config, scaling, suffix):
    """That takes in embeddings, T5's `wo`, and Qwen3-VL's experts, joined as [groups, in, out]."""
    wide, inputs = architectures.build(model_type, tmp_path)

    def quantized(key, value):
        if value.dim() not in (2, 3) or key.endswith("gate.weight"):
            return None
        value = value.mT.contiguous() if value.dim() == 3 else value
        codes, scale = reference.quantize(value, E4M3, scaling or "128x128")
        return {key: codes, key + suffix: scale.view(torch.uint8) if scaling == "mx" else scale}

    rewrite(tmp_path, config, quantized)
    model = torch_fp8.load(tmp_path, "cpu")
    assert error_of(output(model, inputs), output(wide, inputs)) < FP8_ERROR
    assert all(is_quantized(each) for each in model.parameters() if each.dim() == 3)
    for name, weight in torch_fp8.dequantize_model(model).named_parameters():
        torch.testing.assert_close(weight, wide.get_parameter(name), rtol=2**-4, atol=1e-3)


def test_fbgemms_bound_on_inputs_is_used(tmp_path):
    def quantized(key, value):
        if "proj" in key:
            return dict(zip((key, f"{key}_scale"), reference.quantize(value, E4M3), strict=True))

    architectures.build("llama", tmp_path)
    rewrite(tmp_path, {"quant_method": "fbgemm_fp8", "activation_scale_ub": 2.0}, quantized)
    model = torch_fp8.load(tmp_path, "cpu")
    layer, x = model.model.layers[0].mlp.up_proj, 9 * torch.randn(3, 64)
    oracle.assert_same_bits(layer(x), layer.forward(x.clamp(-2, 2)))
    with pytest.raises(ValueError, match="activation_scale_ub"):
        torch_fp8.save(model, tmp_path)


def test_a_head_in_the_file_is_kept_though_the_config_ties_it(tmp_path):
    wide, inputs = architectures.build("llama", tmp_path)
    expected = output(model := torch_fp8.convert(wide), inputs)
    model.config.tie_word_embeddings = True
    torch_fp8.save(model, tmp_path)
    assert torch.equal(output(torch_fp8.load(tmp_path, "cpu"), inputs), expected)


def test_a_config_may_hold_infinity(tmp_path):
    model, inputs = architectures.build("nemotron_h", tmp_path)
    torch_fp8.save(torch_fp8.convert(model), tmp_path)
    assert "__float__" in (tmp_path / "config.json").read_text()
    assert torch.equal(output(torch_fp8.load(tmp_path, "cpu"), inputs), output(model, inputs))
