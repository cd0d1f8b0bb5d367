"""Checkpoints in each producer's layout, written here from plain tensors."""

import copy
import json

import oracle
import pytest
import torch
import transformers
from models import TOKENS, assert_near, logits, tiny
from oracle import E4M3, E4M3Z, E8M0
from processes import ROOT
from safetensors.torch import load_file, save_file

import torch_fp8
from torch_fp8 import devices, nn, reference
from torch_fp8.checkpoints import weights
from torch_fp8.nn.functional import Frozen

FLOAT8 = {"num_bits": 8, "type": "float"}


def tensors_config(weights, inputs):
    group = {"targets": ["Linear"], "weights": {**FLOAT8, **weights}}
    group["input_activations"] = inputs and {**FLOAT8, **inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


def quark_config(weights, inputs):
    sides = {"weight": weights, "input_tensors": inputs}
    config = {name: {"dtype": "fp8_e4m3", **side} for name, side in sides.items()}
    return {"quant_method": "quark", "global_quant_config": config}


BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
# The config, the weight's scaling, its scale's name and stored form, and how inputs are scaled.
FORMATS = {
    "compressed-tensors static": (
        tensors_config({"strategy": "tensor"}, {"strategy": "tensor", "dynamic": False}),
        *("tensor", "weight_scale", lambda s: s.bfloat16().reshape(1), "input_scale"),
    ),
    "compressed-tensors channel": (
        tensors_config({"strategy": "channel"}, {"strategy": "token", "dynamic": True}),
        *("row", "weight_scale", torch.Tensor.bfloat16, "row"),
    ),
    "DeepSeek": (BLOCKS, "128x128", "weight_scale_inv", torch.clone, "1x128"),
    "DeepSeek e8m0": (
        {**BLOCKS, "scale_fmt": "ue8m0"},
        *("128x128", "weight_scale_inv", lambda s: s.to(E8M0), "1x128"),
    ),
    "fp8 static": (
        {"quant_method": "fp8", "activation_scheme": "static"},
        *("tensor", "weight_scale_inv", torch.squeeze, "activation_scale"),
    ),
    "ModelOpt static": (
        {"quant_method": "modelopt", "quant_algo": "FP8"},
        *("tensor", "weight_scale", torch.squeeze, "input_scale"),
    ),
    "ModelOpt blocks": (
        {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"},
        *("128x128", "weight_scale", lambda s: s[:, None, :, None].contiguous(), None),
    ),
    "Quark": (
        quark_config({"qscheme": "per_channel"}, {"qscheme": "per_channel", "is_dynamic": True}),
        *("row", "weight_scale", torch.flatten, "row"),
    ),
}
STATIC_SCALE = 2.0**-6


def write(folder, model, name, shards=1):
    """Saves `model` in a format. Returns the wide model that has the same weights."""
    config, scaling, scale_name, stored, inputs = FORMATS[name]
    model.save_pretrained(folder)
    state, wide = load_file(folder / "model.safetensors"), {}
    for key, value in list(state.items()):
        wide[key] = value
        if value.dim() == 2 and "layers" in key and not key.endswith("gate.weight"):
            state[key], scale = reference.quantize(value, E4M3, scaling, pow2=True)
            wide[key] = reference.dequantize(state[key], scale)
            state[key.removesuffix("weight") + scale_name] = stored(scale)
            if str(inputs).endswith("_scale"):
                state[key.removesuffix("weight") + inputs] = torch.tensor(STATIC_SCALE)
    save_file(wide, folder / "model.safetensors")
    same = transformers.AutoModelForCausalLM.from_pretrained(folder)

    (folder / "model.safetensors").unlink()
    places = {key: f"part-{index % shards}.safetensors" for index, key in enumerate(state)}
    for file in set(places.values()):
        save_file({key: state[key] for key in state if places[key] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    set_config(folder, config)
    return same


def set_config(folder, config):
    fields = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**fields, "quantization_config": config}))


@pytest.mark.parametrize("name", FORMATS)
def test_each_format(real_device, tmp_path, name):
    same = write(tmp_path, tiny("llama", tie_word_embeddings=True), name, shards=3)
    model = torch_fp8.load(tmp_path, real_device)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_near(logits(model), logits(same), 0.1)

    layer, wide = (each.model.layers[0].mlp.down_proj for each in (model, same))
    oracle.assert_equal(
        reference.dequantize(layer.weight, layer.weight_scale), wide.weight.detach()
    )
    x, inputs = 4 * torch.randn(5, 384), FORMATS[name][-1]
    if inputs is None:
        seen = x.bfloat16()
    elif inputs.endswith("_scale"):
        seen = reference.cast(x, E4M3, torch.tensor(STATIC_SCALE)).float() * STATIC_SCALE
    else:
        seen = reference.dequantize(*reference.quantize(x, E4M3, inputs))
    expected, magnitudes = oracle.product(seen, wide.weight.t())
    oracle.assert_within(
        layer(x.to(real_device)), expected, oracle.sum_error(384, magnitudes, real_device)
    )
    assert model.generate(TOKENS.to(real_device), min_new_tokens=2, max_new_tokens=2).shape == (
        2,
        26,
    )


@pytest.mark.parametrize(
    ("family", "name", "fields"),
    [
        ("mixtral", "compressed-tensors static", {}),
        ("qwen2_moe", "DeepSeek", {}),
        ("qwen2_moe", "DeepSeek", {"moe_intermediate_size": 192}),
    ],
)
def test_experts_are_joined_and_split_again(real_device, tmp_path, family, name, fields):
    same = write(tmp_path, tiny(family, **fields), name)
    model = torch_fp8.load(tmp_path, real_device)
    experts, wide = (each.model.layers[0].mlp.experts for each in (model, same))
    for part in ("gate_up_proj", "down_proj"):
        weight, scale, *_ = experts.get_submodule(part).frozen
        oracle.assert_equal(reference.dequantize(weight, scale), getattr(wide, part).detach())
    torch_fp8.save(model, tmp_path / "again")
    written, original = (
        load_file(next(f.glob("*.safetensors"))) for f in (tmp_path / "again", tmp_path)
    )
    assert set(written) == {key.removesuffix("_inv") for key in original}
    assert torch.equal(logits(torch_fp8.load(tmp_path / "again", real_device)), logits(model))


@pytest.mark.parametrize("name", ["ModelOpt static", "DeepSeek"])
def test_ocp_weights_become_fnuz_where_that_is_native(tmp_path, monkeypatch, name):
    write(tmp_path, tiny("llama"), name)
    ocp = torch_fp8.load(tmp_path, "cpu")
    monkeypatch.setattr(devices, "native_dtype", lambda device: E4M3Z)
    fnuz = torch_fp8.load(tmp_path, "cpu")
    assert fnuz.model.layers[0].mlp.up_proj.weight.dtype == E4M3Z
    assert torch.equal(logits(fnuz), logits(ocp))
    monkeypatch.undo()
    torch_fp8.save(fnuz, tmp_path)
    again = torch_fp8.load(tmp_path, "cpu")
    assert again.model.layers[0].mlp.up_proj.weight.dtype == E4M3
    assert torch.equal(logits(again), logits(ocp))


def test_what_a_model_keeps_in_fp32_stays_so(tmp_path):
    model = torch_fp8.convert(tiny("glm4_moe", torch.bfloat16))
    model.model.layers[0].mlp.gate.e_score_correction_bias = bias = 7 + torch.rand(4) / 100
    torch_fp8.save(model, tmp_path)
    loaded = torch_fp8.load(tmp_path, "cpu")
    oracle.assert_same_bits(loaded.model.layers[0].mlp.gate.e_score_correction_bias, bias)
    assert loaded.dtype == torch.bfloat16


def test_every_code_keeps_its_value_in_the_other_encoding():
    codes = torch.arange(256, dtype=torch.uint8)[None]
    fnuz = weights.as_fnuz(Frozen(codes.view(E4M3), torch.ones(1, 1), None, None))
    oracle.assert_equal(reference.dequantize(*fnuz[:2]), oracle.exact(codes.view(E4M3)))
    ocp = weights.as_ocp(Frozen(codes.view(E4M3Z), torch.ones(1, 1), None, None))
    values = oracle.exact(codes.view(E4M3Z))
    assert (reference.dequantize(*ocp[:2]) - values).nan_to_num().abs().max() == 2.0**-10


def test_loading_makes_no_wide_weight(tmp_path):
    write(tmp_path, tiny("mixtral"), "DeepSeek")
    wide = []

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            result = operator(*arguments, **(keywords or {}))
            # An empty tensor is address space that is never touched.
            if (
                isinstance(result, torch.Tensor)
                and not result.is_meta
                and "empty" not in str(operator)
            ):
                is_wide = result.itemsize > 1 and not isinstance(result, torch_fp8.ScaledTensor)
                wide.append(result.numel() * is_wide)
            return result

    with Watch():
        torch_fp8.load(tmp_path, "cpu")
    assert max(wide) == 64 * 256  # The embedding.


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (None, "no quantization_config"),
        ({"quant_method": "hqq"}, "quant_method is hqq"),
        ({"quant_method": "gptq"}, "is FP8, but the config says int4"),
        ({"quant_method": "modelopt", "quant_algo": "INT4_AWQ"}, "INT4_AWQ"),
        ({**BLOCKS, "weight_block_size": [64, 64]}, r"blocks of \[64, 64\]"),
        (tensors_config({"num_bits": 4, "type": "int"}, None), "4-bit int weights"),
        (tensors_config({"strategy": "group", "group_size": 64}, None), "group of 64"),
        (quark_config({"dtype": "fp6_e2m3"}, {}), "fp6_e2m3 weights"),
        ({"quant_method": "quark"}, "global_quant_config"),
        (FORMATS["Quark"][0], r"down_proj is \[2, 3\], but row scaling"),
    ],
)
def test_a_scheme_that_is_not_supported_is_named(tmp_path, config, cause):
    write(tmp_path, tiny("llama"), "DeepSeek")
    set_config(tmp_path, config)
    with pytest.raises(ValueError, match=cause):
        torch_fp8.load(tmp_path, "cpu")


def test_a_config_that_promises_fp8_over_wide_weights(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    set_config(tmp_path, BLOCKS)
    with pytest.raises(ValueError, match="its files have none"):
        torch_fp8.load(tmp_path, "cpu")


def test_files_that_are_cut_short_or_lack_a_tensor(tmp_path):
    write(tmp_path, tiny("llama"), "DeepSeek")
    state = load_file(path := tmp_path / "part-0.safetensors")
    state = {key: value.clone() for key, value in state.items()}
    for missing in ("model.norm.weight", "model.layers.0.mlp.up_proj.weight_scale_inv"):
        save_file({key: value for key, value in state.items() if key != missing}, path)
        with pytest.raises(ValueError, match=missing.rpartition(".")[0]):
            torch_fp8.load(tmp_path, "cpu")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"part-0\.safetensors is damaged"):
        torch_fp8.load(tmp_path, "cpu")


def test_a_tensor_in_two_files_is_read_where_the_index_says_or_refused(tmp_path):
    write(tmp_path, tiny("llama"), "DeepSeek", shards=2)
    expected = logits(torch_fp8.load(tmp_path, "cpu"))
    first, second = (load_file(tmp_path / f"part-{i}.safetensors") for i in range(2))
    stale = {key: torch.zeros_like(value) for key, value in first.items()}
    save_file(stale | {k: v.clone() for k, v in second.items()}, tmp_path / "part-1.safetensors")
    assert torch.equal(logits(torch_fp8.load(tmp_path, "cpu")), expected)
    (tmp_path / "model.safetensors.index.json").unlink()
    with pytest.raises(ValueError, match=r"part-0\S* and part-1\S* in .* both hold"):
        torch_fp8.load(tmp_path, "cpu")


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("config.json", {"hidden_act": "SILU"}, "does not know 'SILU'"),
        ("config.json", {"quantization_config": "fp8"}, "has quantization_config 'fp8'"),
        ("generation_config.json", {"pad_token_id": "2"}, "generation_config.json is not a valid"),
        ("model.safetensors.index.json", {"weight_map": ["a"]}, "weight_map of .*index.json"),
        ("model.safetensors.index.json", {"weight_map": {"a": "../b"}}, "outside its folder"),
    ],
)
def test_a_mistyped_field_is_named(tmp_path, file, change, cause):
    write(tmp_path, tiny("llama"), "DeepSeek", shards=2)
    (tmp_path / file).write_text(json.dumps(json.loads((tmp_path / file).read_text()) | change))
    with pytest.raises(ValueError, match=cause):
        torch_fp8.load(tmp_path, "cpu")


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt2"])
@pytest.mark.parametrize("scaling", ["tensor", "row", "block", "mx"])
def test_what_is_saved_loads_the_same(real_device, tmp_path, family, scaling):
    model = torch_fp8.convert(tiny(family, torch.bfloat16).to(real_device), scaling)
    torch_fp8.save(model, tmp_path)
    torch_fp8.save(model, tmp_path, max_shard_size="100KB")
    assert not (tmp_path / "model.safetensors").exists()
    assert torch.equal(logits(torch_fp8.load(tmp_path, real_device)), logits(model))


@pytest.mark.slow
@pytest.mark.parametrize(
    "mode", ["tensor", "row", "block", "mx", "static", "weight_only", "training"]
)
def test_compressed_tensors_reads_what_is_saved(tmp_path, mode):
    options = (
        {mode: True}
        if mode in ("weight_only", "training")
        else {"scaling": mode.replace("static", "row")}
    )
    # compressed-tensors widens MX weights to bf16, whatever the model's type.
    dtype = torch.bfloat16 if mode == "mx" else torch.float32
    model = torch_fp8.convert(tiny("llama", dtype), **options, skip=["lm_head", "*.v_proj"])
    if mode == "static":
        torch_fp8.calibrate(model, [TOKENS])
    torch_fp8.save(model, tmp_path)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(report.values())
    assert_near(logits(theirs), logits(model), 0.1)  # Its first call also widens its weights.
    ours = torch_fp8.load(tmp_path, "cpu").model.layers[0].mlp.down_proj
    expected = reference.dequantize(ours.weight, ours.weight_scale)
    torch.testing.assert_close(theirs.model.layers[0].mlp.down_proj.weight.float(), expected)


def test_a_version_1_checkpoint_still_opens():
    folder = ROOT / "tests/data/version_1/checkpoint"
    expected = torch.tensor(json.loads((folder / "logits.json").read_text()))
    torch.testing.assert_close(
        logits(torch_fp8.load(folder, "cpu"))[0, -1], expected, rtol=0, atol=1e-4
    )


@pytest.mark.parametrize(
    "names", [("weight_scale", "input_scale"), ("scale_weight", "scale_input")]
)
@pytest.mark.parametrize("where", ["meta", "cpu"])
def test_a_comfyui_file_fills_a_plain_module(real_device, tmp_path, names, where):
    layers = (torch.nn.Linear(32, 48), torch.nn.LayerNorm(48), torch.nn.Linear(48, 16, bias=False))
    wide = torch.nn.Sequential(*layers)
    state = {key: value.clone() for key, value in wide.state_dict().items()}
    for layer in "02":
        state[f"{layer}.weight"], scale = reference.quantize(
            state[f"{layer}.weight"], E4M3, "tensor"
        )
        state[f"{layer}.{names[0]}"] = scale.squeeze()
    state[f"0.{names[1]}"], state["scaled_fp8"] = torch.tensor(0.25), torch.empty(0, dtype=E4M3)
    note = json.dumps({"format": "float8_e4m3fn", "full_precision_matrix_mult": True})
    state["2.comfy_quant"] = torch.tensor(list(note.encode()), dtype=torch.uint8)
    state = {f"model.diffusion_model.{key}": value for key, value in state.items()}
    save_file({**state, "vae.0.weight": torch.ones(1)}, path := tmp_path / "model.safetensors")

    module = torch_fp8.load_into(copy.deepcopy(wide).to(where), path, real_device)
    assert (
        isinstance(module[0], nn.Linear) and module[0].input_scale == 0.25 and module[2].weight_only
    )
    x = torch.randn(4, 32)
    assert_near(module(x.to(real_device)).cpu(), wide(x), 0.1)

    with pytest.raises(ValueError, match=r"lacks 3\.weight"):
        torch_fp8.load_into(copy.deepcopy(wide).append(torch.nn.Linear(1, 1)), path)
    described = {"layers": {"0": {"format": "nvfp4"}}}
    save_file(state, path, {"_quantization_metadata": json.dumps(described)})
    with pytest.raises(ValueError, match="nvfp4"):
        torch_fp8.load_into(wide, path)


def comfyui_state(wide):
    state = {key: value.clone() for key, value in wide.state_dict().items()}
    for key in [key for key in state if key.endswith("weight")]:
        state[key], state[f"{key}_scale"] = reference.quantize(state[key], E4M3, "tensor")
    return state


def test_load_into_does_not_take_integer_codes_for_values(tmp_path):
    save_file({"weight": torch.ones(4, 32).char()}, path := tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="weight holds integers"):
        torch_fp8.load_into(torch.nn.Linear(32, 4, bias=False), path)


def test_a_bare_linear_layer_gets_its_scale(tmp_path):
    wide, x = torch.nn.Linear(32, 48), torch.randn(4, 32)
    save_file(comfyui_state(wide), path := tmp_path / "model.safetensors")
    given = torch.nn.Linear(32, 48)
    for layer in (torch_fp8.load_into(given, path), given):
        assert_near(layer(x), wide(x), 0.1)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("1.weight_scale", None, r"1\.weight is FP8, but .* has no weight_scale"),
        ("1.weight", torch.ones(8, 48).bfloat16(), r"1\.weight_scale, .* is not FP8"),
        ("1.weight", torch.ones(8, 48).char(), r"1\.weight_scale, .* is not FP8"),
        ("1.bias", torch.ones(9), r"1\.bias is \[9\]"),
        ("1.bias", None, r"lacks 1\.bias"),
    ],
)
def test_a_failed_load_into_leaves_the_module_as_it_was(tmp_path, key, value, cause):
    module = torch.nn.Sequential(torch.nn.Linear(32, 48), torch.nn.Linear(48, 8))
    state = {k: v for k, v in (comfyui_state(module) | {key: value}).items() if v is not None}
    save_file(state, path := tmp_path / "model.safetensors")
    before = module(x := torch.randn(4, 32))
    with pytest.raises(ValueError, match=cause):
        torch_fp8.load_into(module, path)
    assert torch.equal(module(x), before) and type(module[0]) is torch.nn.Linear
