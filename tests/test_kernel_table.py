"""Every kernel in a device's table, forced in turn, whatever dispatch would choose."""

import itertools
import random
from functools import partial

import oracle
import pytest
import torch
from oracle import BF16, E4M3, E4M3Z, E5M2, E5M2Z, FP16, FP32
from samples import integers, poisoned, scale_for
from test_grouped import expected_groups

from torch_fp8 import gemm, gemm_list, grouped_gemm
from torch_fp8.devices import target_of
from torch_fp8.tuning.steering import forced, observe

TYPES = [
    *[(E4M3, E4M3), (E5M2, E4M3), (E4M3, E5M2), (E5M2, E5M2)],
    *[(E4M3Z, E4M3Z), (E5M2Z, E4M3Z), (E4M3Z, E5M2Z), (E5M2Z, E5M2Z), (E4M3Z, E4M3)],
    *itertools.product([FP16, BF16], [E4M3, E5M2, torch.int8]),
    *[(FP16, FP16), (BF16, BF16)],
]
COVERS = {
    "outer": ("row", "row"),
    "block": ("1x128", "128x128"),
    "fine": ("mx", "1x128"),
    "mx": ("mx", "mx"),
}


def make_call(device, types, covers, shape, dtype, ends=None, batch=(), row_major=False):
    """A call that poisons its output first, and the right answer."""
    m, n, k = shape
    a = integers((*batch, m, k), types[0], device, 2)
    b = integers((len(ends), n, k) if ends else (*batch, n, k), types[1], device, 2)
    b = b.mT.contiguous().mT if row_major else b
    scales = scale_for(a.shape, covers[0], device), scale_for(b.shape, covers[1], device).mT
    bias = integers((len(ends), n) if ends else (n,), BF16, device)
    poison = poisoned((*batch, m, n), dtype, device)
    if ends:
        offsets = torch.tensor(ends, device=device)
        expected = expected_groups(a, b.mT, ends, *scales, bias)
        return lambda: grouped_gemm(
            a, b.mT, offsets, *scales, bias, fast_accum=True, out=poison.clone()
        ), expected
    expected = oracle.product(a, b.mT, *scales)[0] + oracle.exact(bias)
    return lambda: gemm(a, b.mT, *scales, bias, fast_accum=True, out=poison.clone()), expected


def candidates(call, kernel):
    return [config for config in observe(call)[0].candidates if config.kernel == kernel.name]


def kinds_by_kernel(device):
    """For each kernel, the types and scales that ask the most of it."""
    kinds = {}
    for covers, types in itertools.product(COVERS.values(), TYPES):
        call, _ = make_call(device, types, covers, (2, 132, 256), FP32, row_major=True)
        for config in observe(call)[0].candidates:
            if kinds.get(config.kernel, (None, None))[1] != COVERS["fine"]:
                kinds[config.kernel] = types, covers
    return kinds


@pytest.mark.parametrize("case", ["ragged", "split", "grouped", "batched"])
def test_every_kernel(device, case):
    kinds, choose = kinds_by_kernel(device), random.Random(0).choice
    kernels = [kernel for kernel in target_of(device).kernels if not kernel.name.startswith("list")]
    assert set(kinds) == {kernel.name for kernel in kernels}

    for kernel in kernels:
        tile_m, tile_n, tile_k = kernel.tile
        tail = 0 if kernel.name.startswith("alternating") else 48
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
        if row_major := kernel.name.startswith("transposing"):
            shape = (shape[0], shape[1] // 4 * 4, shape[2])
        call, expected = make_call(
            device, *kinds[kernel.name], shape, dtype, ends, batch, row_major
        )
        configs = candidates(call, kernel)
        if device.type == "cpu":  # The simulator is too slow for them all.
            splitting = [config for config in configs if 1 < config.split_k < 5]
            configs = [configs[0]] * (case != "split" or not splitting) + splitting[-1:] * (
                case in ("split", "grouped")
            )
        assert configs
        expected = oracle.rounded(expected.float().numpy(), dtype).to(device)
        for config in configs:
            with forced(config._replace(tile_order=choose([1, 2, 8]))):
                assert torch.equal(call(), expected), config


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
    assert ran >= {k.name for k in target_of(device).kernels if k.name.startswith("list")}


@pytest.mark.parametrize("types", TYPES, ids=lambda types: "-".join(map(oracle.name, types)))
def test_a_small_product_with_a_row_major_b_needs_no_packing(device, types):
    call, expected = make_call(
        device, types, COVERS["block"], (9, 140, 144), FP32, [2, 9], (), True
    )
    oracle.assert_equal(call(), expected)
    target = target_of(device).name
    flushes = (target, types) == ("gfx90a", (FP16, E5M2))
    if target.startswith(("gfx", "sm")) and not flushes:
        assert observe(call)[0].kernel.startswith("transposing")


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
