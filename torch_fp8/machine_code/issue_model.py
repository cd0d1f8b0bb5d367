"""Runs a main loop through a model of one compute unit, to see how busy its matrix units are.

A wave issues in order. A SIMD has one matrix pipe. On CDNA, vector instructions run beside it,
except in its first four cycles and except packed fp32. On RDNA they share the pipe. LDS and global
loads are a queue each, followed by a fixed latency. The model knows nothing of caches or power.
"""

import heapq
import re
from collections import deque
from dataclasses import dataclass, field

from torch_fp8.machine_code.chips import SIMDS, Chip
from torch_fp8.machine_code.instructions import LDS, Instruction, Kind, Program

_LDS_LATENCY = 64
_SCALAR_LATENCY = 50
_BARRIER_CYCLES = 8
_QUEUE_DEPTH = 16  # A wave stalls at an access that finds this many waiting.
_WARM_LAPS, _LAPS = 2, 10


@dataclass
class _Queue:
    latency: int
    ends: deque[float] = field(default_factory=lambda: deque([0] * _QUEUE_DEPTH, _QUEUE_DEPTH))

    def add(self, now: float, cycles: float) -> float:
        """Returns when the data arrive."""
        self.ends.append(max(now, self.ends[-1]) + cycles)
        return self.ends[-1] + self.latency


@dataclass
class _Simd:
    matrix_free: float = 0
    vector_free: float = 0


@dataclass
class _Wave:
    simd: _Simd
    position: int  # Counts on through the laps.
    arrivals: dict[str, deque[float]] = field(
        default_factory=lambda: {"global": deque(), "lds": deque(), "scalar": deque()}
    )


class _Step:
    """An instruction's part in the model, worked out once."""

    def __init__(self, each: Instruction, chip: Chip) -> None:
        self.kind = each.kind
        self.queue = "lds" if self.kind in LDS else "global" if self.kind is Kind.LOAD else ""
        self.leaves = each.leaves_in_flight() if self.kind is Kind.WAIT else {}
        self.is_packed = chip.is_cdna and bool(re.match(r"v_pk_\w+_f32", each.name))
        self.issue = 0 if self.kind in (Kind.WAIT, Kind.HINT) else chip.issue_cycles
        if each.name == "s_nop":
            self.issue *= int(each.operands, 0) + 1
        elif re.match(r"v_mul_(lo|hi)_[ui]32|v_mad_\w*[ui]64", each.name):
            self.issue *= 4
        self.cycles: float = 0
        if self.kind is Kind.MATRIX:
            self.cycles = chip.matrix_cycles(each)
        elif self.queue:
            self.cycles = chip.memory_cycles(each)


class _Unit:
    def __init__(self, chip: Chip, latency: int) -> None:
        self.chip = chip
        self.queues = {"global": _Queue(latency), "lds": _Queue(_LDS_LATENCY)}
        self.matrix_cycles: float = 0

    def can_issue_at(self, step: _Step, simd: _Simd) -> float:
        if step.kind is Kind.MATRIX or step.is_packed:
            return max(simd.matrix_free, simd.vector_free)
        if step.kind is Kind.VECTOR:
            return simd.vector_free
        return self.queues[step.queue].ends[0] if step.queue else 0

    def issue(self, step: _Step, wave: _Wave, now: float) -> float:
        """Returns when the wave can go on."""
        ready = now + step.issue
        if step.kind is Kind.MATRIX:
            wave.simd.matrix_free = now + step.cycles
            wave.simd.vector_free = ready if self.chip.is_cdna else now + step.cycles
            self.matrix_cycles += step.cycles
        elif step.kind is Kind.VECTOR:
            wave.simd.vector_free = ready
        elif step.kind is Kind.SCALAR_LOAD:
            wave.arrivals["scalar"].append(now + _SCALAR_LATENCY)
        elif step.queue:
            wave.arrivals[step.queue].append(self.queues[step.queue].add(now, step.cycles))
        for queue, most in step.leaves.items():
            while len(wave.arrivals[queue]) > most:
                ready = max(ready, wave.arrivals[queue].popleft())
        return ready


def busy(lap: Program, chip: Chip, waves: int, blocks: int, latency: int) -> float:
    """The share of cycles in which the matrix pipes work, with `blocks` blocks of `waves` waves."""
    steps = [_Step(each, chip) for each in lap]
    barrier = _Step(Instruction("s_barrier", ""), chip)
    # Only a ping-pong loop sets priorities. Its second wave group starts one barrier late.
    late_from = waves // 2 if any(each.name == "s_setprio" for each in lap) else waves
    unit, simds = _Unit(chip, latency), [_Simd() for _ in range(SIMDS)]
    state = [_Wave(simds[i % SIMDS], -(i % waves >= late_from)) for i in range(waves * blocks)]
    # Blocks start at different times, so that one's stalls can meet another's multiplies.
    apart = 0.77 * sum(step.cycles for step in steps if step.kind is Kind.MATRIX) * waves / SIMDS
    ready = [(index // waves * apart, index) for index in range(len(state))]
    at_barrier: list[list[int]] = [[] for _ in range(blocks)]
    laps = 0
    marks: list[tuple[float, float]] = []
    while len(marks) < _LAPS:
        now, index = heapq.heappop(ready)
        wave = state[index]
        step = barrier if wave.position < 0 else steps[wave.position % len(steps)]
        if (earliest := unit.can_issue_at(step, wave.simd)) > now:
            heapq.heappush(ready, (earliest, index))
            continue
        then = unit.issue(step, wave, now)
        wave.position += 1
        if wave.position > 0 and wave.position % len(steps) == 0:
            laps += 1
            if laps % len(state) == 0:
                marks.append((now, unit.matrix_cycles))
        if step.kind is not Kind.BARRIER:
            heapq.heappush(ready, (then, index))
            continue
        waiting = at_barrier[index // waves]
        waiting.append(index)
        if len(waiting) == waves:
            while waiting:
                heapq.heappush(ready, (then + _BARRIER_CYCLES, waiting.pop()))
    (start, before), (end, after) = marks[_WARM_LAPS - 1], marks[-1]
    return min((after - before) / (SIMDS * (end - start)), 1)
