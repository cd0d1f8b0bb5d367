"""Loops and paths in a kernel's control flow. Instructions are named by their indices."""

import heapq
import re
from collections import defaultdict
from collections.abc import Callable, Iterable

from torch_fp8.formats import ceil_div
from torch_fp8.machine_code.instructions import LDS, Kind, Program

_Edges = dict[int, list[int]]
_NO_LANES = 1 << 20  # The cost of a way that only a wave with no active lane takes.


def _reachable(start: int, edges: _Edges) -> set[int]:
    seen, pending = set(), list(edges[start])
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += edges[node]
    return seen


class Flow:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._after: _Edges = defaultdict(list)
        self._before: _Edges = defaultdict(list)
        for index, each in enumerate(program):
            ends = each.name in ("s_branch", "s_endpgm") or index + 1 == len(program)
            for successor in (None if ends else index + 1, each.target):
                if successor is not None:
                    self._after[index].append(successor)
                    self._before[successor].append(index)

    def at(self, indices: Iterable[int]) -> Program:
        return [self.program[index] for index in indices]

    def main_loop(self) -> set[int]:
        """The loop that has the most multiplies."""
        for pattern in (Kind.MATRIX.value, "v_dot4", r"v_(pk_)?fma"):
            multiplies = [i for i, each in enumerate(self.program) if re.match(pattern, each.name)]
            if multiplies:
                probes = multiplies[:: ceil_div(len(multiplies), 6)]
                loops = [_reachable(i, self._after) & _reachable(i, self._before) for i in probes]
                return max(loops, key=lambda loop: len(loop.intersection(multiplies)))
        return set()

    def shortest(self, start: int, is_goal: Callable[[int], bool]) -> list[int]:
        """From `start` to just before the next goal, for a wave whose lanes all have work. Empty
        if there is no way. It may take branches that no run takes together."""
        pending = [(self._cost(start, node), node, start) for node in self._after[start]]
        heapq.heapify(pending)
        came_from: dict[int, int] = {}
        while pending:
            cost, node, parent = heapq.heappop(pending)
            if node in came_from:
                continue
            came_from[node] = parent
            if is_goal(node):
                path = [parent]
                while path[-1] != start:
                    path.append(came_from[path[-1]])
                return path[::-1]
            for successor in self._after[node]:
                heapq.heappush(pending, (cost + self._cost(node, successor), successor, node))
        return []

    def _cost(self, index: int, successor: int) -> int:
        each = self.program[index]
        skips = "s_cbranch_execz" if successor == each.target else "s_cbranch_execnz"
        return _NO_LANES if each.name == skips else 1

    def early_barriers(self) -> set[int]:
        """The barriers that a wave can arrive at with an access to LDS still in flight."""
        pending = [
            index
            for index, each in enumerate(self.program)
            if each.kind in LDS and not re.search("permute|swizzle", each.name)
        ]
        in_flight = set(pending)
        while pending:
            for index in self._after[pending.pop()]:
                each = self.program[index]
                drains = each.kind is Kind.WAIT and each.leaves_in_flight().get("lds") == 0
                if index not in in_flight and not drains:
                    in_flight.add(index)
                    pending.append(index)
        return {i for i in in_flight if self.program[i].name in ("s_barrier", "s_barrier_signal")}

    def leading_to(self, loop: set[int]) -> set[int]:
        """The loop, and all that can run before it."""
        return _reachable(min(loop), self._before) if loop else set()

    def head_of(self, loop: set[int]) -> int:
        return min(index for index in loop if not loop.issuperset(self._before[index]))

    def lap(self, loop: set[int]) -> list[int]:
        """Once round a loop from its head, or nothing if what it runs depends on the problem."""
        head = self.head_of(loop)
        path = self.shortest(head, head.__eq__)
        skipped = self.at(loop.difference(path))
        return path if all(each.kind is Kind.SCALAR for each in skipped) else []
