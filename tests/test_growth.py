"""Ten times the groups or experts take about ten times as long, and too many are refused."""

import time

import pytest
import torch
from oracle import BF16, E4M3

from torch_fp8 import grouped_gemm, moe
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
    def seconds(call):
        began = time.process_time()
        call()
        return time.process_time() - began

    small, large = (min(map(seconds, [make(count)] * 3)) for count in (256, 2560))
    # Some containers count a process's time in ticks of 10 ms.
    assert large < 30 * small + 0.1


@pytest.mark.parametrize("shape", [(MAX_GROUPS + 1, 16, 16), (16, 16)], ids=["rows", "along K"])
def test_the_operator_has_the_tuners_limit_on_groups(shape):
    a, b = torch.ones(2, 16, dtype=BF16), torch.ones(16, 16, dtype=BF16).expand(shape)
    with pytest.raises(RuntimeError, match=f"at most {MAX_GROUPS}"):
        grouped_gemm(a, b, torch.zeros(MAX_GROUPS + 1, dtype=torch.int32))
