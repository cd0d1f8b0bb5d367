"""Converted convolutions against torch's own, and through every way to save and load them."""

import copy
import io

import oracle
import peft
import pytest
import torch
import transformers
from architectures import output
from drawing import drawn
from models import FP8_ERROR, each_route, error_of, is_quantized
from safetensors.torch import load, save
from torch.nn import Conv1d, Conv2d, Conv3d, Sequential

import torch_fp8
from torch_fp8 import ScaledTensor, nn
from torch_fp8.nn.state import own_state
from torch_fp8.tuning.steering import observe

LAYERS = {
    "1-D": lambda: Conv1d(5, 8, 3, 2, 1),
    "1-D circular": lambda: Conv1d(5, 1, 4, padding="same", padding_mode="circular"),
    "1-D patches": lambda: Conv1d(1, 8, 2, 2, 1, bias=False),
    "1-D depthwise": lambda: Conv1d(8, 8, 4, padding=3, groups=8),
    "2-D depthwise": lambda: Conv2d(8, 8, (3, 2), 2, (2, 1), groups=8, padding_mode="reflect"),
    "2-D groups": lambda: Conv2d(128, 192, (1, 2), (1, 2), groups=2),
    "2-D": lambda: Conv2d(5, 8, (2, 3), padding="same", dilation=(3, 1)),
    "3-D": lambda: Conv3d(5, 8, (1, 3, 2), (1, 2, 1), (0, 1, 2), (1, 1, 2)),
    "3-D replicate": lambda: Conv3d(5, 8, 3, padding=(2, 1, 0), padding_mode="replicate"),
    "3-D patches": lambda: Conv3d(5, 8, (1, 2, 3), (1, 2, 3), (1, 0, 1)),
}
each_layer = pytest.mark.parametrize("name", LAYERS)
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def converted(model, *options, **keywords):
    return torch_fp8.convert(copy.deepcopy(model), *options, convolutions=True, **keywords)


def images_for(layer):
    shape = (2, layer.in_channels, *(7, 6, 8)[: len(layer.kernel_size)])
    return torch.randn(shape, device=layer.weight.device)


@each_layer
def test_a_layer_and_its_gradients_are_torchs_on_exact_values(real_device, name):
    wide = LAYERS[name]().to(real_device)
    # With a largest value of 7 in each filter, the weight is exact in FP8.
    wide.weight.data.random_(-3, 4).flatten(1)[:, 0] = 7
    layer = converted(wide, weight_only=True)
    assert type(layer) is getattr(nn, type(wide).__name__)
    names = ["in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation"]
    for each in (*names, "groups", "padding_mode", "output_padding"):
        assert getattr(layer, each) == getattr(wide, each)

    x = images_for(wide).random_(-3, 4).requires_grad_()
    expected = wide.double()(x.double()).float()
    upstream = torch.empty_like(expected).random_(-3, 4)

    def gradients(y, module):
        wanted = [x] if module.bias is None else [x, module.bias]
        return [each.float() for each in torch.autograd.grad(y, wanted, upstream)]

    right = gradients(expected, wide)
    for form in (layer, torch_fp8.quantize_model(copy.deepcopy(layer))):
        torch.testing.assert_close(y := form(x), expected)
        torch.testing.assert_close(gradients(y, form), right, rtol=1e-3, atol=1e-3)
        torch.testing.assert_close(form(x[0]), expected[0])
        assert form(x[:0]).shape == expected[:0].shape
        if name != "2-D":
            assert y.is_contiguous() and torch.equal(form.weight.double(), wide.weight)
    pulled = torch.func.vjp(layer, x.detach())[1](upstream)[0]
    torch.testing.assert_close(pulled, right[0], rtol=1e-2, atol=1e-2)


@each_layer
@pytest.mark.parametrize("scaling", ["tensor", "row"])
def test_torchs_layer_with_the_same_filters_gives_the_same_bits(real_device, name, scaling):
    wide = LAYERS[name]().to(real_device)
    layer, x = converted(wide, scaling), images_for(wide)
    own = torch_fp8.quantize_model(copy.deepcopy(layer))
    assert type(own) is type(wide) and isinstance(own.weight, ScaledTensor)
    y = layer(x)
    assert 0 < error_of(y, wide(x)) < FP8_ERROR / 2
    with torch.inference_mode():
        oracle.assert_same_bits(own(x), y)
    oracle.assert_same_bits(own.double().cpu().to(real_device, torch.float32)(x), y)
    with torch.autocast(real_device.type, torch.bfloat16):
        assert error_of(own(x).float(), layer(x).float()) < 2**-7
    if "depthwise" not in name:
        torch_fp8.calibrate(layer, [x / 2]), torch_fp8.calibrate(own, [x / 2])
        oracle.assert_same_bits(own(x), layer(x))
    restored = torch_fp8.dequantize_model(layer)
    assert restored.weight.is_contiguous() and torch.equal(restored.weight, own.weight)


@pytest.mark.parametrize("name", ["1-D", "2-D groups", "3-D"])
def test_either_form_runs_on_conv_and_compiles(real_device, name):
    layer = converted(LAYERS[name]().to(real_device))
    x = images_for(layer).movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_()
    for form in (layer, torch_fp8.quantize_model(copy.deepcopy(layer))):
        assert [each.problem.taps > 0 for each in observe(lambda f=form: f(x))] == [True]
        torch.compiler.reset()
        y = torch.compile(form, fullgraph=True, backend="aot_eager")(x)
        oracle.assert_same_bits(y, form(x))
        assert (y if name == "1-D" else y.movedim(1, -1)).is_contiguous()


def test_what_would_be_slow_or_behave_otherwise_stays_wide(capsys):
    class Testing(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.steps = torch.nn.ModuleList([Conv1d(8, 8, 1)])

        def forward(self, x):
            return [step(x.mT if isinstance(step, Conv1d) else x) for step in self.steps]

    hooked = Conv1d(8, 8, 3)
    hooked.register_forward_hook(lambda *_: None)
    narrow = [Conv2d(64, 64, 3, groups=2), Conv1d(6, 6, 3, groups=6)]
    left = [*narrow, hooked, Conv1d(8, 8, 3).double(), Testing()]
    assert not any(map(is_quantized, converted(Sequential(*left)).parameters()))
    assert "0.weight (72.0 KiB): a convolution with narrow groups" in capsys.readouterr().err

    layers = Sequential(
        Conv2d(8, 8, 3), Conv3d(8, 8, 3), Conv3d(8, 8, 2, 2), Conv1d(8, 8, 1, groups=8)
    )
    for options, expected in [({"scaling": "block"}, [0, 2]), ({"training": True}, [0])]:
        model = converted(layers, **options)
        assert [i for i, each in enumerate(model) if isinstance(each, nn.conv.Conv)] == expected
    with pytest.raises(ValueError, match="8 groups, which need tensor or row scaling"):
        nn.Conv1d(layers[3], "mx")
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Conv1d, not Conv2d"):
        nn.Conv1d(layers[0])


@pytest.mark.parametrize(
    ("options", "changes"),
    [
        ({"padding": 1}, {"padding": (2, 2), "dilation": (2, 2)}),
        ({}, {"padding": 1, "stride": 2, "dilation": [2]}),
        ({"padding": "same"}, {"dilation": (2, 3)}),
        ({"padding": 1}, {"padding": "valid"}),
        ({"padding": 1}, {"padding_mode": "circular", "padding": (2, 2)}),
        ({"padding": 1}, {"weight": torch.nn.Parameter(torch.empty(8, 8, 1, 9))}),
    ],
)
def test_options_that_were_set_after_construction_count(options, changes):
    wide, x = Conv2d(8, 8, 3, **options), torch.randint(-3, 4, (2, 8, 9, 9)).float()
    for name, value in changes.items():
        setattr(wide, name, value)
    wide.weight.data.random_(-1, 2).mul_(7)
    layer = converted(wide, weight_only=True)
    own = torch_fp8.quantize_model(copy.deepcopy(layer))
    for form in (layer, own, torch_fp8.dequantize_model(copy.deepcopy(layer))):
        torch.testing.assert_close(form(x), wide(x))


@pytest.mark.parametrize("method", ["forward", "_conv_forward"])
def test_a_layer_with_a_method_of_its_own_stays_wide(method):
    model = Sequential(Conv2d(8, 8, 3), Conv2d(8, 8, 3))
    usual = getattr(model[0], method)
    setattr(model[0], method, lambda x, *rest: usual(x.flip(-1), *rest))
    setattr(model[1], method, getattr(model[1], method))  # As removing accelerate's hook leaves it.
    torch_fp8.convert(model, convolutions=True)
    assert [type(layer) for layer in model] == [Conv2d, nn.Conv2d]


@each_layer
def test_each_form_takes_each_forms_state_dict(name):
    def forms():
        layer = converted(wide := Sequential(LAYERS[name]()))
        return wide, layer, torch_fp8.quantize_model(copy.deepcopy(layer))

    wide, layer, own = forms()
    x = images_for(wide[0])
    torch.save(own.state_dict(), file := io.BytesIO())
    states = [
        wide.state_dict(),
        load(save(layer.state_dict())),
        load(save(torch_fp8.flatten(own.state_dict()))),
        torch.load(io.BytesIO(file.getvalue()), weights_only=True),
    ]
    for state in states:
        for other in forms()[1:]:
            other.load_state_dict(state)
            oracle.assert_same_bits(other(x), layer(x))


def test_a_kernel_of_another_shape_is_refused():
    with pytest.raises(RuntimeError, match=r"weight is \[8, 4, 1, 3\], but the model needs"):
        converted(Conv2d(4, 8, (3, 1))).load_state_dict(Conv2d(4, 8, (1, 3)).state_dict())
    own = torch_fp8.quantize_model(converted(Conv1d(4, 8, 3)))
    with pytest.raises(RuntimeError, match=r"is \[8, 8\], but filters of \[8, 4, 3\] need"):
        own.load_state_dict(converted(Conv1d(4, 8, 2)).state_dict())


@each_layer
def test_a_bad_input_is_described_as_it_was_given(name):
    layer = converted(wide := LAYERS[name]())
    x = images_for(wide)
    for form in (layer, torch_fp8.quantize_model(copy.deepcopy(layer))):
        with pytest.raises(RuntimeError, match=f"convolution of {wide.in_channels} channels"):
            form(torch.cat([x, x], 1))
    with pytest.raises(RuntimeError, match=rf"the input is \[{x.numel()}\]"):
        layer(x.flatten())
    with pytest.raises(RuntimeError, match=r"the input is torch\.int64"):
        layer(x.long())


@pytest.mark.parametrize("stride", [1, 3])
def test_an_input_that_does_not_hold_the_window_is_refused(stride):
    with pytest.raises(RuntimeError, match="the window spans 3"):
        converted(Conv1d(4, 8, 3, stride))(torch.randn(2, 4, 2))


def test_filters_with_nan_are_refused_and_change_nothing():
    model = Sequential(torch.nn.Linear(4, 4), Conv1d(4, 8, 3), Conv1d(8, 8, 3))
    model[2].weight.data[0, 0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"2\.weight holds NaN"):
        torch_fp8.convert(model, convolutions=True)
    assert not any(map(is_quantized, model.parameters()))


@each_route
def test_lazy_layers_stay_wide_and_take_a_state_dict(route):
    wide = Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), Conv1d(2, 2, 1))
    model = Sequential(torch.nn.Linear(4, 4), torch.nn.LazyLinear(4), torch.nn.LazyConv1d(2, 1))
    route(model).load_state_dict(wide.state_dict())
    x = torch.randn(3, 2, 4)
    assert error_of(model(x), wide(x)) < FP8_ERROR
    assert [is_quantized(layer.weight) for layer in model] == [True, False, False]


@drawn
def test_any_layer_is_torchs_on_exact_values(draw):
    axes, groups = draw.choice([1, 2, 3]), draw.choice([1, 1, 2, 4])
    taps, stride, dilation, padding = (
        tuple(draw.random.randint(least, 3) for _ in range(axes)) for least in (1, 1, 1, 0)
    )
    if draw.chance(0.2):
        stride, padding = 1, draw.choice(["same", "valid"])
    channels = [groups * draw.choice([1, 1, 3, 16]) for _ in range(2)]
    mode = draw.choice(["zeros", "zeros", "reflect", "replicate", "circular"])
    options = (taps, stride, padding, dilation, groups, draw.chance(0.5), mode)
    wide = (Conv1d, Conv2d, Conv3d)[axes - 1](*channels, *options, draw.device)
    wide.weight.data.random_(-1, 2).mul_(7)  # Exact in FP8, whatever a scale covers.
    scaling = draw.choice(["tensor", "row", *["block", "mx"] * (groups == 1)])
    layer = nn.conv.KINDS[type(wide)](wide, scaling, weight_only=True)
    images, extents = draw.choice([(), (0,), (1,), (2,)]), [draw.choice([7, 8]) for _ in taps]
    x = draw.placed(torch.randint(-3, 4, (*images, channels[0], *extents)).float())
    expected = copy.deepcopy(wide).double()(x.double()).float()
    for form in (layer, torch_fp8.quantize_model(copy.deepcopy(layer), verbose=False)):
        torch.testing.assert_close(form(x), expected)


@pytest.mark.parametrize("training", [False, True])
def test_a_state_dict_opens_though_other_layers_are_converted(training):
    """Version 1 left a Conv1d wide, and converted layers whose weight the model reads."""

    def fresh():
        flat = torch.nn.Flatten(2)
        return Sequential(Conv2d(4, 8, 3), flat, Conv1d(8, 8, 3), torch.nn.Linear(14, 4))

    earlier, x = converted(fresh(), training=training, skip="2"), torch.randn(2, 4, 6, 6)
    model = converted(fresh(), skip=["0", "3"])
    model.load_state_dict(earlier.state_dict())
    assert is_quantized(model[2].linear.weight) and error_of(model(x), earlier(x)) < FP8_ERROR
    torch_fp8.dequantize_model(earlier)
    assert all(torch.equal(model[i].weight, earlier[i].weight) for i in (0, 3))


def whisper():
    sizes = {"d_model": 32, "num_mel_bins": 16, "max_source_positions": 8, "vocab_size": 32}
    for part in ("encoder", "decoder"):
        sizes |= {f"{part}_layers": 1, f"{part}_attention_heads": 2, f"{part}_ffn_dim": 32}
    config = transformers.WhisperConfig(**sizes, pad_token_id=0, bos_token_id=1, eos_token_id=1)
    inputs = {
        "input_features": torch.randn(2, 16, 16),
        "decoder_input_ids": torch.ones(2, 3).long(),
    }
    return transformers.WhisperModel(config), inputs


def resnet():
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1])
    return transformers.ResNetModel(config), {"pixel_values": torch.randn(2, 3, 32, 32)}


def filters_of(model):
    own = torch_fp8.quantize_model(copy.deepcopy(model))
    return [name for name, each in own.named_parameters() if getattr(each, "taps", None)]


def check_filters_reload(tmp_path, wide, inputs):
    model = converted(wide.eval())
    result, names = output(model, inputs), filters_of(model)
    count = sum(isinstance(each, Conv1d | Conv2d) for each in wide.modules())
    # The first parameter gives the model its dtype, and so stays wide.
    assert len(names) == count - 1 and error_of(result, output(wide, inputs)) < 2 * FP8_ERROR
    model.save_pretrained(tmp_path)
    reloaded = [type(wide).from_pretrained(tmp_path)]
    if isinstance(wide, transformers.PreTrainedModel):
        reloaded.append(torch_fp8.load(tmp_path, "cpu"))
        assert isinstance(reloaded[1].get_submodule(names[0].rpartition(".")[0]), nn.conv.Conv)
    for each in reloaded:
        assert filters_of(each) == names and torch.equal(output(each, inputs), result)


@pytest.mark.parametrize("make", [whisper, resnet])
def test_save_pretrained_keeps_convolutions_quantised(tmp_path, make):
    check_filters_reload(tmp_path, *make())


def assert_same_state(actual, expected):
    ours, theirs = (torch_fp8.flatten(own_state(each)) for each in (actual, expected))
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        assert tensor.dtype == theirs[name].dtype, name
        assert torch.equal(*(x.flatten().view(torch.uint8) for x in (tensor, theirs[name]))), name


@pytest.mark.filterwarnings("error:.*wide")
@pytest.mark.parametrize("make", [whisper, resnet])
@pytest.mark.parametrize(
    ("scaling", "mode", "dtype"),
    [
        ("row", "dynamic", torch.float32),
        ("tensor", "static", torch.bfloat16),
        ("row", "weight_only", torch.float16),
        ("mx", "dynamic", torch.bfloat16),
    ],
)
def test_save_and_load_keep_every_bit(real_device, tmp_path, make, scaling, mode, dtype):
    """ResNet has nothing else to quantise. In fp16, the smallest values do not show their codes."""
    wide, inputs = make()
    inputs = {
        key: x.to(real_device, dtype if x.is_floating_point() else None)
        for key, x in inputs.items()
    }
    model = converted(wide.to(real_device, dtype).eval(), scaling, mode == "weight_only")
    if mode == "static":
        torch_fp8.calibrate(model, [inputs])
    torch_fp8.save(model, tmp_path, "20KB")
    loaded = torch_fp8.load(tmp_path, real_device)
    assert_same_state(loaded, model)
    assert list(map(type, loaded.modules())) == list(map(type, model.modules()))
    assert torch.equal(output(loaded, inputs), output(model, inputs))


@pytest.mark.parametrize("make", [whisper, resnet])
def test_other_readers_get_the_values_of_saved_convolutions(tmp_path, make):
    model = converted(wide := make()[0])
    torch_fp8.save(model, tmp_path)
    theirs, found = type(wide).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(found.values())
    names, state = filters_of(model), own_state(model)
    assert names and all(torch.equal(theirs.get_parameter(k), state[k].dequantize()) for k in names)
    loaded = torch_fp8.load(tmp_path / "config.json", "cpu", dtype=torch.bfloat16)
    assert filters_of(loaded) == names


def test_convolutions_that_learn_are_saved_quantised(tmp_path):
    wide = resnet()[0]
    torch_fp8.save(converted(wide, training=True), tmp_path)
    loaded, expected = own_state(torch_fp8.load(tmp_path, "cpu")), own_state(converted(wide))
    names = filters_of(converted(wide))
    assert names and all(
        torch.equal(loaded[k].dequantize(), expected[k].dequantize()) for k in names
    )
    assert all(is_quantized(loaded[k]) for k in names)


def test_codes_from_an_earlier_save_never_replace_newer_weights(tmp_path):
    torch_fp8.save(converted(whisper()[0]), tmp_path)
    earlier = (file := tmp_path / "convolutions.torch_fp8").read_bytes()
    torch_fp8.save(newer := torch_fp8.convert(whisper()[0]), tmp_path)
    assert not file.exists()
    file.write_bytes(earlier)
    with pytest.warns(UserWarning, match=r"such as encoder\.conv2\.weight, so those stay wide"):
        assert_same_state(torch_fp8.load(tmp_path, "cpu"), newer)
    file.write_bytes(earlier[:-1])
    with pytest.raises(ValueError, match="damaged or incomplete"):
        torch_fp8.load(tmp_path, "cpu")


@pytest.mark.parametrize("use_dora", [False, True])
def test_an_adapter_on_a_convolution_merges_and_leaves_it_quantised(use_dora):
    wide, x = Sequential(Conv2d(16, 16, 3)), torch.randn(2, 16, 6, 6)
    config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False, use_dora=use_dora)
    model, reference = (peft.get_peft_model(each, config) for each in (converted(wide), wide))
    adapter = {key: value for key, value in reference.state_dict().items() if "lora" in key}
    model.load_state_dict(adapter, strict=False)
    before = model(x)
    assert error_of(before, reference(x)) < FP8_ERROR
    model.merge_adapter()
    model.unmerge_adapter()
    oracle.assert_same_bits(model(x), before)
    merged = model.merge_and_unload()
    assert merged[0].weight.taps == (3, 3) and error_of(merged(x), reference(x)) < FP8_ERROR
