"""Converted models: experts, convolutions, static scales, compilation and adapters."""

import copy
import io

import accelerate
import oracle
import pytest
import torch
from models import FP8_ERROR, TOKENS, assert_near, logits, tiny

import torch_fp8
from torch_fp8 import nn
from torch_fp8.tuning.steering import observe


def routed(device):
    scores, index = torch.rand(9, 4, device=device).topk(2)
    return torch.randn(9, 256, device=device, requires_grad=True), index, scores


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize(
    "options",
    [{"scaling": scaling} for scaling in ("tensor", "row", "block", "mx")]
    + [{"weight_only": True}],
    ids=str,
)
def test_experts_run_as_two_grouped_products(real_device, family, options):
    wide = tiny(family).to(real_device).model.layers[0].mlp.experts
    for name, parameter in wide.named_parameters():
        torch.nn.init.normal_(parameter, std=0.05 if "bias" in name else 0.03)
    experts, arguments = torch_fp8.convert(copy.deepcopy(wide), **options), routed(real_device)
    assert [each.problem.groups for each in observe(lambda: experts(*arguments))] == [4, 4]
    outputs = experts(*arguments), wide(*arguments)
    assert_near(*outputs, FP8_ERROR)
    upstream = torch.randn_like(outputs[0])
    assert_near(
        *(torch.autograd.grad(y, arguments[0], upstream)[0] for y in outputs), 1.5 * FP8_ERROR
    )


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe"])
def test_a_model_with_experts_survives_everything(real_device, family):
    model = torch_fp8.convert(tiny(family).to(real_device))
    mlp = model.model.layers[0].mlp
    assert isinstance(mlp.experts, nn.Experts)
    assert not isinstance(getattr(mlp, "shared_expert_gate", None), nn.Linear)
    assert not any(weight.dim() == 3 and weight.itemsize > 1 for weight in model.parameters())
    expected = logits(model)

    other = torch_fp8.convert(tiny(family).to(real_device))
    other.load_state_dict(model.state_dict())
    torch.save(model, file := io.BytesIO())
    unpickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for same in (other, copy.deepcopy(model).cpu().to(real_device), unpickled):
        assert torch.equal(logits(same), expected)
    with torch.autocast(real_device.type, torch.bfloat16):
        assert logits(model).isfinite().all()
    generated = model.half().generate(TOKENS.to(real_device), min_new_tokens=3, max_new_tokens=3)
    assert generated.shape == (2, 27)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 1},
        {"kernel_size": 7, "stride": 2, "padding": 3, "bias": False},
        {"kernel_size": (2, 3), "stride": (3, 1), "dilation": (2, 3), "padding": (1, 0)},
        {"kernel_size": 3, "padding": "same", "padding_mode": "reflect"},
    ],
    ids=str,
)
def test_convolutions(real_device, options):
    wide = torch.nn.Conv2d(5, 24, **options, device=real_device)
    x = torch.randint(-3, 4, (2, 5, 13, 11), device=real_device).float()
    # With a largest value of 7 in each row, the weight is exact in FP8.
    wide.weight.data.random_(-3, 4)[:, 0, 0, 0] = 7
    layer = torch_fp8.convert(wide, weight_only=True, convolutions=True)
    assert isinstance(layer, nn.Conv2d) and layer.weight.shape == wide.weight.shape
    expected = copy.deepcopy(wide).double()(x.double()).float()
    torch.testing.assert_close(layer(x), expected)
    torch.testing.assert_close(layer(x[0]), expected[0])


@pytest.mark.parametrize("scaling", ["tensor", "row"])
def test_a_convolution_writes_no_patches(real_device, scaling):
    wide = torch.nn.Conv2d(16, 8, 3, 2, 1, device=real_device)
    layer = torch_fp8.convert(copy.deepcopy(wide), scaling, convolutions=True)
    x = torch.randn(3, 16, 9, 8, device=real_device, requires_grad=True)
    assert [each.problem.taps for each in observe(lambda: layer(x))] == [9]
    y, upstream = layer(x), torch.randn(3, 8, 5, 4, device=real_device)
    images, scale = torch_fp8.quantize(x.detach().flatten(1), scaling=scaling)
    rounded = (images.double() * scale).view(x.shape).requires_grad_()
    wide.double().weight.data = layer.weight.double() * layer.linear.weight_scale[..., None, None]
    ours = y, *torch.autograd.grad(y, [x, layer.bias], upstream)
    expected = wide(rounded), *torch.autograd.grad(wide(rounded), [rounded, wide.bias], upstream)
    for found, right in zip(ours, expected, strict=True):
        assert_near(found.flatten(), right.flatten(), 1e-3)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        torch.jit.save(traced := torch.jit.trace(layer, x), io.BytesIO())
    offloaded = accelerate.cpu_offload(copy.deepcopy(layer), real_device)
    for same in (
        compiled(x),
        traced(x.detach()),
        offloaded(x),
        layer(x.contiguous(memory_format=torch.channels_last)),
    ):
        oracle.assert_same_bits(same, y)
    assert layer(x[:0]).shape == (0, 8, 5, 4)
    with torch.autocast(real_device.type, torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
    with pytest.raises(RuntimeError, match=r"the input is \[3, 15, 9, 8\]"):
        layer(x[:, 1:])


def test_a_convolution_scales_each_image_alone_or_as_calibrated(real_device):
    layer = torch_fp8.convert(torch.nn.Conv2d(4, 8, 3, device=real_device), convolutions=True)
    x = torch.randn(2, 4, 6, 6, device=real_device)
    others = torch.stack([x[0], x[1] * 1e6, x[1] * torch.nan])
    torch.testing.assert_close(layer(others)[0], layer(x[0]))
    dynamic = layer(x)
    torch_fp8.calibrate(layer, [x])
    assert_near(layer(x).flatten(1), dynamic.flatten(1), 0.05)
    oracle.assert_same_bits(*(layer(x.sign() * size) for size in (100, 1000)))


def test_calibration(real_device):
    def fresh():
        layers = (torch.nn.Linear(32, 48), torch.nn.ReLU(), torch.nn.Linear(48, 8))
        return torch_fp8.convert(torch.nn.Sequential(*layers).to(real_device), "tensor")

    model, batches = fresh(), [torch.randn(16, 32, device=real_device) * size for size in (1, 3)]
    dynamic = model(batches[1])
    torch_fp8.calibrate(model, [batches[0], (batches[1],)])
    largest = torch.finfo(model[0].weight.dtype).max
    torch.testing.assert_close(model[0].input_scale[0], batches[1].abs().max() / largest)
    assert_near(model(batches[1]), dynamic, 0.05)
    # Each row's result no longer depends on the rest of its batch, and larger inputs saturate.
    oracle.assert_same_bits(model(batches[0][:1]), model(batches[0])[:1])
    oracle.assert_same_bits(*(model(batches[0].sign() * size) for size in (100, 1000)))

    other = fresh()
    other.load_state_dict(model.state_dict())
    oracle.assert_same_bits(other.half().float()[0].input_scale, model[0].input_scale)
    for bad, cause in [([], "no batch"), ([batches[0] / 0], "the input of 0 had NaN or infinity")]:
        with pytest.raises(ValueError, match=cause):
            torch_fp8.calibrate(other, bad)
        oracle.assert_same_bits(other[0].input_scale, model[0].input_scale)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "scaling"), [("llama", "block"), ("mixtral", "row")])
def test_compile_and_export_agree_with_eager(real_device, family, scaling):
    model = torch_fp8.convert(tiny(family, use_cache=False).to(real_device), scaling)
    model.set_attn_implementation("eager")  # A GPU's fused attention guards on the length.
    if scaling == "row":
        torch_fp8.calibrate(model, [TOKENS.to(real_device)])
    tokens = TOKENS.to(real_device)
    length = {"input_ids": {1: torch.export.Dim("length", min=2, max=256)}}
    torch.compiler.reset()
    with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
        exported = torch.export.export(model, (tokens,), dynamic_shapes=length).module()
        compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
        for some in (tokens, tokens[:, :7].contiguous()):
            for traced in (exported, compiled):
                assert torch.equal(traced(some).logits, model(some).logits)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"training": True}], ids=str)
def test_inductor_compiles_the_backward_pass(real_device, options):
    layer = nn.Linear(64, 48, device=real_device, **options)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    x = torch.randn(24, 64, device=real_device, requires_grad=True)
    wanted = [x, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]
    results = [torch.autograd.grad(run(x).square().sum(), wanted) for run in (compiled, layer)]
    torch.testing.assert_close(*results)


def test_a_graph_of_experts_replays_with_new_routing(gpu):
    experts = torch_fp8.convert(tiny("mixtral").to(gpu)).model.layers[0].mlp.experts
    torch.compiler.reset()
    graphed = torch.compile(experts, mode="reduce-overhead", fullgraph=True)
    with torch.no_grad():
        for _ in range(4):
            arguments = [x.detach() for x in routed(gpu)]
            assert_near(graphed(*arguments), experts(*arguments), 0.02)


@pytest.mark.slow
def test_a_lora_adapter_trains_over_a_converted_model(real_device):
    import peft

    model = torch_fp8.convert(tiny("llama").to(real_device))
    frozen = model.model.layers[0].self_attn.q_proj.weight.clone()
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    optimizer = torch.optim.Adam([p for p in adapted.parameters() if p.requires_grad], 1e-2)
    tokens, losses = TOKENS.to(real_device), []
    for _ in range(15):
        (loss := adapted(tokens, labels=tokens).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < 0.9 * losses[0]
    oracle.assert_same_bits(model.model.layers[0].self_attn.q_proj.base_layer.weight, frozen)
