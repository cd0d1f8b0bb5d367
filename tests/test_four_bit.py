"""Products with 4-bit weights, and quantising to them."""

import itertools
from functools import partial

import ml_dtypes
import numpy as np
import oracle
import pytest
import torch
from forcing import forced
from oracle import BF16, E2M1, E4M3, E4M3Z, E5M2, E8M0, FP16, FP32, INT4
from samples import FOUR_BIT, four_bit, integers, normal, poisoned, scale_for

import torch_fp8
from torch_fp8 import four_bit as codec
from torch_fp8 import gated_gemm, gemm, gemm_list, grouped_gemm, moe, quantize, reference
from torch_fp8.cli import bench, tune
from torch_fp8.tuning import database
from torch_fp8.tuning.steering import observe

SCALINGS = ["mxfp4", "nvfp4", "int4"]


def one_of_each_kernel(call):
    configs = {each.kernel: each for each in reversed(observe(call)[0].candidates)}
    return [forced(config)(call) for config in configs.values()]


@pytest.mark.parametrize("half", [FP16, BF16], ids=oracle.name)
@pytest.mark.parametrize("kind", FOUR_BIT)
def test_every_weight_is_rounded_once(device, kind, half):
    """An identity reads the weights back, through every kernel."""
    data, scale, weight = four_bit((24, 144), kind, half, device, pow2=False)
    picked = torch.randperm(144)[:16]
    a = torch.eye(144, dtype=half)[picked].to(device)
    call = partial(gemm, a, data.t(), None, scale.t())
    for each in one_of_each_kernel(call):
        oracle.assert_equal(each(), oracle.exact(weight).t()[picked])


@pytest.mark.parametrize("scale_type", [E8M0, E4M3], ids=oracle.name)
def test_every_e2m1_code_with_every_scale(real_device, scale_type):
    data = torch.arange(16, dtype=torch.uint8).view(8, 2) @ torch.tensor([1, 16], dtype=torch.uint8)
    data = data.repeat(256, 1).view(E2M1)
    scale = torch.arange(256, dtype=torch.uint8).view(scale_type)[:, None]
    weight = oracle.exact(oracle.unpacked(data, scale, 16, BF16))
    a = torch.eye(16, dtype=BF16, device=real_device)
    result = gemm(a, data.to(real_device).t(), None, scale.to(real_device).t()).t()
    is_finite = weight.isfinite().all(1)
    oracle.assert_equal(result[is_finite], weight[is_finite])
    assert not result[~is_finite].isfinite().any()


@pytest.mark.parametrize("shape", [(1, 40, 16), (5, 33, 400), (67, 131, 272)], ids=str)
@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4", "int4-zero-points"])
def test_an_epilogue_and_a_global_scale(device, kind, shape):
    m, n, k = shape
    data, scale, weight = four_bit((n, k), kind, BF16, device)
    a, bias = integers((m, k), BF16, device), integers((n,), FP32, device)
    scale_a, outer = scale_for((m, k), "row", device), scale_for((n, k), "row", device)
    out = poisoned((m, n), FP32, device)
    gemm(a, data.t(), scale_a, scale.t(), bias, None, "relu", out=out, global_scale_b=outer.t())
    expected = oracle.product(a, weight.t(), scale_a, outer.t())[0] + oracle.exact(bias)
    oracle.assert_equal(out, expected.relu())


@pytest.mark.parametrize(
    ("dtype", "cover"), [(E4M3, "row"), (E4M3Z, "1x128"), (E5M2, "mx")], ids=oracle.name
)
def test_fp8_inputs(device, dtype, cover):
    data, scale, weight = four_bit((72, 304), "nvfp4", BF16, device)
    a, scale_a = integers((19, 304), dtype, device), scale_for((19, 304), cover, device)
    expected = oracle.product(a, weight.t(), scale_a)[0]
    oracle.assert_equal(gemm(a, data.t(), scale_a, scale.t(), out_dtype=FP32), expected)
    result = gated_gemm(a, data.t(), scale_a, scale.t(), None, "relu", FP32)
    oracle.assert_equal(result, oracle.gated(expected, "relu"))


@pytest.mark.parametrize("kind", ["mxfp4", "int4-zero-points"])
def test_every_gated_kernel_with_groups(device, kind):
    ends = [3, 3, 21]
    data, scale, weight = four_bit((3, 2 * 36, 272), kind, FP16, device)
    a, outer = integers((24, 272), FP16, device, 1), scale_for((3, 1, 1), "tensor", device)
    offsets = torch.tensor(ends, device=device)
    both = torch.zeros(24, 72, dtype=torch.float64)
    for g, rows in enumerate(map(slice, [0, *ends], ends)):
        both[rows] = oracle.product(a[rows], weight[g].t(), None, outer[g])[0]
    arguments = {"scale_b": scale.mT, "out_dtype": FP32, "global_scale_b": outer}
    for each in one_of_each_kernel(partial(grouped_gemm, a, data.mT, offsets, **arguments)):
        oracle.assert_equal(each(), both)
    call = partial(gated_gemm, a, data.mT, activation="relu", offsets=offsets, **arguments)
    for each in one_of_each_kernel(call):
        oracle.assert_equal(each(), oracle.gated(both, "relu"))


def test_batches_strides_and_lists(device):
    data, scale, weight = four_bit((2, 20, 96), "int4-bf16-32", BF16, device)
    a = integers((3, 1, 5, 96), BF16, device)
    expected = oracle.product(a, weight.mT)[0]
    shifted = torch.empty(data.numel() + 1, dtype=INT4, device=device)[1:].view_as(data)
    for b, scale_b in [
        (data.mT, scale.mT),
        (data.mT.contiguous(), scale.mT.contiguous()),
        (shifted.copy_(data).mT, scale.mT),
    ]:
        oracle.assert_equal(gemm(a, b, None, scale_b, out_dtype=FP32), expected)
    results = gemm_list([a[0, 0]] * 2, list(data.mT), None, list(scale.mT), FP32)
    oracle.assert_equal(torch.stack(results), expected[0])


def test_one_scale_for_a_row_or_for_all(real_device):
    data, scale, _ = four_bit((8, 48), "int4", FP16, real_device)
    a = integers((3, 48), FP16, real_device)
    for each in (scale, scale[:1], scale[0, 0]):
        weight = oracle.unpacked(data, each.expand(8, 1), 48, FP16)
        result = gemm(a, data.t(), None, each.t(), out_dtype=FP32)
        oracle.assert_equal(result, oracle.product(a, weight.t())[0])


@pytest.mark.parametrize("shape", [(0, 8, 32), (4, 0, 32), (4, 8, 0)], ids=str)
def test_empty_sizes(device, shape):
    m, n, k = shape
    data, scale, _ = four_bit((n, k), "mxfp4", BF16, device)
    result = gemm(integers((m, k), BF16, device), data.t(), None, scale.t())
    oracle.assert_equal(result, torch.zeros(m, n))


@pytest.mark.parametrize("input_scaling", [None, "mx"])
@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4", "int4-zero-points"])
def test_moe_is_that_of_the_wide_weights(device, kind, input_scaling):
    """With gpt-oss's gate. Every scale is a power of two, so every sum is exact."""
    up, down = (four_bit(shape, kind, BF16, device) for shape in [(3, 2 * 32, 48), (3, 48, 32)])
    x, ids = integers((7, 48), BF16, device, 1), torch.randint(3, (7, 2), device=device)
    outer = torch.tensor([0.25, 0.125, 0.5], device=device).view(3, 1, 1)
    rest = (ids, integers((7, 2), FP32, device), "relu")
    options = {"limit": 7.0, "up_offset": 1.0, "interleaved": True, "out_dtype": FP32}
    options |= {"input_scaling": input_scaling}
    result = moe(
        *(x, up[0], down[0], *rest, up[1], down[1]),
        global_scale_up=outer,
        global_scale_down=outer,
        **options,
    )
    wide = (x, up[2].to(device), down[2].to(device), *rest, outer, outer)
    expected = reference.moe(*wide, **options)
    oracle.assert_equal(result, expected.cpu())


def test_hidden_rows_get_mx_scales_against_4_bits(real_device):
    up, down = (four_bit((2, rows, 256), "int4", BF16, real_device) for rows in (512, 256))
    x, ids = (
        integers((3, 256), BF16, real_device, 1),
        torch.tensor([[0], [1], [1]], device=real_device),
    )
    arguments = (
        x,
        up[0],
        down[0],
        ids,
        torch.ones(3, 1, device=real_device),
        "relu",
        up[1],
        down[1],
    )
    assert observe(partial(moe, *arguments))[-1].problem.scaling == "mx"
    result, expected = (each(*arguments, out_dtype=FP32) for each in (moe, reference.moe))
    assert (result - expected).norm() <= 0.01 * expected.norm()


@pytest.mark.parametrize("kind", FOUR_BIT)
def test_the_reference_and_random_data(real_device, kind):
    data, scale, weight = four_bit((50, 528), kind, BF16, real_device, pow2=False)
    a = normal((9, 528), BF16, real_device)
    expected, magnitudes = oracle.product(a, weight.t())
    for function in (gemm, reference.gemm):
        result = function(a, data.t(), None, scale.t(), out_dtype=FP32)
        oracle.assert_within(result, expected, oracle.sum_error(528, magnitudes, real_device))


def test_gradients_reach_the_input(real_device):
    data, scale, weight = four_bit((2, 16, 64), "nvfp4", BF16, real_device)
    outer = scale_for((2, 16, 64), "row", real_device)
    offsets = torch.tensor([2, 5], device=real_device)
    a = integers((5, 64), BF16, real_device).requires_grad_()
    grad = integers((5, 16), BF16, real_device)
    wide = oracle.exact(weight) * oracle.exact(outer)
    y = gemm(a, data[0].t(), None, scale[0].t(), global_scale_b=outer[0].t())
    oracle.assert_equal(torch.autograd.grad(y, a, grad)[0], oracle.exact(grad) @ wide[0])
    y = grouped_gemm(a, data.mT, offsets, None, scale.mT, global_scale_b=outer.mT)
    expected = torch.cat([oracle.exact(grad[:2]) @ wide[0], oracle.exact(grad[2:]) @ wide[1]])
    oracle.assert_equal(torch.autograd.grad(y, a, grad)[0], expected)


@pytest.mark.slow
def test_inductor_compiles_quantising_and_the_backward_pass():
    def layer(x, weight):
        data, scale, outer = quantize(weight, scaling="nvfp4")
        return gemm(x, data.t(), None, scale.t(), global_scale_b=outer)

    x, weight = integers((3, 32), BF16, "cpu").requires_grad_(), torch.randn(8, 32)
    compiled, eager = torch.compile(layer, fullgraph=True)(x, weight), layer(x, weight)
    oracle.assert_same_bits(compiled, eager)
    oracle.assert_same_bits(*(torch.autograd.grad(y, x, eager)[0] for y in (compiled, eager)))


@pytest.mark.parametrize(
    "types",
    ["int4", "e2m1 --input-dtype e4m3fn", "e2m1 --input-dtype e2m1", "int8 --out-dtype int32"],
)
def test_the_tuner_and_the_profiler_take_the_type(tuning_folder, types):
    arguments = ["4x64x256", "--dtype", *types.split(), "--device", "cpu"]
    assert tune.main([*arguments, "--trials", "2"]) == 0 and bench.main(arguments) == 0
    (entry,) = database.read(next(tuning_folder.glob("*.json")))
    assert entry.problem.b == types.split()[0]


def test_the_fake_knows_the_packed_size():
    data, scale, _ = four_bit((8, 64), "mxfp4", BF16, "cpu")
    arguments = [x.to("meta") for x in (torch.ones(3, 64, dtype=FP16), data.t(), scale.t())]
    result = gemm(*arguments[:2], None, arguments[2])
    assert (result.shape, result.dtype) == ((3, 8), FP16)


def test_errors_name_the_cause():
    data, scale, _ = four_bit((8, 128), "mxfp4", BF16, "cpu")
    a, b, scale_b = torch.ones(2, 128, dtype=BF16), data.t(), scale.t()
    fp8, offsets = torch.ones(128, 8).to(E4M3), torch.tensor([128])
    for call, message in [
        (lambda: gemm(a, b), "scale_b is None, but b is float4_e2m1fn_x2"),
        (lambda: gemm(a, b, None, scale_b.float()), "needs float8_e8m0fnu scales"),
        (lambda: gemm(a, b.view(INT4), None, scale_b), "view the bytes as float4_e2m1fn_x2"),
        (lambda: gemm(a, b, None, scale), r"pass scale.t\(\)"),
        (lambda: gemm(a, b, None, scale_b[:3]), "a larger power of two"),
        (lambda: gemm(a, b, None, scale_b[:2]), "scale for each 32 of K"),
        (lambda: gemm(a, data, None, scale_b), r"pass w.t\(\)"),
        (lambda: gemm(a[:, :64], b, None, scale_b), "two rows of 4 bits"),
        (lambda: gemm(a[:, :8], b[:4], None, scale_b[:1]), "multiple of 16"),
        (lambda: gemm(a.char(), b, None, scale_b), "may also have 4 bits"),
        (lambda: gemm(data, a.t(), scale), "may also have 4 bits"),
        (lambda: gemm(a, b, scale_for((2, 128), "mx", "cpu"), scale_b), "only an FP8 or MXFP4"),
        (lambda: gemm(a, fp8, global_scale_b=torch.ones(1)), "is for 4-bit data"),
        (lambda: grouped_gemm(a, b, offsets, None, scale_b), "no 4-bit data"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()
    with pytest.raises(ValueError, match="from 0 to 15"):
        torch_fp8.with_zero_points(torch.ones(2), torch.tensor([-1, 3]))
    with pytest.raises(ValueError, match="multiple of 16"):
        quantize(torch.ones(4, 24), scaling="int4")


def test_e2m1_rounding_is_that_of_ml_dtypes():
    every_bf16 = torch.arange(1 << 16, dtype=torch.int32).to(torch.int16).view(BF16).float()
    ties = torch.arange(-32, 33) / 4
    x = torch.cat([every_bf16, ties.nextafter(ties + 1), ties.nextafter(ties - 1)])
    x = x[~x.isnan()]
    expected = x.clamp(-6, 6).numpy().astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    assert torch.equal(codec.encode_e2m1(x), torch.from_numpy(expected))


@pytest.mark.parametrize("dtype", [FP32, BF16, FP16], ids=oracle.name)
@pytest.mark.parametrize("scaling", SCALINGS)
def test_quantize_is_within_half_a_step(real_device, scaling, dtype):
    x = (torch.randn(2, 5, 208) * torch.logspace(-2, 1, 5)[:, None]).to(real_device, dtype)
    data, scale, *outer = quantize(x, scaling=scaling)
    group = codec.GROUPS[scaling]
    assert (data.shape, scale.shape) == ((2, 5, 104), (2, 5, -(-208 // group)))
    assert [each.shape for each in outer] == [(2, 1, 1)] * (scaling == "nvfp4")
    values = oracle.exact(oracle.unpacked(data, scale, group, FP32))
    values = values * oracle.exact(outer[0]) if outer else values
    torch.testing.assert_close(codec.dequantize(data, scale, *outer).cpu(), values.float())
    # e2m1's widest step is a third of its range, which a scale of a power of two may double.
    share = {"mxfp4": 1 / 4, "nvfp4": 1 / 6 * 17 / 16, "int4": 1 / 15 * 17 / 16}[scaling]
    for wanted, got in zip(oracle.exact(x).split(group, -1), values.split(group, -1), strict=True):
        assert ((got - wanted).abs() <= share * wanted.abs().amax(-1, keepdim=True)).all()


@pytest.mark.parametrize("scaling", SCALINGS)
def test_zeros_stay_and_a_nan_spoils_only_its_group(scaling):
    for special in (torch.nan, torch.inf):
        x = torch.ones(3, 256)
        x[0], x[1, 0] = 0, special
        values, group = codec.dequantize(*quantize(x, scaling=scaling)), codec.GROUPS[scaling]
        assert values[1, :group].isnan().all() and values.isnan().sum() == group
        assert (values[0] == 0).all() and ((values[2] - 1).abs() < 1e-5).all()


@pytest.mark.parametrize(
    ("scaling", "slab"), [("nvfp4", 1500), *((each, 5000) for each in SCALINGS)]
)
def test_a_large_weight_is_worked_on_in_slabs(monkeypatch, scaling, slab):
    x = (torch.randn(5, 7, 272) * torch.rand(5, 7, 1) * 9 ** torch.randn(5, 1, 1)).to(BF16)
    whole = quantize(x, scaling=scaling)
    values = codec.dequantize(*whole)
    monkeypatch.setattr(codec, "_SLAB", slab)
    with torch.profiler.profile(profile_memory=True) as profile:
        parts = quantize(x, scaling=scaling)
    for part, expected in zip(parts, whole, strict=True):
        assert torch.equal(part.view(torch.uint8), expected.view(torch.uint8))
    assert max(each.self_cpu_memory_usage for each in profile.events()) < 4 * x.numel()
    oracle.assert_same_bits(codec.dequantize(*whole, dtype=BF16), values.to(BF16))


def test_zero_points_keep_16_bit_scales_exactly():
    for dtype, zero in itertools.product([FP16, BF16], range(16)):
        scale = torch.randn(64).to(dtype)
        words = torch_fp8.with_zero_points(scale, torch.full((64,), zero))
        back, zeros = codec.split_zero_points(words)
        assert torch.equal(back, scale.float()) and (zeros == zero).all()
