"""Every kernel in a device's table, forced in turn, whatever dispatch would choose.

test_four_bit.py and the conformance program do that for the kernels of 4-bit weights,
test_conv.py for those of convolutions, and test_hopper.py for those of transposed operands.
"""

import itertools
import random
from functools import partial

import oracle
import pytest
import torch
from forcing import forced
from oracle import BF16, E4M3, E4M3Z, E5M2, E5M2Z, FP16, FP32, INT8
from samples import integers, poisoned, scale_for, transposed
from test_grouped import expected_groups

from torch_fp8 import gated_gemm, gemm, gemm_list, grouped_gemm, quantize
from torch_fp8.devices import target_of
from torch_fp8.formats import DTYPES
from torch_fp8.tuning.problem import Config
from torch_fp8.tuning.steering import observe

TYPES = [
    *[(E4M3, E4M3), (E5M2, E4M3), (E4M3, E5M2), (E5M2, E5M2)],
    *[(E4M3Z, E4M3Z), (E5M2Z, E4M3Z), (E4M3Z, E5M2Z), (E5M2Z, E5M2Z), (E4M3Z, E4M3)],
    *itertools.product([FP16, BF16], [E4M3, E5M2, torch.int8]),
    *[(FP16, FP16), (BF16, BF16)],
]
COVERS = {
    "outer": ("row", "row"),
    "block": ("1x128", "128x128"),
    "1x128": ("1x128", "1x128"),
    "fine": ("mx", "1x128"),
    "weight-only mx": ("row", "mx"),
    "mx": ("mx", "mx"),
}


def make_operands(device, types, covers, shape, ends=None, batch=(), row_major=False):
    m, n, k = shape
    a = integers((*batch, m, k), types[0], device, 2)
    b = integers((len(ends), n, k) if ends else (*batch, n, k), types[1], device, 2)
    b = b.mT.contiguous().mT if row_major else b
    scale_a, scale_b = scale_for(a.shape, covers[0], device), scale_for(b.shape, covers[1], device)
    bias = integers((len(ends), n) if ends else (n,), BF16, device)
    return a, b.mT, scale_a, transposed(scale_b), bias


def make_call(device, types, covers, shape, dtype, ends=None, batch=(), row_major=False):
    """A call that poisons its output first, and the right answer."""
    m, n, _ = shape
    a, b, *scales, bias = make_operands(device, types, covers, shape, ends, batch, row_major)
    poison = poisoned((*batch, m, n), dtype, device)
    if ends:
        offsets = torch.tensor(ends, device=device)
        expected = expected_groups(a, b, ends, *scales, bias)
        return lambda: grouped_gemm(
            a, b, offsets, *scales, bias, fast_accum=True, out=poison.clone()
        ), expected
    expected = oracle.product(a, b, *scales)[0] + oracle.exact(bias)
    return lambda: gemm(a, b, *scales, bias, fast_accum=True, out=poison.clone()), expected


def candidates(call, kernel):
    return [config for config in observe(call)[0].candidates if config.kernel == kernel.name]


def kinds_by_kernel(device):
    """For each kernel that is not for lists, the types and scales that ask the most of it."""
    kinds, own = {}, {kernel.name for kernel in kernels_of(device)}
    integer_sums = (COVERS["outer"], (INT8, INT8))
    for covers, types in [integer_sums, *itertools.product(COVERS.values(), TYPES)]:
        operands = make_operands(device, types, covers, (2, 256, 256), row_major=True)
        for operator in (gemm, gated_gemm):
            for config in observe(partial(operator, *operands, fast_accum=True))[0].candidates:
                if kinds.get(config.kernel, (None, None))[1] != COVERS["fine"]:
                    kinds[config.kernel] = types, covers
    return {name: kind for name, kind in kinds.items() if name in own}


def kernels_of(device):
    kernels = target_of(device).kernels
    elsewhere = {"im2col", "mxfp4_b", "transposed_b"}
    return [k for k in kernels if "4bit" not in k.name and not k.required & elsewhere]


def linear_kernels(device):
    return [k for k in kernels_of(device) if not k.required & {"list", "gated"}]


def k_tail(kernel):
    return 48 if "ragged_k" in kernel.features else 0


def configs_to_run(device, call, kernel, unsplit, split):
    """The simulator is too slow for them all."""
    configs = candidates(call, kernel)
    assert configs, f"{kernel.name} does not take the problem"
    if device.type != "cpu":
        return configs
    splitting = [config for config in configs if 1 < config.split_k < 5]
    return configs[:1] * (unsplit or not splitting) + splitting[-1:] * split


@pytest.mark.parametrize("case", ["ragged", "split", "grouped", "batched"])
def test_every_kernel(device, case):
    kinds, choose = kinds_by_kernel(device), random.Random(0).choice
    assert set(kinds) == {k.name for k in kernels_of(device) if "list" not in k.required}

    for kernel in linear_kernels(device):
        (tile_m, tile_n, tile_k), tail = kernel.tile, k_tail(kernel)
        shape, dtype, ends, batch = {
            "ragged": ((tile_m + 3, tile_n + 133, tile_k + 128 + tail), FP32, None, ()),
            "split": (
                (min(tile_m, 70) - 1 or 1, min(tile_n, 128) + 8, 4 * max(tile_k, 128) + tail),
                BF16,
                None,
                (),
            ),
            "grouped": ((tile_m + 30, 24, 2 * tile_k + tail), BF16, [3, 3, tile_m + 25], ()),
            "batched": ((5, 8, tail or 128), FP16, None, (2, 2)),
        }[case]
        if row_major := "row_major_b" in kernel.required:
            shape = (shape[0], shape[1] // 4 * 4, shape[2])
        call, expected = make_call(
            device, *kinds[kernel.name], shape, dtype, ends, batch, row_major
        )
        expected = oracle.rounded(expected.float().numpy(), dtype).to(device)
        splits = case in ("split", "grouped")
        for config in configs_to_run(device, call, kernel, case != "split", splits):
            with forced(config._replace(tile_order=choose([1, 2, 8]))):
                assert torch.equal(call(), expected), config


# The activation, the addend's type, the output's type, and the columns past a whole tile. The first
# three take the unrolled paths, and the last two the general ones.
EPILOGUES = [
    ("silu", BF16, BF16, 16),
    ("gelu", FP16, "native", 16),
    ("relu", FP32, FP16, 8),
    ("gelu_tanh", BF16, FP32, 3),
    ("relu", FP32, E5M2Z, 4),
]


def check_epilogue(device, kernel, kind, activation, addend_type, dtype, more_columns):
    """All is exact but the activation and the division, which lose a few last places."""
    tile_m, tile_n, tile_k = kernel.tile
    row_major = "row_major_b" in kernel.required
    m, n = tile_m + 3, (tile_n + more_columns + 3 * row_major) // 4**row_major * 4**row_major
    if device.type == "cpu" and tile_m * tile_n > 4096:  # The simulator has time for one tile.
        m, n = m - 8, n - 32
    shape = (m, n, tile_k if device.type == "cpu" else 3 * max(tile_k, 128))
    operands = make_operands(device, *kind, shape, row_major=row_major)
    dtype = DTYPES[target_of(device).native_type] if dtype == "native" else dtype
    addend, scale_out = integers((m, n), addend_type, device), oracle.tensor(0.375, FP32, device)
    poison = poisoned((m, n), dtype, device)

    def call():
        epilogue = (activation, addend, 1 / 32, -0.5, scale_out)
        return gemm(*operands, dtype, *epilogue, fast_accum=True, out=poison.clone())

    x = oracle.product(*operands[:4])[0] / 32 + oracle.exact(operands[4]) - oracle.exact(addend) / 2
    first, *others = configs_to_run(device, call, kernel, True, False)
    result = forced(first)(call)()
    expected = oracle.ACTIVATIONS[activation](x) / 0.375
    oracle.assert_within(result, expected, 4 * 2.0**-23 * x.abs() / 0.375)
    for config in others:
        assert torch.equal(forced(config)(call)().float(), result.float()), config


def test_every_kernels_epilogue(device):
    kinds = kinds_by_kernel(device)
    for index, kernel in enumerate(linear_kernels(device)):
        # In the simulator, kernels take turns with the cases.
        own = [EPILOGUES[index % 3], EPILOGUES[3 + index % 2]]
        for epilogue in own if device.type == "cpu" else EPILOGUES:
            check_epilogue(device, kernel, kinds[kernel.name], *epilogue)


def check_gated(device, kernel, kind, out_scaling, width, split):
    """relu keeps everything exact, up to the one division by the scale."""
    tile_m, _, tile_k = kernel.tile
    shape = (tile_m + 3, 2 * width, (3 if split else 1) * max(tile_k, 128) + k_tail(kernel))
    operands = make_operands(device, *kind, shape)
    gate, up = (oracle.product(*operands[:4])[0] + oracle.exact(operands[4])).chunk(2, -1)
    expected = (gate.clamp(min=0) * up).float()
    dtype = DTYPES[target_of(device).native_type] if out_scaling else FP16 if split else BF16
    call = partial(gated_gemm, *operands, "relu", dtype, out_scaling, True)
    if out_scaling:
        block, largest = COVER_WIDTHS[out_scaling], torch.tensor(torch.finfo(dtype).max)
        padded = torch.nn.functional.pad(expected, (0, -width % block)).unflatten(1, (-1, block))
        scale = (padded.abs().amax(2) / largest).clamp(min=2.0**-126)
        scale = scale.double().log2().ceil().exp2().float() if out_scaling == "mx" else scale
        expected = expected / scale.repeat_interleave(block, 1)[:, :width]

    for config in configs_to_run(device, call, kernel, not split, split):
        with forced(config):
            results = call()
        data, *scales = results if out_scaling else [results]
        oracle.assert_equal(data, expected)
        for each in (data, *scales):
            assert each is data or torch.equal(each.cpu().float(), scale), config
            each.view(torch.uint8).fill_(0x55)  # The next call may get this memory.


COVER_WIDTHS = {"1x128": 128, "mx": 32}


def test_every_gated_kernel(device):
    kinds = kinds_by_kernel(device)
    kernels = [kernel for kernel in kernels_of(device) if "gated" in kernel.features]
    assert kernels
    for index, kernel in enumerate(kernels):
        types, covers = kinds[kernel.name]
        scalings = [None, *(s for s in COVER_WIDTHS if f"out_scales_{s}" in kernel.features)]
        for turn, out_scaling in enumerate(scalings, index):
            # Blocks of 128 columns need a gate of whole blocks.
            cases = [((types, covers), 256 if covers == COVERS["block"] else 176)]
            if "mx_scales" not in kernel.required:
                cases.append(((types, COVERS["outer"]), 139))
            cases = list(itertools.product(cases, [False, True]))
            if device.type == "cpu":
                cases = [cases[turn % len(cases)]]
            for (kind, width), split in cases:
                check_gated(device, kernel, kind, out_scaling, width, split)


def test_a_kernel_is_refused_a_feature_that_it_does_not_declare(device):
    """Every kernel is asked for a gate with 1x128 output, and for a plain product."""
    kinds = kinds_by_kernel(device)
    for kernel in target_of(device).kernels:
        if kernel.name not in kinds:
            continue
        operands = make_operands(device, *kinds[kernel.name], (2, 256, 256), row_major=True)
        for call, takes in [
            (partial(gemm, *operands), "gated" not in kernel.required),
            (
                partial(gated_gemm, *operands, out_scaling="1x128"),
                "out_scales_1x128" in kernel.features,
            ),
        ]:
            assert bool(candidates(partial(call, fast_accum=True), kernel)) == takes, kernel.name
            if not takes:
                with forced(Config(kernel.name)), pytest.raises(RuntimeError, match="cannot run"):
                    call(fast_accum=True)


def test_mx_kernels_take_a_coarser_scale_on_either_operand(device):
    """Every scale that changes along K is e8m0, so these are MX problems too."""
    kinds = kinds_by_kernel(device)
    kernels = [
        kernel
        for kernel in linear_kernels(device)
        if "mx_scales" in kernel.required and kinds[kernel.name][1] == COVERS["mx"]
    ]
    for cover, flipped in itertools.product([None, "row", "1x128", "128x128"], [False, True]):
        a, b = integers((133, 256), E4M3, device, 2), integers((136, 256), E4M3, device, 2)
        scale_a, scale_b = (
            scale_for(x.shape, each, device, oracle.E8M0)
            for x, each in zip((a, b), ("mx", cover)[:: -1 if flipped else 1], strict=True)
        )
        arguments = (a, b.t(), scale_a, transposed(scale_b))
        call = partial(gemm, *arguments, out_dtype=FP32)
        for each in (call, *(forced(candidates(call, kernel)[0])(call) for kernel in kernels)):
            oracle.assert_equal(each(), oracle.product(*arguments)[0])


def test_mx_kernels_keep_every_code_and_the_range_of_bf16(device):
    """Row i of the weight has code i, and the two operands' scales cancel."""
    kernels = {kernel.name for kernel in linear_kernels(device) if "mx_scales" in kernel.required}
    codes = torch.zeros(256, 128, dtype=torch.uint8)
    codes[:, 40] = torch.arange(256)
    for dtype, exponent in [(E4M3, 119), (E4M3, -117), (E4M3Z, 0)]:
        a, b = torch.ones(1, 128, device=device).to(E4M3), codes.view(dtype).to(device)
        scale_a, scale_b = (
            torch.full((rows, 4), 2.0**power, device=device).to(oracle.E8M0)
            for rows, power in ((1, -exponent), (256, exponent))
        )
        call = partial(gemm, a, b.t(), scale_a, scale_b.t(), out_dtype=FP32)
        for config in observe(call)[0].candidates:
            if config.kernel in kernels and config.split_k == 1:
                oracle.assert_equal(forced(config)(call)()[0], oracle.exact(b[:, 40]))


def test_every_list_kernel(device):
    ran = set()
    for types, covers in itertools.product([TYPES[i] for i in (0, 4, 10, 12)], ["outer", "block"]):
        shapes = [(131, 40, 272), (1, 264, 16), (40, 136, 512)]
        a = [integers((m, k), types[0], device, 2) for m, _, k in shapes]
        b = [integers((n, k), types[1], device, 2) for _, n, k in shapes]
        scale_a = [scale_for(x.shape, COVERS[covers][0], device) for x in a]
        scale_b = [scale_for(x.shape, COVERS[covers][1], device).mT for x in b]
        operands = (a, [x.mT for x in b], scale_a, scale_b)
        (explanation,) = observe(partial(gemm_list, *operands, BF16))
        assert (explanation.problem.listed, explanation.problem.batch) == (True, 3)
        for config in explanation.candidates:
            out = [poisoned((m, n), BF16, device) for m, n, _ in shapes]
            with forced(config):
                gemm_list(*operands, out=out)
            for result, *problem in zip(out, *operands, strict=True):
                oracle.assert_equal(result, oracle.product(*problem)[0])
            ran.add(config.kernel)
    assert ran >= {k.name for k in target_of(device).kernels if "list" in k.required}


@pytest.mark.parametrize("types", TYPES, ids=lambda types: "-".join(map(oracle.name, types)))
def test_a_small_product_with_a_row_major_b_needs_no_packing(device, types):
    call, expected = make_call(
        device, types, COVERS["block"], (9, 140, 144), FP32, [2, 9], (), True
    )
    oracle.assert_equal(call(), expected)
    target = target_of(device).name
    flushes = (target, types) == ("gfx90a", (FP16, E5M2))
    if target.startswith(("gfx", "sm")) and not flushes:
        chosen = observe(call)[0].kernel
        (kernel,) = (each for each in target_of(device).kernels if each.name == chosen)
        assert "row_major_b" in kernel.required


@pytest.mark.parametrize("types", [(E4M3, E4M3), (BF16, BF16), (INT8, INT8)], ids=str)
def test_a_row_major_b_of_many_panels(real_device, types):
    """The CPU turns 64 columns at a time, in squares of 16."""
    for m, covers in itertools.product([1, 20], [COVERS["outer"], COVERS["block"]]):
        operands = make_operands(real_device, types, covers, (m, 2 * 107, 1070), row_major=True)
        both = oracle.product(*operands[:4])[0] + oracle.exact(operands[4])
        oracle.assert_equal(gemm(*operands, FP32), both)
        oracle.assert_equal(gated_gemm(*operands, "relu", FP32), oracle.gated(both, "relu"))


def test_many_tiles_for_each_block(gpu):
    """Persistent kernels go round their pipelines, and their epilogues overlap the next tile."""
    for covers in (COVERS["outer"], COVERS["block"]):
        for types, ends in [
            ((E4M3, E4M3), None),
            ((E4M3, E4M3), [700, 700, 2051, 3000]),
            ((BF16, E4M3), None),
        ]:
            call, expected = make_call(gpu, types, covers, (3100, 3080, 656), BF16, ends)
            expected = expected.to(gpu, BF16)
            for config in observe(call)[0].candidates:
                if config.split_k <= 2:
                    with forced(config):
                        assert torch.equal(call(), expected), config


def test_fused_epilogues_over_many_tiles(gpu):
    """A tile's addend comes into the buffer that the tile before it is still leaving."""
    for covers in (COVERS["outer"], COVERS["block"]):
        operands = make_operands(gpu, (E4M3, E4M3), covers, (3100, 3072, 272))
        x = (oracle.product(*operands[:4])[0] + oracle.exact(operands[4])).float().to(gpu)
        addend = integers(x.shape, BF16, gpu)
        gate, up = x.chunk(2, 1)

        def in_place(operands=operands, addend=addend):
            out = addend.clone()
            return [gemm(*operands, activation="relu", addend=out, out=out)]

        for call, expected in [
            (in_place, [(x + addend).relu().bfloat16()]),
            (
                partial(gated_gemm, *operands, "relu", out_scaling="1x128"),
                quantize(gate.relu() * up, scaling="1x128"),
            ),
        ]:
            for config in observe(call)[0].candidates:
                if config.split_k <= 2:
                    for result, right in zip(forced(config)(call)(), expected, strict=True):
                        assert torch.equal(result.float(), right.float()), config


def test_large_items_leave_a_list_whose_kernel_is_slow(device):
    def launches(size):
        a, b = (torch.zeros(size, size, dtype=each, device=device) for each in (FP16, E4M3))
        return [each.problem.listed for each in observe(lambda: gemm_list([a] * 3, [b.t()] * 3))]

    assert launches(16) == [True]
    # On a CPU, lists have the same kernels as single products.
    is_gpu = target_of(device).name.startswith(("gfx", "sm"))
    assert launches(2048) == ([False] * 3 if is_gpu else [True])


def test_forcing_a_kernel_that_takes_no_list_launches_the_items_apart(device):
    """Such is the kernel that explains a list whose items would leave it."""
    shapes = [(19, 40, 272), (3, 24, 272), (33, 8, 272)]
    a = [integers((m, k), FP16, device, 2) for m, _, k in shapes]
    b = [integers((n, k), E4M3, device, 2).t() for _, n, k in shapes]
    out = [poisoned((m, n), FP32, device) for m, n, _ in shapes]
    call = partial(gemm_list, a, b, out=out)
    (together,) = observe(call)
    (alone,) = observe(partial(gemm, a[0], b[0], out=out[0]))
    # On a CPU, every kernel takes lists too.
    takes_lists = alone.config in together.candidates
    assert takes_lists != target_of(device).name.startswith(("gfx", "sm"))
    for_any_m = alone.config._replace(multicast="none")
    for config, is_listed in [(for_any_m, takes_lists), (together.config, True)]:
        launches = forced(config)(observe)(call)
        found = [(each.problem.listed, each.config, each.source) for each in launches]
        assert found == [(is_listed, config, "forced")] * (1 if is_listed else len(shapes))
        for each in out:
            each.fill_(torch.nan)
        forced(config)(call)()
        for result, *problem in zip(out, a, b, strict=True):
            oracle.assert_equal(result, oracle.product(*problem)[0])
    with pytest.raises(RuntimeError, match="absent cannot run this problem"):
        forced(Config("absent"))(call)()


def test_a_forced_call_that_writes_nothing_leaves_nan(device):
    a, results = integers((64, 128), E4M3, device), []
    call = partial(gemm, a, a.t())
    config = observe(call)[0].config
    assert forced(config)(call)().isfinite().all()
    forced(config)(observe)(lambda: results.append(call()))
    assert results[0].isnan().all()
