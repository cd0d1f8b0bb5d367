"""`ScaledTensor`s and models with int8 and 4-bit weights."""

import copy
import io

import peft
import pytest
import torch
import torch.nn.functional as F
from models import TOKENS, assert_near, error_of, logits, tiny
from safetensors.torch import load, save
from test_fusion import compiled
from test_scaled_tensor import READS, uneven
from transformers import AutoModelForCausalLM

import torch_fp8
from torch_fp8 import ScaledTensor, linear_operator
from torch_fp8.integrations.transformers import Fp8Config
from torch_fp8.tuning.steering import observe

SCALINGS = ["int8", "mxfp4", "nvfp4", "int4"]
each_scaling = pytest.mark.parametrize("scaling", SCALINGS)
E2M1_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
# Of a row of normal values, by norm. Rounding's own is about 0.008 for int8, and 0.11 for 4 bits.
ROUNDING = {"int8": 0.02, "mxfp4": 0.2, "nvfp4": 0.2, "int4": 0.2}
# Inputs, and the weights of int4, are rounded to bf16 or int8 before each of a few products.
KERNEL_ERROR = 0.03


def values_of(weight):
    """From the codes and the scales, with none of the class's own code."""
    if weight.scaling == "int8":
        values = weight.codes * weight.scale
    else:
        pairs = weight.codes.view(torch.uint8).long()
        codes = torch.stack([pairs % 16, pairs // 16], -1).flatten(-2)
        group = {"mxfp4": 32, "nvfp4": 16, "int4": 128}[weight.scaling]
        place = torch.arange(codes.shape[-1]) // group
        if weight.scaling == "int4":
            words = weight.scale[..., place]
            values = (codes - words % 16) * (words - words % 16).view(torch.float32)
        else:
            values = E2M1_VALUES[codes] * weight.scale.float()[..., place]
    values = values * weight.global_scale if weight.scaling == "nvfp4" else values
    return (values.mT if weight.transposed else values).contiguous()


def assert_same_parts(actual, expected):
    assert (actual.kind, actual.shape) == (expected.kind, expected.shape)
    for ours, theirs in zip(actual.parts, expected.parts, strict=True):
        assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))


@each_scaling
@pytest.mark.parametrize("weight_only", [False, True])
def test_every_spelling_of_a_product_has_the_bits_of_gemm(real_device, scaling, weight_only):
    wide, x, bias = (uneven(*s).to(real_device).bfloat16() for s in ((48, 272), (6, 272), (1, 48)))
    weight = ScaledTensor.from_float(wide, scaling, weight_only)
    turned = ScaledTensor.from_float(wide.t(), scaling, weight_only, transposed=True)
    assert (weight.dtype, weight.shape, turned.shape) == (torch.bfloat16, (48, 272), (272, 48))
    assert weight.weight_only == (weight_only or scaling != "int8")  # 272 has half an MX block.
    a, scale_a = (x, None) if weight.weight_only else torch_fp8.quantize(x, scaling="int8")
    b, scale_b, *outer = torch_fp8.quantize(wide, scaling=scaling)
    expected = torch_fp8.gemm(
        a, b.t(), scale_a, scale_b.t(), bias[0], global_scale_b=outer[0] if outer else None
    )
    for product in [
        lambda: F.linear(x, weight, bias[0]),
        lambda: F.linear(x[None], weight=weight, bias=bias[0])[0],
        lambda: torch.addmm(bias[0], x, turned),
    ]:
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert len(observe(product)) == 1
                assert torch.equal(product(), expected)


@each_scaling
def test_the_operator_agrees_with_its_reference_its_fake_and_its_gradient(scaling):
    weight = ScaledTensor.from_float(uneven(48, 272), scaling)
    x, bias = torch.randn(5, 272, requires_grad=True), torch.randn(48, requires_grad=True)
    arguments = (x, *weight.frozen[:4], bias, None, weight.global_scale)
    y, upstream = linear_operator.linear(*arguments), torch.randn(5, 48)
    assert_near(y, linear_operator._reference(*arguments), 1e-4)
    checks = ("test_autograd_registration", "test_faketensor")
    torch.library.opcheck(torch.ops.fp8.linear.default, arguments, test_utils=checks)
    for result in (y, F.linear(x, weight, bias), x @ weight.T + bias):
        gradients = torch.autograd.grad(result, (x, bias), upstream)
        torch.testing.assert_close(gradients, (upstream @ values_of(weight), upstream.sum(0)))


@each_scaling
@pytest.mark.parametrize("shape", [(208, 256), (3, 208, 256)], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_any_other_operation_sees_the_values(scaling, shape, transposed):
    weight = ScaledTensor.from_float(wide := uneven(*shape), scaling, transposed=transposed)
    values = values_of(weight)
    assert error_of(values, wide) < ROUNDING[scaling]
    for name, read in READS.items():
        if name != "along N" or not transposed:
            result = read(weight)
            result = result.dequantize() if isinstance(result, ScaledTensor) else result
            torch.testing.assert_close(result, read(values), msg=name)


@each_scaling
def test_every_cut_of_k_has_the_right_values(scaling):
    weight = ScaledTensor.from_float(uneven(4, 400), scaling)
    values = values_of(weight)
    for start in (0, 8, 16, 32, 128, 256, 384):
        for end in range(start + 8, 401, 8):
            assert torch.equal(weight[:, start:end].clone().cpu() + 0, values[:, start:end])


@each_scaling
def test_views_shards_and_joins_stay_quantised(scaling):
    sizes = torch.tensor([1, 30, 0.1])[:, None, None]
    weight = ScaledTensor.from_float(uneven(3, 80, 256) * sizes, scaling, weight_only=True)
    values, x = values_of(weight), torch.randn(4, 256)
    for cut in (
        lambda w: w[2, 33:],
        lambda w: w[1].chunk(2, 1)[1],
        lambda w: w[1].chunk(2, 1)[1].clone(),
        lambda w: torch.cat(w.unbind()),
        lambda w: torch.stack([w[2], w[0]])[torch.tensor([1, 0])][1],
    ):
        part = cut(weight)
        rows = x[:, : part.shape[1]]
        assert len(observe(lambda: F.linear(rows, part))) == 1  # noqa: B023
        assert_near(F.linear(rows, part), rows @ cut(values).T, 0.01)


@each_scaling
def test_an_update_quantises_again_and_leaves_other_rows(scaling):
    weight = ScaledTensor.from_float(torch.randn(2, 32, 272), scaling)
    before, view = values_of(weight), weight[1]
    weight[1, :16] *= -0.3
    assert_near(view.dequantize()[:16], -0.3 * before[1, :16], ROUNDING[scaling])
    assert torch.equal(values_of(weight)[0], before[0])
    assert torch.equal(values_of(weight)[1, 16:], before[1, 16:])
    weight[1, :16] = 100 * before[1, :16]
    assert_near(view.dequantize()[:16], 100 * before[1, :16], ROUNDING[scaling])
    assert_near(view.dequantize()[16:], before[1, 16:], ROUNDING[scaling])
    assert not weight.zero_().any()
    for size in (1e-6, 1e6, 1):
        weight.data.copy_(size * before)
        assert_near(view.dequantize(), size * before[1], ROUNDING[scaling])


def test_other_rows_keep_their_values_when_nvfp4s_global_scale_moves():
    weight = ScaledTensor.from_float(torch.randn(32, 64), "nvfp4")
    before, outer = values_of(weight), weight.global_scale.clone()
    for row in (50 * before[0], before[0]):
        weight[0] = row
        assert torch.equal(values_of(weight)[1:], before[1:])
        assert torch.equal(weight.global_scale, outer) == torch.equal(row, before[0])


@each_scaling
def test_an_update_in_slabs_has_the_same_bits(monkeypatch, scaling):
    whole, in_slabs = (ScaledTensor.from_float(torch.ones(10, 272), scaling) for _ in range(2))
    whole.copy_(new := 100 * uneven(10, 272))
    monkeypatch.setattr(torch_fp8.four_bit, "_SLAB", 1000)
    assert_same_parts(in_slabs.copy_(new), whole)
    assert_near(values_of(in_slabs), new, ROUNDING[scaling])


@each_scaling
def test_the_largest_fp16_weight_stays_finite(scaling):
    wide = torch.tensor([[65504.0], [-65504.0]]).half().repeat(1, 32)
    assert torch.equal(ScaledTensor.from_float(wide, scaling).dequantize(), wide)


@each_scaling
def test_small_factors_add_up(scaling):
    weight = ScaledTensor.from_float(torch.randn(32, 256), scaling)
    expected = values_of(weight) * 1.1**8
    for _ in range(8):
        weight *= 1.1
    assert 0.9 < (values_of(weight) * expected).sum() / expected.square().sum() < 1.1


@each_scaling
def test_writing_the_wide_weight_again_changes_nothing(scaling):
    weight = ScaledTensor.from_float(wide := torch.randn(64, 256), scaling)
    before = values_of(weight)
    assert torch.equal(values_of(weight.copy_(wide)), before)


@each_scaling
@pytest.mark.parametrize("size", [0.002, 0.05])
def test_a_change_below_the_step_is_kept_on_average(scaling, size):
    weight = ScaledTensor.from_float(torch.randn(512, 512), scaling)
    before, change = values_of(weight), size * torch.randn(512, 512)
    weight += change
    made = values_of(weight) - before
    # A group's largest codes cannot grow, and they are up to a quarter of NVFP4's.
    assert 0.75 < (made * change).sum() / change.square().sum() < 1.15
    assert made.square().mean() < size * 0.5 + size**2  # A step is about 0.5.


@each_scaling
def test_copies_and_files_keep_every_bit(scaling):
    weight = ScaledTensor.from_float(uneven(40, 272).bfloat16(), scaling)
    torch.save({"w": weight}, file := io.BytesIO())
    for same in [
        copy.deepcopy(weight),
        weight.half().bfloat16(),
        torch.empty_like(weight.to("meta"), device="cpu").copy_(weight),
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)["w"],
        torch_fp8.unflatten(load(save(torch_fp8.flatten({"w": weight}))))["w"],
    ]:
        assert same.dtype == torch.bfloat16 and same.data_ptr() != weight.data_ptr()
        assert_same_parts(same, weight)
    assert weight.stored_bytes < (1.02 if scaling == "int8" else 0.58) * weight.numel()


@each_scaling
def test_bad_input_is_named(scaling):
    weight, layer = ScaledTensor.from_float(torch.ones(4, 64), scaling), torch.nn.Linear(64, 4)
    flat, broken = torch_fp8.flatten({"w": weight}), torch.nn.Linear(64, 4)
    broken.weight.data[1, 2] = torch.inf
    quantized = torch_fp8.quantize_model(copy.deepcopy(layer), scaling)
    for call, cause in [
        (lambda: weight.copy_(weight.codes), "without their scale"),
        (lambda: F.linear(torch.ones(2, 32), weight), "2x32 and 64x4|is .2, 32."),
        (lambda: torch_fp8.unflatten(flat | {"w.scale": flat["w.scale"][:3]}), "does not fit"),
        (lambda: torch_fp8.convert(layer, scaling), "only FP8. Use torch_fp8.quantize_model"),
        (lambda: torch_fp8.quantize_model(broken, scaling), "weight holds NaN or infinity"),
        (lambda: quantized.load_state_dict(torch_fp8.convert(layer).state_dict()), "only for FP8"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=cause):
            call()


def test_a_converted_layer_takes_the_values_of_an_int8_weight():
    source = torch_fp8.quantize_model(torch.nn.Linear(64, 8), "int8")
    (layer := torch_fp8.nn.Linear(64, 8)).load_state_dict(source.state_dict())
    assert_near(layer.scaled_weight().dequantize(), values_of(source.weight), 0.05)


def test_a_weight_with_a_ragged_k_stays_wide_and_the_report_says_why(capsys):
    model = torch.nn.Sequential(torch.nn.Linear(512, 1000), torch.nn.Linear(1000, 1))
    torch_fp8.quantize_model(model.append(torch.nn.Linear(8, 2)), "int4")
    assert [isinstance(layer.weight, ScaledTensor) for layer in model] == [True, False, False]
    assert "4-bit weights need a multiple of 16 input features" in capsys.readouterr().err


def test_int8_takes_a_static_input_scale():
    model, x = torch_fp8.quantize_model(torch.nn.Linear(64, 8), "int8"), torch.randn(16, 64)
    scale = torch_fp8.calibrate(model, [x]).weight.input_scale
    assert scale == x.abs().max() / 127
    expected = F.linear((x / scale).round() * scale, values_of(model.weight), model.bias)
    torch.testing.assert_close(model(x), expected)


def small(family, **fields):
    """Every token goes to every expert, so no rounding can change the routing."""
    experts = {"num_local_experts": 2} if family in ("mixtral", "gpt_oss") else {}
    return tiny(family, **experts, **fields)


@each_scaling
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "gpt_oss"])
def test_a_model_runs_as_its_dequantised_self_and_reloads(tmp_path, scaling, family):
    small(family).save_pretrained(tmp_path / "wide")
    config = Fp8Config(scaling)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "wide", quantization_config=config)
    result = logits(model)
    wide = torch_fp8.dequantize_model(copy.deepcopy(model))
    assert_near(result, logits(wide), KERNEL_ERROR)
    in_place = AutoModelForCausalLM.from_pretrained(tmp_path / "wide")
    assert torch.equal(logits(torch_fp8.quantize_model(in_place, scaling)), result)
    model.save_pretrained(tmp_path / "own")
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "own")), result)
    assert torch.equal(logits(torch_fp8.load(tmp_path / "own", "cpu")), result)


@each_scaling
def test_experts_run_on_moe_and_pass_gradients(scaling):
    model = torch_fp8.quantize_model(small("gpt_oss"), scaling, weight_only=True)
    wide = torch_fp8.dequantize_model(copy.deepcopy(model))
    with torch.profiler.profile() as profile:
        logits(model)
    assert "fp8::moe" in {event.name for event in profile.events()}
    x, upstream = torch.randn(1, 8, 256, requires_grad=True), torch.randn(1, 8, 256)
    ours, expected = (
        torch.autograd.grad(each.model.layers[0].mlp(x)[0], x, upstream)[0]
        for each in (model, wide)
    )
    assert_near(ours, expected, KERNEL_ERROR)


@each_scaling
def test_an_adapter_merges_and_unmerges(scaling):
    model = torch_fp8.quantize_model(small("llama"), scaling)
    base = logits(model)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    model(TOKENS, labels=TOKENS).loss.backward()
    for key, parameter in model.named_parameters():
        if "lora_B" in key:
            assert parameter.grad.any()
            torch.nn.init.normal_(parameter, std=0.1)
    adapted = logits(model)
    model.merge_adapter()
    assert error_of(logits(model), adapted) < 0.4 * error_of(base, adapted)
    model.unmerge_adapter()
    assert torch.equal(logits(model), adapted)


class Mlp(torch.nn.Module):
    """It has each pattern that the fusion pass looks for."""

    def __init__(self):
        super().__init__()
        self.norm = torch.nn.RMSNorm(64)
        self.gate, self.up, self.down = (torch.nn.Linear(64, 64) for _ in range(3))

    def forward(self, x):
        x = self.norm(x)
        return self.down(F.silu(self.gate(x)) * self.up(x))


def test_inductor_gives_eager_modes_results_and_gradients():
    layers = [torch_fp8.quantize_model(Mlp(), scaling) for scaling in SCALINGS]
    models, x = torch.nn.ModuleList(layers), torch.randn(8, 64, requires_grad=True)

    def run(x):
        return torch.stack([model(x) for model in models])

    traced, upstream = compiled(run), torch.randn(4, 8, 64)
    with torch.no_grad():
        assert_near(traced(x), run(x), 0.005)
    assert_near(*(torch.autograd.grad(each(x), x, upstream)[0] for each in (traced, run)), 0.005)
