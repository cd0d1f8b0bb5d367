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

import torch_fp8

pytestmark = pytest.mark.slow

EVERY = os.getenv("TORCH_FP8_TEST_ARCHITECTURES") == "all"
SAMPLE = ["llama"]
DIFFUSERS_SAMPLE = ["FluxTransformer2DModel", "WanTransformer3DModel", "UNet2DConditionModel"]


def check_routes(wide, inputs, folder, config):
    """`folder` has the wide model. Returns the quantised one and the converted one."""
    kind, expected = type(wide), output(wide, inputs)
    model = torch_fp8.quantize_model(copy.deepcopy(wide))
    result = output(model, inputs)
    assert error_of(result, expected) < FP8_ERROR, "quantize_model"

    converted = torch_fp8.convert(copy.deepcopy(wide))
    assert error_of(output(converted, inputs), expected) < FP8_ERROR, "convert"
    while_loading = kind.from_pretrained(folder / "wide", quantization_config=config)
    assert torch.equal(output(while_loading, inputs), result), "Fp8Config"
    for name, each in (("quantized", model), ("converted", converted)):
        each.save_pretrained(folder / name)
    reloaded = kind.from_pretrained(folder / "quantized")
    assert torch.equal(output(reloaded, inputs), result), "save_pretrained"
    reloaded = kind.from_pretrained(folder / "converted")
    assert error_of(output(reloaded, inputs), expected) < FP8_ERROR, "convert, save_pretrained"
    return model, converted


@pytest.mark.parametrize("model_type", sorted(architectures.CLASSES) if EVERY else SAMPLE)
def test_transformers(model_type, tmp_path):
    try:
        wide, inputs = architectures.build(model_type, tmp_path / "wide")
    except LookupError as error:
        (pytest.skip if EVERY else pytest.fail)(f"no wide model runs: {error}")
    config = torch_fp8.integrations.transformers.Fp8Config()
    model, converted = check_routes(wide, inputs, tmp_path, config)
    if not any(map(is_quantized, model.parameters())):
        (pytest.skip if EVERY else pytest.fail)("it has no linear layers")
    torch_fp8.save(model, tmp_path / "compressed")
    loaded = torch_fp8.load(tmp_path / "compressed", "cpu")
    assert error_of(output(loaded, inputs), output(converted, inputs)) < 1e-6, "load"


@pytest.mark.parametrize("name", diffusion_models.MODELS if EVERY else DIFFUSERS_SAMPLE)
def test_diffusers(name, tmp_path):
    wide, inputs = diffusion_models.build(name)
    wide.save_pretrained(tmp_path / "wide")
    config = torch_fp8.integrations.diffusers.Fp8Config()
    for model in check_routes(wide, inputs, tmp_path, config):
        assert any(map(is_quantized, model.parameters())) and model.dtype == torch.float32
