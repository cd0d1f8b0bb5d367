"""Checks and times the configurations of one problem."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch

from torch_fp8.tuning import timing, vendor
from torch_fp8.tuning.attention import AttentionOperands
from torch_fp8.tuning.canonical import canonical
from torch_fp8.tuning.operands import Operands
from torch_fp8.tuning.problem import VENDOR, Config, Problem
from torch_fp8.tuning.steering import forced, observe_one

_PASS_US = 500.0  # Long enough that a graph's own launch is lost in it.
_ROUNDS = 7
_HOPELESS_RATIO = 20

# Surrounds every use of the device by a configuration.
Watch = Callable[[Config], AbstractContextManager[object]]


class Candidates:
    def __init__(self, problem: Problem, device: torch.device, watch: Watch = nullcontext) -> None:
        self.device, self._watch = device, watch
        self.rejected: dict[Config, str] = {}
        self._timers: dict[Config, timing.Timer] = {}
        self._first = self._prepare(problem)
        self.explanation = observe_one(self._first.run)
        # With no cost model, a candidate's time sizes the pass. It may hang, so `admit` takes that.
        modelled_us = min(self.explanation.candidates.values())
        self._calls = self._one_pass(modelled_us) if modelled_us else []

    def _one_pass(self, call_us: float) -> list[timing.Call]:
        first = self._first
        copies = timing.copies_to_leave_cache(
            first.rotated_bytes, self.device, first.problem.operations
        )
        # A long call has the weight in a CPU's cache for most of its time.
        if self.device.type == "cpu":
            copies = min(copies, math.ceil(20 * _PASS_US / call_us))
        calls: list[timing.Call] = [first.run]
        calls += [first.with_own_weights().run for _ in range(copies - 1)]
        return calls * math.ceil(_PASS_US / max(call_us, 5) / copies)

    def _prepare(self, problem: Problem) -> Operands | AttentionOperands:
        """Readies the check, and gives the operands to time."""
        self._exact = Operands.exact(problem, self.device)
        self._expected = self._exact.expected()
        return Operands.make(problem, self.device)

    def is_right(self, config: Config) -> bool:
        """Whether it gives exactly the right result on small integers."""
        result = forced(config)(self._exact.run_poisoned)()
        return torch.equal(result.float(), self._expected.float())

    def admit(self, config: Config) -> bool:
        """Readies a configuration for timing, or else notes why not."""
        if config not in self._timers and config not in self.rejected:
            with self._watch(config):
                self._check(config)
        return config not in self.rejected

    def _check(self, config: Config) -> None:
        try:
            if not self.is_right(config):
                self.rejected[config] = "its result is wrong"
                return
            if not self._calls:
                call_us = timing.rough_us(forced(config)(self._first.run), self.device)
                self._calls = self._one_pass(call_us)
            calls = [forced(config)(call) for call in self._calls]
            self._timers[config] = timing.Timer(calls, self.device)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            if self.device.type != "cpu":
                torch.cuda.synchronize(self.device)  # Raises if the device can run no more.
            self.rejected[config] = str(error).partition("\n")[0]

    def sample_us(self, config: Config) -> float:
        with self._watch(config):
            return self._timers[config].sample_us()

    def median_times_us(self, configs: Sequence[Config]) -> dict[Config, float]:
        samplers = [partial(self.sample_us, config) for config in configs]
        return dict(zip(configs, timing.medians_in_turns(samplers, _ROUNDS), strict=True))

    def keep_only(self, configs: Sequence[Config]) -> None:
        """Frees the graphs of the others, each of which holds its own workspace."""
        self._timers = {c: timer for c, timer in self._timers.items() if c in configs}

    def _vendor_is_hopeless(self) -> bool:
        """For most CPUs PyTorch has only a fallback, on which one problem would take minutes."""
        problem = self._exact.problem
        small = Problem(4, 64, 256, problem.a, problem.b, problem.out, problem.scaling)
        if self.device.type != "cpu" or problem.operations <= small.operations:
            return False
        if not vendor.takes(probe := Operands.make(small, self.device)):
            return False
        timers = [timing.Timer([call], self.device) for call in (probe.run, vendor.fp8_call(probe))]
        ours, theirs = timing.median_times_us(timers, 3)
        return theirs > _HOPELESS_RATIO * ours

    def admit_vendor(self) -> bool:
        """A refusal is no fault, so it is not kept among the rejections."""
        if VENDOR not in self.rejected:
            with self._watch(VENDOR):
                if self._vendor_is_hopeless() or not vendor.takes(self._exact):
                    return False
        if not self.admit(VENDOR) and "does not take" in self.rejected[VENDOR]:
            del self.rejected[VENDOR]
        return VENDOR in self._timers


class AttentionCandidates(Candidates):
    def _prepare(self, problem: Problem) -> AttentionOperands:
        self._operands = AttentionOperands.for_tuning(canonical(problem), self.device)
        self._error_of = self._operands.checker()
        return self._operands

    def is_right(self, config: Config) -> bool:
        """A softmax rounds, so the result need only be within the documented bound."""
        return self._error_of(forced(config)(self._operands.run_poisoned)()) <= 1

    def admit_vendor(self) -> bool:
        return False
