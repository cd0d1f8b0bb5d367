"""A row's bits, whatever else is in its batch."""

from collections import defaultdict
from functools import partial

import oracle
import pytest
import torch
from forcing import forced
from oracle import BF16, E4M3, FP32
from processes import output_of
from samples import normal, scale_for
from test_moe import layer, native

from torch_fp8 import _C, batch_invariant, explain, gated_gemm, gemm, gemm_list, moe
from torch_fp8.devices import target_of
from torch_fp8.tuning.steering import observe

COVERS = [("row", "row"), ("1x128", "128x128"), ("mx", "mx"), (None, "row"), (None, "1x128")]


def operands(device, covers, m, n, k):
    a = normal((m, k), native(device) if covers[0] else BF16, device)
    b = normal((n, k), native(device) if covers[0] else E4M3, device)
    scales = [
        scale_for(x.shape, cover, device, pow2=False)
        for x, cover in zip((a, b), covers, strict=True)
    ]
    return a, b.t(), scales[0], scales[1].t(), normal((n,), FP32, device)


@pytest.mark.parametrize("covers", COVERS, ids=str)
@pytest.mark.parametrize("operator", [gemm, gated_gemm])
def test_kernels_that_share_a_summation_give_the_same_bits(device, operator, covers):
    """On a GPU, whole tiles of 16-bit results take a path of their own."""
    m, dtype = (300, BF16) if device.type == "cuda" else (5, FP32)
    call = partial(
        operator, *operands(device, covers, m, 256, 384), out_dtype=dtype, activation="none"
    )
    summations = {kernel.name: kernel.summation for kernel in target_of(device).kernels}
    sharers = defaultdict(list)
    for config in observe(call)[0].candidates:
        if config.split_k == 1:
            sharers[summations[config.kernel]].append(config)
    assert sharers
    for first, *others in sharers.values():
        expected = forced(first)(call)() if others else None
        for config in others:
            assert torch.equal(forced(config)(call)(), expected), (first, config)


@pytest.mark.parametrize("covers", COVERS, ids=str)
@pytest.mark.parametrize("shape", [(4096, 14336), (512, 7168), (24, 64)], ids=str)
def test_every_batch_gets_one_summation_and_one_split(device, covers, shape):
    a, b, scale_a, scale_b, _ = operands(device, covers, 1, 1, shape[1])
    b = b.expand(-1, shape[0])
    summations = {kernel.name: kernel.summation for kernel in target_of(device).kernels}
    chosen = set()
    with batch_invariant():
        for m in (1, 3, 16, 100, 1000, 20000):
            rows = (None if x is None else x.expand(m, -1) for x in (a, scale_a))
            config = explain(next(rows), b, next(rows), scale_b).config
            chosen.add((summations[config.kernel], config.split_k))
    assert len(chosen) == 1
    assert chosen.pop()[1] == 1 or target_of(device).name == "sm_90"


@pytest.mark.parametrize("covers", COVERS, ids=str)
def test_a_row_alone_and_in_a_batch(real_device, covers):
    a, b, scale_a, scale_b, bias = operands(real_device, covers, 300, 256, 4136)

    def products(rows):
        own = a[rows], b, None if scale_a is None else scale_a[rows], scale_b
        listed = gemm_list(*zip(own, (a, b, scale_a, scale_b), strict=True), FP32)[0]
        return gemm(*own, bias, FP32, "gelu"), gated_gemm(*own, bias, out_dtype=FP32), listed

    with batch_invariant():
        whole = products(slice(None))
        for rows in (slice(7, 8), slice(298, 300), slice(100, 133)):
            for result, expected in zip(products(rows), whole, strict=True):
                oracle.assert_same_bits(result, expected[rows])


def test_a_token_alone_and_in_a_batch_of_experts(real_device):
    call = layer(real_device, 200, 2, 4, 2080, 256) | {"activation": "silu"}
    call["x"] = normal(call["x"].shape, BF16, real_device)
    with batch_invariant():
        whole = moe(**call)
        for tokens in (slice(7, 8), slice(100, 117)):
            own = {name: call[name][tokens] for name in ("x", "expert_ids", "expert_weights")}
            oracle.assert_same_bits(moe(**call | own), whole[tokens])


def test_the_switch_takes_effect_at_once_and_nests():
    with batch_invariant():
        with pytest.raises(ZeroDivisionError), batch_invariant(False):
            assert not _C.is_batch_invariant()
            raise ZeroDivisionError
        assert _C.is_batch_invariant()
    assert not _C.is_batch_invariant()


@pytest.mark.slow
def test_the_variable_turns_it_on():
    program = "import torch_fp8; print(torch_fp8._C.is_batch_invariant())"
    assert output_of("-c", program, TORCH_FP8_BATCH_INVARIANT="1") == "True\n"
