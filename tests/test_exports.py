"""Checkpoints as llmcompressor, Quark and ModelOpt wrote them. See `data/exports/export.py`."""

import json
import shutil

import pytest
import torch
from models import FP8_ERROR, assert_near
from processes import ROOT
from safetensors.torch import load_file, save_file

import torch_fp8

EXPORTS = ROOT / "tests/data/exports"
NAMES = sorted(each.parent.name for each in EXPORTS.glob("*/expected.safetensors"))
pytestmark = pytest.mark.filterwarnings("error:the model has no place")


@torch.no_grad()
def checked_logits(model, name):
    expected = load_file(EXPORTS / name / "expected.safetensors")
    logits = model(expected["tokens"].to(model.device)).logits.cpu()
    assert_near(logits, expected["logits"], FP8_ERROR)
    return logits


def edited(name, folder, config=None, tensors=None):
    """A copy of an export, after functions have changed its config and its tensors in place."""
    shutil.copytree(EXPORTS / name, folder, dirs_exist_ok=True)
    if config:
        config(fields := json.loads((folder / "config.json").read_text()))
        (folder / "config.json").write_text(json.dumps(fields))
    if tensors:
        tensors(state := load_file(EXPORTS / name / "model.safetensors"))
        save_file(state, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("name", [name for name in NAMES if "rotation" not in name])
def test_an_export_gives_its_exporters_logits(real_device, tmp_path, name):
    model = torch_fp8.load(EXPORTS / name, real_device)
    logits = checked_logits(model, name)
    for key, weight in model.model.layers.named_parameters():
        assert weight.itemsize == 1 or not key.endswith(("proj", "proj.weight")), key
    model.save_pretrained(tmp_path)
    assert torch.equal(checked_logits(torch_fp8.load(tmp_path, real_device), name), logits)
    torch_fp8.save(model, tmp_path)
    checked_logits(torch_fp8.load(tmp_path, real_device), name)


@pytest.mark.parametrize("config", [None, lambda c: c["quantization_config"].pop("algo_config")])
def test_quarks_online_rotation_is_refused_by_name(tmp_path, config):
    with pytest.raises(ValueError, match="input_rotation"):
        torch_fp8.load(edited("quark_llama_rotation", tmp_path, config), "cpu")


def test_quarks_quantised_outputs_are_refused_by_name(tmp_path):
    def with_outputs(fields):
        layer = fields["quantization_config"]["global_quant_config"]
        layer["output_tensors"] = layer["input_tensors"]

    with pytest.raises(ValueError, match="output_tensors"):
        torch_fp8.load(edited("quark_mixtral", tmp_path, with_outputs), "cpu")


@pytest.mark.parametrize(
    "config",
    [
        lambda fields: fields.pop("quantization_config"),
        lambda fields: fields["quantization_config"].pop("quant_method"),
    ],
)
def test_modelopt_may_describe_itself_only_in_its_own_file(tmp_path, config):
    name = "modelopt_llama_rows"
    checked_logits(torch_fp8.load(edited(name, tmp_path, config), "cpu"), name)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 0])
def test_an_expert_that_calibration_missed_takes_the_others_scale(tmp_path, bad):
    name = "llmcompressor_mixtral"
    key = "model.layers.0.block_sparse_moe.experts.{}.down_proj.input_scale"
    stored = load_file(EXPORTS / name / "model.safetensors")
    folder = edited(name, tmp_path, tensors=lambda state: state[key.format(0)].fill_(bad))
    experts = torch_fp8.load(folder, "cpu").model.layers[0].mlp.experts
    assert experts.down_proj.input_scale == stored[key.format(1)]
    edited(name, tmp_path, tensors=lambda state: [state[key.format(i)].fill_(bad) for i in (0, 1)])
    with pytest.raises(ValueError, match=r"input_scale of .*experts\.0\.down_proj"):
        torch_fp8.load(tmp_path, "cpu")


@pytest.mark.parametrize(
    ("name", "stored"),
    [("llmcompressor_llama_cache", "k_scale"), ("quark_llama_cache", "k_proj.output_scale")],
)
def test_load_then_save_keeps_the_caches_scales(tmp_path, name, stored):
    model = torch_fp8.load(EXPORTS / name, "cpu")
    assert model.name_or_path == model.config.name_or_path == str(EXPORTS / name)
    torch_fp8.save(model, tmp_path)
    old, new = (load_file(each / "model.safetensors") for each in (EXPORTS / name, tmp_path))
    attention = "model.layers.0.self_attn."
    assert new[f"{attention}k_scale"] == old[attention + stored] and f"{attention}v_scale" in new
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert config["kv_cache_scheme"]["num_bits"] == 8
    with pytest.warns(UserWarning, match="leaves out the KV cache's scales"):
        model.save_pretrained(tmp_path / "own")


UP = "model.layers.0.mlp.up_proj."


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("weight", torch.ones(32, 32).bfloat16(), "up_proj.weight_scale, .* is not FP8"),
        ("weight", torch.ones(32, 32).byte(), "up_proj.weight_scale, .* is not FP8"),
        ("pre_quant_scale", torch.ones(32), "up_proj.pre_quant_scale"),
        ("bias", torch.ones(32), "up_proj.bias"),
        ("weight_zero_point", torch.ones(1), "up_proj.weight_zero_point is not zero"),
        ("weight_scale", torch.full((32,), torch.nan), "up_proj.weight holds NaN"),
    ],
)
def test_a_tensor_that_would_change_the_answer_is_refused_by_name(tmp_path, key, value, cause):
    edited("modelopt_llama_rows", tmp_path, tensors=lambda state: state.update({UP + key: value}))
    with pytest.raises(ValueError, match=cause):
        torch_fp8.load(tmp_path, "cpu")


@pytest.mark.parametrize("key", ["mlp.act_fn.scales", "input_layernorm.bias"])
def test_what_smoothing_adds_to_an_activation_or_a_norm_is_refused(tmp_path, key):
    extra = {f"model.layers.0.{key}": torch.rand(32)}
    edited("modelopt_llama_rows", tmp_path, tensors=lambda state: state.update(extra))
    with pytest.raises(ValueError, match=key):
        torch_fp8.load(tmp_path, "cpu")


def test_a_tensor_outside_every_layer_is_reported(tmp_path):
    edited("modelopt_llama_rows", tmp_path, tensors=lambda s: s.update(extra=torch.ones(1)))
    with pytest.warns(UserWarning, match="no place for extra"):
        torch_fp8.load(tmp_path, "cpu")
