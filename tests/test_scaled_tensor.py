"""A `ScaledTensor` behaves as the wide weight that it stands for."""

import copy
import io

import oracle
import pytest
import torch
import torch.nn.functional as F
from models import assert_near
from safetensors.torch import load, save

import torch_fp8
from torch_fp8 import ScaledTensor
from torch_fp8.tuning.steering import observe

SCALINGS = ["tensor", "row", "block", "mx"]


def values_of(weight):
    """From the codes and the scales, with none of the class's own code."""
    values = oracle.exact(weight.codes) * oracle.spread(weight.scale, weight.codes.shape)
    return (values.mT if weight.transposed else values).float().contiguous()


def uneven(*shape):
    """Its rows and blocks differ in size, so a scale in the wrong place shows."""
    return torch.randn(shape) * torch.rand(*shape[:-1], 1) * torch.linspace(0.1, 4, shape[-1])


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("weight_only", [False, True])
def test_every_spelling_of_a_product_is_one_kernel(real_device, scaling, weight_only):
    wide = torch.nn.Linear(256, 160, device=real_device)
    layer = torch_fp8.nn.Linear.from_float(wide, scaling, weight_only)
    weight = ScaledTensor.from_float(wide.weight, scaling, weight_only)
    turned = ScaledTensor.from_float(wide.weight.t(), scaling, weight_only, transposed=True)
    assert (weight.dtype, weight.shape, turned.shape) == (torch.float32, (160, 256), (256, 160))
    x, bias = torch.randn(6, 256, device=real_device), wide.bias
    for product in [
        lambda: F.linear(x, weight, bias),
        lambda: F.linear(x[None], weight=weight, bias=bias)[0],
        lambda: torch.addmm(bias, x, turned),
        lambda: x @ weight.T + bias,
        lambda: (weight @ x.T).T + bias,
        lambda: torch.einsum("mk,nk->mn", x, weight) + bias,
    ]:
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert len(observe(product)) == 1
                torch.testing.assert_close(product(), layer(x))


READS = {
    "sum": lambda w: w.sum(-1),
    "norm": lambda w: torch.linalg.norm(w, dim=1),
    "arithmetic": lambda w: 2 * w + 1,
    "rows": lambda w: w[..., 100:200, :],
    "columns in a block": lambda w: w[..., 5:133],
    "whole blocks": lambda w: w[..., 128:, 128:].clone(),
    "every other row": lambda w: w[..., 1::2, :],
    "one element": lambda w: w[..., 130, 140],
    "first": lambda w: w[1].contiguous(),
    "heads": lambda w: w.view(-1, 4, 64).permute(1, 0, 2).reshape(4, -1),
    "transposed copy": lambda w: w.mT.contiguous(),
    "picked": lambda w: w[torch.tensor([2, 0, 2])],
    "expanded": lambda w: w[1].expand(2, *w.shape[1:]).clone(),
    "joined rows": lambda w: torch.cat([w[..., :70, :], w[..., 128:, :]], -2),
    "joined columns": lambda w: torch.cat([w, w], -1),
    "stacked": lambda w: torch.stack([w, w.clone()]),
    "chunks": lambda w: w.chunk(3, -2)[1].clone(),
    "empty": lambda w: w[:0].clone(),
    "double": lambda w: w.double(),
    "numpy": lambda w: torch.from_numpy(w.numpy()),
    "along N": lambda w: torch.ones(2, w.shape[-2]) @ w if not getattr(w, "transposed", 0) else w,
}


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("shape", [(200, 256), (3, 200, 256)], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_any_other_operation_sees_the_values(scaling, shape, transposed):
    weight = ScaledTensor.from_float(uneven(*shape), scaling, transposed=transposed)
    values = values_of(weight)
    for name, read in READS.items():
        if name != "along N" or not transposed:
            result, expected = read(weight), read(values)
            result = result.dequantize() if isinstance(result, ScaledTensor) else result
            if (name, scaling) == ("along N", "row"):  # Our sum is closer to this than torch's is.
                expected = values.double().sum(-2, keepdim=True).float().expand_as(expected)
            torch.testing.assert_close(result, expected, msg=name)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_views_and_shards_stay_quantised(scaling):
    weight = ScaledTensor.from_float(uneven(3, 256, 256), scaling, weight_only=True)
    x = torch.randn(4, 256).bfloat16().float()
    for part in (weight[1], weight[2, 64:], weight[0].chunk(2, 1)[1], torch.cat(weight.unbind())):
        rows = x[:, : part.shape[1]]
        assert len(observe(lambda: F.linear(rows, part))) == 1  # noqa: B023
        torch.testing.assert_close(
            F.linear(rows, part), rows @ part.dequantize().T, rtol=1e-4, atol=1e-3
        )


@pytest.mark.parametrize("scaling", SCALINGS)
def test_an_update_quantises_again_and_leaves_other_blocks(scaling):
    weight = ScaledTensor.from_float(uneven(2, 256, 256), scaling)
    before, view = values_of(weight), weight[1]
    weight[1, :128] *= 1000
    assert_near(view.dequantize()[:128], 1000 * before[1, :128], 0.07)
    oracle.assert_same_bits(values_of(weight)[0], before[0])
    if scaling != "tensor":
        oracle.assert_same_bits(values_of(weight)[1, 128:], before[1, 128:])
    weight.data.copy_(before)
    assert_near(view.dequantize(), before[1], 0.07)


def test_setting_data_leaves_the_earlier_data_alone():
    weight = torch.nn.Parameter(ScaledTensor.from_float(uneven(48, 64)), requires_grad=False)
    earlier, values = weight.data, values_of(weight)
    weight.data = -values
    torch.testing.assert_close(values_of(weight), -values)
    weight.data = earlier
    assert torch.equal(values_of(weight), values)


def test_a_change_below_fp8s_step_is_kept_on_average():
    weight = ScaledTensor.from_float(torch.randn(256, 256))
    before, change = values_of(weight), 0.005 * torch.randn(256, 256)
    weight += change
    kept = ((values_of(weight) - before) * change).sum() / change.square().sum()
    assert 0.9 < kept < 1.1


def test_gradients_reach_the_input_and_the_bias():
    weight = ScaledTensor.from_float(uneven(48, 64))
    x, bias = torch.randn(5, 64, requires_grad=True), torch.randn(48, requires_grad=True)
    upstream = torch.randn(5, 48)
    for y in (F.linear(x, weight, bias), x @ weight.T + bias):
        gradients = torch.autograd.grad(y, (x, bias), upstream)
        torch.testing.assert_close(gradients, (upstream @ values_of(weight), upstream.sum(0)))


@pytest.mark.parametrize("scaling", SCALINGS)
def test_copies_and_files_keep_every_bit(scaling):
    weight = ScaledTensor.from_float(uneven(200, 256).bfloat16(), scaling)
    torch.save({"w": weight}, file := io.BytesIO())
    for same in [
        copy.deepcopy(weight),
        weight.half().bfloat16(),
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)["w"],
        torch_fp8.unflatten(load(save(torch_fp8.flatten({"w": weight}))))["w"],
    ]:
        assert (same.dtype, same.scaling) == (torch.bfloat16, scaling)
        assert same.codes.data_ptr() != weight.codes.data_ptr()
        oracle.assert_same_bits(same.codes, weight.codes)
        oracle.assert_same_bits(same.scale, weight.scale)


def test_its_memory_can_be_shared():
    weight = ScaledTensor.from_float(torch.ones(4, 8))
    assert not weight.is_shared()
    assert weight.share_memory_().is_shared() and weight.scale.is_shared()


def test_bad_input_is_named():
    weight = ScaledTensor.from_float(torch.ones(4, 8))
    flat = torch_fp8.flatten({"w": weight})
    for call, cause in [
        (lambda: ScaledTensor.from_float(torch.ones(4, 8), "rows"), "scaling is 'rows'"),
        (lambda: ScaledTensor.from_float(torch.ones(8)), r"the weight is \[8\]"),
        (lambda: ScaledTensor.from_float(weight.codes), "the weight is torch.float8"),
        (lambda: weight.copy_(weight.codes), "without their scale"),
        (lambda: weight.t_(), "in place"),
        (lambda: F.linear(torch.ones(2, 7), weight), "2x7 and 8x4|is .2, 7."),
        (lambda: save({"w": weight}), "torch_fp8.flatten"),
        (lambda: torch_fp8.unflatten(flat | {"w.scale": torch.ones(3, 1)}), "does not fit"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=cause):
            call()


@pytest.mark.parametrize("transposed", [False, True])
def test_shapes_that_torch_refuses_are_not_broadcast(transposed):
    stack = ScaledTensor.from_float(torch.ones(3, 16, 16), transposed=transposed)
    x = torch.ones(3, 2, 16)
    for call, cause in [
        (lambda: torch.mm(x, stack[0]), "must be a matrix"),
        (lambda: torch.mm(stack[0], x.mT), "must be a matrix"),
        (lambda: torch.addmm(x[0, 0], x, stack[0]), "must be a matrix"),
        (lambda: torch.bmm(x[:1], stack), "Expected size"),
        (lambda: torch._grouped_mm(x[0], stack), "provide offsets"),
    ]:
        with pytest.raises(RuntimeError, match=cause):
            call()


def test_a_weight_is_read_and_used_after_a_graph_break():
    weight, x = ScaledTensor.from_float(uneven(16, 16)), torch.randn(2, 16)

    def twice(x):
        for _ in range(2):  # A break in a loop leaves the whole frame to Python.
            torch._dynamo.graph_break()
            x = F.linear(x, weight) + weight.shape[0] + weight.requires_grad
        return x

    assert torch.equal(torch.compile(twice, backend="aot_eager")(x), twice(x))


@pytest.mark.parametrize("scaling", ["row", "block", "int8", "int4"])
@pytest.mark.parametrize(
    "update",
    [lambda w: w.mul_(4), lambda w: w[3].zero_(), lambda w: w.copy_(w.clone())],
    ids=["whole", "view", "codes"],
)
def test_an_update_before_the_backward_pass_is_an_error(scaling, update):
    weight = ScaledTensor.from_float(torch.randn(32, 128), scaling)
    y = F.linear(torch.randn(2, 128, requires_grad=True), weight)
    update(weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
