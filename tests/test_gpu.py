"""Streams, graphs, threads and large tensors."""

import threading

import oracle
import pytest
import torch
from oracle import BF16, E4M3, FP32, assert_equal
from samples import embedded, integers, scale_for
from test_grouped import expected_groups

from torch_fp8 import cast, gemm, gemm_list, grouped_gemm, quantize
from torch_fp8.tuning.operands import Operands
from torch_fp8.tuning.problem import Problem
from torch_fp8.tuning.steering import forced, observe


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


@pytest.mark.parametrize("shape", [(1, 77, 4112), (33, 520, 1111), (300, 264, 512)], ids=str)
def test_the_first_call_can_be_captured(gpu, shape):
    m, n, k = shape
    x, b = torch.zeros(m, k, device=gpu), integers((n, k), E4M3, gpu).t()

    def layer():
        a, scale = quantize(x, E4M3, pow2=True)
        return gemm(a, b, scale, out_dtype=FP32)

    graph, result = captured(layer)
    for _ in range(2):
        x.copy_(integers((m, k), FP32, gpu))
        graph.replay()
        assert_equal(result, oracle.product(x, b)[0])


def test_a_graph_replays_with_new_offsets(gpu):
    a, b = integers((200, 256), E4M3, gpu), integers((3, 72, 256), E4M3, gpu).mT
    offsets = torch.zeros(3, dtype=torch.int32, device=gpu)
    graph, result = captured(lambda: grouped_gemm(a, b, offsets))
    for ends in ([10, 150, 200], [0, 199, 199]):
        offsets.copy_(torch.tensor(ends))
        graph.replay()
        assert_equal(result, expected_groups(a, b, ends))


def test_calls_follow_the_current_stream_and_do_not_wait(gpu):
    source, b = integers((40, 512), FP32, gpu), integers((64, 512), E4M3, gpu).t()
    x, stream = torch.zeros_like(source), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        gemm(cast(x, E4M3), b)  # Loading a kernel for the first time may wait.
        torch.cuda.synchronize()
        torch.cuda._sleep(1_000_000_000)
        x.copy_(source)
        result = gemm(cast(x, E4M3), b)
        assert not stream.query()
    stream.synchronize()
    assert_equal(result, oracle.product(source, b)[0])


def test_calls_follow_the_tensors_device(gpu):
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    a, b = integers((3, 64), E4M3, last), integers((8, 64), E4M3, last).t()
    result = gemm(a, b)
    assert (result.device, torch.cuda.current_device()) == (last, 0)
    assert_equal(result, oracle.product(a, b)[0])


@pytest.mark.parametrize("rows", [1, 40, 300])
def test_each_kernel_sees_what_the_one_before_wrote(gpu, rows):
    """Launches overlap, and here each call's operands and scales are the last call's results."""
    shift = cast(torch.eye(1024, device=gpu).roll(1, 1), E4M3)
    start = integers((rows, 1024), BF16, gpu)

    def chain():
        x = start
        for _ in range(30):
            a, scale = quantize(x, E4M3, "1x128", pow2=True)
            b, _ = quantize(cast(shift, BF16), E4M3, max_value=1.0)
            x = gemm(a, b.t(), scale)
        return x

    graph, result = captured(chain)
    graph.replay()
    assert torch.equal(result, start.roll(-30, 1)) and torch.equal(chain(), result)


def test_a_new_thread(real_device):
    a, b = integers((300, 256), E4M3, real_device), integers((264, 256), E4M3, real_device).t()
    results = []
    thread = threading.Thread(target=lambda: results.append(gemm(a, b)))
    thread.start()
    thread.join()
    assert_equal(results[0], oracle.product(a, b)[0])


def test_tensors_on_two_devices(gpu):
    a = integers((4, 16), E4M3, gpu)
    with pytest.raises(RuntimeError, match="scale_a is on cpu, but a is on cuda:0"):
        gemm(a, a.t(), torch.ones(1))


def test_memory_is_the_output_and_a_bounded_workspace(gpu):
    b = torch.zeros(8192, 16384, dtype=E4M3, device=gpu).t()
    for rows, dtype in [(1, E4M3), (64, BF16), (2048, E4M3)]:
        a = torch.zeros(rows, 16384, dtype=dtype, device=gpu)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out = gemm(a, b)
        assert torch.cuda.max_memory_allocated() - before <= out.nbytes + (64 << 20)
        del out


def test_groups_and_lists_take_one_launch(gpu):
    a, b = integers((64, 128), E4M3, gpu), integers((32, 16, 128), E4M3, gpu).mT
    offsets = torch.arange(2, 65, 2, device=gpu)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        grouped_gemm(a, b, offsets)
        gemm_list([a[: i + 1] for i in range(32)], list(b))
        torch.cuda.synchronize()
    assert sum("fp8::entry" in event.name for event in profile.events()) == 2


@pytest.mark.slow
def test_more_than_2_to_the_31_elements(real_device):
    rows, k = 524289, 4096
    big = torch.zeros(rows, k, dtype=E4M3, device=real_device)
    big[-1:] = last = integers((1, k), E4M3, real_device)
    small = embedded(integers((2, k), E4M3, real_device), "padded")
    scale = scale_for((rows, k), "row", real_device)
    expected = oracle.product(last, small.t(), scale[-1:])[0]
    for result in (gemm(big, small.t(), scale), gemm(small, big.t(), None, scale.t()).t()):
        assert_equal(result[-1:], expected)
        assert not result[:-1].any()
    assert_equal(cast(big, torch.float8_e5m2)[-1:], oracle.exact(last))


def test_clusters_survive_many_launches(gpu):
    """A block that leaves before its neighbour's last signal faults, but only rarely."""
    operands = Operands.make(Problem(32, 28672, 4096), gpu, "integers")
    configs = [
        config
        for config in observe(operands.run)[0].candidates
        if config.kernel.startswith("swapped_32x64") and config[1:] == (1, 8, "a")
    ]
    assert configs
    for config in configs:
        graph, results = captured(forced(config)(lambda: [operands.run() for _ in range(20)]))
        for _ in range(2000):
            graph.replay()
        assert torch.equal(results[-1], operands.expected())
