"""Layers with MXFP4 weights get FP8 inputs only where that has an instruction, on gfx950."""

from functools import partial

import oracle
import pytest
import torch
import torch.nn.functional as F
from conftest import serve_cpu_tensors_with
from models import FP8_ERROR, TOKENS, error_of, logits, tiny
from oracle import BF16
from samples import integers
from transformers import AutoModelForCausalLM

import torch_fp8
from torch_fp8 import ScaledTensor
from torch_fp8.devices import target_of
from torch_fp8.integrations.transformers import Fp8Config
from torch_fp8.tuning.steering import observe

SIZES = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 16}


@pytest.fixture
def gfx950():
    serve_cpu_tensors_with("gfx950")


def on_the_fp4_instruction(call):
    own = {each.name for each in target_of("cpu").kernels if "mxfp4_b" in each.required}
    return [each.kernel in own for each in observe(call)]


@pytest.mark.parametrize("scaling", ["mxfp4", "nvfp4", "int4"])
@pytest.mark.parametrize(("k", "weight_only"), [(96, False), (96, True), (80, False)])
def test_which_inputs_are_quantised(device, scaling, k, weight_only):
    weight = ScaledTensor.from_float(integers((24, k), BF16, device), scaling, weight_only)
    gains = (target_of(device).name, scaling, k, weight_only) == ("gfx950", "mxfp4", 96, False)
    assert weight.input_scaling == ("mx" if gains else None)
    (call,) = observe(lambda: F.linear(integers((5, k), BF16, device), weight))
    assert call.problem.a == ("e4m3fn" if gains else "bf16")


@pytest.mark.simulated
@pytest.mark.parametrize("m", [1, 40, 4096])
def test_a_layer_reaches_the_instruction(gfx950, m):
    weight = ScaledTensor.from_float(torch.zeros(1024, 1024, dtype=BF16), "mxfp4")
    x = torch.zeros(m, 1024, dtype=BF16)
    assert on_the_fp4_instruction(lambda: F.linear(x, weight)) == [True]


@pytest.mark.simulated
def test_a_layer_and_its_gradient_are_exact_on_small_integers(gfx950):
    wide, x, upstream = (integers(each, BF16, "cpu", 3) for each in [(24, 96), (5, 96), (5, 24)])
    weight = ScaledTensor.from_float(wide, "mxfp4")
    assert torch.equal(weight.dequantize(), wide) and not weight.weight_only
    expected = oracle.product(x, wide.t())[0]
    oracle.assert_equal(F.linear(x, weight), expected)
    oracle.assert_equal(y := F.linear(x.requires_grad_(), weight), expected)
    oracle.assert_equal(torch.autograd.grad(y, x, upstream)[0], oracle.product(upstream, wide)[0])


@pytest.mark.simulated
@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt_oss"])
def test_a_model_reaches_it_and_can_be_saved(gfx950, tmp_path, family):
    """Every token goes to every expert, so no rounding can change the routing."""
    wide = tiny(family, BF16, **SIZES, **({} if family == "llama" else {"num_local_experts": 2}))
    wide.save_pretrained(tmp_path / "wide")
    model, with_wide_inputs = (
        AutoModelForCausalLM.from_pretrained(
            tmp_path / "wide", quantization_config=Fp8Config("mxfp4", weight_only, verbose=False)
        )
        for weight_only in (False, True)
    )
    for each, reaches in ((model, True), (with_wide_inputs, False)):
        assert set(on_the_fp4_instruction(partial(each, TOKENS))) == {reaches}
    result, expected = logits(model), logits(with_wide_inputs)
    assert 0 < error_of(result, expected) < FP8_ERROR
    assert torch.equal(logits(torch_fp8.quantize_model(wide, "mxfp4")), result)

    model.save_pretrained(tmp_path / "own")
    assert torch.equal(logits(torch_fp8.load(tmp_path / "own", "cpu")), result)
    if family == "gpt_oss":  # `save` cannot hold its experts.
        return
    torch_fp8.calibrate(model, [TOKENS])
    assert error_of(logits(model), expected) < FP8_ERROR
    with pytest.warns(UserWarning, match="are saved for 16-bit inputs"):
        torch_fp8.save(model, tmp_path / "saved")
    assert torch.equal(logits(torch_fp8.load(tmp_path / "saved", "cpu")), expected)
