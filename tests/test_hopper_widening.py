"""The Hopper kernels that widen b in registers: each copy of their loop, and each tile height."""

from functools import partial

import oracle
import pytest
import torch
from forcing import forced
from oracle import BF16, E4M3, E4M3Z, E5M2, E5M2Z, E8M0, FP16, FP32, INT8
from samples import integers, normal, scale_for, transposed
from test_hopper import own_configs

from torch_fp8 import gated_gemm, gemm
from torch_fp8.devices import target_of
from torch_fp8.tuning.operands import Operands
from torch_fp8.tuning.problem import Problem
from torch_fp8.tuning.steering import observe

BYTES = [E4M3, E5M2, E4M3Z, E5M2Z, INT8]


def mx_configs(call):
    configs = [c for c in observe(call)[0].candidates if "anymx" in c.kernel and c.split_k < 5]
    assert configs
    return configs


def flexible_configs(call, device):
    names = {kernel.name for kernel in target_of(device).kernels if "Flexible" in kernel.symbol}
    configs = [config for config in own_configs(call) if config.kernel in names]
    assert configs
    return configs


@pytest.mark.parametrize(
    "kind",
    [
        {"a": "bf16", "scaling": "block"},
        {"a": "bf16", "scaling": "mx", "out": "e4m3fn", "batch": 2},
        {"a": "bf16", "b": "int4", "gated": True, "out": "e4m3fn", "out_scaling": "1x128"},
        {"scaling": "mx", "gated": True},
        {"a": "fp16", "b": "e2m1"},
        {"a": "e4m3fnuz", "b": "e4m3fnuz"},
        {"scaling": "row"},
        {"scaling": "tensor", "out": "e4m3fn", "groups": 3},
    ],
    ids=str,
)
def test_every_height_of_a_tile(hopper, kind):
    """With a tile of b for each SM, the height is the least that holds M."""
    problem = Problem(1, 1, 384)._replace(**kind)
    for m in [*range(29, 257, 16), 333]:
        width = 256 if problem.gated else 128 if m > 176 else 192
        n = target_of(hopper).compute_units * width // problem.batch
        operands = Operands.exact(problem._replace(m=m, n=n), hopper)
        expected = operands.expected().float()
        for config in flexible_configs(operands.run, hopper):
            result = forced(config)(operands.run_poisoned)()
            assert torch.equal(result.float(), expected), (m, config)


def test_a_short_tile_takes_only_its_rows_of_an_addend(hopper):
    a, b = integers((500, 256), BF16, hopper), integers((264, 256), E4M3, hopper)
    addend = integers((500, 264), BF16, hopper)
    expected = oracle.product(a, b.t())[0] + oracle.exact(addend)

    def in_place():
        out = addend.clone()
        return gemm(a, b.t(), addend=out, out=out)

    for config in flexible_configs(in_place, hopper):
        oracle.assert_equal(forced(config)(in_place)(), expected)


@pytest.mark.parametrize("k", [384, 1168])
@pytest.mark.parametrize("cover_a", [None, "mx"])
@pytest.mark.parametrize("cover", ["1x128", "128x128", "Rx128"])
@pytest.mark.parametrize("dtype", [FP32, BF16, FP16, E8M0], ids=oracle.name)
def test_every_split_of_k_with_scales_of_every_type(hopper, dtype, cover, cover_a, k):
    """Packing converts some scales after the kernel has been chosen. These lie along N."""
    a = integers((2, 100, k), E4M3 if cover_a else BF16, hopper)
    b = integers((2, 256, k), E4M3, hopper)
    scale_b = scale_for(b.shape, cover, hopper, dtype).mT.contiguous()
    arguments = (a, b.mT, scale_for(a.shape, cover_a, hopper), scale_b)
    expected, _ = oracle.product(*arguments)
    call = partial(gemm, *arguments, out_dtype=FP32)
    for config in observe(call)[0].candidates:
        if config.multicast == "none":
            assert torch.equal(oracle.exact(forced(config)(call)()), expected), config


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("scaling", ["fine", "mx"])
def test_scales_that_end_within_a_vector(hopper, scaling, gated):
    """A tile's first buffers are copied in vectors, and its last in bytes."""
    problem = Problem(40, 202, 1664, "bf16", scaling=scaling, gated=gated)
    operands = Operands.exact(problem, hopper)
    expected = operands.expected().float()
    for config in mx_configs(operands.run):
        assert torch.equal(forced(config)(operands.run_poisoned)().float(), expected), config


def test_scales_that_would_round_a_widened_a_are_left_to_other_kernels(hopper):
    a, b = integers((64, 256), E4M3, hopper), integers((64, 256), E5M2, hopper)
    candidates = observe(partial(gemm, a, b.t(), scale_for(a.shape, "1x128", hopper)))[0].candidates
    assert not [config for config in candidates if "anymx" in config.kernel]


@pytest.mark.parametrize("cover", [None, "mx", "1x128", "128x128"])
@pytest.mark.parametrize(
    ("type_a", "cover_a", "dtype"),
    [*((BF16, "row", each) for each in BYTES), *((E5M2, "mx", each) for each in BYTES[:-1])],
    ids=str,
)
def test_every_type_with_every_scale(hopper, type_a, cover_a, dtype, cover):
    a, b = normal((190, 1520), type_a, hopper), normal((200, 1520), dtype, hopper)
    scale_a, scale_b = (
        scale_for(x.shape, each, hopper, pow2=False) for x, each in ((a, cover_a), (b, cover))
    )
    arguments = (a, b.t(), scale_a, transposed(scale_b))
    expected, magnitudes = oracle.product(*arguments)
    call = partial(gemm, *arguments, out_dtype=FP32)
    for config in mx_configs(call):
        oracle.assert_within(forced(config)(call)(), expected, 1520 * 2.0**-24 * magnitudes)


@pytest.mark.parametrize("dtype", BYTES, ids=oracle.name)
def test_fp32_scales_of_every_size_in_one_row(hopper, dtype):
    """Each result is one weight, which every later block rescales."""
    values = [0.0, -0.0, 1.0, -3.7, 1e-3, 2.0**-126, 3e-41, 1.1e-30, -7e20, 1.3e28]
    scale = torch.tensor(values)[torch.randint(len(values), (256, 8))].to(hopper)
    b, a = normal((256, 1024), dtype, hopper), torch.eye(1024, dtype=BF16, device=hopper)[5::8]
    expected, magnitudes = oracle.product(a, b.t(), None, scale.t())
    call = partial(gemm, a, b.t(), None, scale.t(), out_dtype=FP32)
    for config in mx_configs(call):
        error = 64 * (2.0**-24 * magnitudes + 2.0**-149)
        oracle.assert_within(forced(config)(call)(), expected, error)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_scale_that_is_not_finite_spoils_only_its_row(hopper, bad):
    a, b = integers((70, 512), BF16, hopper), integers((64, 512), E4M3, hopper)
    scale = torch.ones(64, 4, device=hopper)
    scale[[3, 12, 21, 30], [0, 1, 2, 3]] = bad
    scale[12, 2] = 0
    is_finite = scale.isfinite().all(1).cpu()
    expected, _ = oracle.product(a, b.t(), None, scale.t())
    call = partial(gemm, a, b.t(), None, scale.t(), out_dtype=FP32)
    for config in mx_configs(call):
        result = forced(config)(call)().cpu()
        assert not result[:, ~is_finite].isfinite().any(), config
        oracle.assert_equal(result[:, is_finite], expected[:, is_finite])


def test_a_gate_and_its_up_projection_have_their_own_scales(hopper):
    a, b = normal((150, 1024), BF16, hopper), normal((2 * 144, 1024), E4M3, hopper)
    arguments = (a, b.t(), None, scale_for(b.shape, "1x128", hopper, pow2=False).t())
    product, magnitudes = oracle.product(*arguments)
    (gate, up), (of_gate, of_up) = product.chunk(2, -1), (2.0**-14 * magnitudes).chunk(2, -1)
    call = partial(gated_gemm, *arguments, activation="relu", out_dtype=FP32)
    for config in mx_configs(call):
        error = of_gate * (up.abs() + of_up) + gate.abs() * of_up
        oracle.assert_within(forced(config)(call)(), gate.clamp(min=0) * up, error)


@pytest.mark.parametrize(
    ("half", "cover_a", "cover_b"),
    [(BF16, "mx", "row"), (BF16, "1x128", None), (FP16, "1x128", "128x128")],
    ids=str,
)
def test_a_narrow_a_with_scales_along_k_by_16_bits(hopper, half, cover_a, cover_b):
    a, b = integers((140, 656), E4M3Z, hopper), integers((250, 656), half, hopper)
    scale_a, scale_b = scale_for(a.shape, cover_a, hopper), scale_for(b.shape, cover_b, hopper)
    arguments = (a, b.t(), scale_a, transposed(scale_b))
    call = partial(gemm, *arguments, out_dtype=FP32)
    for config in own_configs(call):
        oracle.assert_equal(forced(config)(call)(), oracle.product(*arguments)[0])
