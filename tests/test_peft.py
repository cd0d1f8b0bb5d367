"""Adapters on a quantised model, against the same adapters on the wide one."""

import copy

import peft
import pytest
import torch
from models import FP8_ERROR, TOKENS, each_route, error_of, is_quantized, logits, tiny
from transformers import AutoModelForCausalLM

import torch_fp8

ON_EXPERTS = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}
ADAPTERS = {
    "LoRA": ("llama", {"target_modules": "all-linear"}),
    "DoRA": ("llama", {"target_modules": ["v_proj", "down_proj"], "use_dora": True}),
    "whole layers": (
        "llama",
        {"target_modules": ["v_proj", "o_proj"], "modules_to_save": ["up_proj"]},
    ),
    "Conv1D": ("gpt2", {"target_modules": ["c_proj"], "fan_in_fan_out": True}),
    "experts": ("mixtral", ON_EXPERTS),
    "experts by their old names": ("mixtral", {"target_modules": ["w1", "w2", "w3"]}),
    "transposed experts": ("gpt_oss", ON_EXPERTS),
}
each_adapter = pytest.mark.parametrize("name", ADAPTERS)


def wide_model(name):
    """Every token goes to every expert, so no rounding can change the routing."""
    family = ADAPTERS[name][0]
    return tiny(family, **({"num_local_experts": 2} if family in ("mixtral", "gpt_oss") else {}))


def adapted(model, name):
    return peft.get_peft_model(model, peft.LoraConfig(r=4, **copy.deepcopy(ADAPTERS[name][1])))


def with_strong_adapter(wide, name):
    model = adapted(copy.deepcopy(wide), name)
    for key, parameter in model.named_parameters():
        if "lora_B" in key:
            torch.nn.init.normal_(parameter, std=0.1)
    assert error_of(logits(wide), logits(model)) > 2 * FP8_ERROR
    return model


@each_route
@each_adapter
def test_an_adapter_trains_and_fits_the_wide_model(tmp_path, route, name):
    wide = wide_model(name)
    model = adapted(route(copy.deepcopy(wide)), name)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 3e-3)
    losses = []
    for _ in range(6):
        (loss := model(TOKENS, labels=TOKENS).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < 0.97 * losses[0]
    model.save_pretrained(tmp_path)
    on_wide = peft.PeftModel.from_pretrained(wide, tmp_path)
    assert error_of(logits(model), logits(on_wide)) < FP8_ERROR


@each_route
@each_adapter
@pytest.mark.parametrize("safe_merge", [False, True])
def test_an_adapter_loads_and_merges(tmp_path, route, name, safe_merge):
    wide = wide_model(name)
    (reference := with_strong_adapter(wide, name)).save_pretrained(tmp_path)
    expected, base = logits(reference), route(wide)
    count = sum(map(is_quantized, base.parameters()))
    model = peft.PeftModel.from_pretrained(base, tmp_path)
    assert error_of(logits(model), expected) < FP8_ERROR
    merged = model.merge_and_unload(safe_merge=safe_merge)
    assert sum(map(is_quantized, merged.parameters())) == count - (name == "whole layers")
    merged.save_pretrained(tmp_path / "merged")
    for each in (merged, AutoModelForCausalLM.from_pretrained(tmp_path / "merged")):
        assert error_of(logits(each), expected) < FP8_ERROR


@each_route
@pytest.mark.parametrize("name", ["LoRA", "DoRA", "Conv1D", "experts"])
def test_unmerging_gives_back_every_bit(tmp_path, route, name):
    wide = wide_model(name)
    with_strong_adapter(wide, name).save_pretrained(tmp_path)
    model = peft.PeftModel.from_pretrained(route(wide), tmp_path)
    before = logits(model)
    for safe_merge in (False, True):
        model.merge_adapter(safe_merge=safe_merge)
        assert 0 < error_of(logits(model), before) < FP8_ERROR
        model.unmerge_adapter()
        assert torch.equal(logits(model), before)


def test_unmerging_keeps_weights_that_were_loaded_since_the_merge():
    model, other = (with_strong_adapter(wide_model("LoRA"), "LoRA") for _ in range(2))
    expected = logits(other)
    for each in (torch_fp8.quantize_model(model), other):
        each.merge_adapter()
    model.load_state_dict(other.state_dict())
    model.unmerge_adapter()
    assert error_of(logits(model), expected) < FP8_ERROR


@each_route
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_on_a_quantised_head_fits_the_wide_model(tmp_path, route):
    wide, config = tiny("llama"), peft.LoraConfig(target_modules=["lm_head"])
    expected = logits(wide)
    peft.get_peft_model(route(copy.deepcopy(wide), skip=[]), config).save_pretrained(tmp_path)
    assert error_of(logits(peft.PeftModel.from_pretrained(wide, tmp_path)), expected) < FP8_ERROR


@pytest.mark.parametrize("route", ["quantize_model", "convert", "Fp8Config", "from_pretrained"])
@pytest.mark.parametrize("name", ["LoRA", "DoRA", "experts"])
def test_transformers_loads_an_adapter_and_save_merges_it(tmp_path, route, name):
    model = wide_model(name)
    (reference := with_strong_adapter(model, name)).save_pretrained(tmp_path / "adapter")
    if route in ("quantize_model", "convert"):
        getattr(torch_fp8, route)(model)
    elif route == "Fp8Config":
        model.save_pretrained(tmp_path)
        config = torch_fp8.integrations.transformers.Fp8Config()
        model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    else:
        torch_fp8.quantize_model(model).save_pretrained(tmp_path)
        model = AutoModelForCausalLM.from_pretrained(tmp_path)
    model.load_adapter(str(tmp_path / "adapter"))
    before = logits(model)
    torch_fp8.save(model, tmp_path / "saved")
    assert torch.equal(logits(model), before)
    for each in (model, torch_fp8.load(tmp_path / "saved", "cpu")):
        assert error_of(logits(each), logits(reference)) < FP8_ERROR


@each_route
def test_a_model_that_has_an_adapter_is_quantised_and_saved(tmp_path, route):
    model = with_strong_adapter(wide_model("LoRA"), "LoRA")
    expected = logits(model)
    route(model)
    assert not any(is_quantized(p) for key, p in model.named_parameters() if "lora" in key)
    torch_fp8.save(model, tmp_path)
    for each in (model, torch_fp8.load(tmp_path, "cpu")):
        assert error_of(logits(each), expected) < FP8_ERROR


@each_route
def test_pefts_preparation_of_a_quantised_model(route):
    wide = tiny("llama", torch.bfloat16)
    model = adapted(peft.prepare_model_for_kbit_training(route(copy.deepcopy(wide))), "DoRA")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.train()(TOKENS, labels=TOKENS).loss.backward()
    assert all(p.grad.any() for name, p in model.named_parameters() if "lora_B" in name)
    assert is_quantized(model.base_model.model.model.layers[0].mlp.up_proj.weight)
    assert error_of(logits(model), logits(wide)) < FP8_ERROR
