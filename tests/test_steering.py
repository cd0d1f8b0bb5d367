"""Forcing and observing nest, and belong to one thread."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracle import E4M3

from torch_fp8 import explain, gemm
from torch_fp8.tuning.steering import forced, observe

ONES = torch.ones(4, 32).to(E4M3)


def in_force():
    explanation = explain(ONES, ONES.t())
    return explanation.config if explanation.source == "forced" else None


@pytest.fixture
def configs():
    default = explain(ONES, ONES.t()).config
    return [default._replace(tile_order=order) for order in (1, 2, 4)]


def test_leaving_an_inner_forced_restores_the_outer_one(configs):
    outer, inner, _ = configs
    with forced(outer):
        with forced(inner):
            assert in_force() == inner
        assert in_force() == outer
        assert forced(inner)(in_force)() == inner
        assert in_force() == outer
    assert in_force() is None


def test_a_failure_restores_the_outer_one(configs):
    with forced(configs[0]):
        with pytest.raises(RuntimeError, match="cannot run this problem"):
            forced(configs[1]._replace(kernel="absent"))(in_force)()
        with pytest.raises(ValueError, match="neither"):
            forced(configs[1]._replace(multicast="neither"))(in_force)()
        assert forced(configs[1])(in_force)() == configs[1]
        assert in_force() == configs[0]


def test_each_thread_returns_to_its_own_outer_one(configs):
    *outers, inner = configs
    together = threading.Barrier(2, timeout=60)
    shared_call = forced(inner)(lambda: (together.wait(), in_force())[1])

    def work(outer):
        before = in_force()
        with forced(outer):
            together.wait()
            seen = [shared_call(), in_force()]
        return [before, *seen, in_force()]

    with forced(inner), ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, outers)) == [[None, inner, outer, None] for outer in outers]
        assert in_force() == inner


def test_leaving_an_inner_observe_restores_the_outer_one():
    inner = []

    def action():
        gemm(ONES[:1], ONES.t())
        inner.append(explain(ONES[:2], ONES.t()))
        gemm(ONES[:3], ONES.t())

    assert [each.problem.m for each in observe(action)] == [1, 3]
    assert inner[0].problem.m == 2
