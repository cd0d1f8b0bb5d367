"""Every route into and out of FP8, on tiny models of many architectures.

`TORCH_FP8_TEST_ARCHITECTURES=all` takes every one that transformers has, in place of a sample.
"""

import copy
import os

import architectures
import pytest
import torch
from architectures import output

import torch_fp8
from torch_fp8 import ScaledTensor

pytestmark = pytest.mark.slow

EVERY = os.getenv("TORCH_FP8_TEST_ARCHITECTURES") == "all"
SAMPLE = ["llama"]
FP8_ERROR = 0.12


def error_of(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def is_quantized(model):
    return any(isinstance(x, ScaledTensor) or x.itemsize == 1 for x in model.parameters())


def check_routes(wide, inputs, folder, config):
    """`folder` has the wide model. Returns the quantised one."""
    kind, expected = type(wide), output(wide, inputs)
    model = torch_fp8.quantize_model(copy.deepcopy(wide))
    result = output(model, inputs)
    assert error_of(result, expected) < FP8_ERROR, "quantize_model"

    converted = torch_fp8.convert(copy.deepcopy(wide))
    assert error_of(output(converted, inputs), expected) < FP8_ERROR, "convert"
    while_loading = kind.from_pretrained(folder / "wide", quantization_config=config)
    assert torch.equal(output(while_loading, inputs), result), "Fp8Config"
    model.save_pretrained(folder / "saved")
    assert torch.equal(output(kind.from_pretrained(folder / "saved"), inputs), result), "reloaded"
    return model, converted


@pytest.mark.parametrize("model_type", sorted(architectures.CLASSES) if EVERY else SAMPLE)
def test_transformers(model_type, tmp_path):
    try:
        wide, inputs = architectures.build(model_type, tmp_path / "wide")
    except LookupError as error:
        (pytest.skip if EVERY else pytest.fail)(f"no wide model runs: {error}")
    config = torch_fp8.integrations.transformers.Fp8Config()
    model, converted = check_routes(wide, inputs, tmp_path, config)
    if not is_quantized(model):
        (pytest.skip if EVERY else pytest.fail)("it has no linear layers")
    torch_fp8.save(model, tmp_path / "compressed")
    loaded = torch_fp8.load(tmp_path / "compressed", "cpu")
    assert error_of(output(loaded, inputs), output(converted, inputs)) < 1e-6, "load"
