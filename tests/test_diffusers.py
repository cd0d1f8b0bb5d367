"""diffusers' pipelines, adapters and offloading, on a quantised model."""

import copy

import diffusers
import diffusion_models
import peft
import pytest
import torch
from architectures import output
from models import FP8_ERROR, each_route, error_of
from safetensors.torch import save_file
from test_conv_layers import check_filters_reload

import torch_fp8
from torch_fp8 import ScaledTensor

FLUX = "FluxTransformer2DModel"
ABSENT = dict.fromkeys(["vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])


def pipeline_of(transformer):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.FluxPipeline(scheduler, transformer=transformer, **ABSENT)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def movement(pipeline):
    """How far two steps move the noise."""
    torch.manual_seed(1)
    noise = torch.randn(1, 16, 4)
    prompt = {"prompt_embeds": torch.randn(1, 6, 32), "pooled_prompt_embeds": torch.randn(1, 32)}
    options = {"height": 64, "width": 64, "num_inference_steps": 2, "output_type": "latent"}
    return pipeline(**prompt, **options, latents=noise).images - noise


@each_route
def test_a_pipeline_runs_and_takes_a_lora(tmp_path, route):
    wide, _ = diffusion_models.build(FLUX)
    adapted = copy.deepcopy(wide)
    targets = ["to_q", "to_v", "proj_out", "x_embedder"]
    adapted.add_adapter(peft.LoraConfig(target_modules=targets, init_lora_weights=False))
    diffusers.FluxPipeline.save_lora_weights(tmp_path, peft.get_peft_model_state_dict(adapted))
    plain, expected = movement(pipeline_of(wide)), movement(pipeline_of(adapted))
    assert error_of(plain, expected) > 2 * FP8_ERROR

    pipeline = pipeline_of(route(wide))
    before = movement(pipeline)
    assert error_of(before, plain) < FP8_ERROR
    pipeline.load_lora_weights(tmp_path)
    assert error_of(movement(pipeline), expected) < FP8_ERROR
    pipeline.unload_lora_weights()
    assert torch.equal(movement(pipeline), before)
    pipeline.load_lora_weights(tmp_path)
    unfused = movement(pipeline)
    pipeline.fuse_lora()
    pipeline.unfuse_lora()
    assert torch.equal(movement(pipeline), unfused)
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    assert error_of(movement(pipeline), expected) < FP8_ERROR
    assert isinstance(pipeline.transformer.transformer_blocks[0].attn.to_q.weight, ScaledTensor)


def test_a_model_of_which_a_part_was_converted_reloads(tmp_path):
    model, inputs = diffusion_models.build(FLUX)
    torch_fp8.convert(model.transformer_blocks)
    model.save_pretrained(tmp_path)
    assert torch.equal(output(type(model).from_pretrained(tmp_path), inputs), output(model, inputs))


def test_fused_projections_are_right():
    model, inputs = diffusion_models.build(FLUX)
    expected = output(model, inputs)
    torch_fp8.quantize_model(model).fuse_qkv_projections()
    assert error_of(output(model, inputs), expected) < FP8_ERROR


@pytest.mark.parametrize("options", [{"max_shard_size": "9KB"}, {"safe_serialization": False}])
def test_shards_and_pickles_reload(tmp_path, options):
    model, inputs = diffusion_models.build(FLUX)
    torch_fp8.quantize_model(model, "block").save_pretrained(tmp_path, **options)
    again = type(model).from_pretrained(tmp_path, use_safetensors="max_shard_size" in options)
    assert torch.equal(output(again, inputs), output(model, inputs))


@each_route
def test_group_offloading(real_device, route):
    model, inputs = diffusion_models.build(FLUX)
    inputs = {name: each.to(real_device) for name, each in inputs.items()}
    expected = output(route(model.to(real_device)), inputs)
    model.enable_group_offload(real_device, offload_type="leaf_level")
    for _ in range(2):
        assert torch.equal(output(model, inputs), expected)


@each_route
def test_a_weight_that_is_offloaded_to_the_disk_is_refused_by_name(tmp_path, route):
    model, cpu = diffusion_models.build(FLUX)[0], torch.device("cpu")
    model.enable_group_offload(cpu, cpu, "leaf_level", offload_to_disk_path=str(tmp_path))
    with pytest.raises(ValueError, match=r"linear_1\.weight is offloaded to the disk"):
        route(model)


def test_layerwise_casting_is_refused_because_it_would_strip_the_scales():
    model = torch_fp8.quantize_model(diffusion_models.build(FLUX)[0])
    with pytest.raises(TypeError, match="already FP8"):
        model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)


def test_a_pipeline_and_a_single_file_are_quantised_while_they_load(tmp_path):
    model, inputs = diffusion_models.build(FLUX)
    pipeline_of(model).save_pretrained(tmp_path)
    expected = output(torch_fp8.quantize_model(model), inputs)
    config, folder = torch_fp8.integrations.diffusers.Fp8Config(), tmp_path / "transformer"
    by_part = diffusers.PipelineQuantizationConfig(quant_mapping={"transformer": config})
    pipeline = diffusers.FluxPipeline.from_pretrained(
        tmp_path, quantization_config=by_part, **ABSENT
    )
    assert torch.equal(output(pipeline.transformer, inputs), expected)

    file = str(folder / "diffusion_pytorch_model.safetensors")
    options = {"config": str(folder), "quantization_config": config}
    assert torch.equal(output(type(model).from_single_file(file, **options), inputs), expected)
    save_file({"x_embedder.weight_scale": torch.ones(1)}, file)
    with pytest.raises(ValueError, match="already quantised"):
        type(model).from_single_file(file, **options)


@pytest.mark.parametrize("scaling", ["int8", "mxfp4", "nvfp4", "int4"])
def test_narrow_weights_are_quantised_as_they_load_and_reload(tmp_path, scaling):
    wide, inputs = diffusion_models.build(FLUX)
    wide.save_pretrained(tmp_path / "wide")
    config = torch_fp8.integrations.diffusers.Fp8Config(scaling)
    model = type(wide).from_pretrained(tmp_path / "wide", quantization_config=config)
    expected = output(torch_fp8.quantize_model(wide, scaling), inputs)
    assert {x.scaling for x in model.parameters() if isinstance(x, ScaledTensor)} == {scaling}
    model.save_pretrained(tmp_path / "own")
    for each in (model, type(wide).from_pretrained(tmp_path / "own")):
        assert torch.equal(output(each, inputs), expected)


def test_save_pretrained_keeps_an_autoencoders_convolutions_quantised(tmp_path):
    wide = diffusers.AutoencoderKL(block_out_channels=(16,), norm_num_groups=4)
    check_filters_reload(tmp_path, wide, {"sample": torch.randn(1, 3, 8, 8)})
