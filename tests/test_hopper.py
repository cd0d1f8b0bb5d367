"""What only the Hopper kernels do, which no simulator runs: gathering, TMA's im2col, transposed
operands, and widening in slabs. test_kernel_table.py forces them with the others."""

from functools import partial

import oracle
import pytest
import torch
from forcing import forced
from oracle import BF16, E4M3, E4M3Z, E5M2, FP16, FP32
from samples import four_bit, integers, normal, poisoned, scale_for
from test_conv import WINDOWS, convolved
from test_moe import layer

from torch_fp8 import batch_invariant, conv, gated_gemm, gemm, grouped_gemm, moe, reference
from torch_fp8.devices import target_of
from torch_fp8.tuning import database
from torch_fp8.tuning.operands import Operands
from torch_fp8.tuning.problem import Problem
from torch_fp8.tuning.steering import observe


def own_configs(call):
    configs = observe(call)[0].candidates
    own = [c for c in configs if c.kernel.startswith(("hopper", "swapped")) and c.split_k <= 2]
    assert own
    return own


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("weights", "dtype", "input_scaling"),
    [
        ("row", BF16, "row"),
        ("128x128", BF16, "1x128"),
        ("mx", BF16, "mx"),
        ("row", FP16, None),
        ("128x128", BF16, None),
        ("128x128", FP16, None),
        ("mxfp4", BF16, None),
        ("int4-zero-points", FP16, None),
    ],
    ids=str,
)
def test_every_first_product_of_experts(
    hopper, tuning_folder, weights, dtype, input_scaling, interleaved
):
    """It is exact, so all kernels agree. Forcing one would reach the second product too."""
    is_packed = weights in ("mxfp4", "int4-zero-points")
    k = 1280 if weights == "int4-zero-points" else 1184  # In fp16, it needs whole groups.
    call = layer(hopper, 150, 4, 5, k, 256, "row" if is_packed else weights, dtype)
    if is_packed:
        call["w_up"], call["scale_up"], _ = four_bit((5, 512, k), weights, dtype, hopper)
    call |= {"input_scaling": input_scaling, "interleaved": interleaved, "limit": 100.0}
    run, target = partial(moe, **call), target_of(hopper)
    first = observe(run)[0]
    results = []
    for config in [next(iter(first.candidates)), *own_configs(run)]:
        entry = database.Entry(first.problem, target.compute_units, config, 1.0)
        database.update(tuning_folder, target.name, [entry])
        database.activate()
        assert observe(run)[0].config == config
        results.append(run())
        assert torch.equal(results[-1], results[0]), config
    expected = reference.moe(**call)
    assert (results[0] - expected).norm() <= 1e-3 * expected.norm()


def test_more_groups_than_a_warp_has_lanes(hopper):
    ends = torch.randint(900, (100,)).sort().values
    ends[20:70] = ends[20]
    a, b = integers((930, 128), E4M3, hopper), integers((100, 300, 128), E4M3, hopper).mT
    arguments = (a, b, ends.to(hopper))
    call = partial(grouped_gemm, *arguments, out_dtype=FP32)
    expected = reference.grouped_gemm(*arguments, out_dtype=FP32)
    for config in own_configs(call):
        assert torch.equal(forced(config)(call)(), expected), config


def test_a_flexible_kernel_changes_its_loop_from_tile_to_tile(hopper):
    """Short and tall groups alternate, and each block gets several of them."""
    offsets = torch.tensor([20, 112, 30, 176] * 24, device=hopper).cumsum(0)
    a = integers((int(offsets[-1]), 640), E4M3, hopper)
    b = integers((len(offsets), 1536, 640), E4M3, hopper).mT
    call = partial(grouped_gemm, a, b, offsets, out_dtype=FP32)
    expected = reference.grouped_gemm(a, b, offsets, out_dtype=FP32)
    for config in own_configs(call):
        assert torch.equal(forced(config)(call)(), expected), config


def test_falling_offsets_make_no_more_tiles_than_a_split_has_blocks(hopper):
    a, b = integers((64, 512), E4M3, hopper), integers((8, 40, 512), E4M3, hopper).mT
    call = partial(grouped_gemm, a, b, torch.tensor([64, 0] * 4, device=hopper), out_dtype=FP32)
    for config in own_configs(call):
        oracle.assert_equal(forced(config)(call)(), oracle.product(a, b[0])[0])


def test_the_tail_of_k_cannot_overflow_fp16(hopper):
    a, scale = torch.ones(1, 144, dtype=FP16, device=hopper), torch.tensor(8192.0, device=hopper)
    b = torch.full((8, 72), 0x79, dtype=torch.uint8, device=hopper)
    call = partial(gemm, a, b.t(), None, scale)
    for config in observe(call)[0].candidates:
        oracle.assert_equal(forced(config)(call)(), torch.zeros(1, 8))


@pytest.mark.parametrize(
    ("dtype", "cover"), [(E4M3, "row"), (E4M3, "1x128"), (BF16, None), (FP16, None)], ids=str
)
def test_every_kernel_with_groups_along_k(hopper, dtype, cover):
    a, b = (integers((700, size), dtype, hopper, 2) for size in (136, 264))
    scales = scale_for(a.t().shape, cover, hopper), scale_for(b.t().shape, cover, hopper)
    a[690:] = b[690:] = torch.nan
    ends = torch.tensor([3, 3, 128, 129, 690], device=hopper)
    arguments = (a.t(), b, ends, scales[0], cover and scales[1].t())
    call = partial(grouped_gemm, *arguments, out_dtype=FP32)
    expected = reference.grouped_gemm(*arguments, out_dtype=FP32)
    for config in own_configs(call):
        assert torch.equal(forced(config)(call)(), expected), config


def assert_read_in_place(call, expected, kernel):
    configs = [config for config in own_configs(call) if config.kernel.startswith(kernel)]
    assert configs and not forced(configs[0])(observe)(call)[0].copies
    for config in configs:
        assert torch.equal(forced(config)(call)(), expected), config


@pytest.mark.parametrize("ends", [[0, 0, 64, 65, 333], [5, 333, 20, 10**9], [-7, 0]], ids=str)
@pytest.mark.parametrize("at_start", [True, False])
def test_transposed_operands_with_groups_along_k(hopper, ends, at_start):
    """Each operand lies at an edge of an allocation, where TMA faults if it reaches beyond it."""

    def at_edge(x):
        torch.cuda.empty_cache()
        memory = x.new_empty(16 << 20)
        return (memory[: x.numel()] if at_start else memory[-x.numel() :]).view_as(x).copy_(x)

    a, b = (at_edge(integers((341, size), BF16, hopper, 2)) for size in (136, 520))
    a[333:] = b[333:] = a[0, 3] = torch.nan
    call = partial(grouped_gemm, a.t(), b, torch.tensor(ends, device=hopper), out_dtype=FP32)
    starts = [max(start, 0) for start in (0, *ends)]
    parts = map(slice, starts, starts[1:])
    expected = torch.stack([a[part].float().t() @ b[part].float() for part in parts])
    assert_read_in_place(
        lambda: call().nan_to_num(0.5), expected.nan_to_num(0.5), "hopper_transposed_ab"
    )


@pytest.mark.parametrize("shape", [(8, 8, 16), (136, 520, 336), (264, 72, 45)], ids=str)
def test_transposed_operands_in_batches_and_groups(hopper, shape):
    m, n, k = shape
    a, b = (integers((3, k, size), BF16, hopper, 2) for size in (m, n))
    bias, expected = integers((n,), FP32, hopper), a.float().mT @ b.float()

    def product(a, b):
        return lambda: gemm(a, b, bias=bias, out=poisoned((3, m, n), FP32, hopper))

    assert_read_in_place(product(a.mT, b), expected + bias, "hopper_transposed_ab")
    if k % 16 == 0:
        rows, ends = a.mT.contiguous(), torch.tensor([m, 2 * m, 3 * m], device=hopper)
        assert_read_in_place(product(rows, b), expected + bias, "hopper_transposed_b")
        call = partial(grouped_gemm, rows.flatten(0, 1), b, ends, out_dtype=FP32)
        assert_read_in_place(call, expected.flatten(0, 1), "hopper_transposed_b")


@pytest.mark.parametrize("half", [FP16, BF16], ids=oracle.name)
@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4", "int4-zero-points"])
def test_few_rows_with_scales_of_every_size(hopper, kind, half):
    """Each step of each warp decides whether its scales suit the short way."""
    data, scale, _ = four_bit((4096, 256), kind, half, hopper)
    rows = torch.arange(4096, device=hopper)[:, None] // 32
    if kind == "int4-zero-points":
        scale = scale % 16 + (2 * rows << 23).int() + (rows % 7 << 20).int()
    else:
        scale = (rows * (2 if kind == "mxfp4" else 1)).expand_as(scale).byte().view(scale.dtype)
    group = 256 // scale.shape[1]
    weight = oracle.exact(oracle.unpacked(data, scale, group, half))
    is_finite = weight.isfinite().all(1)
    a = torch.eye(256, dtype=half, device=hopper)[3::17][:13]
    call = partial(gemm, a, data.t(), None, scale.t(), out_dtype=FP32)
    for config in own_configs(call):
        result = forced(config)(call)().t().cpu()
        oracle.assert_equal(result[is_finite], weight[is_finite][:, 3::17][:, :13])


@pytest.mark.parametrize("types", [(E4M3, E4M3), (BF16, E4M3)], ids=str)
def test_equal_splits_give_the_same_bits_in_every_kernel(hopper, types):
    a, b = normal((300, 3072), types[0], hopper), normal((264, 3072), types[1], hopper)
    call = partial(gemm, a, b.t(), out_dtype=FP32)
    summations = {kernel.name: kernel.summation for kernel in target_of(hopper).kernels}
    results = {}
    for config in observe(call)[0].candidates:
        if config.kernel.startswith(("hopper", "swapped")):
            result = forced(config)(call)()
            first = results.setdefault((summations[config.kernel], config.split_k), result)
            assert torch.equal(result, first), config
    assert {split for _, split in results} >= {2, 3, 4, 6}


@pytest.mark.parametrize("kind", ["int4-zero-points", "nvfp4"])
@pytest.mark.parametrize("shape", [(1024, 6144), (2560, 10240), (9000, 2048)], ids=str)
def test_a_row_alone_and_in_a_batch_of_4_bit_weights(hopper, shape, kind):
    data, scale, _ = four_bit(shape, kind, BF16, hopper, pow2=False)
    a = normal((1500, shape[1]), BF16, hopper)
    with batch_invariant():
        whole = gemm(a, data.t(), None, scale.t(), out_dtype=FP32)
        for rows in (slice(7, 8), slice(200, 213), slice(1400, 1447), slice(5, 340)):
            assert torch.equal(
                gemm(a[rows], data.t(), None, scale.t(), out_dtype=FP32), whole[rows]
            )


def test_a_choice_is_not_remembered_for_other_groups(hopper):
    """The kernels that are 256 deep refuse groups of 16, and must not be lost to larger ones."""
    a, data = normal((1, 5376), BF16, hopper), four_bit((2048, 5376), "int4", BF16, hopper)[0]

    def choice(group):
        scale = torch.ones(5376 // group, 2048, device=hopper)
        return observe(partial(gemm, a, data.t(), None, scale))[0]

    choice(16)
    after = choice(128)
    assert after.candidates[after.config] == min(after.candidates.values())


@pytest.mark.parametrize(
    ("of_x", "of_weight", "options"),
    [
        *(WINDOWS[name] for name in ("stem", "uneven", "shortcut", "padding alone", "1-D")),
        ((3, 320, 13, 11), (330, 320, 3, 3), {"padding": 1}),
        ((2, 256, 4, 5, 9), (48, 128, 3, 2, 3), {"padding": (1, 0, 2), "groups": 2}),
    ],
    ids=str,
)
def test_every_kernel_of_convolutions(hopper, of_x, of_weight, options):
    x, weight = (integers(shape, E4M3, hopper, 2) for shape in (of_x, of_weight))
    call = partial(conv, x, weight, out_dtype=FP32, **options)
    expected, addend = convolved(x, weight, **options)[0], call().bfloat16().flip(1)
    for config in own_configs(call):
        oracle.assert_equal(forced(config)(call)(), expected)
        oracle.assert_equal(forced(config)(call)(addend=addend), expected + oracle.exact(addend))


@pytest.mark.parametrize(
    "problem",
    [
        Problem(9001, 136, 8192, scaling="mx"),
        Problem(4200, 136, 8192, "e4m3fnuz", "e4m3fnuz", scaling="block"),
        Problem(9001, 136, 8192, "e5m2", "e5m2", groups=7),
        Problem(300, 136, 8192, scaling="mx", batch=29),
        Problem(9001, 136, 8192, "e5m2", "fp16"),
        Problem(4200, 256, 8192, out="e4m3fn", scaling="mx", gated=True, out_scaling="mx"),
    ],
    ids=str,
)
def test_a_large_a_is_widened_in_slabs(hopper, problem):
    operands = Operands.exact(problem, hopper)
    expected = operands.expected().float()
    for config in own_configs(operands.run):
        assert torch.equal(forced(config)(operands.run_poisoned)().float(), expected), config
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        forced(config)(operands.run)()
        allowed = (64 << 20) + 2 * operands.out.nbytes * problem.gated
        assert torch.cuda.max_memory_allocated() - before <= allowed


ADDENDS = {
    "whole": lambda x: x.contiguous(),
    "padded rows": lambda x: x,
    "fp16": lambda x: x.half(),
    "one matrix": lambda x: x[0],
    "one row": lambda x: x[0, 0],
    "a row for each matrix": lambda x: x[:, :1],
}


@pytest.mark.parametrize("form", ADDENDS)
@pytest.mark.parametrize("dtype", [E4M3, BF16], ids=oracle.name)
def test_every_tile_of_a_block_has_its_own_addend(hopper, dtype, form):
    """There are more tiles than SMs, so a staging buffer is used again."""
    a, b = integers((3, 700, 256), dtype, hopper), integers((3, 2064, 256), E4M3, hopper)
    addend = ADDENDS[form](integers((3, 700, 2080), BF16, hopper, 100)[..., 8:-8])
    for out_dtype in (BF16, E4M3, FP32):
        options = {"addend": addend, "beta": -0.5, "out_dtype": out_dtype}
        call, expected = partial(gemm, a, b.mT, **options), reference.gemm(a, b.mT, **options)
        for config in own_configs(call):
            assert torch.equal(forced(config)(call)().float(), expected.float()), config


def test_slabs_keep_a_broadcast_a_and_their_own_addend(hopper):
    a, b = integers((2, 1, 2100, 8192), E5M2, hopper, 1), integers((3, 40, 8192), E4M3Z, hopper, 1)
    scale_a, addend = scale_for(a.shape, "row", hopper), integers((2, 3, 2100, 40), BF16, hopper)
    for operator, options in [(gemm, {"addend": addend}), (gated_gemm, {"activation": "relu"})]:
        arguments = (a, b.mT, scale_a, None, integers((40,), FP32, hopper))
        call = partial(operator, *arguments, out_dtype=FP32, **options)
        expected = getattr(reference, operator.__name__)(*arguments, out_dtype=FP32, **options)
        expected = expected[0] if operator is gated_gemm else expected
        assert torch.equal(forced(own_configs(call)[0])(call)(), expected)


@pytest.mark.parametrize("covers", [("row", "row"), ("tensor", "tensor"), ("1x128", "128x128")])
def test_the_short_way_of_swiglu_gives_the_bits_of_the_long_one(hopper, covers):
    a, b = normal((300, 384), E4M3, hopper), normal((768, 384), E4M3, hopper)
    scales = (
        scale_for(a.shape, covers[0], hopper) / 3,
        scale_for(b.shape, covers[1], hopper).t() / 7,
    )
    call = partial(gated_gemm, a, b.t(), *scales, activation="silu", out_dtype=FP32)
    zeros = torch.zeros(768, device=hopper)
    for config in own_configs(call):
        assert torch.equal(forced(config)(call)(), forced(config)(call)(bias=zeros)), config


@pytest.mark.parametrize("covers", [("row", "row"), ("1x128", "128x128"), ("1x128", "tensor")])
@pytest.mark.parametrize("n", [512, 704])
def test_the_short_way_to_1x128_blocks_gives_the_bits_of_the_long_one(hopper, covers, n):
    a, b = normal((300, 384), E4M3, hopper), normal((2 * n, 384), E4M3, hopper)
    scales = (
        scale_for(a.shape, covers[0], hopper) / 3,
        scale_for(b.shape, covers[1], hopper).t() / 7,
    )
    call = partial(gated_gemm, a, b.t(), *scales, out_scaling="1x128")
    zeros = torch.zeros(2 * n, device=hopper)
    for config in [c for c in observe(call)[0].candidates if c.split_k <= 2]:
        run = forced(config)(call)
        for short, long in zip(run(), run(bias=zeros), strict=True):
            assert torch.equal(short.float(), long.float()), config


@pytest.mark.parametrize(
    "covers", [("tensor", "tensor"), ("row", "row"), ("1x128", "128x128"), ("1x128", "tensor")]
)
@pytest.mark.parametrize("alpha", [1.0, 0.3])
def test_the_short_way_to_bf16_gives_the_bits_of_the_long_one(hopper, covers, alpha):
    a, b = normal((300, 1152), E4M3, hopper), normal((520, 1152), E4M3, hopper)
    scales = (
        scale_for(a.shape, covers[0], hopper) / 3,
        scale_for(b.shape, covers[1], hopper).t() / 7,
    )
    call = partial(gemm, a, b.t(), *scales, alpha=alpha)
    for config in own_configs(call):
        run = forced(config)(call)
        assert torch.equal(run(out_dtype=BF16), run(out_dtype=FP32).to(BF16)), config
