"""Every route into and out of FP8, on tiny models of many architectures.

`TORCH_FP8_TEST_ARCHITECTURES=all` takes every one that transformers has, in place of a sample.
"""

import copy
import os

import architectures
import diffusion_models
import pytest
import torch
from architectures import output
from models import FP8_ERROR, error_of, is_quantized
from oracle import E4M3

import torch_fp8

pytestmark = pytest.mark.slow

EVERY = os.getenv("TORCH_FP8_TEST_ARCHITECTURES") == "all"
TEXT = "bert gpt2 t5 falcon falcon_mamba jamba exaone qwen3_next cpmant"
EXPERTS = "aria_text deepseek_v3 gpt_oss granitemoe llama4_text param2moe"
VISION_AND_AUDIO = "clip dinov2 llava qwen3_vl_moe vit wav2vec2 whisper"
SAMPLE = f"{TEXT} {EXPERTS} {VISION_AND_AUDIO}".split()
DIFFUSERS_SAMPLE = ["FluxTransformer2DModel", "WanTransformer3DModel", "UNet2DConditionModel"]
# With random weights these amplify any rounding, so they are measured against plain torch's.
SENSITIVE = """
    cpmant efficientloftr embedding_gemma2 embedding_gemma2_text ergo fastspeech2_conformer
    flex_olmo gemma3n_text gemma4 gemma4_text gemma4_unified gemma4_unified_text kolibri1 lfm3
    lfm3_vl lightglue longcat_flash muse_glimmer muse_glimmer_text muse_spark muse_spark_text
    nemo_speechlm nemotron3_5_transcribe_audio sam2_hiera_det_model sam2_vision_model sam3_tracker
    swinv2 t5gemma2 xclip
"""


def rounded(x):
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
    return (x / scale).to(E4M3).to(x.dtype) * scale


def simulated(wide, model):
    """The wide model, with torch's own rounding wherever `model` has a quantised weight."""
    wide = copy.deepcopy(wide)
    for name, weight in model.named_parameters():
        if is_quantized(weight):
            own = wide.get_parameter(name)
            own.data = rounded(own.mT).mT.contiguous() if weight.transposed else rounded(own)
            layer = wide.get_submodule(name.rpartition(".")[0])
            layer.register_forward_pre_hook(lambda _, x: (*map(rounded, x[:1]), *x[1:]))
    return wide


def check_routes(wide, inputs, folder, config, is_sensitive=False):
    """`folder` has the wide model. Returns the quantised one, and a check of another's output."""
    kind, expected = type(wide), output(wide, inputs)
    model = torch_fp8.quantize_model(copy.deepcopy(wide))
    result, bound = output(model, inputs), FP8_ERROR
    if is_sensitive:
        bound = 1.5 * error_of(output(simulated(wide, model), inputs), expected)

    def check(other, route):
        assert (error := error_of(output(other, inputs), expected)) < bound, (route, error)

    assert (error := error_of(result, expected)) < bound, ("quantize_model", error)
    check(converted := torch_fp8.convert(copy.deepcopy(wide)), "convert")
    converted.save_pretrained(folder / "converted")
    check(kind.from_pretrained(folder / "converted"), "convert, then save_pretrained")
    model.save_pretrained(folder / "quantized")
    # Some models add in another order once transformers has marked them as quantised.
    for name, options in (("wide", {"quantization_config": config}), ("quantized", {})):
        same = kind.from_pretrained(folder / name, **options)
        assert error_of(output(same, inputs), result) < 1e-6, f"from_pretrained of {name}"
    return model, check


@pytest.mark.parametrize("model_type", sorted(architectures.CLASSES) if EVERY else SAMPLE)
def test_transformers(model_type, tmp_path):
    leave = pytest.skip if EVERY else pytest.fail
    try:
        wide, inputs = architectures.build(model_type, tmp_path / "wide")
    except LookupError as error:
        leave(f"no wide model runs: {error}")
    config = torch_fp8.integrations.transformers.Fp8Config()
    model, check = check_routes(wide, inputs, tmp_path, config, model_type in SENSITIVE.split())
    if not any(map(is_quantized, model.parameters())):
        leave("it has no linear layers")
    torch_fp8.save(model, tmp_path / "compressed")
    check(loaded := torch_fp8.load(tmp_path / "compressed", "cpu"), "save, then load")
    states = (torch_fp8.dequantize_model(each).state_dict() for each in (loaded, model))
    torch.testing.assert_close(*states, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", diffusion_models.MODELS if EVERY else DIFFUSERS_SAMPLE)
def test_diffusers(name, tmp_path):
    wide, inputs = diffusion_models.build(name)
    wide.save_pretrained(tmp_path / "wide")
    config = torch_fp8.integrations.diffusers.Fp8Config()
    model, _ = check_routes(wide, inputs, tmp_path, config)
    assert any(map(is_quantized, model.parameters())) and model.dtype == torch.float32
