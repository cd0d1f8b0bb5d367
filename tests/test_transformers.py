"""transformers' own ways to load, save and train, on a quantised model."""

import copy
import weakref

import pytest
import torch
import transformers
from models import FP8_ERROR, TOKENS, assert_near, each_route, logits, tiny
from processes import output_of
from transformers import AutoModelForCausalLM

import torch_fp8
from torch_fp8 import ScaledTensor
from torch_fp8.integrations.transformers import Fp8Config
from torch_fp8.nn import quantization

ON_DISK = {"model.embed_tokens": "cpu", "model.layers.0": "cpu", "model.layers.1": "disk"}
ON_DISK |= {"model.norm": "cpu", "model.rotary_emb": "cpu", "lm_head": "cpu"}


def test_each_wide_weight_is_freed_before_the_next_is_read(tmp_path, monkeypatch, capsys):
    tiny("mixtral").save_pretrained(tmp_path)
    seen, held, quantized = [], [], quantization.quantized

    def watched(name, wide, *options):
        held.append(sum(each() is not None for each in seen))
        seen.append(weakref.ref(wide.untyped_storage()))
        return quantized(name, wide, *options)

    monkeypatch.setattr(quantization, "quantized", watched)
    config = Fp8Config("block", skip=["lm_head", "*.o_proj"])
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.bfloat16, quantization_config=config
    )
    assert held == [0] * 5 and "quantised 5 weights" in capsys.readouterr().err
    wide = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert torch.equal(
        logits(model), logits(torch_fp8.quantize_model(wide, "block", skip=config.skip))
    )
    assert not any(isinstance(each, ScaledTensor) for each in model.dequantize().parameters())


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_oss"])
@pytest.mark.parametrize("route", ["quantize_model", "convert", "load"])
def test_what_save_pretrained_writes_reloads(tmp_path, family, route):
    model = getattr(torch_fp8, route.replace("load", "convert"))(tiny(family), "mx")
    torch_fp8.calibrate(model, [TOKENS])
    if route == "load" and family != "gpt_oss":
        torch_fp8.save(model, tmp_path / "first")
        model = torch_fp8.load(tmp_path / "first", "cpu")
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    expected = logits(torch_fp8.quantize_model(copy.deepcopy(model)))
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), expected)
    if route != "quantize_model":
        assert torch.equal(logits(torch_fp8.load(tmp_path, "cpu")), logits(model))


@each_route
@pytest.mark.parametrize("part", ["model", "model.layers.0.mlp"])
def test_a_model_of_which_a_part_was_quantised_reloads(tmp_path, route, part):
    route((model := tiny("llama")).get_submodule(part))
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model))


@pytest.mark.slow
def test_the_package_may_be_imported_first(tmp_path):
    torch_fp8.quantize_model(tiny("llama")).save_pretrained(tmp_path)
    program = (
        "import sys, torch_fp8\n"
        "names = {'transformers', 'diffusers', 'peft', 'safetensors', 'rich'}\n"
        "print(names & set(sys.modules)); from transformers import AutoModel\n"
        "print(type(AutoModel.from_pretrained(sys.argv[1]).layers[0].mlp.up_proj.weight).__name__)"
    )
    assert output_of("-c", program, tmp_path).split() == ["set()", "ScaledTensor"]


def test_a_saved_model_opens_as_another_class_of_its_family(tmp_path):
    (model := torch_fp8.quantize_model(tiny("mixtral"))).save_pretrained(tmp_path)
    base = transformers.AutoModel.from_pretrained(tmp_path)
    assert torch.equal(base(TOKENS)[0], model.model(TOKENS)[0])


def test_a_reader_without_the_package_fails_instead_of_taking_codes(tmp_path, monkeypatch):
    torch_fp8.quantize_model(tiny("llama")).save_pretrained(tmp_path)
    monkeypatch.delitem(transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "torch_fp8")
    with pytest.raises(RuntimeError, match="mismatched"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_codes_are_not_quantised_as_if_they_were_values(tmp_path):
    torch_fp8.save(torch_fp8.convert(model := tiny("llama")), tmp_path)
    model.config.save_pretrained(tmp_path)  # ModelOpt's config may say nothing of FP8.
    with pytest.raises(ValueError, match="weight_scale, so it is already quantised"):
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=Fp8Config())


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_model_that_trains_in_fp8_is_saved_wide(tmp_path, family):
    wide = tiny(family)
    model = torch_fp8.convert(copy.deepcopy(wide), training=True)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(wide))
    # With no quantizer, transformers saves the state dict that Trainer has gathered from shards.
    assert family == "gpt2" or not hasattr(model, "hf_quantizer")


@each_route
def test_trainer_saves_and_resumes(tmp_path, route):
    def trained(steps, **options):
        torch.manual_seed(0)
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=steps, save_steps=2, use_cpu=True, lr_scheduler_type="constant"
        )
        arguments.learning_rate, arguments.disable_tqdm = 1e-2, True
        data = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}]
        trainer = transformers.Trainer(route(tiny("llama")), arguments, train_dataset=data)
        trainer.train(**options)
        return trainer.model.eval()

    expected = logits(trained(3))
    assert torch.equal(
        logits(AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-3")), expected
    )
    resumed = trained(3, resume_from_checkpoint=tmp_path / "checkpoint-2")
    assert torch.equal(logits(resumed), expected)


@pytest.mark.parametrize("writer", ["wide", "save", "save_pretrained"])
def test_a_device_map_may_put_layers_on_the_disk(tmp_path, writer):
    wide = tiny("llama", num_hidden_layers=2)
    options = {"device_map": ON_DISK, "offload_folder": tmp_path / "offloaded"}
    if writer == "wide":
        wide.save_pretrained(tmp_path)
        config = Fp8Config()
        model = AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=config, **options
        )
    else:
        quantized = torch_fp8.quantize_model(copy.deepcopy(wide))
        (torch_fp8.save if writer == "save" else type(wide).save_pretrained)(quantized, tmp_path)
        model = torch_fp8.load(tmp_path, **options)
    first, second = (layer.mlp.up_proj.weight for layer in model.model.layers)
    assert isinstance(first, ScaledTensor) and second.is_meta
    assert_near(logits(model), logits(wide), FP8_ERROR)
    model.save_pretrained(tmp_path / "again")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "again")
    assert torch.equal(logits(again), logits(model))


def test_an_earlier_transformers_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda _: "5.0.0")
    with pytest.raises(ImportError, match=r"found transformers==5\.0\.0"):
        torch_fp8.load(tmp_path)


def test_load_passes_transformers_arguments_on(tmp_path):
    model = torch_fp8.convert(tiny("llama"))
    torch_fp8.save(model, tmp_path / "inner")
    loaded = torch_fp8.load(
        tmp_path,
        subfolder="inner",
        device_map="cpu",
        dtype=torch.float16,
        attn_implementation="eager",
        use_cache=False,
        revision="main",
    )
    config = loaded.config
    assert (loaded.dtype, config._attn_implementation) == (torch.float16, "eager")
    assert not config.use_cache
    assert_near(logits(loaded), logits(model), FP8_ERROR)
    for options, cause in [
        ({"device": "cpu", "device_map": "cpu"}, "not both"),
        ({"dtype": "int8"}, "dtype is int8"),
        ({"attention": "eager"}, "attention"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            torch_fp8.load(tmp_path / "inner", **options)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("weights_only", True),
        ("weight_only", "false"),
        ("verbose", "no"),
        ("scaling", ["row"]),
        ("skip", 5),
        ("quant_method", "fp8"),
    ],
)
def test_a_configs_error_names_the_field(field, value):
    with pytest.raises(ValueError, match=field):
        Fp8Config.from_dict(Fp8Config().to_dict() | {field: value})


def test_a_field_that_is_set_later_is_checked_too():
    (config := Fp8Config()).update(skip="lm_head")
    assert config.skip == ["lm_head"]
    with pytest.raises(ValueError, match="weight_only is 'false'"):
        config.update(weight_only="false")
