import copy

import oracle
import pytest
import torch
from oracle import BF16, E4M3Z, FP16, FP32
from torch import nn

import torch_fp8
from torch_fp8 import convert, native_dtype, reference
from torch_fp8.nn import Linear
from torch_fp8.recipes import LAYER_RECIPES


def relative_error(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


# e4m3 rounds each operand by at most 2^-4, and by about 2.7% on average.
QUANTISATION_ERROR = 0.06


@pytest.mark.parametrize("scaling", LAYER_RECIPES)
@pytest.mark.parametrize("weight_only", [False, True])
@pytest.mark.parametrize("dtype", [FP32, BF16, FP16], ids=oracle.name)
def test_a_layer_multiplies_what_it_quantised(real_device, scaling, weight_only, dtype):
    wide = nn.Linear(200, 136, device=real_device, dtype=dtype)
    layer = Linear.from_float(wide, scaling, weight_only)
    x = torch.randn(2, 3, 200, device=real_device, dtype=dtype)
    rows = x.flatten(0, 1)
    a, scale_a = reference.quantize(
        rows, native_dtype(real_device), {"block": "1x128"}.get(scaling, scaling)
    )
    if weight_only:
        a, scale_a = rows.bfloat16() if dtype == FP32 else rows, None
    expected, magnitudes = oracle.product(a, layer.weight.t(), scale_a, layer.weight_scale.t())
    y = layer(x)
    assert (y.shape, y.dtype) == ((2, 3, 136), dtype)
    oracle.assert_within(
        y.flatten(0, 1),
        expected + oracle.exact(wide.bias),
        oracle.sum_error(200, magnitudes, real_device),
    )
    assert relative_error(y, wide(x)) < QUANTISATION_ERROR


def test_any_leading_dimensions():
    layer = Linear(16, 4, bias=False)
    for shape in [(16,), (0, 16), (2, 1, 3, 16)]:
        assert layer(torch.ones(shape)).shape == (*shape[:-1], 4)
    with pytest.raises(RuntimeError, match=r"the input is \[2, 8\], but its last size must be 16"):
        layer(torch.ones(2, 8))


@pytest.mark.parametrize("scaling", LAYER_RECIPES)
def test_a_layer_survives_being_moved_copied_and_saved(real_device, scaling):
    layer, x = Linear(160, 8, bias=False, scaling=scaling), torch.randn(3, 160, device=real_device)
    expected = layer.to(real_device)(x)
    restored = Linear(160, 8, bias=False, scaling=scaling, device=real_device)
    restored.load_state_dict(layer.state_dict())
    for other in (
        restored,
        copy.deepcopy(layer).half(),
        copy.deepcopy(layer).to("cpu", BF16).to(real_device),
    ):
        assert torch.equal(other(x), expected)


def test_a_weight_of_another_type_keeps_its_meaning_when_loaded():
    wide, layer = nn.Linear(32, 8), Linear(32, 8)
    layer.load_state_dict(wide.state_dict())
    x = torch.randn(3, 32)
    assert torch.equal(layer(x), Linear.from_float(wide)(x))
    data, scale = torch_fp8.quantize(wide.weight.detach(), E4M3Z)
    layer.load_state_dict({"weight": data, "weight_scale": scale, "bias": wide.bias})
    oracle.assert_same_bits(layer.weight, data)


def test_autocast():
    with torch.autocast("cpu", BF16):
        assert Linear(16, 4)(torch.ones(2, 16)).dtype == BF16


@pytest.mark.parametrize(
    "options",
    [{}, {"weight_only": True}, {"training": True}, {"training": True, "scaling": "block"}],
    ids=str,
)
def test_gradients_follow_the_wide_layers(real_device, options):
    wide = nn.Linear(160, 144, device=real_device)
    layer = Linear.from_float(copy.deepcopy(wide), **options)
    inputs = [
        torch.randn(
            150, 160, device=real_device, generator=torch.Generator(real_device).manual_seed(1)
        ).requires_grad_()
        for _ in range(2)
    ]
    weights = torch.randn(150, 144, device=real_device)
    for module, x in zip((layer, wide), inputs, strict=True):
        (module(x) * weights).sum().backward()
    assert relative_error(inputs[0].grad, inputs[1].grad) < QUANTISATION_ERROR
    torch.testing.assert_close(layer.bias.grad, wide.bias.grad)
    if options.get("training"):
        assert relative_error(layer.weight.grad, wide.weight.grad) < QUANTISATION_ERROR


def test_compiled_layers_agree_with_eager(real_device):
    model = convert(nn.Sequential(nn.Linear(32, 48), nn.ReLU(), nn.Linear(48, 8)).to(real_device))
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.no_grad():
        for rows in (3, 20):
            x = torch.randn(rows, 32, device=real_device)
            assert torch.equal(compiled(x), model(x))


def converted_names(model):
    return {
        name
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, Linear)
    }


def small_model():
    block = nn.ModuleDict({"up": nn.Linear(8, 8), "down": nn.Linear(8, 8)})
    return nn.ModuleDict({"embed": nn.Embedding(8, 8), "block": block, "lm_head": nn.Linear(8, 8)})


@pytest.mark.parametrize(
    ("skip", "expected"),
    [
        (None, {"block.up", "block.down"}),
        ([], {"block.up", "block.down", "lm_head"}),
        ("*.up", {"block.down", "lm_head"}),
        (["block"], {"lm_head"}),
    ],
)
def test_skip(skip, expected):
    model = small_model()
    assert convert(model, skip=skip) is model
    assert converted_names(model) == expected


def test_a_pattern_that_matches_nothing_warns():
    with pytest.warns(UserWarning, match="'up' matches no module"):
        convert(small_model(), skip=["up"])


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("is_alone", [False, True])
def test_a_replaced_forward_is_kept(training, is_alone):
    layer, x = torch.nn.Linear(64, 32), torch.randn(3, 64)
    layer.forward = lambda x: 2 * torch.nn.Linear.forward(layer, x)
    expected = layer(x)
    model = torch_fp8.convert(layer if is_alone else torch.nn.Sequential(layer), training=training)
    assert (model(x) - expected).norm() < 0.1 * expected.norm()


def test_tied_weights_stay_tied():
    model = small_model()
    model.lm_head.weight, model.block.down.weight = model.embed.weight, model.block.up.weight
    model["again"] = model.block.up
    convert(model, skip=[])
    assert converted_names(model) == {"block.up", "block.down", "again"}
    assert model.lm_head.weight is model.embed.weight
    assert model.block.down.weight is model.block.up.weight and model.again is model.block.up


def test_bad_options_leave_the_model_unchanged():
    model = small_model()
    with pytest.raises(ValueError, match="scaling is '1x128', but it must be one of tensor, row"):
        convert(model, "1x128")
    model.block.up.double()
    with pytest.raises(TypeError, match=r"block\.up\.weight is torch\.float64"):
        convert(model)
    assert not converted_names(model)


def test_torchs_own_encoder():
    wide = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2).eval()
    model, x = convert(copy.deepcopy(wide)), torch.randn(2, 5, 32)
    with torch.no_grad():
        assert 0 < relative_error(model(x), wide(x)) < QUANTISATION_ERROR


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("scaling", ["row", "block"])
def test_hugging_face_models_generate(real_device, family, scaling):
    import transformers

    sizes = {
        "vocab_size": 300,
        "hidden_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    config = transformers.AutoConfig.for_model(
        family,
        **sizes,
        intermediate_size=688,
        tie_word_embeddings=True,
        bos_token_id=0,
        eos_token_id=0,
    )
    wide = transformers.AutoModelForCausalLM.from_config(config).to(real_device, BF16).eval()
    model = convert(copy.deepcopy(wide), scaling)
    assert len(converted_names(model)) == {"llama": 14, "gpt2": 8}[family]
    assert model.lm_head.weight is model.get_input_embeddings().weight

    prompt = torch.randint(1, 300, (2, 9), device=real_device)
    tokens = model.generate(prompt, min_new_tokens=6, max_new_tokens=6, do_sample=False)
    assert tokens.shape == (2, 15)
    with torch.no_grad():
        assert relative_error(model(tokens).logits, wide(tokens).logits) < 2 * QUANTISATION_ERROR
