"""Ten times the groups or experts take about ten times as long, and too many are refused."""

import pytest
import torch
from growth import grows_in_step
from oracle import BF16, E4M3

from torch_fp8 import attention, conv, grouped_gemm, max_pool, moe, paged_attention
from torch_fp8.tuning.problem import MAX_GROUPS


def groups_of_rows(count):
    a = torch.ones(2 * count, 16, dtype=BF16, requires_grad=True)
    b = torch.ones(count, 16, 16, dtype=BF16, requires_grad=True)
    return lambda: grouped_gemm(a, b, torch.arange(1, count + 1) * 2).sum().backward()


def groups_along_k(count):
    a = torch.ones(16, 2 * count, dtype=BF16)
    return lambda: grouped_gemm(a, a.t(), torch.arange(1, count + 1) * 2)


def experts(count):
    x, ids = torch.ones(count, 16, dtype=BF16), torch.randint(count, (count, 2))
    up, down = (torch.ones(count, rows, 16).to(E4M3) for rows in (32, 16))
    return lambda: moe(x, up, down, ids, torch.ones(count, 2))


@pytest.mark.parametrize("make", [groups_of_rows, groups_along_k, experts])
def test_time_grows_in_step(make):
    assert grows_in_step(make, 256)


@pytest.mark.parametrize("power", [1, 2])
def test_quadratic_time_is_told_from_linear(monkeypatch, power):
    monkeypatch.setattr("growth.seconds", lambda call, repeats=1: repeats * call())
    assert grows_in_step(lambda count: lambda: 1e-3 * count**power, 400) == (power == 1)


@pytest.mark.parametrize("shape", [(MAX_GROUPS + 1, 16, 16), (16, 16)], ids=["rows", "along K"])
def test_the_operator_has_the_tuners_limit_on_groups(shape):
    a, b = torch.ones(2, 16, dtype=BF16), torch.ones(16, 16, dtype=BF16).expand(shape)
    with pytest.raises(RuntimeError, match=f"at most {MAX_GROUPS}"):
        grouped_gemm(a, b, torch.zeros(MAX_GROUPS + 1, dtype=torch.int32))


def repeated(*shape, dtype=E4M3):
    return torch.ones(shape[-1]).to(dtype).expand(shape)


def attend(queries, keys):
    cache = repeated(1, 1, keys, 16)
    return attention(repeated(1, 1, queries, 16, dtype=BF16), cache, cache)


def attend_to_pages(pages):
    cache, one = repeated(1, 1, 8, 16), torch.ones(1, dtype=torch.int32)
    q = repeated(1, 1, 16, dtype=BF16)
    return paged_attention(q, cache, cache, one.expand(1, pages), one, one)


WIDE_IMAGE = (1, 2**19 + 16, 1, 1)
PAST_A_LIMIT = {
    "queries": (2**30, lambda: attend(2**30 + 1, 1)),
    "keys": (2**30, lambda: attend(1, 2**30 + 1)),
    "paged keys": (2**29, lambda: attend_to_pages(2**26 + 1)),
    "conv": (2**19, lambda: conv(repeated(*WIDE_IMAGE), repeated(*WIDE_IMAGE))),
    "pool": (2**19, lambda: max_pool(repeated(*WIDE_IMAGE), 1)),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_a_call_past_a_stated_limit_is_refused_with_that_limit(name):
    limit, call = PAST_A_LIMIT[name]
    with pytest.raises(RuntimeError, match=f"fp8::.* {limit}"):
        call()
