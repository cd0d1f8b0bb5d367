"""Times calls: by graph replay on a GPU, and by the clock on a CPU."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch

Call = Callable[[], object]

_MOST_COPIES = 64
_CPU_CACHE_BYTES = 32 << 20
# With little work for each byte, a GPU's kernels load weights non-temporally. Those loads mostly
# evict each other, so a few MB stay cached however many there are, and must be a small share.
_MOST_STREAMING_INTENSITY = 1024
_STREAMED_BYTES = 1 << 30


def copies_to_leave_cache(nbytes: int, device: torch.device, operations: int) -> int:
    """How many copies of a weight to take turns with, so that each comes from memory. A call of
    few `operations` needs the most."""
    if device.type == "cpu":
        cache = _CPU_CACHE_BYTES
    elif torch.version.hip:
        # The largest Infinity Cache, which sits behind the L2 that torch reports.
        cache = 256 << 20
    else:
        cache = torch.cuda.get_device_properties(device).L2_cache_size
    total = 3 * cache
    if device.type != "cpu" and operations <= _MOST_STREAMING_INTENSITY * nbytes:
        free, _ = torch.cuda.mem_get_info(device)  # The card may be serving others.
        total = max(total, min(_STREAMED_BYTES, free // 2))
    return min(math.ceil(total / max(nbytes, 1)), _MOST_COPIES)


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Timer:
    """Times passes over `calls`. On a GPU they are captured once, as they are configured now."""

    def __init__(self, calls: Sequence[Call], device: torch.device) -> None:
        self._calls, self._device = calls, device
        if device.type == "cpu":
            calls[-1]()
            return
        stream = _capture_stream(device)
        stream.wait_stream(torch.cuda.current_stream(device))
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            calls[-1]()
            self._graph.capture_begin()
            try:
                for call in calls:
                    call()
            finally:
                self._graph.capture_end()
        stream.synchronize()

    def sample_us(self) -> float:
        """The time of one call, averaged over one pass."""
        if self._device.type == "cpu":
            began = time.perf_counter()
            for call in self._calls:
                call()
            return (time.perf_counter() - began) * 1e6 / len(self._calls)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        with torch.cuda.device(self._device):
            self._graph.replay()  # Keeps the GPU busy while the timed pass is being submitted.
            start.record()
            self._graph.replay()
            end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / len(self._calls)


def rough_us(call: Call, device: torch.device) -> float:
    """For a call that has no cost model."""
    return Timer([call], device).sample_us()


def medians_in_turns(
    samplers: Sequence[Callable[[], float]], rounds: int, warmup: int = 0
) -> list[float]:
    """They take turns, so that a drifting clock or a busy neighbour favours none of them."""
    samples = [[sample() for sample in samplers] for _ in range(warmup + rounds)]
    return [statistics.median(column) for column in zip(*samples[warmup:], strict=True)]


def median_times_us(timers: Sequence[Timer], rounds: int, warmup: int = 0) -> list[float]:
    return medians_in_turns([timer.sample_us for timer in timers], rounds, warmup)
