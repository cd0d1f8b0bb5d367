"""Adapters on a quantised model, against the same adapters on the wide one."""

import copy
from functools import partial

import peft
import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module
from models import FP8_ERROR, TOKENS, assert_near, each_route, error_of, is_quantized, logits, tiny
from test_frozen_gradients import Calls
from transformers import AutoModelForCausalLM

import torch_fp8
from torch_fp8 import input_gradient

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


def experts_of(model):
    """With peft's wrappers around them."""
    return next(each for name, each in model.named_modules() if name.endswith(".experts"))


def step_of_experts(model, x, ids, upstream):
    """The result, and the gradients of the input and of the adapters."""
    experts = experts_of(model)
    adapters = [each for name, each in experts.named_parameters() if "lora_" in name]
    x = x.detach().requires_grad_()
    y = experts(x, ids, torch.full(ids.shape, 0.5, dtype=x.dtype, device=x.device))
    return [y, *torch.autograd.grad(y, [x, *adapters], upstream)]


@pytest.mark.parametrize("targets", [["gate_up_proj", "down_proj"], ["down_proj"]], ids=len)
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize(
    ("route", "scaling"),
    [("convert", "row"), *(("quantize_model", each) for each in ("block", "mx", "int8", "nvfp4"))],
)
def test_adapters_on_experts_leave_them_quantised(
    real_device, monkeypatch, route, scaling, family, targets
):
    """Two adapters are active, and no token goes to the third expert."""
    monkeypatch.setattr(input_gradient, "_SLAB_BYTES", 1)
    model = tiny(family, torch.bfloat16).to(real_device)
    getattr(torch_fp8, route)(model, scaling, weight_only=True, verbose=False)
    wide = torch_fp8.dequantize_model(copy.deepcopy(model)).float()
    wide.set_experts_implementation("eager")
    for each in (model, wide):
        for name, rank in (("first", 4), ("second", 3)):
            options = {"target_modules": [], "target_parameters": targets}
            peft.inject_adapter_in_model(peft.LoraConfig(r=rank, **options), each, name)
        for layer in each.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                layer.set_adapter(["first", "second"])
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            wide.get_parameter(name).data.copy_(parameter.data.normal_(std=0.05))

    x, upstream = torch.randn(2, 6, 256, dtype=torch.bfloat16, device=real_device)
    ids = torch.tensor([[0, 1], [3, 0], [1, 3]] * 2, device=real_device)
    with Calls() as calls:
        results = step_of_experts(model, x, ids, upstream)
    # The largest is a slab of one MX block, which is an eighth of the gate and up weights.
    assert calls.largest <= experts_of(model).get_base_layer().gate_up_proj.numel() / 8
    assert not calls.waits
    assert len(results) == 2 + 4 * len(targets)
    expected = step_of_experts(wide, x.float(), ids, upstream.float())
    for ours, theirs in zip(results, expected, strict=True):
        # About ten roundings to bf16 lie on the way to each, and each is within 2^-8.
        assert_near(ours.float().flatten(), theirs.flatten(), 10**0.5 * 2.0**-8)


def test_an_adapter_on_experts_counts_whatever_runs_them():
    model = with_strong_adapter(wide := wide_model("experts"), "experts")
    expected, without = logits(model), logits(wide)
    experts = experts_of(torch_fp8.quantize_model(model)).get_base_layer()
    with model.disable_adapter():
        assert error_of(logits(model), without) < FP8_ERROR
    for implementation in ("eager", "torch_fp8"):
        model.set_experts_implementation(implementation)
        assert error_of(logits(model), expected) < FP8_ERROR

    usual = experts.forward

    def in_chunks(_, *routing, **ignored):
        return torch.cat(
            [usual(*part) for part in zip(*(x.chunk(4) for x in routing), strict=True)]
        )

    add_hook_to_module(experts, AlignDevicesHook("cpu"))
    with Calls() as calls:
        assert error_of(logits(model), expected) < FP8_ERROR
    assert calls.largest < experts.down_proj.numel()
    remove_hook_from_module(experts)
    experts.forward = partial(in_chunks, experts)
    assert error_of(logits(model), expected) < FP8_ERROR
    add_hook_to_module(experts, AlignDevicesHook("cpu"))
    assert error_of(logits(model), expected) < FP8_ERROR
    del remove_hook_from_module(experts).forward
    experts.__class__ = type("Own", (type(experts),), {"forward": in_chunks})
    assert error_of(logits(model), expected) < FP8_ERROR


def test_calls_that_overlap_each_get_the_adapter_on_experts():
    """One starts and ends inside the other, as another thread's may."""
    model = with_strong_adapter(wide_model("experts"), "experts")
    expected, inner = logits(torch_fp8.quantize_model(model)), []

    def overlap(*_):
        hook.remove()
        inner.append(logits(model))

    hook = experts_of(model).get_base_layer().register_forward_pre_hook(overlap)
    assert torch.equal(logits(model), expected) and torch.equal(*inner, expected)


def test_an_adapter_on_experts_is_never_left_out_in_silence():
    model = torch_fp8.quantize_model(with_strong_adapter(wide_model("experts"), "experts"))

    def widen(layer, _):
        layer.down_proj = torch.nn.Parameter(layer.down_proj.dequantize())

    experts_of(model).get_base_layer().register_forward_pre_hook(widen)
    with pytest.raises(RuntimeError, match="adapter would be left out"):
        logits(model)


@pytest.mark.parametrize("way", ["compiled", "checkpointed", "autocast"])
def test_an_adapter_on_experts_gets_its_gradients_in_any_way_of_training(way):
    model = with_strong_adapter(wide_model("experts"), "experts").train()
    torch_fp8.quantize_model(model, weight_only=True)
    adapters = [each for each in model.parameters() if each.requires_grad]

    def gradients(model):
        with torch.autocast("cpu", enabled=way == "autocast"):
            loss = model(TOKENS, labels=TOKENS, use_cache=False).loss
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss, adapters)])

    expected = torch.autograd.grad(model(TOKENS, labels=TOKENS).loss, adapters)
    if way == "checkpointed":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if way == "compiled":
        model = torch.compile(model, backend="aot_eager", fullgraph=True)
    # Each way may round to bf16 at other places, of which there are fewer than a hundred.
    assert error_of(gradients(model), torch.cat([x.flatten() for x in expected])) < 10 * 2.0**-8


def test_an_adapter_beside_a_checkpoint_is_applied_once(tmp_path):
    base = torch_fp8.quantize_model(tiny("llama"))
    torch_fp8.save(base, tmp_path)
    without = logits(base)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(base, config)
    adapted.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"adapter_config\.json would be applied"):
        torch_fp8.save(adapted, tmp_path)
    expected = logits(adapted)
    assert (
        error_of(logits(torch_fp8.load(tmp_path, "cpu")), expected)
        < error_of(without, expected) / 100
    )
